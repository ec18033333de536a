"""Small graph queries and edits that the preparing passes share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations

# Operators that only move their first input's elements about.
LAYOUT = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
RANDOM = frozenset(
    {"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli", "Multinomial"}
)
_READ_NO_ELEMENTS = {"Shape": 0, "Size": 0, "EyeLike": 0, "RandomUniformLike": 0, "RandomNormalLike": 0, "CastLike": 1}


def describe(node: ir.Node) -> str:
    return f"node {node.name or next((v.name for v in node.outputs), '')!r} ({node.op_type})"


def opset(graph: ir.Graph) -> int:
    return graph.opset_imports[""]


def nodes_of(graph: ir.Graph, *op_types: str) -> list[ir.Node]:
    return [node for node in graph if node.op_type in op_types and node.domain == ""]


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[index]
    assert value is not None, f"{describe(node)} lacks input {index}"
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types else None


def array_of(value: ir.Value | None) -> np.ndarray | None:
    """An initializer's contents."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def set_array(value: ir.Value, array: np.ndarray) -> None:
    value.const_value = ir.tensor(array, name=value.name)
    value.shape, value.dtype = ir.Shape(array.shape), value.const_value.dtype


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


def add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    unique, suffix = name, len(graph.initializers)
    while unique in graph.initializers:
        unique, suffix = f"{name}_{suffix}", suffix + 1
    value = ir.Value(name=unique)
    set_array(value, array)
    graph.register_initializer(value)
    return value


def set_inputs(node: ir.Node, values: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(values))
    for index, value in enumerate(values):
        node.replace_input_with(index, value)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make `old`'s readers read `new`. A graph output keeps its name and place. `prune` removes what is left."""
    node = old.producer()
    if old.is_graph_output() and node is not None:
        new = Before(node).op("Identity", new)
        new.name, new.type, new.shape = old.name, old.type, old.shape
        new.metadata_props.update(old.metadata_props)
        old.name = f"{old.name}/replaced"
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def prune(graph: ir.Graph) -> None:
    """Drop the nodes and initializers that no output needs."""
    for node in reversed(graph):
        if not any(map(is_used, node.outputs)):
            for inner in _nested_nodes(node):
                inner.resize_inputs(0)
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


def _nested_nodes(node: ir.Node) -> Iterable[ir.Node]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


class Before:
    """Adds nodes and constants in front of a node, named after it."""

    def __init__(self, anchor: ir.Node) -> None:
        assert anchor.graph is not None
        self.anchor, self.graph = anchor, anchor.graph
        self.prefix = anchor.name or anchor.outputs[0].name
        self.added: list[ir.Node] = []

    def op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        name = f"{self.prefix}/{op_type}_{len(self.added)}"
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name, outputs=[ir.Value(name=f"{name}_output")])
        self.graph.insert_before(self.anchor, node)
        self.added.append(node)
        return node.outputs[0]

    def constant(self, contents: Any, dtype: Any = np.int64) -> ir.Value:
        value = add_initializer(self.graph, f"{self.prefix}/constant", np.asarray(contents, dtype=dtype))
        annotations.set_role(value, annotations.Role.CONSTANT, f"a setting of {self.anchor.op_type}")
        return value

    def reduce_mean(self, value: ir.Value, axes: list[int], keepdims: int) -> ir.Value:
        if opset(self.graph) < 18:
            return self.op("ReduceMean", value, axes=axes, keepdims=keepdims)
        return self.op("ReduceMean", value, self.constant(axes), keepdims=keepdims)
