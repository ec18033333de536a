"""Rewrites that need types and ranks: casts that do nothing, CastLike, and the softmax of old opsets."""

import math

import onnx_ir as ir

from comet_graph.ir.editing import Before, replace, set_inputs
from comet_graph.ir.queries import nodes_of, operand
from comet_graph.passes.prepare.tracing import Trace
from comet_graph.passes.prepare.upgrade_opset import FLATTENS


def simplify_nodes(graph: ir.Graph, trace: Trace) -> None:
    for node in [node for node in graph if node.meta.pop(FLATTENS, False)]:
        _flatten_softmax(node, trace)
    for node in nodes_of(graph, "Cast", "CastLike"):
        x, y = operand(node, 0), node.outputs[0]
        if x.dtype == y.dtype:
            replace(y, x)
        elif node.op_type == "CastLike" and y.dtype is not None:
            # Otherwise a constant would seem to depend on the activation whose type it takes.
            node.op_type = "Cast"
            node.attributes.add(ir.AttrInt64("to", int(y.dtype)))
            set_inputs(node, [x])


def _flatten_softmax(node: ir.Node, trace: Trace) -> None:
    x, axis = operand(node, 0), node.attributes.get_int("axis", 1)
    known = trace.get(x)
    if axis == -1 or (known is not None and math.prod(known.shape[axis:][1:]) == 1):
        return
    new = Before(node)
    rows = new.op(node.op_type, new.op("Flatten", x, axis=axis), axis=1)
    node.op_type = "Reshape"
    node.attributes.clear()
    set_inputs(node, [rows, new.op("Shape", x)])
