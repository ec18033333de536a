"""Fold a following bias into a linear, convolution or normalisation kernel, and a following scale into the last."""

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.queries import attributes_of, fusable, is_a, operands, optional_operand, rank, sizes

_TAKE_SCALE = ("layer_norm", "rms_norm", "group_norm")
_TAKE_BIAS = ("layer_norm", "group_norm", "linear", "conv", "conv_transpose")


def fuse_affine(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    if not is_a(node, "mul", "add"):
        return None
    y, term = operands(node)
    is_scale = node.op_type == "mul"
    layer = fusable(y, *(_TAKE_SCALE if is_scale else _TAKE_BIAS))
    if layer is None or len(operands(layer)) > (1 if is_scale else 2) or optional_operand(layer, 2) is not None:
        return None
    if editor.depends_on_data(term) or sizes(y) != sizes(node.outputs[0]):
        return None
    found = attributes_of(layer)
    if layer.op_type in ("linear", "layer_norm", "rms_norm"):
        shape = spread = [size for _, size in sizes(y)[-found.get("dims", 1) :]]
    else:
        shape = [sizes(y)[1][1]]
        spread = shape + [1] * (rank(y) - 2)
    if not editor.fits_last(term, spread, rank(y)):
        return None
    term = editor.reshaped(node, term, shape)
    x = layer.inputs[0]
    return KernelNode(layer.op_type, [x, term] if is_scale else [x, optional_operand(layer, 1), term], found)
