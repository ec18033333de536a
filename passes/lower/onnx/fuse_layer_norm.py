"""Fuse LayerNorm and RMSNorm that are written as means, squares and roots over the last dimensions.

The kernel has no scale or bias yet: fuse_affine adds them.
"""

import dataclasses

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.queries import either_order, fusable, is_a, made_by, operands, rank, sizes
from comet_graph.passes.lower.onnx.algebra import equals, expand_node, variables
from comet_graph.passes.lower.onnx.rules import mean_axes

_MEANS = ("ReduceMean", "GlobalAveragePool")


@dataclasses.dataclass
class _Spread:
    """sqrt(mean(deviation²) + eps), over the last `dims` dimensions."""

    deviation: ir.Value
    dims: int
    eps: float


def fuse_layer_norm(editor: Editor) -> None:
    editor.apply(_match_tensorflow)
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    """deviation / spread, or deviation * (1 / spread)."""
    if is_a(node, "Div"):
        candidates = [(operands(node)[0], _spread(editor, operands(node)[1]))]
    elif is_a(node, "Mul"):
        candidates = [(a, _inverse_spread(editor, b)) for a, b in either_order(node)]
    else:
        return None
    for deviation, spread in candidates:
        if spread is None or sizes(deviation) != sizes(node.outputs[0]):
            continue
        attributes = {"dims": spread.dims, "eps": spread.eps}
        # Some exporters subtract the mean twice, once for each use.
        copies = {deviation, spread.deviation}
        sources = {_centred(editor, value, spread.dims, 3 - len(copies), len(copies)) for value in copies}
        if len(sources) == 1 and None not in sources:
            return KernelNode("layer_norm", list(sources), attributes)
        if len(copies) == 1:
            return KernelNode("rms_norm", [deviation], attributes)
    return None


def _match_tensorflow(editor: Editor, node: ir.Node) -> KernelNode | None:
    """x * factor + (bias - mean * factor), where factor = scale / spread."""
    if not is_a(node, "Add"):
        return None
    for term, _ in either_order(node):
        product = fusable(term, "Mul")
        for x, factor in either_order(product) if product else ():
            scaling = fusable(factor, "Mul", users=2)
            for inverse, scale in either_order(scaling) if scaling else ():
                spread = _inverse_spread(editor, inverse)
                if spread and _centred(editor, spread.deviation, spread.dims, 1, 2) is x:
                    return _with_bias(editor, node, spread, factor, scale)
    return None


def _with_bias(editor: Editor, node: ir.Node, spread: _Spread, factor: ir.Value, scale: ir.Value) -> KernelNode | None:
    subtraction = made_by(spread.deviation, "Sub")
    assert subtraction is not None
    x, mean = operands(subtraction)
    total = expand_node(editor, node, depth=3)
    rest = [value for value in variables(total) if value not in (x, mean, factor)]
    if len(rest) != 1 or not equals(total, ((x, factor), 1), ((mean, factor), -1), ((rest[0],), 1)):
        return None
    shape = editor.shape(x, rank(x) - spread.dims)
    if shape is None or not all(editor.fits_last(value, shape, rank(x)) for value in (scale, rest[0])):
        return None
    affine = [editor.reshaped(node, value, shape) for value in (scale, rest[0])]
    return KernelNode("layer_norm", [x, *affine], {"dims": spread.dims, "eps": spread.eps})


def _inverse_spread(editor: Editor, value: ir.Value) -> _Spread | None:
    node = fusable(value, "Reciprocal", "Div", "Pow")
    if node is None:
        return None
    if node.op_type == "Pow":
        return _under_root(editor, operands(node)[0]) if editor.scalar(node.inputs[1]) == -0.5 else None
    if node.op_type == "Div" and editor.scalar(node.inputs[0]) != 1:
        return None
    return _spread(editor, operands(node)[-1])


def _spread(editor: Editor, value: ir.Value) -> _Spread | None:
    node = fusable(value, "Sqrt", "Pow")
    if node is None or (node.op_type == "Pow" and editor.scalar(node.inputs[1]) != 0.5):
        return None
    return _under_root(editor, operands(node)[0])


def _under_root(editor: Editor, value: ir.Value) -> _Spread | None:
    addition = fusable(value, "Add")
    for variance, small in either_order(addition) if addition else ():
        mean, eps = fusable(variance, *_MEANS), editor.scalar(small)
        square = fusable(operands(mean)[0], "Pow", "Mul") if mean else None
        if mean is None or square is None or eps is None or eps < 0:
            continue
        a, b = operands(square)
        dims = _last_dimensions(editor, mean)
        if dims and (a is b if square.op_type == "Mul" else editor.scalar(b) == 2):
            return _Spread(a, dims, eps)
    return None


def _centred(editor: Editor, deviation: ir.Value, dims: int, users: int, mean_users: int) -> ir.Value | None:
    """The x of x - mean(x)."""
    subtraction = fusable(deviation, "Sub", users=users)
    if subtraction is None:
        return None
    x, average = operands(subtraction)
    mean = fusable(average, *_MEANS, users=mean_users)
    return x if mean and mean.inputs[0] is x and _last_dimensions(editor, mean) == dims else None


def _last_dimensions(editor: Editor, mean: ir.Node) -> int:
    """How many dimensions a mean covers, or 0 unless they are the last ones and leave rows."""
    axes, keepdims = mean_axes(editor, mean) or ([0], 0)
    return len(axes) if keepdims and axes[0] > 0 and axes[0] + len(axes) == rank(operands(mean)[0]) else 0
