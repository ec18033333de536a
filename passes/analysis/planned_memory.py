"""The lifetimes of the rewritten model. It asks the runtime's own schedule what each region saves."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, elements, size
from comet_graph.passes.analysis.lifetimes import Lifetimes, cast_weight_bytes
from comet_graph.passes.analysis.planned_tiles import planned_tiles
from comet_graph.passes.analysis.timeline import Sizer
from comet_graph.passes.analysis.unfolding import unfolded_bytes
from comet_graph.passes.analysis.working_set import backward_moments, forward_moments
from comet_graph.runtime.spec import Edge
from comet_graph.runtime.steps.schedule import Schedule

_SCORES_ALIVE = {"forward": 3, "backward": 4}
_IN_BOTH_TYPES = 1.5  # under autocast, a tile of logits exists narrow and wide
_PROBE_TILES = 3.0  # of a region's largest value, in the few steps that probe, which a budget has to cover too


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
        work = _Work(plan, schedule, unit.nodes)
        if region.steps[0].kernel == "linear_cross_entropy":  # it finds its weights' gradients in forward
            work.early = _total(work.trained, 1)
            lifetimes.allocate(unit.name, "gradient", partial(_total, work.trained), index, "early")
            lifetimes.read(unit.name, "gradient", lifetimes.backward(index), "early")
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

    def __init__(self, plan: Plan, schedule: Schedule, nodes: Sequence[ir.Node]) -> None:
        self.plan, self.schedule = plan, schedule
        self.cast_bytes = sum(cast_weight_bytes(node, plan) for node in nodes)
        self.unfolding = [node for node in nodes if unfolded_bytes(node, plan, 1)]
        self.region, self.flows = region, flows = schedule.region, schedule.flows
        self.device = plan.settings.device
        self.early = 0  # bytes of its workspace that last from forward to backward, and are counted apart
        self.probes = isinstance(plan.settings.memory_budget, int) and plan.settings.policy != "lossless"
        self.moments = {"forward": list(forward_moments(schedule)), "backward": list(backward_moments(schedule))}
        self.shared = _values(plan, region.shared)
        self.trained = [x for x in self.shared if x.name in flows and x.is_initializer()]
        # Convolutions work on channels-last copies of their weights.
        self.copied = _values(plan, [str(s.inputs[1]) for s in region.steps if s.kernel.startswith("conv")])
        self.reused = _overlap(_values(plan, region.consumes), _values(plan, region.outputs))
        inputs = [name for name in region.inputs if name in flows]
        self.reused_gradients = _overlap(_values(plan, region.private), _values(plan, inputs))

    def forward(self, batch: int) -> float:
        weights = 2 * _total(self.copied, batch) + self.cast_bytes
        return self._slices(batch, "forward", self.reused) + weights + self._own(batch) - self.early

    def backward(self, batch: int) -> float:
        weights = max(_total(self.trained, batch), self._own(batch)) + 2 * _total(self.copied, batch) + self.cast_bytes
        return self._slices(batch, "backward", self.reused_gradients) + weights - self.early

    def _own(self, batch: int) -> int:
        """What a kernel that tiles by itself needs."""
        step = self.region.steps[0]
        if not step.prototype.indivisible:
            return 0
        shapes = [annotations.shape_at(self.plan.values[name], batch) or () if name else () for name in step.inputs]
        own = step.prototype.workspace_bytes(shapes, [name in self.flows for name in step.inputs], self.device)
        return round(own * (_IN_BOTH_TYPES if self.cast_bytes else 1))

    def _slices(self, batch: int, direction: str, reused: list[ir.Value]) -> float:
        count = planned_tiles(self.plan, self.region, batch).count
        sizes = {
            name: size(self.plan.values[name], batch) for name in (*self.region.arguments, *self.schedule.producers)
        }
        most: float = max(
            (sum(sizes[name] * n for name, n in moment.items()) for moment in self.moments[direction]), default=0
        )
        if self.probes and direction == "backward":
            most += _PROBE_TILES * self.region.growth * sizes[self.region.inputs[0]]
        most += self._scores(batch) * _SCORES_ALIVE[direction]
        most += max((unfolded_bytes(node, self.plan, batch) for node in self.unfolding), default=0)
        if count > 1:
            return most / count - _total(reused, batch)
        # Uncut, its tiles are its results, which are counted already.
        results = self.region.outputs if direction == "forward" else self.flows.intersection(self.region.inputs)
        return max(most - sum(sizes[name] for name in results), 0)

    def _scores(self, batch: int) -> int:
        """The bytes of an attention's scores, where PyTorch has no fused kernel that avoids them."""
        found = 0
        for step in self.region.steps:
            is_learnt = step.kernel == "attention" and not self.flows.isdisjoint(step.inputs[3:])
            if self.device == "cpu" and (is_learnt or (step.kernel == "attention" and step.attributes["dropout"])):
                query, key = (
                    annotations.shape_at(self.plan.values[str(name)], batch) or () for name in step.inputs[:2]
                )
                found = max(found, 4 * math.prod(query[:-1]) * key[-2])
        return found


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
