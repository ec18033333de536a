"""The lifetimes of the rewritten model. It asks the runtime's own schedule what each region saves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, elements, size
from comet_graph.passes.analysis.lifetimes import Lifetimes, cast_weight_bytes
from comet_graph.passes.analysis.planned_tiles import planned_tiles
from comet_graph.passes.analysis.timeline import Sizer
from comet_graph.runtime.regions.schedule import Schedule
from comet_graph.runtime.spec import Edge, Region

# Slices of a region's largest value that are alive at once, kernels' own workspace included.
_SLICES_ALIVE = {"forward": 3.0, "backward": 5.0}
_OUTPUT_SHARE = {"forward": 2 / 3, "backward": 0.3}
_PROBE_SLICES = 3.0  # more in the few steps that probe, which a budget has to cover too


def planned_lifetimes(plan: Plan) -> Lifetimes:
    lifetimes = Lifetimes(plan, plan.units)
    edges = plan.edges
    behind: dict[str, set[str]] = {}  # by value, the stored values that backward gets it from
    saving: dict[str, list[int]] = {}  # by stored value, the units that read it, the one that stores it first
    for index, unit in enumerate(plan.units):
        if unit.region is None:
            lifetimes.add_generic(index, unit.nodes[0])
            continue
        region = unit.region
        needs = [name in plan.differentiated for name in region.arguments]
        schedule = Schedule(region, edges, needs, training=True)
        lifetimes.add_flow(index, _values(plan, region.arguments), _values(plan, region.outputs), is_view=False)
        for name in sorted(_stored_behind(schedule, behind)):
            saving.setdefault(name, []).append(index)
        _add_masks(lifetimes, index, schedule)
        work = _Work(plan, region, schedule.flows, sum(cast_weight_bytes(node, plan) for node in unit.nodes))
        lifetimes.workspace(index, work.forward, work.backward if any(needs) else None)
    for name, units in saving.items():
        _add_saved(lifetimes, name, units, edges)
    lifetimes.add_shared_gradients()
    return lifetimes


def _values(plan: Plan, names: Sequence[str]) -> list[ir.Value]:
    return [plan.values[name] for name in names]


def _stored_behind(schedule: Schedule, behind: dict[str, set[str]]) -> set[str]:
    found: set[str] = set()
    for name in (*schedule.region.arguments, *schedule.producers):
        if name in schedule.needed:
            if schedule.is_derived(name):
                behind[name] = set().union(
                    *(behind.get(parent or "", ()) for parent in schedule.producers[name].inputs)
                )
            found |= behind.setdefault(name, {name})
    return found


def _add_masks(lifetimes: Lifetimes, index: int, schedule: Schedule) -> None:
    for step in schedule.region.steps:
        if step.output in schedule.flows and (bits := schedule.new_kernel(step).mask_bits()):
            lifetimes.allocate(step.output, "mask", partial(_packed, lifetimes.plan.values[step.output], bits), index)
            lifetimes.read(step.output, "mask", lifetimes.backward(index))


def _add_saved(lifetimes: Lifetimes, name: str, units: list[int], edges: Mapping[str, Edge]) -> None:
    plan, first, last = lifetimes.plan, units[0], lifetimes.backward(units[0])
    value, edge = plan.values[name], edges.get(name, Edge("keep"))
    sizer: Sizer = partial(size, value)
    kind = "activation"
    if edge.action != "keep" and plan.settings.policy != "lossless":
        kind, sizer = "code", partial(_packed, value, plan.choices[name].bits)
    if kind == "code" or lifetimes.position.get(value.producer()) == first:  # type: ignore[arg-type]
        lifetimes.allocate(name, kind, sizer, first)
    if not edge.offload:
        lifetimes.read(name, kind, last)
        return
    next_region = next((i for i in range(units[-1] + 1, len(plan.units)) if plan.units[i].region), units[-1])
    lifetimes.allocate(name, "offloaded", sizer, first)
    lifetimes.read(name, "offloaded", last)
    lifetimes.allocate(name, kind, sizer, lifetimes.backward(next_region), "prefetched")
    lifetimes.graph.add_edge((name, kind, "prefetched"), last)


def _packed(value: ir.Value, bits: float, batch: int) -> float:
    return elements(value, batch) * bits / 8


class _Work:
    """A region's slices and weight gradients, less the whole tensors that it writes over others."""

    def __init__(self, plan: Plan, region: Region, flows: set[str], cast_bytes: int) -> None:
        self.region = region
        self.cast_bytes = cast_bytes
        self.device = plan.settings.device
        probes = isinstance(plan.settings.memory_budget, int) and plan.settings.policy != "lossless"
        self.alive = _SLICES_ALIVE | {"backward": _SLICES_ALIVE["backward"] + probes * _PROBE_SLICES}
        self.sliced = _values(plan, [*region.inputs, *(step.output for step in region.steps)])
        self.plan, self.flows = plan, flows
        self.shared = _values(plan, region.shared)
        self.trained = [x for x in self.shared if x.name in flows and x.is_initializer()]
        # Convolutions work on channels-last copies of their weights.
        self.copied = _values(plan, [str(s.inputs[1]) for s in region.steps if s.kernel.startswith("conv")])
        self.reused = _overlap(_values(plan, region.consumes), _values(plan, region.outputs))
        inputs = [name for name in region.inputs if name in flows]
        self.reused_gradients = _overlap(_values(plan, region.private), _values(plan, inputs))

    def forward(self, batch: int) -> float:
        weights = 2 * _total(self.copied, batch) + self.cast_bytes
        return self._slices(batch, "forward", self.reused) + weights + self._own(batch)

    def backward(self, batch: int) -> float:
        weights = max(_total(self.trained, batch), self._own(batch)) + 2 * _total(self.copied, batch) + self.cast_bytes
        return self._slices(batch, "backward", self.reused_gradients) + weights

    def _own(self, batch: int) -> int:
        """What a kernel that tiles by itself needs."""
        step = self.region.steps[0]
        if not step.prototype.indivisible:
            return 0
        shapes = [annotations.shape_at(self.plan.values[name], batch) or () if name else () for name in step.inputs]
        return step.prototype.workspace_bytes(shapes, [name in self.flows for name in step.inputs], self.device)

    def _slices(self, batch: int, direction: str, reused: list[ir.Value]) -> float:
        # An output's gradient arrives whole, so it needs less room than a value that is made and decoded inside.
        shares = ((x, _OUTPUT_SHARE[direction] if x.name in self.region.outputs else 1.0) for x in self.sliced)
        largest = max(share * size(x, batch) for x, share in shares)
        count = planned_tiles(self.plan, self.region, batch).count
        if count == 1:  # the whole inputs and outputs are counted already
            return (self.alive[direction] - 2) * largest
        return self.alive[direction] * largest / count - _total(reused, batch)


def _overlap(donors: list[ir.Value], takers: list[ir.Value]) -> list[ir.Value]:
    offered = Counter(annotations.sizes(value) for value in donors)
    found = []
    for value in takers:
        if offered[annotations.sizes(value)] > 0:
            offered[annotations.sizes(value)] -= 1
            found.append(value)
    return found


def _total(values: list[ir.Value], batch: int) -> int:
    return sum(size(value, batch) for value in values)
