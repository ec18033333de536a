"""The plans worth weighing: a few sets of actions, from keeping everything to replaying all that can be.

Each leaves its tiles open. For any peak, every region then takes the fastest tiles that stay under it.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from comet_graph.estimation.costs import Cost, Prices, device_of, total
from comet_graph.estimation.planned_memory import outside_tiles
from comet_graph.estimation.planned_tiles import Cutter, Tiles
from comet_graph.estimation.region_work import RegionWork
from comet_graph.ir.plan import Choice, Plan, Point, is_kernel, size
from comet_graph.passes.schedule.choose_actions import finish, first_choices
from comet_graph.passes.schedule.choose_tiles import remade_norms
from comet_graph.passes.schedule.form_regions import form_regions
from comet_graph.passes.schedule.replays import Replays
from comet_graph.passes.schedule.tied_heads import postpone, tied_heads
from comet_graph.runtime.spec import Region, Step
from comet_graph.runtime.tiles import least_tile_bytes

_KEEPING_STAGES = 4
_REPLAY_STAGES = 8  # each saves about this fraction of what is held with no replay, and at most a third of the rest
_DEAREST = 2.0  # replays at the price at which saving all that is held would take this many steps aren't worth it
_HEAD_FINENESS = (0.25, 0.5, 1.0, 2.0, 4.0)
_PROBES_MAY_ADD = 1.3  # without a budget, the few steps that probe may peak this many times higher
_NEXT_PEAK = 1.03


class Cut(NamedTuple):
    asked: int  # the number of tiles that the plan would state
    tiles: Tiles
    fineness: float | None = None  # for a head, which tiles by itself


def counts_to_price(finest: float) -> list[int]:
    """Powers of two, so that neighbouring regions' tiles nest."""
    return [2**power for power in range(int(math.log2(max(finest * 1.25, 1))) + 1)]


class Layout:
    """One way to form regions, and how each could be cut."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.units = plan, plan.units
        self._cuts: dict[tuple[Region, int], tuple[Cutter, list[Cut]]] = {}
        self._prices: dict[int, Prices] = {}

    def prices(self, batch: int) -> Prices:
        return self._prices.setdefault(batch, Prices(self.plan, batch))

    def cuts(self, work: RegionWork, batch: int) -> tuple[Cutter, list[Cut]]:
        region, device = work.region, device_of(self.plan)
        if (region, batch) not in self._cuts:
            cutter = Cutter(self.plan, region, batch)
            if work.is_head:
                cuts = [Cut(1, cutter.cut(1), fineness) for fineness in _HEAD_FINENESS]
            else:
                finest = min(region.share * device.most_tiles, cutter.largest_bytes / device.least_tile)
                by_tiles = {cutter.cut(count): count for count in reversed(counts_to_price(finest))}
                cuts = [Cut(count, tiles) for tiles, count in reversed(by_tiles.items())]
            self._cuts[region, batch] = cutter, cuts
        return self._cuts[region, batch]


class Option(NamedTuple):
    point: Point
    candidate: "Candidate"
    picks: Sequence[int]  # by region, which of its cuts


class Candidate:
    def __init__(self, layout: Layout, choices: Mapping[str, Choice], keeps: bool = False, replays: bool = False):
        """`keeps` says that a value worth a code has none, and `replays` that a layer runs again to save one."""
        self.layout, self.choices, self.keeps, self.replays = layout, dict(choices), keeps, replays
        plan = self.plan = layout.plan
        plan.units, plan.choices = layout.units, self.choices
        lifetimes, self.works = outside_tiles(plan)
        self.timeline = lifetimes.timeline
        self._tables: dict[int, _Table] = {}

    @functools.cached_property
    def held(self) -> int:
        return self.timeline.held(self.plan.batch)

    def floor(self, batch: int) -> int:
        """Its smallest peak."""
        return math.ceil(self._needs(batch).floor)

    def binding_unit(self, batch: int) -> int:
        """The last unit whose smallest need is near the peak. Only what is stored before that can lower it."""
        needs = self._needs(batch)
        least = needs.by_unit.copy()
        least[list(self.works)] = needs.by_cut.min(1, initial=math.inf)
        return int(np.flatnonzero(least >= 0.85 * least.max(initial=0)).max(initial=0))

    def options(self, batch: int, room: float | None = None) -> Iterator[Option]:
        """From its smallest peak to its fastest step, or else the fastest that fits the room."""
        needs, device, prices = self._needs(batch), device_of(self.plan), self.layout.prices(batch)
        costs = np.zeros((*needs.by_cut.shape, len(Cost._fields)))
        for row, work in enumerate(self.works.values()):
            for column, cut in enumerate(self.layout.cuts(work, batch)[1]):
                costs[row, column] = work.cost(prices, cut.tiles, cut.fineness)
        generic = [unit.nodes[0] for unit in self.layout.units if not is_kernel(unit.nodes[0])]
        offloaded = sum(a.size(batch) for a in self.timeline.allocations if a.kind == "offloaded")
        rest = total(
            [Cost(beyond=offloaded / device.offload), *map(prices.forward, generic), *map(prices.backward, generic)]
        )
        busy, rows = device.busy(Cost(*np.moveaxis(costs, -1, 0))), np.arange(len(costs))
        most = max(needs.by_cut[np.isfinite(needs.by_cut)].max(initial=0), needs.floor)
        steps = math.ceil(math.log(max(most, 1) / max(needs.floor, 1), _NEXT_PEAK))
        for limit in [room] if room is not None else needs.floor * _NEXT_PEAK ** np.arange(steps + 1):
            picks = np.where(needs.by_cut <= limit, busy, math.inf).argmin(1)
            peak = max(needs.by_cut[rows, picks].max(initial=0), needs.by_unit.max(initial=0))
            seconds = device.seconds(Cost(*(costs[rows, picks].sum(0) + rest)))
            yield Option(Point(math.ceil(peak), float(seconds)), self, picks.tolist())

    def apply(self, picks: Sequence[int]) -> None:
        """Makes it the plan."""
        plan = self.plan
        plan.units, plan.choices = self.layout.units, self.choices
        for work, pick in zip(self.works.values(), picks, strict=True):
            region, (cutter, cuts) = work.region, self.layout.cuts(work, plan.batch)
            count, _, fineness = cuts[pick]
            if fineness is not None:
                (step,) = region.steps
                region.steps = [Step(step.output, step.kernel, step.inputs, **step.attributes | {"fineness": fineness})]
            # An uncut region stays so on larger inputs, until its tiles would run at full speed.
            full_speed = (
                least_tile_bytes(plan.settings.device) * cutter.largest_elements // max(cutter.largest_bytes, 1)
            )
            region.device, region.tiles = plan.settings.device, count
            region.tile_elements = max(-(-cutter.largest_elements // count), full_speed * (count == 1), 1)

    def _needs(self, batch: int) -> "_Table":
        if batch not in self._tables:
            in_use, has_budget = self.timeline.in_use(batch), isinstance(self.plan.settings.memory_budget, int)
            count = len(in_use) // 2
            by_unit = np.maximum(in_use[:count], in_use[count:][::-1])
            by_unit[list(self.works)] = 0
            cuts = [self.layout.cuts(work, batch)[1] for work in self.works.values()]
            by_cut = np.full((len(cuts), max(map(len, cuts), default=1)), math.inf)
            for row, (index, work) in enumerate(self.works.items()):
                for column, cut in enumerate(cuts[row]):
                    memory = work.memory(batch, cut.tiles, cut.fineness)
                    backward = in_use[-1 - index] + memory.backward
                    probing = (backward + memory.probing) / (1 if has_budget else _PROBES_MAY_ADD)
                    by_cut[row, column] = max(in_use[index] + memory.forward, backward, probing)
            self._tables[batch] = _Table(by_unit, by_cut)
        return self._tables[batch]


@dataclass(frozen=True)
class _Table:
    """The bytes in use at each unit's worst moment."""

    by_unit: np.ndarray  # 0 for a region
    by_cut: np.ndarray  # by region and cut

    @property
    def floor(self) -> float:
        return float(max(self.by_unit.max(initial=0), self.by_cut.min(1).max(initial=0)))


def candidates(plan: Plan) -> list[Candidate]:
    """Those that offload nothing."""
    first, heads, found = first_choices(plan), tied_heads(plan), list[Candidate]()
    for remade, postponed in itertools.product(remade_norms(plan), [[], heads] if heads else [[]]):
        if found:
            form_regions(plan, remade)
            postpone(plan, postponed)
        layout = Layout(plan)
        finish(plan, first)
        compressed = Candidate(layout, plan.choices)
        found += [*(() if remade else _keeping(compressed)), compressed, *_replaying(compressed, first)]
    return found


def _keeping(compressed: Candidate) -> Iterator[Candidate]:
    """The latest values go without a code first, since they are held for the shortest time."""
    plan, choices = compressed.plan, dict(compressed.choices)
    edges = {name: choices[name].edge for name in reversed(plan.values) if name in choices}
    names = [name for name, edge in edges.items() if edge.action == "compress" and not edge.pinned]
    sums = list(itertools.accumulate(size(plan.values[name], plan.batch) for name in names))
    for _, stage in itertools.groupby(
        zip(names, sums, strict=True), lambda pair: -(-_KEEPING_STAGES * pair[1] // max(sums[-1], 1))
    ):
        for name, _ in stage:
            choices[name] = Choice(replace(edges[name], action="keep"), "the budget has room for it")
        yield Candidate(compressed.layout, choices, keeps=True)


def _replaying(last: Candidate, first: Mapping[str, Choice]) -> Iterator[Candidate]:
    plan, layout, batch = last.plan, last.layout, last.plan.batch
    plan.units, plan.choices = layout.units, last.choices
    replays = Replays(plan, first, last.works, layout.prices(batch))
    held = at_first = max(float(last.timeline.held(batch)), 1)
    dearest = _DEAREST * min(option.point.seconds for option in last.options(batch)) / held
    while saved := replays.take(min(at_first / _REPLAY_STAGES, held / 3), dearest, last.binding_unit(batch).__ge__):
        finish(plan, first, replays.replayed, replays.added)
        yield (last := Candidate(layout, plan.choices, replays=True))
        held = max(held - saved, at_first / _REPLAY_STAGES)


def offloading(resident: Candidate, count: int | None = None) -> Candidate:
    """With its first `count` stored values offloaded, or all of them."""
    choices = dict(resident.choices)
    stored = [
        name for name in resident.plan.values if name in choices and choices[name].edge.action in ("keep", "compress")
    ]
    for name in stored[:count]:
        choices[name] = replace(choices[name], edge=replace(choices[name].edge, offload=True))
    return Candidate(resident.layout, choices, replays=resident.replays)
