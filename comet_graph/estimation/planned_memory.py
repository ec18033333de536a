"""The lifetimes of the rewritten model. It asks the runtime's own schedule what each region saves."""

from collections.abc import Mapping, Sequence
from functools import partial

import onnx_ir as ir

from comet_graph.estimation.lifetimes import Lifetimes
from comet_graph.estimation.planned_tiles import planned_tiles
from comet_graph.estimation.region_work import RegionWork
from comet_graph.estimation.timeline import Sizer
from comet_graph.ir.plan import Plan, elements, size, total_size
from comet_graph.runtime.spec import Edge
from comet_graph.runtime.steps.schedule import Schedule


def planned_lifetimes(plan: Plan) -> Lifetimes:
    """With the tiles that the plan states. A budget has to cover the steps that probe too."""
    lifetimes, works = outside_tiles(plan)
    probes = isinstance(plan.settings.memory_budget, int)

    def in_use(work: RegionWork, is_backward: bool, batch: int) -> float:
        memory = work.memory(batch, planned_tiles(plan, work.region, batch))
        return memory.backward + probes * memory.probing if is_backward else memory.forward

    for index, work in works.items():
        lifetimes.workspace(index, partial(in_use, work, False), partial(in_use, work, True) if work.flows else None)
    return lifetimes


def outside_tiles(plan: Plan) -> tuple[Lifetimes, dict[int, RegionWork]]:
    """All that doesn't depend on how regions are cut, and by unit, the rest."""
    lifetimes, edges = Lifetimes(plan, plan.units), plan.edges
    works: dict[int, RegionWork] = {}
    origins: dict[str, Schedule] = {}
    behind: dict[str, set[str]] = {}  # by value, the stored values that backward gets it from
    saving: dict[str, list[int]] = {}  # by stored value, the units that read it, the one that stores it first
    heads = [region.steps[0] for region in plan.regions]
    lifetimes.postponed = {str(step.inputs[1]) for step in heads if step.kernel == "tied_cross_entropy"}
    for index, unit in enumerate(plan.units):
        if unit.region is None:
            lifetimes.add_generic(index, unit.nodes[0])
            continue
        region = unit.region
        schedule = Schedule(region, edges, [name in plan.differentiated for name in region.arguments], training=True)
        origins |= {
            name: schedule for name in schedule.producers if name in schedule.needed and schedule.is_derived(name)
        }
        lifetimes.add_flow(index, _values(plan, region.arguments), _values(plan, region.outputs), is_view=False)
        for name in sorted(_stored_behind(schedule, behind)):
            saving.setdefault(name, []).append(index)
        _add_masks(lifetimes, index, schedule)
        work = works[index] = RegionWork(plan, unit, schedule, origins)
        if work.postponed:
            last = lifetimes.backward(min(lifetimes.position[node] for node in work.postponed[0].consumers()))
            lifetimes.allocate(unit.name, "workspace", work.last_bytes, last, "last")
            lifetimes.read(str(region.steps[0].inputs[0]), "activation", last)
        elif work.is_head:
            lifetimes.allocate(unit.name, "gradient", partial(total_size, work.trained), index, "early")
            lifetimes.read(unit.name, "gradient", lifetimes.backward(index), "early")
    for name, units in saving.items():
        _add_saved(lifetimes, name, units, edges)
        if name in edges and edges[name].action == "compress":
            works[units[0]].encodes.append(name)
    lifetimes.add_shared_gradients()
    return lifetimes, works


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
