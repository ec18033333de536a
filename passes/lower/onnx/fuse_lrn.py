"""Fuse local response normalisation as PyTorch exports it: x / (k + alpha * pool(pad(x²))) ** beta."""

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import fusable, is_a, made_by, operands, rank, sizes
from comet_graph.passes.lower.onnx.algebra import expand, variables
from comet_graph.passes.lower.onnx.fuse_padding import constant_padding

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


def fuse_lrn(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    power = fusable(operands(node)[1], "Pow") if is_a(node, "Div") else None
    if power is None:
        return None
    x, beta = operands(node)[0], editor.scalar(power.inputs[1])
    base = expand(editor, operands(power)[0])
    if beta is None or len(base) != 2 or () not in base or len(max(base, key=len)) != 1:
        return None
    (average,) = variables(base)
    size = _channel_window(editor, average, x) if rank(x) >= 3 and sizes(average) == sizes(x) else None
    if size is None or sizes(node.outputs[0]) != sizes(x):
        return None
    return KernelNode("lrn", [x], {"size": size, "alpha": base[(average,)], "beta": beta, "k": base[()]})


def _channel_window(editor: Editor, average: ir.Value, x: ir.Value) -> int | None:
    """The size of the window, if `average` is the mean of x² over neighbouring channels."""
    pool = fusable(_before_reshapes(average), "AveragePool")
    padding = constant_padding(editor, operands(pool)[0]) if pool else None
    if pool is None or padding is None:
        return None
    found, (squares, pads, fill) = keywords(pool), padding
    size, *others = found["kernel_shape"]
    if max(others + found.get("strides", []) + found.get("dilations", []), default=1) != 1:
        return None
    if any(found.get("pads", [])) or found.get("auto_pad", "").startswith("SAME") or size % 2 == 0:
        return None
    if fill != 0 or pads != [0, 0, size // 2, *[0] * len(others)] * 2:
        return None
    if sizes(squares)[:3] != (sizes(x)[0], (0, 1), sizes(x)[1]):
        return None
    square = made_by(_before_reshapes(squares), "Mul")
    is_swallowed = square and _only_feeds_pattern(square.outputs[0])
    return size if square and is_swallowed and operands(square) == [x, x] else None


def _before_reshapes(value: ir.Value) -> ir.Value:
    while (node := made_by(value, *_RESHAPES)) and _only_feeds_pattern(value):
        value = operands(node)[0]
    return value


def _only_feeds_pattern(value: ir.Value) -> bool:
    return not value.is_graph_output() and len(value.consumers()) == 1
