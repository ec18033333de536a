"""Undo the Reshapes that merge the batch with tokens or heads for a few nodes, since a region can't pass those."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from comet_graph.ir.editing import Editor, prune_upstream
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.plan import is_kernel, kernel_of
from comet_graph.ir.queries import (
    attributes_of,
    fusable,
    is_a,
    nodes_of,
    operand,
    operands,
    permutation,
    rank,
    sizes,
)
from comet_graph.runtime.kernels.base import Pointwise


def keep_rows_in_transposes(editor: Editor) -> None:
    """PyTorch's exporter transposes attention's keys with all their outer axes merged."""
    for node in nodes_of(editor.graph, "Reshape"):
        y, flip = node.outputs[0], fusable(operand(node, 0), "Transpose")
        merge = flip and fusable(operand(flip, 0), "Reshape")
        if not flip or not merge or permutation(flip) != [0, 2, 1] or rank(y) != 4 or _copies_a_size(editor, node):
            continue
        x, swap = operand(merge, 0), [0, 1, 3, 2]
        wanted = tuple(sizes(y)[axis] for axis in swap)
        if not sizes(x)[-2:] == sizes(merge.outputs[0])[1:] == wanted[2:]:
            continue
        if sizes(x) != wanted:
            order, target = editor.new_constant(f"{y.name}/order", np.array(swap, np.int64)), operand(node, 1)
            x = editor.insert(
                node, "Reshape", [x, editor.insert(node, "Gather", [target, order], [(0, 4)], target)], wanted, y
            )
        editor.redefine(node, "Transpose", [x], {"perm": swap})


def keep_rows_in_layers(editor: Editor) -> None:
    """GPT-2 and others flatten their tokens for kernels that work on the last axis at any rank."""
    order = {node: position for position, node in enumerate(editor.graph)}
    for merge in nodes_of(editor.graph, "Reshape", "Flatten"):
        if merge.graph is None or not editor.is_activation(x := operand(merge, 0)):
            continue
        flat = merge.outputs[0]
        width = editor.size(flat, -1) if rank(flat) == 2 else None
        outer = [axis for axis in range(2, rank(x)) if math.prod(editor.shape(x, axis) or [0]) == width]
        if outer and (kernels := _kernels_after(editor, flat, order)):
            _widen(editor, flat, _with_one_last_axis(editor, merge, x, outer[-1]), kernels)


def _with_one_last_axis(editor: Editor, before: ir.Node, x: ir.Value, axis: int) -> ir.Value:
    if axis == rank(x) - 1:
        return x
    width = math.prod(size for _, size in sizes(x)[axis:])
    y = editor.insert(before, "reshape", [x], [*sizes(x)[:axis], (0, width)], x, shape=[*map(str, range(axis)), width])
    y.shape = x.shape and ir.Shape([*x.shape[:axis], width])
    return y


def _kernels_after(editor: Editor, flat: ir.Value, order: Mapping[ir.Node, int]) -> list[ir.Node]:
    """In order, if every path through them ends in a Reshape, to which its input's shape makes no difference."""
    values, kernels, waiting = {flat}, [], set(flat.consumers())
    while waiting:
        waiting.remove(node := min(waiting, key=lambda reader: order.get(reader, -1)))
        if is_a(node, "Reshape") and not _copies_a_size(editor, node):
            continue
        others = [x for x in operands(node) if x not in values]
        if not _works_on_last_axis(node) or node.inputs[0] not in values or node.outputs[0].is_graph_output():
            return []
        if (node.op_type != "linear" and any(rank(x) > 1 for x in others)) or values & set(_weights(node)):
            return []
        kernels.append(node)
        values.add(node.outputs[0])
        waiting.update(node.outputs[0].consumers())
    return [] if flat.is_graph_output() else kernels


def _weights(node: ir.Node) -> Sequence[ir.Value | None]:
    return [x for position, x in enumerate(node.inputs) if position in kernel_of(node).weights]


def _works_on_last_axis(node: ir.Node) -> bool:
    if is_a(node, "linear", "layer_norm", "rms_norm", "dropout"):
        return True
    kernel = kernel_of(node) if is_kernel(node) and not is_a(node, "drop_path", "prelu") else None
    return isinstance(kernel, Pointwise) and not kernel.coupled(2)


def _widen(editor: Editor, flat: ir.Value, x: ir.Value, kernels: Sequence[ir.Node]) -> None:
    wide = {flat: x}
    for node in kernels:
        y, inputs = node.outputs[0], [wide.get(value, value) if value else None for value in node.inputs]
        wide[y] = editor.insert(node, node.op_type, inputs, [*sizes(x)[:-1], sizes(y)[-1]], y, **attributes_of(node))
        wide[y].shape = ir.Shape([*x.shape[:-1], y.shape[-1]]) if x.shape and y.shape else None
    for narrow, value in wide.items():
        for reader in narrow.consumers():
            if is_a(reader, "Reshape"):
                reader.replace_input_with(0, value)
    prune_upstream(editor.graph, kernels)


def _copies_a_size(editor: Editor, reshape: ir.Node) -> bool:
    """Whether a 0 in its target may stand for a size of its input."""
    return not keywords(reshape).get("allowzero") and editor.may_hold(operand(reshape, 1), 0)
