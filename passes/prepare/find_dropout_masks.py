"""Recognise stochastic depth and channel dropout, which exporters spell out with random numbers.

Left as they are, they would stay random in eval(), and a batch would share one exported sample's mask.
"""

import numpy as np
import onnx_ir as ir

from comet_graph.ir.builder import define_drop_path
from comet_graph.ir.editing import Before, replace
from comet_graph.ir.queries import made_by, nodes_of, operand
from comet_graph.passes.prepare.tracing import Trace

_UNIFORM = ("RandomUniform", "RandomUniformLike")


def find_dropout_masks(model: ir.Model, trace: Trace) -> None:
    for node in nodes_of(model.graph, "Mul"):
        for side in (0, 1):
            if _rewrite(model, node, operand(node, side), operand(node, 1 - side), trace):
                break


def _rewrite(model: ir.Model, node: ir.Node, x: ir.Value, mask: ir.Value, trace: Trace) -> bool:
    bits, mask_divisor = _divided(mask, trace)
    keep = _keep_probability(bits, trace)
    whole, part, result = trace.get(x), trace.get(mask), trace.get(node.outputs[0])
    if keep is None or whole is None or part is None or result is None or result.shape != whole.shape:
        return False
    undivided, x_divisor = _divided(x, trace)
    rescale = mask_divisor is not None
    if rescale and not np.isclose(mask_divisor or 0, keep, rtol=2e-3):
        return False
    if not rescale and x_divisor is not None and np.isclose(x_divisor, keep, rtol=2e-3):
        x, rescale = undivided, True
    ratio = round(1 - keep, 7)
    sizes = (1,) * (whole.dim() - part.dim()) + tuple(part.shape)
    new = Before(node)
    if sizes == (*whole.shape[:1], *[1] * (whole.dim() - 1)):
        define_drop_path(model)
        y = new.op("DropPath", x, domain="comet", ratio=float(ratio), rescale=int(rescale))
    elif not rescale:
        return False
    elif sizes == tuple(whole.shape):
        y = new.op("Dropout", x, new.constant(ratio, np.float32))
    else:
        own = np.array([a == b for a, b in zip(sizes, whole.shape, strict=True)])
        shape = new.op("Where", new.constant(own, bool), new.op("Shape", x), new.constant(1))
        assert x.dtype is not None
        ones = new.op("Expand", new.constant(1, x.dtype.numpy()), shape)
        y = new.op("Mul", x, new.op("Dropout", ones, new.constant(ratio, np.float32)))
    replace(node.outputs[0], y)
    trace[y], y.type = result, x.type  # the next mask may apply to y
    return True


def _number(value: ir.Value | None, trace: Trace) -> float | None:
    known = None if value is None else trace.get(value)
    return None if known is None or known.is_meta or known.numel() != 1 else float(known)


def _uncast(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Cast", "Identity"):
        value = operand(node, 0)
    return value


def _divided(value: ir.Value, trace: Trace) -> tuple[ir.Value, float | None]:
    """`value` as (numerator, constant divisor)."""
    if node := made_by(_uncast(value), "Div", "Mul"):
        number = _number(node.inputs[1], trace)
        if number:
            return operand(node, 0), number if node.op_type == "Div" else 1 / number
    return value, None


def _is_unit_uniform(value: ir.Value) -> bool:
    node = made_by(_uncast(value), *_UNIFORM)
    return node is not None and (node.attributes.get_float("low", 0), node.attributes.get_float("high", 1)) == (0, 1)


def _keep_probability(bits: ir.Value, trace: Trace) -> float | None:
    """The chance of a one, if `bits` is `rand < keep`, `rand >= 1 - keep` or `floor(rand + keep)`."""
    bits, keep = _uncast(bits), None
    if node := made_by(bits, "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        threshold = _number(node.inputs[1], trace)
        if threshold is not None and _is_unit_uniform(operand(node, 0)):
            keep = threshold if node.op_type.startswith("Less") else 1 - threshold
    elif (node := made_by(bits, "Floor")) and (total := made_by(node.inputs[0], "Add")):
        for side in (0, 1):
            if _is_unit_uniform(operand(total, side)):
                keep = _number(total.inputs[1 - side], trace)
    return keep if keep is not None and 0 < keep <= 1 else None
