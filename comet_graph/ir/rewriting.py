"""Finding patterns in a graph and replacing them with kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.annotations import KERNEL_DOMAIN, Role
from comet_graph.ir.facts import Facts, sizes

Sizes = Sequence[tuple[int, int]]


@dataclasses.dataclass(frozen=True)
class KernelNode:
    """A node that the runtime's regions execute."""

    name: str
    inputs: Sequence[ir.Value | None]
    attributes: dict[str, Any] = dataclasses.field(default_factory=dict)


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def optional(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def either_order(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    a, b = operands(node)
    return [(a, b), (b, a)]


def is_a(node: ir.Node, *op_types: str) -> bool:
    """Kernels have lower-case names and ONNX operators don't, so a name tells the domain."""
    return node.op_type in op_types and node.domain in ("", KERNEL_DOMAIN, "comet")


def producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and is_a(node, *op_types) and value.index() == 0 else None


def is_used(value: ir.Value) -> bool:
    return value.is_graph_output() or bool(value.uses())


def private(value: ir.Value, *op_types: str, users: int = 1) -> ir.Node | None:
    """The value's producer, if a fusion may swallow it: nothing but the pattern's own `users` nodes reads it."""
    node = producer(value, *op_types)
    if node is None or value.is_graph_output() or len(value.consumers()) > users:
        return None
    return None if any(is_used(other) for other in node.outputs[1:]) else node


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {
        name: list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value
        for name, attribute in node.attributes.items()
    }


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
        node.resize_inputs(len(inputs))
        for position, value in enumerate(inputs):
            node.replace_input_with(position, value)
        node.attributes.clear()
        for name, content in attributes.items():
            if content is not None:
                # Left to infer that a list holds integers, onnx-ir takes a third of all lowering time.
                integers = isinstance(content, list | tuple) and all(type(item) is int for item in content)
                kind = ir.AttributeType.INTS if integers else None
                node.attributes.add(ir.convenience.convert_attribute(name, content, kind))
        self.prune(earlier)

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
        self.prune([result])

    def prune(self, values: Sequence[ir.Value]) -> None:
        """Remove the nodes that computed these values, and so on upstream, as far as nothing reads them."""
        pending = [value.producer() for value in values]
        while pending:
            node = pending.pop()
            if node is not None and node.graph is not None and not any(is_used(value) for value in node.outputs):
                pending += [value.producer() for value in operands(node)]
                self.graph.remove(node, safe=True)

    def insert(
        self, before: ir.Node, op_type: str, inputs: Sequence[ir.Value], shape: Sizes, like: ir.Value, **attributes: Any
    ) -> ir.Value:
        """Add a node whose output has the type of `like` and a name made from it."""
        name = self._fresh(f"{like.name}/{op_type}")
        result = ir.Value(name=name, type=like.type)
        annotations.set_sizes(result, shape)
        domain = KERNEL_DOMAIN if op_type.islower() else ""
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=[result], name=name)
        self.graph.insert_before(before, node)
        self.record(node)
        return result

    def new_constant(self, label: str, array: np.ndarray) -> ir.Value:
        tensor = ir.Tensor(array, name=self._fresh(label))
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=tensor.shape, const_value=tensor)
        annotations.set_role(value, Role.CONSTANT, "made while lowering")
        self.graph.register_initializer(value)
        return value

    def reshaped(self, before: ir.Node, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """A fixed-size value in another shape: the one it was reshaped from, if that fits."""
        source = value
        while self.shape(source) != list(shape):
            node = producer(source, "Reshape", "Unsqueeze", "Squeeze", "Flatten")
            if node is None:
                target = self.new_constant(f"{value.name}/shape", np.array(shape, np.int64))
                return self.insert(before, "Reshape", [value, target], [(0, size) for size in shape], value)
            source = operands(node)[0]
        return source

    def transposed(self, before: ir.Node, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """A value with its axes permuted, merged with a Transpose that made it."""
        if node := producer(value, "Transpose"):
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


def permutation(node: ir.Node) -> list[int]:
    count = len(sizes(node.outputs[0]))
    return [axis % count for axis in node.attributes.get_ints("perm") or reversed(range(count))] if count else []
