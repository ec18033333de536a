"""Fuse LayerNorm as Keras runs it: a BatchNormalization of [1, rows, width, 1] whose statistics the graph computes.

The kernel has no scale or bias yet: fuse_affine adds them.
"""

import math

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import fusable, is_a, operands, optional_operand, rank, sizes

_ALL_BUT_ROWS = [0, 2, 3]


def fuse_keras_norm(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    norm = fusable(operands(node)[0], "BatchNormalization") if is_a(node, "Reshape") else None
    if norm is None:
        return None
    rows, scale, bias, mean, variance = operands(norm)
    flattening = fusable(rows, "Reshape", users=3)
    if flattening is None or rank(rows) != 4 or editor.fill(scale) != 1 or editor.fill(bias) != 0:
        return None
    x, width = operands(flattening)[0], editor.size(rows, 2)
    if width is None or (editor.size(rows, 0), editor.size(rows, 3)) != (1, 1) or sizes(x) != sizes(node.outputs[0]):
        return None
    dims = next((n for n in range(1, rank(x)) if math.prod(editor.shape(x, -n) or [0]) == width), None)
    if dims is None or not _are_statistics(editor, rows, mean, variance, width):
        return None
    return KernelNode("layer_norm", [x], {"dims": dims, "eps": keywords(norm).get("epsilon", 1e-5)})


def _are_statistics(editor: Editor, rows: ir.Value, mean: ir.Value, variance: ir.Value, width: int) -> bool:
    squeeze, division = fusable(mean, "Squeeze"), fusable(variance, "Div")
    if squeeze is None or division is None or editor.scalar(division.inputs[1]) != width:
        return False
    kept_mean = operands(squeeze)[0]
    average, total = fusable(kept_mean, "ReduceMean", users=2), fusable(operands(division)[0], "ReduceSumSquare")
    deviation = fusable(operands(total)[0], "Sub") if total else None
    if average is None or total is None or deviation is None:
        return False
    axes = [keywords(node).get("axes") or editor.ints(optional_operand(node, 1)) for node in (average, total)]
    is_wired = average.inputs[0] is rows and operands(deviation) == [rows, kept_mean]
    return is_wired and rank(kept_mean) == 4 and axes == [_ALL_BUT_ROWS] * 2
