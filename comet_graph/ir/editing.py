"""Edits to a graph. Most work on any graph; `Editor` is for a prepared one, and keeps its sizes valid."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.annotations import KERNEL_DOMAIN, Role
from comet_graph.ir.facts import Facts
from comet_graph.ir.queries import is_used, made_by, operands, opset, permutation, sizes

Sizes = Sequence[tuple[int, int]]


def set_array(value: ir.Value, array: np.ndarray) -> None:
    value.const_value = ir.tensor(array, name=value.name)
    value.shape, value.dtype = ir.Shape(array.shape), value.const_value.dtype


def add_initializer(graph: ir.Graph, name: str, array: np.ndarray) -> ir.Value:
    unique, suffix = name, len(graph.initializers)
    while unique in graph.initializers:
        unique, suffix = f"{name}_{suffix}", suffix + 1
    value = ir.Value(name=unique)
    set_array(value, array)
    graph.register_initializer(value)
    return value


def add_constant(graph: ir.Graph, name: str, array: np.ndarray, reason: str) -> ir.Value:
    value = add_initializer(graph, name, array)
    annotations.set_role(value, Role.CONSTANT, reason)
    return value


def add_node(
    before: ir.Node,
    op_type: str,
    inputs: Sequence[ir.Value | None],
    attributes: Mapping[str, Any],
    domain: str,
    name: str,
    result: ir.Value,
) -> ir.Node:
    assert before.graph is not None
    node = ir.Node(domain, op_type, inputs, _converted(attributes), name=name, outputs=[result])
    before.graph.insert_before(before, node)
    return node


def _converted(attributes: Mapping[str, Any]) -> Iterator[ir.Attr]:
    for name, content in attributes.items():
        # Left to infer what a list holds, onnx-ir takes a third of all lowering time.
        kinds = set(map(type, content)) if isinstance(content, list | tuple) else None
        if kinds == {int, str}:  # a reshape kernel's sizes; such a node is never saved
            yield ir.Attr(name, ir.AttributeType.STRINGS, tuple(content))
        elif content is not None:
            is_ints = kinds is not None and kinds <= {int}
            yield ir.convenience.convert_attribute(name, content, ir.AttributeType.INTS if is_ints else None)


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
    prune_upstream(graph, graph)
    for name, value in list(graph.initializers.items()):
        if not is_used(value):
            del graph.initializers[name]


def prune_upstream(graph: ir.Graph, nodes: Iterable[ir.Node | None]) -> None:
    """Drop these nodes, and then those that fed them, as far as nothing reads them."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is not None and node.graph is graph and not any(map(is_used, node.outputs)):
            for reader in (node, *_nested_nodes(node)):
                pending += [value.producer() for value in operands(reader)]
                reader.resize_inputs(0)
            graph.remove(node, safe=True)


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
        result = ir.Value(name=f"{name}_output")
        self.added.append(add_node(self.anchor, op_type, inputs, attributes, domain, name, result))
        return result

    def constant(self, contents: Any, dtype: Any = np.int64) -> ir.Value:
        array = np.asarray(contents, dtype=dtype)
        return add_constant(self.graph, f"{self.prefix}/constant", array, f"a setting of {self.anchor.op_type}")

    def reduce_mean(self, value: ir.Value, axes: list[int], keepdims: int) -> ir.Value:
        if opset(self.graph) < 18:
            return self.op("ReduceMean", value, axes=axes, keepdims=keepdims)
        return self.op("ReduceMean", value, self.constant(axes), keepdims=keepdims)


@dataclasses.dataclass(frozen=True)
class KernelNode:
    """A node that the runtime's regions execute."""

    name: str
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)


class Editor(Facts):
    """Changes a graph while keeping its facts, names and annotations valid."""

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.graph = graph
        self._names = {value.name for value in (*graph.inputs, *graph.initializers.values())}
        self._names |= {node.name for node in graph} | {value.name for node in graph for value in node.outputs}

    def apply(self, rule: Callable[["Editor", ir.Node], KernelNode | None]) -> None:
        """Turn each node for which `rule` gives a kernel into that kernel, and drop what is then dead."""
        for node in list(self.graph):
            if node.graph is None or not node.outputs or any(is_used(value) for value in node.outputs[1:]):
                continue
            if self.is_activation(node.outputs[0]) and (kernel := rule(self, node)):
                self.become(node, kernel)

    def become(self, node: ir.Node, kernel: KernelNode) -> None:
        """Change a node in place, so that its output keeps its name and its readers."""
        self.redefine(node, kernel.name, kernel.inputs, kernel.attributes, KERNEL_DOMAIN)

    def redefine(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], attributes: dict, domain: str = ""
    ) -> None:
        earlier, inputs = operands(node), list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        node.domain, node.op_type = domain, op_type
        node.resize_outputs(1)
        set_inputs(node, inputs)
        node.attributes.clear()
        for attribute in _converted(attributes):
            node.attributes.add(attribute)
        prune_upstream(self.graph, [value.producer() for value in earlier])

    def bypass(self, node: ir.Node) -> None:
        """Remove a node whose first output equals its first input. Graph outputs keep their names."""
        source, result = operands(node)[0], node.outputs[0]
        if not result.is_graph_output():
            result.replace_all_uses_with(source)
        elif source.producer() is None or source.is_graph_output():
            return self.redefine(node, "Identity", [source], {})
        else:
            result.replace_all_uses_with(source, replace_graph_outputs=True)
            source.name = result.name
        prune_upstream(self.graph, [node])

    def insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        shape: Sizes,
        like: ir.Value,
        /,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node whose output has the type of `like` and a name made from it."""
        name = self._fresh(f"{like.name}/{op_type}")
        result = ir.Value(name=name, type=like.type)
        annotations.set_sizes(result, shape)
        domain = KERNEL_DOMAIN if op_type.islower() else ""
        self.record(add_node(before, op_type, inputs, attributes, domain, name, result))
        return result

    def new_constant(self, label: str, array: np.ndarray) -> ir.Value:
        return add_constant(self.graph, self._fresh(label), array, "made while lowering")

    def reshaped(self, before: ir.Node, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """A fixed-size value in another shape: the one it was reshaped from, if that fits."""
        source = value
        while self.shape(source) != list(shape):
            node = made_by(source, "Reshape", "Unsqueeze", "Squeeze", "Flatten")
            if node is None:
                target = self.new_constant(f"{value.name}/shape", np.array(shape, np.int64))
                return self.insert(before, "Reshape", [value, target], [(0, size) for size in shape], value)
            source = operands(node)[0]
        return source

    def unsqueezed(self, before: ir.Node, value: ir.Value, axes: list[int]) -> ir.Value:
        shape = list(sizes(value))
        for axis in axes:
            shape.insert(axis, (0, 1))
        chosen = self.new_constant(f"{value.name}/axes", np.array(axes, np.int64))
        return self.insert(before, "Unsqueeze", [value, chosen], shape, value)

    def transposed(self, before: ir.Node, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """A value with its axes permuted, merged with a Transpose that made it."""
        if node := made_by(value, "Transpose"):
            earlier = permutation(node)
            value, perm = operands(node)[0], [earlier[axis] for axis in perm]
        if list(perm) == sorted(perm):
            return value
        return self.insert(before, "Transpose", [value], [sizes(value)[axis] for axis in perm], value, perm=list(perm))

    def _fresh(self, name: str) -> str:
        if name in self._names:
            name = f"{name}_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
