"""Remove the nodes that do nothing, so that they hide no pattern. Only a graph output can still need an Identity."""

import onnx_ir as ir

from comet_graph.ir.editing import Editor
from comet_graph.ir.queries import is_a, is_used, operands, optional_operand, permutation


def remove_identities(editor: Editor) -> None:
    for node in list(editor.graph):
        if node.graph is not None and _does_nothing(editor, node):
            editor.bypass(node)


def _does_nothing(editor: Editor, node: ir.Node) -> bool:
    if is_a(node, "Identity"):
        return True
    if is_a(node, "Cast", "CastLike"):
        return node.outputs[0].dtype is not None and operands(node)[0].dtype == node.outputs[0].dtype
    if is_a(node, "Sum", "Concat"):
        return len(node.inputs) == 1
    if is_a(node, "Dropout"):
        return editor.scalar(optional_operand(node, 1)) == 0 and not any(is_used(mask) for mask in node.outputs[1:])
    if is_a(node, "DropPath"):
        return node.attributes.get_float("ratio") == 0
    if is_a(node, "Pad"):
        return set(editor.ints(node.inputs[1]) or ()) == {0}
    if is_a(node, "Transpose"):
        perm = permutation(node)
        return bool(perm) and perm == sorted(perm)
    return False
