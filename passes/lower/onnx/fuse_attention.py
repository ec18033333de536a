"""Fuse softmax(scale * q @ kᵀ + mask) @ v, and lower the Attention operator.

The kernel keeps q, k and v for backward, and no matrix of scores. A mask that needs a gradient, such as a learnt
position bias, leaves the pattern as it is.
"""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import either_order, fusable, is_a, made_by, operands, optional_operand, rank, sizes
from comet_graph.passes.lower.onnx.algebra import unscaled

_MASKED = -1e30  # a fill value that no score survives being added to


@dataclasses.dataclass
class _Scores:
    q: ir.Value
    k_transposed: ir.Value
    scale: float
    mask: ir.Value | None = None
    masking: ir.Node | None = None  # a Where that fills the masked scores


def fuse_attention(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    if is_a(node, "Attention"):
        return _lower_operator(editor, node)
    if not is_a(node, "MatMul"):
        return None
    weights, v = operands(node)
    weights, dropout = _before_dropout(editor, weights)
    softmax = _softmax(editor, weights)
    if softmax is None or rank(v) not in (3, 4) or keywords(softmax).get("axis", -1) not in (-1, rank(v) - 1):
        return None
    scores = _scores(editor, operands(softmax)[0])
    if scores is None or not editor.is_activation(scores.q) or sizes(weights)[:-1] != sizes(scores.q)[:-1]:
        return None
    if any(sizes(value)[:-2] != sizes(v)[:-2] for value in (scores.q, scores.k_transposed)):
        return None
    k = editor.transposed(node, scores.k_transposed, [*range(rank(v) - 2), rank(v) - 1, rank(v) - 2])
    causal = scores.masking is not None and _is_causal(editor, scores.masking)
    mask = _additive(editor, node, scores.masking) if scores.masking and not causal else scores.mask
    attributes = {"scale": scores.scale, "causal": int(causal), "dropout": dropout}
    if rank(v) == 4:
        k, v = _unrepeated(editor, k, v)
        return KernelNode("attention", [scores.q, k, v, mask and _with_rank_four(editor, node, mask)], attributes)
    _with_one_head(editor, node, [scores.q, k, v] + ([mask] if mask else []), attributes)
    return None


def _unrepeated(editor: Editor, k: ir.Value, v: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Grouped-query attention copies each key and value head for its group of queries. The kernel shares them."""
    sources = []
    for value in (k, v):
        merged = made_by(value, "Reshape")
        copied = merged and made_by(merged.inputs[0], "Expand")
        opened = copied and made_by(copied.inputs[0], "Unsqueeze")
        if not copied or not opened or rank(source := operands(opened)[0]) != 4 or not editor.size(source, 1):
            return k, v
        (rows, heads, *rest), groups = sizes(source), sizes(copied.outputs[0])
        if editor.ints(opened.inputs[1]) not in ([2], [-3]) or (*groups[:2], *groups[3:]) != sizes(source):
            return k, v
        if sizes(value) != (rows, (0, heads[1] * groups[2][1]), *rest):
            return k, v
        sources.append(source)
    return (sources[0], sources[1]) if sizes(sources[0])[1] == sizes(sources[1])[1] else (k, v)


def _is_causal(editor: Editor, where: ir.Node) -> bool:
    """Whether it keeps the scores at `arange(keys) <= arange(queries)[:, None]`, and gives the rest no chance."""
    test = made_by(where.inputs[0], "LessOrEqual")
    column = test and made_by(test.inputs[1], "Unsqueeze")
    if not test or not column or editor.ints(column.inputs[1]) not in ([1], [-1]) or not editor.scalar(where.inputs[2]):
        return False
    ranges = [made_by(value, "Range") for value in (column.inputs[0], test.inputs[0])]
    counts_up = all(node and [editor.scalar(node.inputs[k]) for k in (0, 2)] == [0, 1] for node in ranges)
    return counts_up and sizes(test.outputs[0]) == sizes(where.outputs[0])[-2:]


def _before_dropout(editor: Editor, weights: ir.Value) -> tuple[ir.Value, float]:
    node = fusable(weights, "Dropout")
    ratio = editor.scalar(optional_operand(node, 1)) if node and optional_operand(node, 2) is None else None
    return (operands(node)[0], ratio) if node and ratio is not None and 0 <= ratio < 1 else (weights, 0.0)


def _softmax(editor: Editor, weights: ir.Value) -> ir.Node | None:
    """PyTorch follows a masked softmax with Where(IsNaN(p), 0, p). The kernel gives such rows zeros as well."""
    guard = fusable(weights, "Where")
    if guard is None:
        return fusable(weights, "Softmax")
    condition, zero, weights = operands(guard)
    test = fusable(condition, "IsNaN")
    is_guard = test and test.inputs[0] is weights and editor.scalar(zero) == 0
    return fusable(weights, "Softmax", users=2) if is_guard else None


def _scores(editor: Editor, value: ir.Value) -> _Scores | None:
    node = fusable(value, "Add", "Where")
    if node is None:
        return _product(editor, value)
    if node.op_type == "Add":
        for term, mask in either_order(node):
            scores = _product(editor, term) if sizes(term) == sizes(value) else None
            if scores and not editor.may_need_gradient(mask):
                return dataclasses.replace(scores, mask=mask)
        return None
    _, a, b = operands(node)
    for term, filler in ((a, b), (b, a)):
        fill = editor.scalar(filler)
        scores = _product(editor, term) if sizes(term) == sizes(value) else None
        if scores and fill is not None and fill <= _MASKED:
            return dataclasses.replace(scores, masking=node)
    return None


def _product(editor: Editor, value: ir.Value) -> _Scores | None:
    product, scale = unscaled(editor, value)
    node = fusable(product, "MatMul")
    if node is None:
        return None
    (q, q_scale), (k_transposed, k_scale) = (unscaled(editor, factor) for factor in operands(node))
    scale *= q_scale * k_scale
    return _Scores(q, k_transposed, scale) if 0 < scale < math.inf else None


def _additive(editor: Editor, before: ir.Node, where: ir.Node) -> ir.Value:
    condition, *branches = operands(where)
    fills = [editor.scalar(branch) or 0.0 for branch in branches]
    return _select(editor, before, condition, fills, where.outputs[0])


def _select(editor: Editor, before: ir.Node, condition: ir.Value, fills: list[float], like: ir.Value) -> ir.Value:
    assert like.dtype is not None
    constants = [editor.new_constant(f"{like.name}/fill", np.array(fill, like.dtype.numpy())) for fill in fills]
    return editor.insert(before, "Where", [condition, *constants], sizes(condition), like)


def _with_rank_four(editor: Editor, before: ir.Node, mask: ir.Value) -> ir.Value:
    return mask if rank(mask) == 4 else editor.unsqueezed(before, mask, list(range(4 - rank(mask))))


def _with_one_head(editor: Editor, node: ir.Node, inputs: list[ir.Value], attributes: dict) -> None:
    """Attention on [rows, length, width], where the heads are part of the rows."""
    inputs = [editor.unsqueezed(node, x, [1]) if rank(x) == 3 else _with_rank_four(editor, node, x) for x in inputs]
    rows, *rest = sizes(node.outputs[0])
    y = editor.insert(node, "attention", inputs, [rows, (0, 1), *rest], node.outputs[0], **attributes)
    editor.redefine(node, "Squeeze", [y, editor.new_constant(f"{y.name}/axes", np.array([1], np.int64))], {})


def _lower_operator(editor: Editor, node: ir.Node) -> KernelNode | None:
    found, (q, k, v), mask = keywords(node), operands(node)[:3], optional_operand(node, 3)
    is_plain = not found.get("softcap") and all(found.get(f"{side}_window_size", -1) < 0 for side in ("left", "right"))
    if not is_plain or any(node.inputs[4:]) or not editor.is_activation(q) or not editor.size(v, -1):
        return None
    if any(sizes(x)[:1] != sizes(q)[:1] or rank(x) != rank(q) or x.dtype != q.dtype for x in (k, v)):
        return None
    is_packed, causal = rank(q) == 3, found.get("is_causal", 0)
    width = (editor.size(q, -1) or 0) // (found["q_num_heads"] if is_packed else 1)
    scale = found.get("scale", width**-0.5 if width else 0)
    if scale <= 0 or (is_packed and not width):
        return None
    if mask is not None:
        is_usable = mask.dtype in (q.dtype, ir.DataType.BOOL) and sizes(mask)[-1:] == sizes(k)[-2:-1]
        if causal or not is_usable or editor.may_need_gradient(mask):
            return None
        if mask.dtype == ir.DataType.BOOL:
            mask = _select(editor, node, mask, [0, -math.inf], q)
        mask = _with_rank_four(editor, node, mask)
    attributes = {"scale": scale, "causal": causal, "dropout": 0.0}
    if not is_packed:
        return KernelNode("attention", [q, *_unrepeated(editor, k, v), mask], attributes)
    counts = [found["q_num_heads"], found["kv_num_heads"], found["kv_num_heads"]]
    q, k, v = (_as_heads(editor, node, x, count) for x, count in zip((q, k, v), counts, strict=True))
    y = editor.insert(node, "attention", [q, k, v] + [mask] * bool(mask), [*sizes(q)[:3], sizes(v)[3]], q, **attributes)
    joined = editor.transposed(node, y, [0, 2, 1, 3])
    return KernelNode("reshape", [joined], {"shape": ["0", "1", -1]})


def _as_heads(editor: Editor, before: ir.Node, x: ir.Value, count: int) -> ir.Value:
    rows, length, (_, features) = sizes(x)
    split = editor.insert(
        before, "reshape", [x], [rows, length, (0, count), (0, features // count)], x, shape=["0", "1", count, -1]
    )
    return editor.transposed(before, split, [0, 2, 1, 3])
