"""Fold a constant Pad into the convolution or pooling kernel that follows, which saves a copy of its input."""

import math

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import attributes_of, fusable, is_a, made_by, operands, optional_operand, rank


def fuse_padding(editor: Editor) -> None:
    editor.apply(_match)


def constant_padding(editor: Editor, value: ir.Value) -> tuple[ir.Value, list[int], float] | None:
    """The input, the pads of every axis and the fill value of a Pad that only one node reads."""
    node = fusable(value, "Pad")
    padding = padding_of(editor, node) if node and keywords(node).get("mode", "constant") == "constant" else None
    return (operands(node)[0], *padding) if node and padding else None


def padding_of(editor: Editor, node: ir.Node) -> tuple[list[int], float] | None:
    """The pads of every axis and the fill value of a Pad, if they are constant and crop nothing."""
    count, amounts = rank(node.outputs[0]), editor.ints(node.inputs[1])
    fill = 0.0 if optional_operand(node, 2) is None else editor.scalar(node.inputs[2])
    axes = list(range(count)) if optional_operand(node, 3) is None else editor.ints(node.inputs[3])
    if not amounts or not axes or fill is None or min(amounts) < 0:
        return None
    pads = [0] * (2 * count)
    for i, axis in enumerate(axes):
        pads[axis % count], pads[count + axis % count] = amounts[i], amounts[len(axes) + i]
    return pads, fill


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    padding = constant_padding(editor, operands(node)[0]) if is_a(node, "conv", "max_pool", "avg_pool") else None
    if padding is None:
        return None
    (x, pads, fill), found = padding, attributes_of(node)
    begins, ends = pads[: rank(x)], pads[rank(x) :]
    if any(begins[:2] + ends[:2]) or found.get("ceil_mode"):
        return None
    total = [a + b for a, b in zip(begins[2:] + ends[2:], found["padding"], strict=True)]
    changes: dict = {"padding": total}
    if node.op_type == "conv":
        fits = fill == 0
    elif node.op_type == "max_pool":
        # After a ReLU, a zero never beats the real elements, provided that every window has one.
        has_element = max(found["dilation"]) == 1 and all(
            p < k for p, k in zip(total, found["kernel"] * 2, strict=True)
        )
        fits = fill == -math.inf or (fill == 0 and has_element and made_by(x, "relu") is not None)
    else:
        half = total[: len(total) // 2]
        is_direct = total == half * 2 and all(2 * p <= k for p, k in zip(half, found["kernel"], strict=True))
        fits = fill == 0 and is_direct and rank(x) < 5 and (found["count_include_pad"] or not any(found["padding"]))
        changes["count_include_pad"] = 1
    return KernelNode(node.op_type, [x, *node.inputs[1:]], found | changes) if fits else None
