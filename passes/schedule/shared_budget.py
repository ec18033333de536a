"""Holds the graphs of one call to one budget. Each was planned for "min", since it couldn't know of the others."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.estimation.timeline import Timeline, joined
from comet_graph.ir.plan import Plan
from comet_graph.passes.schedule.fit_budget import RESERVE
from comet_graph.runtime.spec import DERIVED


def share_budget(plans: Sequence[Plan], budget: int) -> bool:
    """Offloads the earliest values until the joint peak fits, and says whether it does. `plans` run in order."""
    stored = [
        (plan, name)
        for plan in plans
        for name in plan.values
        if name in plan.choices and plan.choices[name].edge.action not in DERIVED
    ]

    def fits_with(count: int) -> bool:
        for place, (plan, name) in enumerate(stored):
            choice = plan.choices[name]
            plan.choices[name] = replace(choice, edge=replace(choice.edge, offload=place < count))
        parts = [_timeline(plan, after, budget) for plan, after in itertools.zip_longest(plans, plans[1:])]
        return joined(parts).peak(plans[0].batch) <= budget * (1 - RESERVE)

    return not plans or fits_with(0) or fits_with(bisect.bisect_left(range(len(stored)), True, key=fits_with))


def _timeline(plan: Plan, after: Plan | None, budget: int) -> Timeline:
    """With the steps that probe. Its results last only if the next graph keeps its inputs as they are."""
    lifetimes = planned_lifetimes(replace(plan, settings=replace(plan.settings, memory_budget=budget)))
    if after is None or any(_stays(after, str(x.name)) for x in after.model.graph.inputs):
        return lifetimes.timeline
    results = {lifetimes.storage.get(str(y.name), y.name) for y in plan.model.graph.outputs}
    turn, results = len(plan.units), {name for name in results if not _stays(plan, str(name))}
    allocations = [
        replace(each, last=turn - 1)
        if each.name in results and (each.kind, each.last) == ("activation", turn)
        else each
        for each in lifetimes.timeline.allocations
    ]
    return Timeline(lifetimes.steps, allocations)


def _stays(plan: Plan, name: str) -> bool:
    edge = plan.choices[name].edge if name in plan.choices else None
    return name in plan.readers if edge is None else edge.action == "keep" and not edge.offload
