"""The memory and the time of one region, for each way to cut it."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.estimation.costs import Cost, Prices, total
from comet_graph.estimation.lifetimes import cast_weight_bytes
from comet_graph.estimation.planned_tiles import Tiles
from comet_graph.estimation.unfolding import unfolded_bytes
from comet_graph.estimation.working_set import BackwardWalk, Changes, forward_changes, fused_steps, runs_again
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, Unit, elements, kernel_of, size, total_size
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.tied_loss import TiedCrossEntropy
from comet_graph.runtime.steps.schedule import Schedule
from comet_graph.runtime.tiles import least_tile_bytes

UNFUSED_NORM_PASSES = 8  # what a norm's backward takes on top, if its input has no code on the norm's own grid

_SCORES_ALIVE = 3, 4  # in forward and in backward
_QUERIES_WITH_SCORES = 64
_BESIDE_SCORES = 1.5  # copies of the queries, keys and values and sums of their gradients, for each of those
_IN_BOTH_TYPES = 1.5  # under autocast, a tile of logits exists narrow and wide
_PROBE_TILES = 3.0  # of a region's largest value, in the few steps that probe
_HEAD_LAUNCHES = 14  # for each tile of logits


class Memory(NamedTuple):
    """Bytes beside the values and gradients that exist whole."""

    forward: float
    backward: float
    probing: float  # on top of backward's


class RegionWork:
    def __init__(self, plan: Plan, unit: Unit, schedule: Schedule, origins: Mapping[str, Schedule]) -> None:
        self.plan, self.nodes, self.schedule = plan, unit.nodes, schedule
        self.region, self.flows = region, flows = schedule.region, schedule.flows
        self.forward_changes, self.walk = forward_changes(schedule), BackwardWalk(schedule, origins)
        self.origins = origins
        self.encodes: list[str] = []  # the codes that this region is the first to need
        self.cast_bytes = sum(cast_weight_bytes(node, plan) for node in unit.nodes)
        self.unfolding = [node for node in unit.nodes if unfolded_bytes(node, plan, 1)]
        self.trained = [x for x in self._values(region.shared) if x.name in flows and x.is_initializer()]
        # A head tiles by itself, and finds its weights' gradients in forward.
        self.is_head = region.steps[0].prototype.indivisible and hasattr(region.steps[0].prototype, "fineness")
        # Or else it leaves a tied table's for the end of backward.
        self.postponed = self.trained if isinstance(region.steps[0].prototype, TiedCrossEntropy) else []
        self.trained = [] if self.postponed else self.trained
        # Convolutions work on channels-last copies of their weights.
        self.copied = self._values([str(s.inputs[1]) for s in region.steps if s.kernel.startswith("conv")])
        self.gradients = [name for name in region.inputs if name in flows]
        self.reused = _overlap(self._values(region.consumes), self._values(region.outputs))
        self.reused_gradients = _overlap(self._values(region.private), self._values(self.gradients))
        self._sizes: dict[int, dict[str, int]] = {}

    def memory(self, batch: int, tiles: Tiles, fineness: float | None = None) -> Memory:
        sizes, is_cut = self._sizes_at(batch), tiles.count > 1
        whole = self._whole_in_sample(tiles)
        tile = {name: count / (tiles.slices if name in whole else tiles.count) for name, count in sizes.items()}
        beside = max((unfolded_bytes(node, self.plan, batch) for node in self.unfolding), default=0) / tiles.count
        beside += 2 * total_size(self.copied, batch) + self.cast_bytes
        scores = self._scores(batch, tiles)
        forward = _most(self.forward_changes, tile) + scores * _SCORES_ALIVE[0]
        backward = _most(self.walk.changes, tile) + scores * _SCORES_ALIVE[1]
        if is_cut:
            forward -= total_size(self.reused, batch)
            backward -= total_size(self.reused_gradients, batch)
        else:  # its tiles are its results, which are counted already
            forward = max(forward - sum(sizes[name] for name in self.region.outputs), 0)
            backward = max(backward - sum(sizes[name] for name in self.gradients), 0)
        gradients = total_size(self.trained, batch)
        if self.is_head:
            own = max(self._head_bytes(batch, fineness) - gradients, 0)
            return Memory(
                forward + beside + own, backward + beside + own * (self.plan.settings.precision == "float16"), 0
            )
        if is_cut and self.trained:  # summed in float32, beside one tile's term
            gradients = sum(max(size(x, batch), 4 * elements(x, batch)) for x in self.trained)
            gradients += max(size(x, batch) for x in self.trained)
        probing = 0.0
        if self.walk.decoded:  # a probe changes a code and derives from it again
            derived = [tile[name] for name in self.walk.replayed if self.schedule.edges[name].action == "recompute"]
            probing = _PROBE_TILES * max(tile.values()) + sum(sorted(derived)[-2:])
        return Memory(forward + beside, (backward + beside + gradients) * bool(self.flows), probing)

    def cost(self, prices: Prices, tiles: Tiles, fineness: float | None = None) -> Cost:
        """Forward and backward."""
        batch, values, count = prices.batch, self.plan.values, math.ceil(tiles.slices) * tiles.per_sample
        whole = self._whole_in_sample(tiles) if tiles.per_sample > 1 else ()
        parts = [self._uncut(prices)]
        if self.is_head:
            return total([*parts, self._head_cost(prices, fineness)])
        # What every tile of a sample needs whole is decoded or derived for each.
        again = [prices.decode(values[name]) for name in self.walk.decoded if name in whole]
        again += [prices.forward(self._producer(name)) for name in self.walk.replayed if name in whole]
        parts += [cost.times(tiles.per_sample - 1)._replace(launches=0) for cost in again]
        weights = 0.0
        if count > 1:
            parts += [prices.passes(values[name], 2) for name in (*self.region.outputs, *self.gradients)]
            # The rows that the next tile needs again are joined to its own.
            windows = [node for node in self.nodes if node.op_type.startswith("conv") and tiles.per_sample > 1]
            parts += [prices.passes(values[str(node.inputs[0].name)], 4) for node in windows]  # type: ignore[union-attr]
            parts.append(Cost(len(self.trained)))
            weights = 3 * total_size(self._values(self.region.shared), batch)
            weights += sum(2 * size(x, batch) + 8 * elements(x, batch) for x in self.trained)
        launches, traffic, beyond = total(parts)
        if max(self._sizes_at(batch).values()) <= prices.device.cache * tiles.count:
            traffic /= 2
        return Cost(launches * count, traffic + weights * (count - 1), beyond)

    def last_bytes(self, batch: int) -> float:
        """What a postponed gradient takes. A narrow table's is summed in float32 and then cast."""
        (table,), logits = self.postponed, self._last_logits(batch)
        count, is_narrow = elements(table, batch), size(table, batch) < 4 * elements(table, batch)
        return logits + self.cast_bytes + (4 * count + max(size(table, batch) - logits, 0)) * is_narrow

    def _last_logits(self, batch: int) -> int:
        kernel = self.region.steps[0].prototype
        assert isinstance(kernel, TiedCrossEntropy)
        return 4 * kernel.last_logits(annotations.shape_at(self.postponed[0], batch) or (), self.plan.settings.device)

    def _uncut(self, prices: Prices) -> Cost:
        if (known := getattr(self, "_priced", None)) is not None and known[0] is prices:
            return known[1]  # type: ignore[no-any-return]
        values, fused, parts = self.plan.values, fused_steps(self.schedule), [Cost()]
        for node in self.nodes:
            name, kernel = str(node.outputs[0].name), kernel_of(node)
            is_norm = isinstance(kernel, LiveNorm)
            if is_norm or name not in fused:
                parts.append(prices.forward(node))
            if name not in self.flows or (name in self.walk.fused and not is_norm):
                continue
            parts.append(prices.backward(node))
            if runs_again(kernel):
                parts.append(prices.forward(node))
            if is_norm and name not in self.walk.fused:
                parts.append(prices.passes(node.outputs[0], UNFUSED_NORM_PASSES))
                if (source := str(self.schedule.producers[name].inputs[0])) in self.origins:  # for the correction
                    parts.append(prices.forward(self._producer(source)))
            if (
                is_norm and self.schedule.producers[name].inputs[0] in self.schedule.producers
            ):  # one more sweep each way
                leading = self.schedule.leading_to(str(self.schedule.producers[name].inputs[0]))
                parts += [prices.forward(self.nodes[index]) for index in leading]
                parts.append(prices.passes(node.outputs[0], 4))
        parts += [prices.encode(values[name]) for name in self.encodes if self.schedule.edges[name].grid == "rms"]
        parts += [prices.decode(values[name]) for name in self.walk.decoded]
        parts += [prices.forward(self._producer(name)) for name in self.walk.replayed]
        self._priced = prices, total(parts)
        return self._priced[1]

    def _whole_in_sample(self, tiles: Tiles) -> set[str]:
        """The values that a tile needs all of its sample of, such as attention's keys, and what they come from."""
        if tiles.per_sample == 1:
            return set()
        pending = [name for name in (*self.region.inputs, *self.schedule.producers) if name not in tiles.axes]
        found = set(pending)
        while pending:
            if (origin := self.origins.get(name := pending.pop())) is not None:
                parents = {parent for parent in origin.producers[name].inputs if parent} - found
                found |= parents
                pending += parents
        return found

    def _sizes_at(self, batch: int) -> dict[str, int]:
        if batch not in self._sizes:
            changed = (name for name, count in (*self.forward_changes, *self.walk.changes) if count)
            names = {*changed, *self.walk.replayed, *self.gradients, *self.schedule.producers}
            self._sizes[batch] = {name: size(self.plan.values[name], batch) for name in names}
        return self._sizes[batch]

    def _head_bytes(self, batch: int, fineness: float | None) -> int:
        step = self.region.steps[0]
        kernel = step.prototype if fineness is None else dataclasses.replace(step.prototype, fineness=fineness)  # type: ignore[type-var]
        shapes = [annotations.shape_at(self.plan.values[name], batch) or () if name else () for name in step.inputs]
        own = kernel.workspace_bytes(shapes, [name in self.flows for name in step.inputs], self.plan.settings.device)
        is_narrow = self.cast_bytes or any(
            x.dtype and x.dtype.itemsize < 4 for x in self._values(self.region.inputs[:1])
        )
        return round(own * (_IN_BOTH_TYPES if is_narrow else 1))

    def _head_cost(self, prices: Prices, fineness: float | None) -> Cost:
        """What its tiles add."""
        batch, weight = prices.batch, self.plan.values[str(self.region.steps[0].inputs[1])]
        logits = 4 * prices.logits(self.nodes[0])
        sums = 4 * sum(elements(x, batch) for x in self.trained)
        count = max(logits / max(self._head_bytes(batch, fineness) - sums, 1), 1)
        # With a frozen weight, a tile is a block of tokens and classes.
        rereads = count * 2 * (size(weight, batch) + sums) if sums else count**0.5 * 2 * size(weight, batch)
        parts = [Cost(_HEAD_LAUNCHES * count, rereads)]
        if self.postponed:
            each = Cost(_HEAD_LAUNCHES, size(weight, batch) + 8 * elements(weight, batch))
            parts += [prices.forward(self.nodes[0]), each.times(max(logits / self._last_logits(batch), 1))]
        return total(parts)

    def _scores(self, batch: int, tiles: Tiles) -> float:
        """The bytes of an attention's scores, where PyTorch has no fused kernel that avoids them."""
        found = 0.0
        for step in self.region.steps if self.plan.settings.device == "cpu" else ():
            if step.kernel != "attention":
                continue
            query, key = (annotations.shape_at(self.plan.values[str(name)], batch) or () for name in step.inputs[:2])
            scores = 4 * math.prod(query[:-1]) * key[-2]
            if step.prototype.indivisible or not self.flows.isdisjoint(step.inputs[3:]):
                found = max(found, scores / tiles.count)
            elif step.attributes["dropout"]:  # it takes a few queries at a time
                piece = max(least_tile_bytes("cpu"), scores / tiles.slices * _QUERIES_WITH_SCORES / query[-2])
                beside = _BESIDE_SCORES * 4 * math.prod(query) / tiles.count
                found = max(found, min(scores / tiles.count, piece) + beside)
        return found

    def _producer(self, name: str) -> ir.Node:
        node = self.plan.values[name].producer()
        assert node is not None
        return node

    def _values(self, names: Sequence[str]) -> list[ir.Value]:
        return [self.plan.values[name] for name in names]


def _most(changes: Changes, tile: Mapping[str, float]) -> float:
    return max(itertools.accumulate(tile[name] * count for name, count in changes if count), default=0)


def _overlap(donors: list[ir.Value], takers: list[ir.Value]) -> list[ir.Value]:
    offered = Counter((annotations.sizes(value), value.dtype) for value in donors)
    found = []
    for value in takers:
        if offered[key := (annotations.sizes(value), value.dtype)] > 0:
            offered[key] -= 1
            found.append(value)
    return found
