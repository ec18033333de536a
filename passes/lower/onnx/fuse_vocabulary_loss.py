"""Fuse a linear layer with the SoftmaxCrossEntropyLoss that alone reads it, so that the logits never exist.

Before: the layer and its bias are one kernel, and slices and casts are kernels.
"""

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import attributes_of, fusable, is_used, nodes_of, operand, optional_operand, rank, sizes


def fuse_vocabulary_loss(editor: Editor) -> None:
    for node in nodes_of(editor.graph, "SoftmaxCrossEntropyLoss"):
        if not any(map(is_used, node.outputs[1:])) and (kernel := _match(editor, node)):
            editor.become(node, kernel)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    found, labels, class_weights = keywords(node), operand(node, 1), optional_operand(node, 2)
    if labels.dtype != ir.DataType.INT64 or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    logits = _with_classes_last(editor, operand(node, 0))
    if logits is None or (class_weights is not None and editor.may_need_gradient(class_weights)):
        return None
    by_token, cuts = logits, []
    while step := fusable(logits, "slice", "cast"):  # a language model drops its last position
        cuts += [step] * (step.op_type == "slice")
        logits = operand(step, 0)
    layer = fusable(logits, "linear")
    if layer is None or any(attributes_of(cut)["axis"] == rank(logits) - 1 for cut in cuts):
        return None
    hidden, reduction = operand(layer, 0), found.get("reduction", "mean")
    # The kernel keeps its input exactly, which only pays where the logits are the larger.
    if sizes(logits)[-1] < sizes(hidden)[-1] or (reduction == "none" and sizes(labels) != sizes(by_token)[:-1]):
        return None
    for cut in reversed(cuts):
        shape = [*sizes(cut.outputs[0])[:-1], sizes(hidden)[-1]]
        hidden = editor.insert(node, "slice", [hidden], shape, hidden, **attributes_of(cut))
    attributes = attributes_of(layer) | {"ignore_index": found.get("ignore_index", -100), "reduction": reduction}
    inputs = [hidden, layer.inputs[1], optional_operand(layer, 2), labels, class_weights]
    return KernelNode("linear_cross_entropy", inputs, attributes)


def _with_classes_last(editor: Editor, scores: ir.Value) -> ir.Value | None:
    """The loss takes the classes on axis 1, so exporters either flatten the tokens or move the classes."""
    if rank(scores) > 2:
        moved = fusable(scores, "transpose")
        last = rank(scores) - 1
        return operand(moved, 0) if moved and attributes_of(moved)["perm"] == [0, last, *range(1, last)] else None
    classes = editor.size(scores, -1) if rank(scores) == 2 else None
    while (step := fusable(scores, "Reshape", "Flatten", "reshape", "cast")) and rank(operand(step, 0)):
        if editor.size(operand(step, 0), -1) != classes:
            break
        scores = operand(step, 0)
    return scores if classes else None
