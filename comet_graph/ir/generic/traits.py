"""What a generic node keeps for backward, shares with its input, and reads on the host."""

from collections.abc import Callable

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.generic.calls import find_operator
from comet_graph.runtime.operators.registry import Keeps


def host_inputs(node: ir.Node) -> set[int]:
    """Positions of the inputs that are read as Python numbers, such as shapes, axes and pads."""
    found = find_operator(node)
    return set() if found is None else {i for i in found.host if i < len(node.inputs)}


def is_view(node: ir.Node) -> bool:
    """Whether the outputs share the first input's memory, where its layout allows.

    Other operators may still return an input that they have nothing to do to, as Dropout does in eval().
    """
    if node.domain == annotations.CALL_DOMAIN:
        return bool(node.meta["is_view"])
    found = find_operator(node)
    if found is None:
        return False
    if node.op_type in ("Cast", "CastLike"):
        source = node.inputs[0]
        return source is not None and source.dtype is not None and source.dtype == node.outputs[0].dtype
    return found.view


def backward_reads(node: ir.Node, needs_gradient: Callable[[ir.Value], bool]) -> list[ir.Value]:
    """The values that autograd keeps for this node.

    An operator made of several torch calls may keep an intermediate result instead of a value of the same size.
    Masks are not values of the graph, so they are not listed.
    """
    found = find_operator(node)
    if found is None:
        return []
    inputs = [value for i, value in enumerate(node.inputs) if value is not None and i not in found.host]
    if not any(needs_gradient(value) for value in inputs):
        return []
    match found.keeps:
        case Keeps.INPUTS:
            kept = inputs
        case Keeps.OUTPUT:
            kept = [node.outputs[0]]
        case Keeps.BOTH:
            kept = [*inputs, node.outputs[0]]
        case Keeps.FACTORS:
            kept = [value for value, other in (inputs[:2], inputs[1::-1]) if needs_gradient(other)]
        case Keeps.DIVISOR:
            kept = inputs if needs_gradient(inputs[1]) else inputs[1:]
        case Keeps.INDICES:
            kept = [v for v in (*inputs, *node.outputs) if v.dtype is not None and not v.dtype.is_floating_point()]
        case _:
            kept = []
    return list(dict.fromkeys(kept))
