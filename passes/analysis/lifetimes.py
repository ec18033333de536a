"""How long each piece of memory lives, over the forward and the backward pass.

A networkx graph joins steps and allocations: a step points at what it allocates, and an allocation at the steps
that read it. Step `i` of `n` is unit `i`'s forward, and step `2n - 1 - i` is its backward.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import networkx as nx
import numpy as np
import onnx_ir as ir

from comet_graph.ir import generic
from comet_graph.ir.plan import Plan, Unit, is_kernel, present, size

Sizer = Callable[[int], float]  # bytes at a batch size


@dataclass(frozen=True)
class Allocation:
    name: str  # of the value, or of the step for its workspace
    kind: str  # "activation", "code", "mask", "gradient", "workspace" or "offloaded"
    size: Sizer
    first: int
    last: int


class Lifetimes:
    def __init__(self, plan: Plan, units: Sequence[Unit]) -> None:
        self.plan = plan
        self.units = units
        self.graph = nx.DiGraph()
        self.position = {node: index for index, unit in enumerate(units) for node in unit.nodes}
        self.storage: dict[str, str] = {}  # a view's name, to that of the value that owns the memory

    @property
    def steps(self) -> list[str]:
        return [f"forward {u.name}" for u in self.units] + [f"backward {u.name}" for u in reversed(self.units)]

    def backward(self, index: int) -> int:
        return 2 * len(self.units) - 1 - index

    def allocate(self, name: str, kind: str, sizer: Sizer, step: int, tag: Hashable = None) -> None:
        if (name, kind, tag) not in self.graph:
            self.graph.add_node((name, kind, tag), size=sizer)
        self.graph.add_edge(step, (name, kind, tag))

    def read(self, name: str, kind: str, step: int, tag: Hashable = None) -> None:
        """Does nothing for memory that is counted apart, such as weights and the input batch."""
        key = (self.storage.get(name, name) if kind == "activation" else name, kind, tag)
        if key in self.graph:
            self.graph.add_edge(key, step)

    def workspace(self, index: int, forward: Sizer, backward: Sizer | None) -> None:
        for step, sizer in ((index, forward), (self.backward(index), backward)):
            if sizer is not None:
                self.allocate(self.units[index].name, "workspace", sizer, step, step)

    def add_flow(self, index: int, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], is_view: bool) -> None:
        """A unit's outputs, and the gradients that flow back through it."""
        for x in inputs:
            self.read(str(x.name), "activation", index)
        for y in outputs:
            name = str(y.name)
            if is_view and inputs:
                self.storage[name] = self.storage.get(str(inputs[0].name), str(inputs[0].name))
            else:
                self.allocate(name, "activation", partial(size, y), index)
            if y.is_graph_output():  # the loss holds it until backward begins
                self.read(name, "activation", len(self.units))
            if name in self.plan.differentiated:
                self._add_gradient(index, y)

    def _add_gradient(self, index: int, value: ir.Value) -> None:
        name = str(value.name)
        readers = sorted({self.position[node] for node in value.consumers()} - {index})
        if value.is_graph_output():
            readers.append(len(self.units) - 1)
        for reader in readers[-1:]:
            self.allocate(name, "gradient", partial(size, value), self.backward(reader))
            self.read(name, "gradient", self.backward(index))
        for reader in readers[:-1]:  # autograd adds each further part into the first, and frees it
            self.allocate(name, "gradient", partial(size, value), self.backward(reader), reader)

    def add_generic(self, index: int, node: ir.Node) -> None:
        assert not is_kernel(node)
        self.add_flow(index, list(present(node.inputs)), list(present(node.outputs)), generic.is_view(node))
        for value in generic.backward_reads(node, needs_gradient=lambda x: x.name in self.plan.differentiated):
            self.read(str(value.name), "activation", self.backward(index))
        if weights := self.trained_weights(node):
            self.workspace(index, lambda batch: 0, lambda batch: sum(size(x, batch) for x in weights))

    def trained_weights(self, node: ir.Node) -> list[ir.Value]:
        return [x for x in present(node.inputs) if x.is_initializer() and x.name in self.plan.differentiated]

    @cached_property
    def allocations(self) -> list[Allocation]:
        found = []
        for key, sizer in self.graph.nodes(data="size"):
            if sizer is not None:
                first = min(self.graph.predecessors(key))
                found.append(Allocation(key[0], key[1], sizer, first, max(self.graph.successors(key), default=first)))
        return found

    def timeline(self, batch: int) -> np.ndarray:
        """Bytes in use during each step."""
        changes = np.zeros(2 * len(self.units) + 2)
        for allocation in self.allocations:
            if allocation.kind != "offloaded":
                count = allocation.size(batch)
                changes[allocation.first] += count
                changes[allocation.last + 1] -= count
        return changes.cumsum()[:-2]

    def peak(self, batch: int) -> int:
        return round(self.timeline(batch).max(initial=0))

    def held(self, batch: int) -> int:
        end = len(self.units)
        alive = [a for a in self.allocations if a.first < end <= a.last and a.kind != "offloaded"]
        return round(sum(allocation.size(batch) for allocation in alive))
