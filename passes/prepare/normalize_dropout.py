"""Give every Dropout a ratio and no mode; the module's mode then decides what it does."""

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.editing import Before, replace, set_inputs
from comet_graph.ir.queries import array_of, describe, is_used, nodes_of, operand, optional_operand


def normalize_dropout(graph: ir.Graph) -> None:
    for node in nodes_of(graph, "Dropout"):
        x = operand(node, 0)
        ratio = optional_operand(node, 1) or Before(node).constant(0.5, np.float32)
        set_inputs(node, [x, ratio])
        node.attributes.pop("seed", None)
        if not any(map(is_used, node.outputs[1:])):
            node.resize_outputs(1)
        known = array_of(ratio)
        if known is None:
            continue
        if known.size != 1 or not 0 <= known.item() <= 1:
            raise CometError(f"{describe(node)} has the ratio {known}. It must be one number from 0 to 1.")
        if known.item() == 0 and len(node.outputs) == 1:
            replace(node.outputs[0], x)
