"""Fuse GroupNorm as PyTorch exports it: an InstanceNormalization of [batch, groups, -1] between two Reshapes.

The kernel has no scale or bias yet: fuse_affine adds them.
"""

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import fusable, is_a, operands, rank, sizes


def fuse_group_norm(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    norm = fusable(operands(node)[0], "InstanceNormalization") if is_a(node, "Reshape") else None
    if norm is None:
        return None
    grouped, scale, bias = operands(norm)
    grouping = fusable(grouped, "Reshape")
    if grouping is None or editor.fill(scale) != 1 or editor.fill(bias) != 0:
        return None
    x, groups = operands(grouping)[0], sizes(scale)[0][1]
    if rank(x) < 2 or sizes(x) != sizes(node.outputs[0]) or sizes(x)[:1] != sizes(grouped)[:1]:
        return None
    if any(size % groups for size in sizes(x)[1]):
        return None
    return KernelNode("group_norm", [x], {"groups": groups, "eps": keywords(norm).get("epsilon", 1e-5)})
