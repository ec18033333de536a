"""Replace sequences by plain tensors where the exporter only used them to carry a Python list."""

import numpy as np
import onnx_ir as ir

from comet_graph.ir.editing import Before, prune, replace
from comet_graph.ir.queries import array_of, made_by, nodes_of, operand, optional_operand


def resolve_sequences(graph: ir.Graph) -> None:
    readers = nodes_of(graph, "SequenceAt", "ConcatFromSequence")
    for node in readers:
        if (result := _read(node)) is not None:
            replace(node.outputs[0], result)
    if readers:
        prune(graph)


def _read(node: ir.Node) -> ir.Value | None:
    items, new = _items(operand(node, 0)), Before(node)
    if node.op_type == "ConcatFromSequence":
        if not items:
            return None
        axis = node.attributes.get_int("axis", 0)
        if node.attributes.get_int("new_axis", 0):
            items = [new.op("Unsqueeze", item, new.constant([axis])) for item in items]
        return new.op("Concat", *items, axis=axis)
    position = array_of(node.inputs[1])
    if position is None:
        return None
    index = int(position.item())
    if items:
        return items[index]
    split = made_by(node.inputs[0], "SplitToSequence")
    return None if split is None else _piece(split, index, new)


def _items(sequence: ir.Value) -> list[ir.Value] | None:
    """The tensors in a sequence that was built up in the graph."""
    appended = []
    while (node := made_by(sequence, "SequenceInsert")) and optional_operand(node, 2) is None:
        appended.append(operand(node, 1))
        sequence = operand(node, 0)
    start = made_by(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if start is None else [*(v for v in start.inputs if v is not None), *reversed(appended)]


def _piece(split: ir.Node, index: int, new: Before) -> ir.Value | None:
    x, axis, lengths = operand(split, 0), split.attributes.get_int("axis", 0), optional_operand(split, 1)
    if lengths is None:
        keep = split.attributes.get_int("keepdims", 1)
        return new.op("Gather", x, new.constant([index] if keep else index), axis=axis)
    sizes = array_of(lengths)
    if sizes is None or (sizes.ndim == 0 and index < 0):
        return None
    size = sizes[index] if sizes.ndim else sizes
    end = np.cumsum(sizes)[index] if sizes.ndim else (index + 1) * sizes
    return new.op("Slice", x, new.constant([end - size]), new.constant([end]), new.constant([axis]))
