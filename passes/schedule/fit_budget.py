"""Picks the fastest mix of keep, compress, recompute and offload whose peak fits the memory budget.

Every way to save memory is a move with a price in seconds per byte. Starting from keeping everything, moves are
taken cheapest first, and among equals earliest first, because an early value is held longest. If all
but offloading fall short, the plan's effort rises first: finer tiles, then replayed layers.

Before: actions chosen with no budget in mind. After: the plan fits, or the budget is refused.
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.plan import Choice, Effort, Plan, elements, is_kernel, kernel_of, size
from comet_graph.passes.analysis.planned_memory import planned_lifetimes
from comet_graph.passes.analysis.timeline import Timeline
from comet_graph.passes.analysis.totals import largest
from comet_graph.passes.schedule.choose_actions import choose_actions, is_available, mark_derived
from comet_graph.passes.schedule.choose_tiles import choose_tiles
from comet_graph.passes.schedule.find_readers import find_readers
from comet_graph.passes.schedule.form_regions import form_regions, sliced_inputs
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.sizes import format_size

RESERVE = 0.05  # of the budget, for fragmentation and for estimates that fall short


@dataclass(frozen=True)
class _Speeds:
    """Rough rates per second. Only their ratios matter."""

    flops: float
    codec_bytes: float  # encoding and decoding together
    offload_bytes: float  # out and back together


_SPEEDS = {"cpu": _Speeds(1e11, 3e9, 1e9), "cuda": _Speeds(2e13, 2e11, 1e10)}


@dataclass(frozen=True)
class _Move:
    action: str  # "compress", "recompute" or "offload"
    name: str


def fit_budget(plan: Plan) -> None:
    budget = plan.settings.memory_budget
    if not isinstance(budget, int):
        return
    room = budget * (1 - RESERVE)
    is_open = plan.settings.batch is None and annotations.fixed_batch(plan.model) is None
    options: list[_Options] = []
    for effort in Effort:
        options.append(_Options(plan, effort))
        if not is_open and options[-1].resident.peak(plan.batch) <= room:
            break

    def resident_peak(batch: int) -> int:
        return min(each.resident.peak(batch) for each in options)

    def least_peak(batch: int) -> int:
        return min(resident_peak(batch), *(each.smallest.peak(batch) for each in options))

    if is_open:
        plan.largest_batch = _largest_batch(least_peak, room)
        plan.largest_batch_without_offload = _largest_batch(resident_peak, room)
        plan.batch = max(plan.largest_batch, 1)
    if least_peak(plan.batch) > room:
        raise CometError(_refusal(plan.batch, budget, least_peak, options[-1].resident.peak(plan.batch)))
    offloads = resident_peak(plan.batch) > room
    chosen = next(each for each in options if (each.smallest if offloads else each.resident).peak(plan.batch) <= room)
    most = len(chosen.moves) if offloads else chosen.resident_moves
    count = bisect.bisect_left(range(most), True, key=lambda count: chosen.taking(count).peak(plan.batch) <= room)
    _note_working_sets(plan, chosen.taking(count))


class _Options:
    """The moves that one level of effort allows."""

    def __init__(self, plan: Plan, effort: Effort) -> None:
        if effort != plan.effort:
            plan.effort = effort
            for step in (choose_tiles, form_regions, find_readers, choose_actions):
                step(plan)
        self.plan, self.effort = plan, effort
        self.units, self.readers, self.choices = plan.units, plan.readers, plan.choices
        self.moves = _moves(plan)
        self.resident_moves = sum(move.action != "offload" for move in self.moves)
        self.resident, self.smallest = self.taking(self.resident_moves), self.taking(len(self.moves))

    def taking(self, count: int) -> Timeline:
        plan = self.plan
        plan.effort, plan.units, plan.readers = self.effort, self.units, self.readers
        _apply(plan, self.choices, self.moves[:count])
        return planned_lifetimes(plan).timeline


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


def _moves(plan: Plan) -> list[_Move]:
    speeds = _SPEEDS.get(plan.settings.device, _SPEEDS["cuda"])
    order = {name: index for index, name in enumerate(plan.values)}
    stored = sorted(
        (n for n, c in plan.choices.items() if c.edge.action in ("keep", "compress")), key=order.__getitem__
    )
    priced: list[tuple[float, _Move]] = []
    gone: set[str] = set()
    for name in stored:
        edge = plan.choices[name].edge
        rival = 1 / (speeds.codec_bytes if edge.action == "compress" else speeds.offload_bytes)
        price = (
            _recompute_flops(plan, plan.values[name], gone) / speeds.flops / max(size(plan.values[name], plan.batch), 1)
        )
        if price < rival and not edge.pinned:
            gone.add(name)
            priced.append((price, _Move("recompute", name)))
        elif edge.action == "compress":
            priced.append((rival, _Move("compress", name)))
    cheapest_first = [move for _, move in sorted(priced, key=lambda pair: pair[0])]
    return cheapest_first + [_Move("offload", name) for name in stored if name not in gone]


def _recompute_flops(plan: Plan, value: ir.Value, gone: set[str]) -> float:
    """Infinite unless one layer and a few cheap kernels lead to the value from others that are kept exactly."""
    flops, layers, pending = 0.0, 0, [value]
    for _ in range(8):
        node = pending.pop().producer()
        if node is None or not is_kernel(node):
            return math.inf
        kernel, count = kernel_of(node), elements(node.outputs[0], plan.batch)
        if isinstance(kernel, Weighted) and (weight := node.inputs[1]) is not None:
            channels = (annotations.shape_at(node.outputs[0], 1) or (1, 1))[-1 if node.op_type == "linear" else 1]
            flops += 2 * count * elements(weight, 1) / max(channels, 1)
            layers += 1
        elif not kernel.cheap:
            return math.inf
        flops += 40 * count  # a pass through memory
        for parent in sliced_inputs(node):
            action = plan.choices[str(parent.name)].edge.action if parent.name in plan.choices else "keep"
            if action == "compress" or parent.name in gone or layers > 1:
                return math.inf
            if action != "keep" or not is_available(plan, parent):
                pending.append(parent)
        if not pending:
            return flops
    return math.inf


def _apply(plan: Plan, unbudgeted: dict[str, Choice], moves: list[_Move]) -> None:
    plan.choices = dict(unbudgeted)
    for name, choice in unbudgeted.items():
        if choice.edge.action == "compress" and not choice.edge.pinned:
            plan.choices[name] = Choice(replace(choice.edge, action="keep"), "the budget has room for it")
    for move in moves:
        if move.action == "compress":
            plan.choices[move.name] = unbudgeted[move.name]
        elif move.action == "recompute":
            mark_derived(plan, plan.values[move.name], "recompute")
        else:
            choice = plan.choices[move.name]
            plan.choices[move.name] = replace(choice, edge=replace(choice.edge, offload=True))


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
