"""Picks the plan's point on the curve of time against peak, and with it each value's action and each region's tiles.

- With no budget: the fastest plan with half of checkpointing's peak, made smaller while that is nearly free.
- With a budget in bytes: the fastest that fits. It offloads only if nothing else does.
- With "min": the smallest that is worth its time.

Before: regions, readers and actions. After: the plan is complete and fits, or the budget is refused.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Sequence

from comet_graph.errors import CometError
from comet_graph.estimation.checkpointing import alternatives
from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.estimation.timeline import Timeline
from comet_graph.estimation.totals import FINER_CODES, largest
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, size
from comet_graph.passes.schedule.candidates import Candidate, Option, candidates, offloading
from comet_graph.runtime.tiles import least_tile_bytes
from comet_graph.settings import SMALLEST
from comet_graph.sizes import format_size

RESERVE = 0.05  # of the budget, for fragmentation and for estimates that fall short

# The percent of time that one percent of the peak is worth.
_NEARLY_FREE = 0.14
_ABOVE_GOAL = 1.0
_FOR_SMALLEST = 2.0
_AFFORDABLE = 1.15  # times checkpointing's step is the limit for "min", and that step itself for the default
_PAST_LIMIT = 5  # beyond it, each percent of time counts as this many more
_GOAL = 0.47  # of checkpointing's peak: half, less a margin for the model's error
_SIBLINGS = 8  # taken to run beside a graph that serves one of a list of submodules
_NEGLIGIBLE = 4  # in tiles that run at full speed: a peak that isn't worth any time


def fit_budget(plan: Plan) -> None:
    found, budget = candidates(plan), plan.settings.memory_budget
    chosen = _within(plan, found, budget) if isinstance(budget, int) else None
    options = [option for candidate in found for option in candidate.options(plan.batch)]
    plan.alternatives = dict(zip(("plain", "checkpointing"), alternatives(plan), strict=True))
    chosen = chosen or (_smallest(plan, options) if budget == SMALLEST else _default(plan, options))
    plan.curve, plan.seconds = [option.point for option in _frontier([*options, chosen])], chosen.point.seconds
    chosen.candidate.apply(chosen.picks)
    if isinstance(budget, int):
        _note_working_sets(plan, planned_lifetimes(plan).timeline)
    elif budget == SMALLEST:
        for region in plan.regions:
            region.fineness = 2.0


def _frontier(options: Iterable[Option]) -> list[Option]:
    found: list[Option] = []
    for option in sorted(options, key=lambda option: option.point):
        if not found or option.point.seconds < found[-1].point.seconds:
            found.append(option)
    return found


def _default(plan: Plan, options: Sequence[Option]) -> Option:
    negligible, remedy = _NEGLIGIBLE * least_tile_bytes(plan.settings.device), plan.alternatives["checkpointing"]
    results = sum(size(y, plan.batch) for y in plan.model.graph.outputs)  # which the next block's checkpoint holds
    goal = max(_GOAL * (remedy.peak + _SIBLINGS * plan.is_repeated * results), negligible)

    def to_the_goal(option: Option) -> float:
        return _felt(option.point.seconds, remedy.seconds) * max(_load(option) / goal, 1) ** _ABOVE_GOAL

    def best(among: Sequence[Option]) -> Option:
        most = _load(min(among, key=to_the_goal))
        smaller = (option for option in among if _load(option) <= most)
        return min(
            smaller, key=lambda o: _felt(o.point.seconds, remedy.seconds) * (_load(o) + negligible) ** _NEARLY_FREE
        )

    coded = [option for option in options if not option.candidate.keeps]
    direct = best([option for option in coded if not option.candidate.replays])
    # Only the policies that follow the gradient's error, or have none, replay unasked. On a small network a replay can
    # be quicker than a code's launches, but it adds noise and saves little.
    if plan.settings.policy not in ("noise", "lossless") or direct.point.peak <= negligible:
        return direct
    chosen = best([option for option in coded if _load(option) <= max(_load(direct), goal)])
    if not chosen.candidate.replays:
        return chosen
    # A code that a replay starts from often needs a finer bound. Allow for that, if the step stays the quicker one.
    sure = [
        option
        for option in coded
        if _load(option) + (FINER_CODES - 1) * option.candidate.held <= goal and option.point.seconds <= remedy.seconds
    ]
    return chosen if chosen in sure else min(sure, key=lambda option: option.point.seconds, default=chosen)


def _load(option: Option) -> int:
    """The peak, with what the graph's siblings hold meanwhile."""
    return option.point.peak + _SIBLINGS * option.candidate.plan.is_repeated * option.candidate.held


def _smallest(plan: Plan, options: Sequence[Option]) -> Option:
    most, affordable = _load(_default(plan, options)), _AFFORDABLE * plan.alternatives["checkpointing"].seconds
    return min(
        (option for option in options if _load(option) <= most),
        key=lambda option: _felt(option.point.seconds, affordable) * _load(option) ** _FOR_SMALLEST,
    )


def _felt(seconds: float, limit: float) -> float:
    return float(seconds * max(seconds / max(limit, 1e-9), 1) ** _PAST_LIMIT)


def _within(plan: Plan, found: Sequence[Candidate], budget: int) -> Option:
    room = budget * (1 - RESERVE)
    is_open = plan.settings.batch is None and annotations.fixed_batch(plan.model) is None
    # Where nothing needs a code, none is worth its error.
    exact = [each for each in found if all(choice.edge.action != "compress" for choice in each.choices.values())]
    if not is_open and (fitting := _fastest(exact, plan.batch, room) or _fastest(found, plan.batch, room)):
        return fitting
    # For each way to form regions: with no replay, and at its smallest.
    ends = [each for each in found if not (each.keeps or each.replays)]
    ends += [
        min((each for each in found if each.layout is end.layout), key=lambda c: c.floor(plan.batch)) for end in ends
    ]
    ends = list(dict.fromkeys(ends))
    spilling = [offloading(each) for each in ends]

    def resident_peak(batch: int) -> int:
        return min(each.floor(batch) for each in ends)

    def least_peak(batch: int) -> int:
        return min(resident_peak(batch), *(each.floor(batch) for each in spilling))

    if is_open:
        plan.largest_batch = _largest_batch(least_peak, room)
        plan.largest_batch_without_offload = _largest_batch(resident_peak, room)
        plan.batch = max(plan.largest_batch, 1)
    if least_peak(plan.batch) > room:
        raise CometError(_refusal(plan.batch, budget, least_peak, resident_peak(plan.batch)))
    enough = (
        _least_offloaded(resident, plan.batch, room)
        for resident, spilled in zip(ends, spilling, strict=True)
        if spilled.floor(plan.batch) <= room
    )
    chosen = _fastest(found, plan.batch, room) or _fastest(enough, plan.batch, room)
    assert chosen is not None
    return chosen


def _fastest(found: Iterable[Candidate], batch: int, room: float) -> Option | None:
    """Among those within a few percent of each other, the one that changes least."""
    fitting = [option for each in found if each.floor(batch) <= room for option in each.options(batch, room)]
    quick = [o for o in fitting if o.point.seconds <= 1.03 * min(each.point.seconds for each in fitting)]
    return max(quick, key=lambda option: option.candidate.timeline.held(batch), default=None)


def _least_offloaded(resident: Candidate, batch: int, room: float) -> Candidate:
    counts = range(len(resident.choices))
    return offloading(
        resident, bisect.bisect_left(counts, True, key=lambda n: offloading(resident, n).floor(batch) <= room)
    )


def _largest_batch(peak: Callable[[int], int], room: float) -> int:
    return largest(lambda batch: peak(batch) <= room)


def _refusal(batch: int, budget: int, peak: Callable[[int], int], resident: int) -> str:
    least = math.ceil(peak(batch) / (1 - RESERVE) / 2**20)
    fitting = _largest_batch(peak, budget * (1 - RESERVE))
    other = f", or lower the batch to {fitting}" if 0 < fitting < batch else ""
    return (
        f"A memory budget of {format_size(budget)} can't be met at batch {batch}. "
        f"The smallest that can is {least}MiB, and a budget of 'min' reaches about {format_size(resident)} without "
        f"offloading. Raise the budget{other}."
    )


def _note_working_sets(plan: Plan, planned: Timeline) -> None:
    """Tells each region how much it needs beside what earlier regions saved, so the runtime knows when to spill."""
    count = len(plan.units)
    changes = [0.0] * (count + 1)
    for allocation in planned.allocations:
        spillable = allocation.name in plan.choices and allocation.kind in ("code", "activation")
        if (spillable or allocation.kind == "mask") and allocation.first < count <= allocation.last:
            changes[min(2 * count - allocation.last, count)] += allocation.size(plan.batch)
    timeline, saved = planned.in_use(plan.batch), 0.0
    for index, unit in enumerate(plan.units):
        saved += changes[index]
        if unit.region is not None:
            unit.region.working_bytes = max(round(max(timeline[index], timeline[-1 - index]) - saved), 0)
