"""What the planning passes decide about a lowered graph. The reports and the generated code both read it."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.queries import is_float
from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.spec import Edge, Region, Step
from comet_graph.settings import Settings


@dataclass(eq=False)
class Unit:
    """One step of the forward pass: a region, or a single generic node."""

    nodes: list[ir.Node]
    region: Region | None = None

    @property
    def name(self) -> str:
        return str(self.nodes[-1].name)


@dataclass(frozen=True)
class Choice:
    """An edge's entry in the plan."""

    edge: Edge
    reason: str
    bits: float = 0.0  # estimated, per element, when compressed


class Point(NamedTuple):
    """One way to run a step, as modelled."""

    peak: int
    seconds: float


@dataclass
class Plan:
    model: ir.Model  # lowered
    settings: Settings
    batch: int  # that the estimates are for
    tile_batch: int | None = None  # the batch that regions are formed for; the passes choose it if it isn't given
    is_partial: bool = False  # a captured graph, which may be one of several in its module
    is_repeated: bool = False  # it serves one of a list of submodules, such as a layer between graph breaks
    units: list[Unit] = field(default_factory=list)  # in forward order
    readers: dict[str, list[ir.Node]] = field(default_factory=dict)  # by value, the nodes whose backward reads it
    held_elsewhere: dict[str, str] = field(default_factory=dict)  # values that compression wouldn't free, and why
    choices: dict[str, Choice] = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)  # the fastest plan at each peak, from the smallest up
    seconds: float = 0.0  # of this plan's step, as modelled
    alternatives: dict[str, Point] = field(default_factory=dict)  # "plain" and "checkpointing"
    largest_batch: int | None = None  # under a budget with no batch given
    largest_batch_without_offload: int | None = None

    @functools.cached_property
    def values(self) -> dict[str, ir.Value]:
        graph = self.model.graph
        produced = (value for node in graph for value in node.outputs)
        return {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *produced) if value.name}

    @property
    def edges(self) -> dict[str, Edge]:
        return {name: choice.edge for name, choice in self.choices.items()}

    @property
    def regions(self) -> list[Region]:
        return [unit.region for unit in self.units if unit.region is not None]

    @functools.cached_property
    def activations(self) -> set[str]:
        """Values that depend on the model's inputs."""
        return self._downstream({str(value.name) for value in self.model.graph.inputs}, floating=False)

    @functools.cached_property
    def differentiated(self) -> set[str]:
        """Values that get a gradient when the model is trained as it stands."""
        trained = {name for name, value in self.values.items() if annotations.role(value) is annotations.Role.PARAMETER}
        return self._downstream(trained, floating=True)

    def _downstream(self, found: set[str], floating: bool) -> set[str]:
        carriers: set[ir.Value] = set()  # what a captured call returns that isn't one tensor, such as a tuple
        for node in self.model.graph:
            is_direct = any(value.name in found for value in present(node.inputs))
            if is_direct or not carriers.isdisjoint(node.inputs):
                for y in present(node.outputs):
                    if not floating or (is_float(y) and (is_direct or annotations.role(y) is None)):
                        found.add(str(y.name))
                    elif y.dtype is None:
                        carriers.add(y)
        return found


def present(values: Iterable[ir.Value | None]) -> Iterator[ir.Value]:
    """Skips omitted optional inputs and outputs."""
    return (value for value in values if value is not None and value.name)


def is_kernel(node: ir.Node | None) -> bool:
    return node is not None and node.domain == annotations.KERNEL_DOMAIN


def step_of(node: ir.Node) -> Step:
    if "step" not in node.meta:
        attributes = {name: _plain(attribute.value) for name, attribute in node.attributes.items()}
        inputs = [value.name if value is not None else None for value in node.inputs]
        while inputs[-1] is None:
            inputs.pop()
        node.meta["step"] = Step(str(node.outputs[0].name), node.op_type, inputs, **attributes)
    step: Step = node.meta["step"]
    return step


def kernel_of(node: ir.Node) -> Kernel:
    """An instance to ask about traits."""
    return step_of(node).prototype


def redefine_kernel(node: ir.Node, name: str, **attributes: float) -> None:
    node.op_type = name
    for attribute in ir.convenience.convert_attributes(attributes):
        node.attributes.add(attribute)
    node.meta.pop("step", None)


def _plain(value: object) -> object:
    return list(value) if isinstance(value, list | tuple) else value


def elements(value: ir.Value, batch: int) -> int:
    """0 where the shape depends on the data."""
    return _count(annotations.sizes(value), batch)


@functools.lru_cache(maxsize=4096)
def _count(sizes: tuple[tuple[int, int], ...] | None, batch: int) -> int:
    return 0 if sizes is None else math.prod(max(a * batch + b, 0) for a, b in sizes)


def size(value: ir.Value, batch: int) -> int:
    return elements(value, batch) * _item_bytes(value.dtype)


def total_size(values: Iterable[ir.Value], batch: int) -> int:
    return sum(size(value, batch) for value in values)


@functools.cache
def _item_bytes(dtype: ir.DataType | None) -> int:
    return 4 if dtype is None else math.ceil(dtype.itemsize)
