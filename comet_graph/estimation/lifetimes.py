"""How long each piece of memory lives, over the forward and the backward pass.

A networkx graph joins steps and allocations: a step points at what it allocates, and an allocation at the steps
that read it. Step `i` of `n` is unit `i`'s forward, and step `2n - 1 - i` is its backward.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property, partial

import networkx as nx
import onnx_ir as ir

from comet_graph.estimation.timeline import Allocation, Sizer, Timeline
from comet_graph.ir import annotations, generic
from comet_graph.ir.plan import Plan, Unit, elements, is_kernel, kernel_of, present, size, total_size

OPAQUE_BITS = 6.0  # per element of what an opaque call saves and the runtime compresses


class Lifetimes:
    def __init__(self, plan: Plan, units: Sequence[Unit]) -> None:
        self.plan = plan
        self.units = units
        self.graph = nx.DiGraph()
        self.position = {node: index for index, unit in enumerate(units) for node in unit.nodes}
        self.storage: dict[str, str] = {}  # a view's name, to that of the value that owns the memory
        self.gradient_storage: dict[str, str] = {}  # the same for its gradient
        self.postponed: set[str] = set()  # tied tables whose gradient is found in place, at the end
        # Beside a loss, a module's other results are let go when it returns.
        losses = [y for y in plan.model.graph.outputs if y.name in plan.differentiated and annotations.sizes(y) == ()]
        self.ends = set(losses or plan.model.graph.outputs)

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
                source = str(inputs[0].name)
                self.storage[name] = self.storage.get(source, source)
                if source in self.plan.differentiated and size(y, 1) == size(inputs[0], 1) and inputs[0].producer():
                    self.gradient_storage[name] = self.gradient_storage.get(source, source)
            else:
                self.allocate(name, "activation", partial(size, y), index)
            if y.is_graph_output():  # the caller's loss holds it until backward begins
                self.read(name, "activation", len(self.units) - (y not in self.ends))
            if name in self.plan.differentiated:
                self._add_gradient(index, y)

    def _add_gradient(self, index: int, value: ir.Value) -> None:
        name = self.gradient_storage.get(str(value.name), str(value.name))
        # A call such as `index.expand_as(value)` sends nothing back. One that returns a tuple has no type.
        senders = (
            node
            for node in value.consumers()
            if any(y.dtype is None or y.name in self.plan.differentiated for y in node.outputs)
        )
        readers = sorted({self.position[node] for node in senders} - {index})
        if value in self.ends:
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
        weights, (forward, backward) = self.trained_weights(node), node.meta.get("workspace", (0, 0))
        for saved in node.meta.get("saved", ()):
            self._add_saved(index, node, *saved)
        if weights or backward:
            self.workspace(
                index,
                partial(self._in_proportion, forward),
                lambda batch: self._in_proportion(backward, batch) + total_size(weights, batch),
            )

    def _add_saved(
        self, index: int, node: ir.Node, value: ir.Value | None, count: int, bits: float, lossy: bool
    ) -> None:
        """What an opaque call saves: one of its inputs, its result, or else `count` elements of its own."""
        name = str((value or node.outputs[0]).name)
        name = self.storage.get(name, name)
        is_coded = lossy and self.plan.settings.policy != "lossless"
        if value is not None and (not is_coded or (name, "activation", None) not in self.graph):
            self.read(name, "activation", self.backward(index))
            return
        kind, tag = "code" if is_coded else "activation", "saved" if value else (index, len(self.graph))
        self.allocate(
            name, kind, partial(self._in_proportion, count * (OPAQUE_BITS if is_coded else bits) / 8), index, tag
        )
        self.graph.add_edge((name, kind, tag), self.backward(index))
        if is_coded:  # it exists whole while it is encoded, and again once it is decoded
            whole = partial(self._in_proportion, count * bits / 8)
            for step in [self.backward(index), *[index] * (value is None)]:
                self.allocate(name, "workspace", whole, step, (tag, step))

    def _in_proportion(self, count: float, batch: int) -> float:
        return count * batch / self.plan.batch

    def trained_weights(self, node: ir.Node) -> list[ir.Value]:
        trained = (x for x in present(node.inputs) if x.is_initializer() and x.name in self.plan.differentiated)
        return [x for x in trained if x.name not in self.postponed]

    def add_shared_gradients(self) -> None:
        """The gradient of a weight with several readers, such as a tied embedding, waits for the first of them."""
        for name, weight in self.plan.model.graph.initializers.items():
            readers = sorted({self.position[node] for node in weight.consumers()})
            if len(readers) > 1 and name in self.plan.differentiated and name not in self.postponed:
                self.allocate(name, "gradient", partial(size, weight), self.backward(readers[-1]) + 1)
                self.read(name, "gradient", max(self.backward(readers[0]) - 1, self.backward(readers[-1]) + 1))

    @cached_property
    def allocations(self) -> dict[Hashable, Allocation]:
        """By their keys in the graph."""
        found = {}
        for key, sizer in self.graph.nodes(data="size"):
            if sizer is not None:
                first = min(self.graph.predecessors(key))
                found[key] = Allocation(key[0], key[1], sizer, first, max(self.graph.successors(key), default=first))
        return found

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.steps, list(self.allocations.values()))


def cast_weight_bytes(node: ir.Node, plan: Plan) -> int:
    """Of the narrow copy that autocast makes of a layer's weight."""
    weight = node.inputs[1] if kernel_of(node).precision == "low" and 1 in kernel_of(node).weights else None
    if weight is None or weight.dtype != ir.DataType.FLOAT:
        return 0
    is_loss = node.op_type == "linear_cross_entropy"
    is_cast = plan.settings.precision != "float32" if is_loss else node.outputs[0].dtype != weight.dtype
    return 2 * elements(weight, 1) * is_cast
