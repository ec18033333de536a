"""Questions about a graph's nodes and values that need no analysis. `facts` has those that do."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations

# Operators that only move their first input's elements about.
LAYOUT = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
RANDOM = frozenset(
    {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial"}
)
_KNOWN_DOMAINS = ("", annotations.KERNEL_DOMAIN, annotations.DROP_PATH[0])
_READ_NO_ELEMENTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "RandomUniformLike": 0, "RandomNormalLike": 0, "CastLike": 1}


def describe(node: ir.Node) -> str:
    return f"node {node.name or next((v.name for v in node.outputs), '')!r} ({node.op_type})"


def opset(graph: ir.Graph) -> int:
    return graph.opset_imports[""]


def is_a(node: ir.Node, *op_types: str) -> bool:
    """Kernels have lower-case names and ONNX operators don't, so a name tells the domain."""
    return node.op_type in op_types and node.domain in _KNOWN_DOMAINS


def nodes_of(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [node for node in graph if is_a(node, *op_types)]


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None, f"{describe(node)} lacks input {index}"
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def either_order(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    a, b = operands(node)
    return [(a, b), (b, a)]


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
        for name, attribute in node.attributes.items()
    }


def permutation(node: ir.Node) -> list[int]:
    count = len(sizes(node.outputs[0]))
    return [axis % count for axis in node.attributes.get_ints("perm") or reversed(range(count))] if count else []


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node of one of these types whose first output is `value`."""
    node = None if value is None or value.index() != 0 else value.producer()
    return node if node is not None and is_a(node, *op_types) else None


def fusable(value: ir.Value, *op_types: str, users: int = 1) -> ir.Node | None:
    """The value's producer, if a fusion may swallow it: nothing but the pattern's own `users` nodes reads it."""
    node = made_by(value, *op_types)
    if node is None or value.is_graph_output() or len(value.consumers()) > users:
        return None
    return None if any(is_used(other) for other in node.outputs[1:]) else node


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """An initializer's contents, unless they are text."""
    tensor = None if value is None else value.const_value
    return None if tensor is None or tensor.dtype == ir.DataType.STRING else tensor.numpy()


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_uniform(array: np.ndarray) -> bool:
    flat = array.reshape(-1)
    return flat.size > 0 and bool((flat[:64] == flat[0]).all() and (flat == flat[0]).all())


def reads_elements(node: ir.Node, index: int) -> bool:
    """False where the node only looks at this input's shape or type."""
    return _READ_NO_ELEMENTS.get(node.op_type) != index


def data_values(graph: ir.Graph, inputs: Iterable[ir.Value] | None = None) -> set[ir.Value]:
    """The values that depend on the contents of the graph's inputs, or of some of them."""
    found = set(graph.inputs if inputs is None else inputs)
    for node in graph:
        if any(value in found and reads_elements(node, index) for index, value in enumerate(node.inputs)):
            found.update(node.outputs)
    return found


def vocabulary(value: ir.Value) -> int | None:
    """The length of the shortest table whose entries a value picks."""
    lengths = []
    for node, position in value.uses():
        if is_a(node, "Gather") and position == 1 and (shape := operand(node, 0).shape):
            lengths += [n for n in [shape[node.attributes.get_int("axis", 0)]] if isinstance(n, int)]
        elif is_a(node, *LAYOUT) and position == 0 and (length := vocabulary(node.outputs[0])):
            lengths.append(length)
    return min(lengths, default=None)


def sizes(value: ir.Value) -> tuple[tuple[int, int], ...]:
    """annotations.sizes, with no dimensions where they are unknown."""
    return annotations.sizes(value) or ()


def rank(value: ir.Value) -> int:
    return len(sizes(value))
