"""Finds which stored values backward can do without, by running layers again, in the order of their price.

A price is seconds per byte saved. It counts the replay in every region that reads the value, less what that region
replays anyway, so a block's values go one after another until only its input is left.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.estimation.blocks import is_layer, mixes_tokens, residual_blocks
from comet_graph.estimation.costs import Cost, Prices, total
from comet_graph.estimation.region_work import UNFUSED_NORM_PASSES, RegionWork
from comet_graph.ir.plan import Choice, Plan, elements, is_kernel, kernel_of, size
from comet_graph.ir.queries import is_float
from comet_graph.passes.schedule.choose_actions import has_own_bound
from comet_graph.passes.schedule.choose_tiles import TileSizes
from comet_graph.passes.schedule.form_regions import sliced_inputs
from comet_graph.runtime.spec import DERIVED

_WHOLE_KEYS = 4  # where samples are cut, a replayed attention needs its keys and values about this many times


class _Depth(NamedTuple):
    """Of a chain of derived values. Error grows along it, and so does what a tile holds at once."""

    layers: int = 0
    blocks: int = 0  # residual additions
    steps: int = 0

    def plus(self, other: "_Depth") -> "_Depth":
        return _Depth(self.layers + other.layers, self.blocks + other.blocks, self.steps + other.steps)


_DEEPEST = _Depth(layers=4, blocks=1, steps=64)  # a transformer's layer, from its input to its MLP's hidden value


@dataclass
class _Chain:
    """All that lies between a value and what is stored."""

    steps: set[str] = field(default_factory=set)
    sources: dict[str, _Depth] = field(default_factory=dict)


class Replays:
    """`plan.choices` must be as `first` gives them, and `works` the regions' under those."""

    def __init__(self, plan: Plan, first: Mapping[str, Choice], works: Mapping[int, RegionWork], prices: Prices):
        self.plan, self.prices, self.choices = plan, prices, plan.choices
        self.tiles = TileSizes(plan)
        self.ends = {block.end for block in residual_blocks(plan)}
        self.unit_of = {node: index for index, unit in enumerate(plan.units) for node in unit.nodes}
        self.replayed: list[str] = []
        self.added: list[str] = []
        self.derived = {name for name, choice in plan.choices.items() if choice.edge.action in DERIVED}
        self.stored = plan.choices.keys() - self.derived
        self.readers: dict[str, set[int]] = defaultdict(set)  # by stored value, the units that load it
        self.run: dict[int, set[str]] = {}  # by unit, the values that its backward derives
        self.below: dict[str, _Depth] = defaultdict(_Depth)  # by stored value, the longest chain that starts there
        for index, work in works.items():
            self.run[index] = set()
            schedule = work.schedule
            for step, reads in zip(schedule.region.steps, schedule.reads, strict=True):
                names = [step.inputs[i] for i in reads] + [step.output] * step.prototype.reads_output
                for name in map(str, names if step.output in schedule.flows else ()):
                    chain = self._chain(name) if name in self.derived else _Chain(sources={name: _Depth()})
                    self._load(chain or _Chain(), {index}, _Depth())
        order = {name: index for index, name in enumerate(plan.values)}
        worth_a_code = [name for name in self.stored if name in first and first[name].edge.action == "compress"]
        self.queue = [(0.0, order[name], name) for name in worth_a_code if not has_own_bound(plan, name)]
        heapq.heapify(self.queue)

    def take(self, count: float, dearest: float, helps: Callable[[int], bool]) -> float:
        """Saves about `count` bytes, and returns how many. `helps` is asked about the unit that stores a value."""
        saved, passed = 0.0, []
        while self.queue and saved < count:
            known, order, name = entry = heapq.heappop(self.queue)
            if not self.readers[name] or (chain := self._chain(name)) is None:
                continue
            if (saving := self._saving(name, chain)) <= 0:
                continue
            price = float(f"{self._seconds(name, chain) / saving:.3g}")  # rounded, so that equal blocks go in order
            if price != known:
                heapq.heappush(self.queue, (price, order, name))
            elif price > dearest or not helps(min(self.readers[name])):
                passed.append(entry)
            else:
                self._drop(name, chain)
                saved += saving
        # What was dear may have become cheap, now that its neighbours are replayed.
        self.queue = sorted((0.0, order, name) for _, order, name in (*self.queue, *passed))
        return saved

    def _drop(self, name: str, chain: _Chain) -> None:
        new = [source for source in chain.sources if self._is_new(source)]
        self.added += new
        self.replayed.append(name)
        self.stored = (self.stored - {name}).union(new)
        self.derived |= chain.steps
        self._load(chain, self.readers.pop(name), self.below[name])

    def _load(self, chain: _Chain, units: set[int], below: _Depth) -> None:
        for index in units:
            self.run[index] |= chain.steps
        for source, depth in chain.sources.items():
            self.readers[source] |= units
            self.below[source] = _Depth(*map(max, self.below[source], depth.plus(below)))

    def _chain(self, name: str) -> _Chain | None:
        """None if it can't be derived, or only from too far back."""
        chain, value = _Chain(), self.plan.values[name]
        if not is_kernel(value.producer()):
            return None
        below, seen, pending = self.below[name], dict[ir.Value, _Depth](), [(value, _Depth())]
        while pending:
            value, depth = pending.pop()
            depth = _Depth(*map(max, depth, seen.get(value, depth)))
            if seen.get(value) == depth:
                continue
            seen[value], node = depth, value.producer()
            if value.name != name and self._is_source(value):
                chain.sources[str(value.name)] = depth
                continue
            assert node is not None
            if kernel_of(node).indivisible and not self.readers[name] <= {self.unit_of[node]}:
                return None  # it can't give another region's tile
            chain.steps.add(str(value.name))
            depth = depth.plus(_Depth(is_layer(node), node in self.ends, 1))
            if any(own > most for own, most in zip(depth.plus(below), _DEEPEST, strict=True)):
                return None
            pending += [(x, depth) for x in sliced_inputs(node)]
        return chain

    def _is_source(self, value: ir.Value) -> bool:
        """A block's input gets a code if it has none, so that the chain can end there."""
        plan, name = self.plan, value.name
        if name in self.derived:
            return False
        is_fixed = name in self.stored or name in plan.held_elsewhere or name not in plan.activations
        return is_fixed or not is_kernel(value.producer()) or value.producer() in self.ends

    def _is_new(self, name: str) -> bool:
        plan = self.plan
        return name not in self.stored and name not in plan.held_elsewhere and name in plan.activations

    def _saving(self, name: str, chain: _Chain) -> float:
        values, batch = self.plan.values, self.prices.batch
        count = elements(values[name], batch)
        saving = self._bytes(name)
        if (name in self.choices and self.choices[name].edge.grid == "split") or values[
            name
        ].producer().op_type == "relu":  # type: ignore[union-attr]
            saving -= count / 8  # the ReLU then needs a mask
        for source in chain.sources:
            value = values[source]
            if self._is_new(source):
                saving -= self._bytes(name) * elements(value, batch) / max(count, 1) if is_float(value) else saving
            elif source not in self.stored and not self.readers[source] and source not in self.plan.readers:
                saving -= size(value, batch) * (value.producer() is not None and not value.is_graph_output())
        return saving

    def _bytes(self, name: str) -> float:
        value, choice = self.plan.values[name], self.choices[name]
        is_coded = choice.edge.action == "compress"
        return elements(value, self.prices.batch) * choice.bits / 8 if is_coded else size(value, self.prices.batch)

    def _seconds(self, name: str, chain: _Chain) -> float:
        prices, values, edge = self.prices, self.plan.values, self.choices[name].edge
        is_coded, parts = edge.action == "compress", [Cost()]
        for index in self.readers[name]:
            parts += [self._replay(values[step]) for step in chain.steps - self.run[index]]
            loaded = [source for source in chain.sources if index not in self.readers[source]]
            parts += [
                prices.decode(values[source]) for source in loaded if is_coded and source in self.plan.activations
            ]
            parts += [prices.decode(values[name]).times(-1)] * is_coded
        if is_coded and edge.grid == "rms":
            parts.append(prices.encode(values[name]).times(-1))
        elif is_coded:  # the norm's two sweeps each need it, and neither is fused any more
            parts += [prices.passes(values[name], UNFUSED_NORM_PASSES), *(self._replay(values[s]) for s in chain.steps)]
        return prices.device.busy(total(parts))

    def _replay(self, value: ir.Value) -> Cost:
        node = value.producer()
        assert node is not None
        is_cut = mixes_tokens(node) and self.tiles.cuts_samples(self.tiles.size(value), value)
        return self.prices.forward(node).times(_WHOLE_KEYS if is_cut else 1)
