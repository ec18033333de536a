"""Lower the ONNX operators that only move, cut, pad or convert elements, so that none of them ends a region.

Before: the fusions that look for these operators have run.
"""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode, prune_upstream
from comet_graph.ir.generic.attributes import TORCH_TYPES, keywords
from comet_graph.ir.queries import is_a, is_used, nodes_of, operand, optional_operand, rank, sizes
from comet_graph.passes.lower.onnx.fuse_padding import padding_of

_TO_THE_END = 2**31 - 1  # exporters write the largest integer for an open end


def lower_layout(editor: Editor) -> None:
    for node in nodes_of(editor.graph, "Split"):
        _split_into_slices(editor, node)
    editor.apply(_lower)


def _lower(editor: Editor, node: ir.Node) -> KernelNode | None:
    return RULES[node.op_type][1](editor, node) if is_a(node, *RULES) and _keeps_rows(editor, node) else None


def _keeps_rows(editor: Editor, node: ir.Node) -> bool:
    x = operand(node, 0)
    results = [sizes(y) for y in node.outputs]
    return editor.is_activation(x) and all(y[:1] == sizes(x)[:1] and (0, 0) not in (*y, *sizes(x)) for y in results)


def _reshape(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, y = operand(node, 0), node.outputs[0]
    before, after = editor.shape(x, 1), editor.shape(y, 1)
    if before and after and math.prod(before) == math.prod(after):
        return _reshape_kernel(x, after)
    if node.op_type == "Flatten":
        return _reshape_kernel(x, [-1]) if keywords(node).get("axis", 1) % rank(x) == 1 else None
    target = editor.ints(node.inputs[1]) or [-1] * rank(y)
    copied = [size == 0 and not keywords(node).get("allowzero") for size in target]
    # Free sizes that are equal in the example needn't be in another run.
    if not copied[0] and not all(_has_steady_rows(editor, value) for value in (x, y)):
        return None
    rest = [editor.size(y, axis) or (str(axis) if copied[axis] else -1) for axis in range(1, rank(y))]
    return _reshape_kernel(x, rest) if rest.count(-1) <= 1 else None


def _has_steady_rows(editor: Editor, value: ir.Value) -> bool:
    return editor.size(value, 0) is not None or (value.shape is not None and value.shape[0] == "batch")


def _reshape_kernel(x: ir.Value, rest: Sequence[int | str]) -> KernelNode:
    return KernelNode("reshape", [x], {"shape": ["0", *rest]})


def _squeeze(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, axes = operand(node, 0), editor.ints(optional_operand(node, 1))
    if not axes:
        return _reshape(editor, node) if editor.shape(x, 1) else None
    kept = [axis for axis in range(rank(x)) if axis not in axes and axis - rank(x) not in axes]
    return _reshape_kernel(x, [str(axis) for axis in kept[1:]]) if kept[0] == 0 else None


def _unsqueeze(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, count = operand(node, 0), rank(node.outputs[0])
    added = {axis % count for axis in editor.ints(node.inputs[1]) or [0]}
    own = iter(range(1, rank(x)))
    return None if 0 in added else _reshape_kernel(x, [1 if k in added else str(next(own)) for k in range(1, count)])


def _slice(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, y = operand(node, 0), node.outputs[0]
    starts, ends = editor.ints(node.inputs[1]), editor.ints(node.inputs[2])
    if not starts or not ends:
        return None
    axes = list(range(len(starts))) if optional_operand(node, 3) is None else editor.ints(node.inputs[3])
    steps = [1] if optional_operand(node, 4) is None else editor.ints(node.inputs[4])
    if not axes or not steps or set(steps) != {1}:
        return None
    bounds = zip(axes, starts, ends, strict=True)
    cuts = [{"axis": axis % rank(x), "start": a, "stop": b if b < _TO_THE_END else None} for axis, a, b in bounds]
    cuts = [cut for cut in cuts if cut["start"] or cut["stop"] is not None]
    if not cuts or any(cut["axis"] == 0 for cut in cuts):
        return None
    for cut in cuts[:-1]:
        shape = [sizes(y if axis == cut["axis"] else x)[axis] for axis in range(rank(x))]
        x = editor.insert(node, "slice", [x], shape, y, **cut)
    return KernelNode("slice", [x], cuts[-1])


def _split_into_slices(editor: Editor, node: ir.Node) -> None:
    if not _keeps_rows(editor, node):
        return
    x, axis = operand(node, 0), keywords(node).get("axis", 0) % rank(node.outputs[0])
    lengths = [editor.size(y, axis) or 0 for y in node.outputs]
    if axis == 0 or not all(lengths):
        return
    for index, y in enumerate(node.outputs):
        if is_used(y):
            start = sum(lengths[:index])
            part = editor.insert(node, "slice", [x], sizes(y), y, axis=axis, start=start, stop=start + lengths[index])
            part.name, part.shape = y.name, y.shape
            y.replace_all_uses_with(part, replace_graph_outputs=True)
    prune_upstream(editor.graph, [node])


def _pad(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, mode = operand(node, 0), keywords(node).get("mode", "constant")
    pads, fill = padding_of(editor, node) or ([], 0.0)
    widest = [max(pads[axis :: rank(x)]) for axis in range(rank(x))] if pads else [1]
    if widest[0] or mode == "wrap":
        return None
    if mode == "constant":
        return KernelNode("pad", [x], {"padding": pads, "value": fill})
    # Torch pads these ways only in space, and reflects at most once.
    reflects_twice = mode == "reflect" and any(n >= sum(size) for n, size in zip(widest, sizes(x), strict=True))
    if widest[1] or rank(x) > 5 or not any(widest) or reflects_twice:
        return None
    return KernelNode("pad", [x], {"padding": pads, "mode": "replicate" if mode == "edge" else mode})


def _cast(editor: Editor, node: ir.Node) -> KernelNode:
    dtype = node.outputs[0].dtype
    assert dtype is not None
    return KernelNode("cast", node.inputs, {"dtype": str(TORCH_TYPES[dtype]).removeprefix("torch.")})


# ONNX operator: its kernel, and the rule
RULES: dict[str, tuple[str, Callable[[Editor, ir.Node], KernelNode | None]]] = {
    "Reshape": ("reshape", _reshape),
    "Flatten": ("reshape", _reshape),
    "Squeeze": ("reshape", _squeeze),
    "Unsqueeze": ("reshape", _unsqueeze),
    "Slice": ("slice", _slice),
    "Pad": ("pad", _pad),
    "Cast": ("cast", _cast),
}
