"""A plan as plain data: what `plan.json` stores, `plan --json` prints and the reports lay out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from comet_graph.estimation.baseline_memory import baseline_lifetimes
from comet_graph.estimation.lifetimes import Lifetimes
from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.estimation.planned_tiles import planned_tiles
from comet_graph.estimation.timeline import Allocation, Timeline, joined, placements
from comet_graph.estimation.totals import Job
from comet_graph.ir import annotations, origin
from comet_graph.ir.annotations import Role
from comet_graph.ir.plan import Plan, Point, size
from comet_graph.passes.pipeline import collector_paused
from comet_graph.settings import Settings

FORMAT = "comet-graph plan"
FORMAT_VERSION = 1
_LISTED_AT_PEAK = 40


@dataclass
class Study:
    """A model's plans, one for each graph of a call, beside plain PyTorch's step."""

    model: str
    settings: Settings
    batch: int
    plans: Sequence[Plan]
    baseline: Timeline
    job: Job
    weights: list[dict[str, Any]]
    fixed_batch: str | None = None  # why it works at no other
    uncaptured_bytes: int = 0  # saved by a module's code outside its graphs

    @classmethod
    def of_file(cls, prepared: ir.Model, plan: Plan, optimizer: str = "sgd") -> "Study":
        baseline, job = baseline_lifetimes(plan).timeline, Job.in_plan(plan, optimizer)
        weights = [_weight(value) for value in prepared.graph.initializers.values()]
        reason = (annotations.fixed_batch(prepared) or (0, None))[1]
        return cls(origin.source(prepared), plan.settings, plan.batch, [plan], baseline, job, weights, reason)

    @cached_property
    def lifetimes(self) -> list[Lifetimes]:
        return [planned_lifetimes(plan) for plan in self.plans]

    @cached_property
    def planned(self) -> Timeline:
        return joined(self._parts) if self.plans else self.baseline

    @cached_property
    def _parts(self) -> list[Timeline]:
        """Code that isn't captured is taken to come last, and to need as much beyond what it saves as plain's step."""
        plain, name = self.baseline, "(uncaptured)"
        beyond = plain.peak(self.batch) - plain.held(self.batch)
        allocations = [
            Allocation(name, "activation", lambda batch: self.uncaptured_bytes * batch / self.batch, 0, 1),
            Allocation(name, "workspace", lambda batch: beyond * batch / self.batch, 1, 1),
        ]
        outside = [Timeline([f"forward {name}", f"backward {name}"], allocations)] * bool(self.uncaptured_bytes)
        return [each.timeline for each in self.lifetimes] + outside

    @collector_paused()
    def summary(self) -> dict[str, Any]:
        """Every byte count is an estimate for `batch` samples."""
        places = placements(self._parts)
        edges = [
            row | {"lifetime": list(map(place, row["lifetime"]))}
            for lifetimes, place in zip(self.lifetimes, places, strict=False)
            for row in _edges(lifetimes.plan, lifetimes)
        ]
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "model": self.model,
            "settings": asdict(self.settings),
            "batch": self.batch,
            "fixed_batch": self.fixed_batch,
            "largest_batch": self.plans[0].largest_batch if self.plans else None,
            "largest_batch_without_offload": self.plans[0].largest_batch_without_offload if self.plans else None,
            "baseline": _totals(self.baseline, self.batch),
            "planned": _totals(self.planned, self.batch),
            "curve": self._curve(),
            "optimizer": self.job.optimizer,
            "beside": self.job.beside(self.batch),
            "edges": edges,
            "regions": [row for plan in self.plans for row in _regions(plan)],
            "weights": self.weights,
        }

    def _curve(self) -> dict[str, Any] | None:
        """Only for a call that is one graph, since several are planned one by one."""
        if len(self.plans) != 1 or self.uncaptured_bytes or not (plan := self.plans[0]).alternatives["plain"].seconds:
            return None

        def row(point: Point) -> dict[str, Any]:
            return {"peak_bytes": point.peak, "time": round(point.seconds / plan.alternatives["plain"].seconds, 3)}

        plain, planned = (side.peak(self.batch) for side in (self.baseline, self.planned))
        marks = plan.alternatives | {"plain": plan.alternatives["plain"]._replace(peak=plain)}
        marks["planned"] = Point(planned, plan.seconds)
        return {name: row(point) for name, point in marks.items()} | {"points": list(map(row, plan.curve))}

    @collector_paused()
    def add_fit(self, summary: dict[str, Any], memory: int, smallest: Callable[[], "Study"]) -> None:
        """Adds whether each side fits a device, and if ours doesn't, whether `min` would."""
        summary["device_memory"] = memory
        summary["baseline"] |= self._fit(self.baseline, memory)
        summary["planned"] |= self._fit(self.planned, memory)
        if not summary["planned"]["fits"] and self.job.with_peak(0, 0) < memory:
            other = smallest()
            summary["min"] = {"peak_bytes": other.planned.peak(self.batch)} | self._fit(other.planned, memory)

    def _fit(self, side: Timeline, memory: int) -> dict[str, Any]:
        job = replace(self.job, has_budget=isinstance(self.settings.memory_budget, int))
        total = job.total(side, self.batch)
        return {
            "allowance_bytes": total - side.peak(self.batch) - sum(job.beside(self.batch).values()),
            "total_bytes": total,
            "fits": total <= memory,
            "largest_batch": self.batch * (total <= memory) if self.fixed_batch else job.largest_batch(side, memory),
        }


def _totals(side: Timeline, batch: int) -> dict[str, Any]:
    in_use = side.in_use(batch)
    step = int(in_use.argmax()) if len(in_use) else 0
    alive = [
        {"name": a.name, "kind": a.kind, "bytes": round(a.size(batch))}
        for a in side.allocations
        if a.first <= step <= a.last and a.kind != "offloaded"
    ]
    return {
        "held_bytes": side.held(batch),
        "peak_bytes": round(in_use.max(initial=0)),
        "offloaded_bytes": round(sum(a.size(batch) for a in side.allocations if a.kind == "offloaded")),
        "peak_step": step,
        "at_peak": sorted(alive, key=lambda entry: -abs(entry["bytes"]))[:_LISTED_AT_PEAK],  # type: ignore[arg-type]
        "steps": list(side.steps),
        "timeline": [round(count) for count in in_use],
    }


def _regions(plan: Plan) -> list[dict[str, Any]]:
    rows = []
    for unit in plan.units:
        if unit.region is not None:
            tiles = planned_tiles(plan, unit.region, plan.batch)
            axis = next((tiles.axes[name] for name in unit.region.outputs if name in tiles.axes), None)
            cuts = {"slices": -(-tiles.rows // tiles.rows_per_slice), "tiles": tiles.per_sample, "axis": axis}
            rows.append({"name": unit.name, "kernels": [node.op_type for node in unit.nodes]} | cuts)
    return rows


def _edges(plan: Plan, lifetimes: Lifetimes) -> list[dict[str, Any]]:
    count = len(plan.units)
    saved: dict[str, list[Allocation]] = defaultdict(list)
    for allocation in lifetimes.timeline.allocations:
        if allocation.first < count <= allocation.last:
            saved[allocation.name].append(allocation)
    rows = []
    for name, value in plan.values.items():
        masks = [a for a in saved.get(name, []) if a.kind == "mask"]
        if name in plan.readers:
            rows.append(_edge(plan, lifetimes, value, _saved_as(name, lifetimes, saved)))
        elif opaque := _opaque_row(plan, lifetimes, value, saved.get(name, [])):
            rows.append(opaque)
        for mask in masks:
            node = value.producer()
            assert node is not None
            what = "each maximum's place in its window" if node.op_type == "max_pool" else "a 1-bit mask"
            row = _row(plan, value, [node], mask.size(plan.batch), (mask.first, mask.last))
            rows.append(row | {"action": "pack", "reason": f"{what}, exactly"})
    return rows


def _opaque_row(plan: Plan, lifetimes: Lifetimes, value: ir.Value, saved: list[Allocation]) -> dict[str, Any] | None:
    """What PyTorch saves for a module's own calls."""
    ends = [(a, lifetimes.units[lifetimes.backward(a.last)].nodes[0]) for a in saved]
    found = [(a, node) for a, node in ends if node.meta.get("saved")]
    if not found:
        return None
    life = min(a.first for a, _ in found), max(a.last for a, _ in found)
    row = _row(
        plan, value, list(dict.fromkeys(node for _, node in found)), sum(a.size(plan.batch) for a, _ in found), life
    )
    if any(a.kind == "code" for a, _ in found):
        return row | {"action": "compress", "reason": "PyTorch saves it for a call that has no kernel"}
    return row | {"action": "keep", "reason": "a call that has no kernel needs it exact", "compressible": False}


def _saved_as(name: str, lifetimes: Lifetimes, saved: dict[str, list[Allocation]]) -> list[Allocation]:
    """A kept view is listed under the value that owns its memory, unless that has a row of its own."""
    owner = lifetimes.storage.get(name, name)
    found = saved.get(name) or ([] if owner in lifetimes.plan.readers else saved.get(owner, []))
    return [allocation for allocation in found if allocation.kind != "mask"]


def _edge(plan: Plan, lifetimes: Lifetimes, value: ir.Value, saved: list[Allocation]) -> dict[str, Any]:
    name = str(value.name)
    readers, producer = plan.readers[name], value.producer()
    first = 0 if producer is None else lifetimes.position[producer]
    last = lifetimes.backward(min(lifetimes.position[node] for node in readers))
    row = _row(plan, value, readers, sum(a.size(plan.batch) for a in saved), (first, last))
    if name not in plan.choices:
        return row | {"action": "keep", "reason": plan.held_elsewhere[name], "compressible": False}
    choice = plan.choices[name]
    edge = choice.edge
    row |= {"action": edge.action, "reason": choice.reason, "offloaded": edge.offload}
    if edge.action == "compress":
        scale = "absolute" if edge.pinned else "rms" if edge.grid == "rms" else "std"
        row |= {"error_bound": edge.bound, "bound_relative_to": scale}
    elif edge.offload:
        row["action"] = "offload"
    if not any(y.name in plan.differentiated for node in readers for y in node.outputs):
        row["reason"] = "not saved while the layers that read it are frozen"
    return row


def _row(plan: Plan, value: ir.Value, readers: list[ir.Node], stored: float, life: tuple[int, int]) -> dict[str, Any]:
    shape = annotations.shape_at(value, plan.batch)
    return {
        "name": value.name,
        "shape": shape and list(shape),
        "dtype": value.dtype and value.dtype.name.lower(),
        "lifetime": list(life),  # indices into planned.steps
        "readers": [{"node": node.name, "operator": node.op_type} for node in readers],
        "raw_bytes": size(value, plan.batch),
        "bytes": round(stored),
        "error_bound": None,
        "bound_relative_to": None,
        "offloaded": False,
        "compressible": True,
    }


def _weight(value: ir.Value) -> dict[str, Any]:
    return {
        "name": value.name,
        "shape": list(annotations.shape_at(value, 1) or ()),
        "role": str(annotations.role(value) or Role.CONSTANT),
        "reason": annotations.role_reason(value),
    }
