"""Lower RotaryEmbedding, and fuse `x * cos + concat(-second half, first half) * sin`, as exporters write it.

Before: slices and arithmetic are kernels.
"""

import functools

import numpy as np
import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import attributes_of, either_order, fusable, is_a, operand, operands, rank, sizes

Tables = dict[tuple[object, ...], ir.Value]


def fuse_rotary(editor: Editor) -> None:
    editor.apply(_match)
    editor.apply(functools.partial(_lower_operator, {}))


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    for straight, crossed in either_order(node) if is_a(node, "add") else ():
        first, second = fusable(straight, "mul"), fusable(crossed, "mul")
        if first is None or second is None:
            return None
        (x, cos), (turned, sin) = operands(first), operands(second)
        if sizes(x) == sizes(node.outputs[0]) and _is_turned(editor, turned, x):
            return KernelNode("rotary", [x, cos, sin])
    return None


def _is_turned(editor: Editor, turned: ir.Value, x: ir.Value) -> bool:
    joined, last, width = fusable(turned, "concat"), rank(x) - 1, editor.size(x, -1)
    if joined is None or len(joined.inputs) != 2 or attributes_of(joined)["axis"] != last or not width or width % 2:
        return False
    negation = fusable(operand(joined, 0), "affine")
    if negation is None or attributes_of(negation) != {"scale": -1.0, "shift": 0.0}:
        return False
    for half, span in ((operand(negation, 0), (width // 2, width)), (operand(joined, 1), (0, width // 2))):
        cut = fusable(half, "slice")
        found = attributes_of(cut) if cut and cut.inputs[0] is x else {}
        if found.get("axis") != last or slice(found["start"], found.get("stop")).indices(width)[:2] != span:
            return False
    return True


def _lower_operator(tables: Tables, editor: Editor, node: ir.Node) -> KernelNode | None:
    if not is_a(node, "RotaryEmbedding") or not editor.is_activation(x := operand(node, 0)):
        return None
    found, features = keywords(node), editor.size(x, -1)
    if features is None or not all(rank(value) for value in operands(node)):
        return None
    is_packed, interleaved = rank(x) == 3, found.get("interleaved", 0)
    width = features // found["num_heads"] if is_packed else features
    if is_packed:
        shape = [*sizes(x)[:2], (0, found["num_heads"]), (0, width)]
        x = editor.insert(node, "reshape", [x], shape, x, shape=["0", "1", found["num_heads"], width])
    turned, outer = found.get("rotary_embedding_dim") or width, sizes(x)[:3]
    factors = []
    for table in operands(node)[1:3]:
        key = (table, *node.inputs[3:], interleaved, is_packed)  # every layer shares one copy
        if key not in tables:
            tables[key] = _full_width(editor, node, table, interleaved, 2 if is_packed else 1)
        factors.append(tables[key])
    kernel = KernelNode("rotary", [x, *factors], {"interleaved": interleaved})
    if turned < width:
        front = editor.insert(node, "slice", [x], [*outer, (0, turned)], x, axis=3, start=0, stop=turned)
        front = editor.insert(node, "rotary", [front, *factors], sizes(front), x, interleaved=interleaved)
        rest = editor.insert(node, "slice", [x], [*outer, (0, width - turned)], x, axis=3, start=turned)
        kernel = KernelNode("concat", [front, rest], {"axis": 3})
    if is_packed:
        y = editor.insert(node, kernel.name, kernel.inputs, sizes(x), x, **kernel.attributes)
        kernel = KernelNode("reshape", [y], {"shape": ["0", "1", features]})
    return kernel


def _full_width(editor: Editor, node: ir.Node, table: ir.Value, interleaved: int, heads_axis: int) -> ir.Value:
    """The operator has an angle for each pair of features, and the kernel one for each feature."""
    pairs = sizes(table)[-1][1]
    for positions in operands(node)[3:]:
        table = editor.insert(node, "Gather", [table, positions], [*sizes(positions), (0, pairs)], table)
    features = np.arange(2 * pairs, dtype=np.int64)
    places = editor.new_constant(f"{table.name}/pairs", features // 2 if interleaved else features % pairs)
    wide = editor.insert(node, "Gather", [table, places], [*sizes(table)[:2], (0, 2 * pairs)], table, axis=2)
    return editor.unsqueezed(node, wide, [heads_axis])
