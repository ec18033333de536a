"""Give every BatchNormalization one output and inference form; the module's mode then decides what it does."""

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.editing import Before, replace, set_inputs
from comet_graph.ir.queries import describe, is_used, nodes_of, operand


def normalize_batch_norm(graph: ir.Graph) -> None:
    nodes = nodes_of(graph, "BatchNormalization")
    stored = {node for node in nodes if all(operand(node, index).is_initializer() for index in (3, 4))}
    exported_for_training = any(map(_is_training, stored))
    for node in nodes:
        if any(map(is_used, node.outputs[1:])) or (_is_training(node) and node not in stored):
            _spell_out_statistics(node)
            annotations.set_frozen_statistics(node)
        elif node not in stored:
            # Keras writes LayerNorm so: the statistics are the graph's business, in train() too.
            annotations.set_frozen_statistics(node)
        elif exported_for_training and not _is_training(node):
            # Its author held this layer in eval() while the others trained.
            annotations.set_frozen_statistics(node)
        node.resize_outputs(1)
        node.attributes.pop("training_mode", None)


def _is_training(node: ir.Node) -> bool:
    return bool(node.attributes.get_int("training_mode", 0)) or len(node.outputs) > 1


def _spell_out_statistics(node: ir.Node) -> None:
    """For a node whose running statistics are not ours to update: compute the batch's in the graph."""
    if any(map(is_used, node.outputs[3:])):
        raise CometError(
            f"{describe(node)}: its saved mean and variance are not supported. Leave them out with --output."
        )
    new, x = Before(node), operand(node, 0)
    rows = new.op("Reshape", x, new.constant([0, 0, -1]))
    centred = new.op("Sub", rows, new.reduce_mean(rows, [0, 2], keepdims=1))
    mean = new.reduce_mean(rows, [0, 2], keepdims=0)
    variance = new.reduce_mean(new.op("Mul", centred, centred), [0, 2], keepdims=0)
    momentum = new.op("CastLike", new.constant(node.attributes.get_float("momentum", 0.9), np.float32), x)
    for output, running, current in zip(node.outputs[1:3], node.inputs[3:], (mean, variance), strict=False):
        replace(output, new.op("Add", current, new.op("Mul", new.op("Sub", running, current), momentum)))
    set_inputs(node, [*node.inputs[:3], mean, variance])
