"""A plan as plain data: what `plan.json` stores, `plan --json` prints and the reports lay out."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

import onnx_ir as ir

from comet_graph.ir import annotations, origin
from comet_graph.ir.annotations import Role
from comet_graph.ir.plan import Plan, size
from comet_graph.passes.analysis.baseline_memory import baseline_lifetimes
from comet_graph.passes.analysis.lifetimes import Allocation, Lifetimes
from comet_graph.passes.analysis.planned_memory import planned_lifetimes
from comet_graph.passes.pipeline import collector_paused

FORMAT = "comet-graph plan"
FORMAT_VERSION = 1
_LISTED_AT_PEAK = 40


@collector_paused()
def summarise(prepared: ir.Model, plan: Plan) -> dict[str, Any]:
    """Every byte count is an estimate for `batch` samples."""
    planned = planned_lifetimes(plan)
    baseline = baseline_lifetimes(plan)
    fixed = annotations.fixed_batch(prepared)
    return {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "model": origin.source(prepared),
        "settings": asdict(plan.settings),
        "batch": plan.batch,
        "fixed_batch": fixed and fixed[1],
        "largest_batch": plan.largest_batch,
        "largest_batch_without_offload": plan.largest_batch_without_offload,
        "baseline": _totals(baseline, plan.batch),
        "planned": _totals(planned, plan.batch),
        "beside": _beside(plan),
        "edges": _edges(plan, planned),
        "weights": [_weight(value) for value in prepared.graph.initializers.values()],
    }


def _totals(lifetimes: Lifetimes, batch: int) -> dict[str, Any]:
    timeline = lifetimes.timeline(batch)
    step = int(timeline.argmax()) if len(timeline) else 0
    alive = [
        {"name": a.name, "kind": a.kind, "bytes": round(a.size(batch))}
        for a in lifetimes.allocations
        if a.first <= step <= a.last and a.kind != "offloaded"
    ]
    return {
        "held_bytes": lifetimes.held(batch),
        "peak_bytes": round(timeline.max(initial=0)),
        "offloaded_bytes": round(sum(a.size(batch) for a in lifetimes.allocations if a.kind == "offloaded")),
        "peak_step": step,
        "at_peak": sorted(alive, key=lambda entry: -abs(entry["bytes"]))[:_LISTED_AT_PEAK],  # type: ignore[arg-type]
        "steps": lifetimes.steps,
        "timeline": [round(count) for count in timeline],
    }


def _beside(plan: Plan) -> dict[str, int]:
    weights = plan.model.graph.initializers.values()
    trained = sum(size(value, plan.batch) for value in weights if annotations.role(value) is Role.PARAMETER)
    return {
        "weight_bytes": sum(size(value, plan.batch) for value in weights),
        "gradient_bytes": trained,
        "optimizer_bytes": trained,  # SGD with momentum; Adam takes twice this
        "input_bytes": sum(size(value, plan.batch) for value in plan.model.graph.inputs),
    }


def _edges(plan: Plan, lifetimes: Lifetimes) -> list[dict[str, Any]]:
    count = len(plan.units)
    saved: dict[str, list[Allocation]] = defaultdict(list)
    for allocation in lifetimes.allocations:
        if allocation.first < count <= allocation.last:
            saved[allocation.name].append(allocation)
    rows = []
    for name, value in plan.values.items():
        masks = [a for a in saved.get(name, []) if a.kind == "mask"]
        if name in plan.readers:
            rows.append(_edge(plan, lifetimes, value, _saved_as(name, lifetimes, saved)))
        for mask in masks:
            node = value.producer()
            assert node is not None
            what = "each maximum's place in its window" if node.op_type == "max_pool" else "a 1-bit mask"
            row = _row(plan, value, [node], mask.size(plan.batch), (mask.first, mask.last))
            rows.append(row | {"action": "pack", "reason": f"{what}, exactly"})
    return rows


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
