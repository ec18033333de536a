"""Holds the graphs of one call to one budget. Each was planned for "min", since it couldn't know of the others."""

import bisect
from collections.abc import Sequence
from dataclasses import replace

from comet_graph.ir.plan import Plan
from comet_graph.passes.analysis.planned_memory import planned_lifetimes
from comet_graph.passes.analysis.timeline import joined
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
        probing = (replace(plan, settings=replace(plan.settings, memory_budget=budget)) for plan in plans)
        timeline = joined([planned_lifetimes(plan).timeline for plan in probing])
        return timeline.peak(plans[0].batch) <= budget * (1 - RESERVE)

    return not plans or fits_with(0) or fits_with(bisect.bisect_left(range(len(stored)), True, key=fits_with))
