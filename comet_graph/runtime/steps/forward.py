"""A region's forward pass: exact, a tile at a time, saving what the schedule asks for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.base import channels_last
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.spec import Region
from comet_graph.runtime.steps.assembly import Collector
from comet_graph.runtime.steps.chains import Chain
from comet_graph.runtime.steps.fused import FusedNorm
from comet_graph.runtime.steps.schedule import Schedule
from comet_graph.runtime.steps.script import script_for
from comet_graph.runtime.steps.tiling import Action, Tile, Tiling, tiling_for
from comet_graph.runtime.storage.sources import Derived, Kept, Normalised, NormOutput, Shared, Source, Stored
from comet_graph.runtime.tiles import Part, address, cut, joined, shifted, take


class Storage(Protocol):
    """What a run needs from the forward pass that it belongs to."""

    sources: dict[str, Source]  # what later regions may read without storing it again
    pinned: set[int]  # addresses of memory that must not be overwritten

    def open(self, name: str, norm: LiveNorm | None, exact: bool) -> Stored: ...

    def encode(self, stored: Stored, part: Part, value: Tensor, encoder: Callable[..., Any] | None = None) -> None: ...


class Run:
    """One forward pass through a region, and all that its backward needs."""

    def __init__(self, schedule: Schedule, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> None:
        self.schedule = schedule
        self.region = schedule.region
        self.tiling = tiling_for(self.region, tensors)
        self.script = script_for(schedule, self.tiling)
        self.shared = self.tiling.shared
        self.calls = self.script.new_calls(autocast)
        self.sources: dict[str, Source] = {}
        self.stored: dict[str, Stored] = {}  # the sources that this run writes
        self.leaves: list[Stored] = []  # the stored values behind all its sources
        self.fused: dict[int, FusedNorm] = {}  # by the index of each step in a chain
        self.borrowed: list[Kept] = []  # of those, the ones kept as they are that plain PyTorch wouldn't hold
        self.is_probed = False
        self.earlier: Sequence[Stored] = ()  # what the region before reads, to prefetch

    def forward(self, storage: Storage, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        region, tiling = self.region, self.tiling
        whole = dict(zip(region.arguments, tensors, strict=True))
        self._open_sources(storage, whole)
        self._begin(whole)
        self._keep_whole(storage, whole)
        collector = Collector(tiling, {name: whole[name] for name in region.consumes}, tensors, storage.pinned)
        writes, room = self._fuse(), _Room(region, whole, collector)
        values = _Streams(whole) if tiling.axes else _Slices(whole, tiling)
        for tile in tiling.tiles:
            collector.add(
                self._forward_tile(storage, tile, values, writes, room), tile.unread, self.script.layer_outputs
            )
        self._keep_whole(storage, collector.results)
        for name, stored in self.stored.items():
            x = whole.get(name, collector.results.get(name))
            if x is not None and isinstance(stored, Kept) and not self._plain_keeps(name, x):
                self.borrowed.append(stored)
        self._share_sources(storage)
        self.release_weights()
        return tuple([collector.results[name] for name in region.outputs])

    def held_bytes(self) -> list[tuple[str, int, int]]:
        """Each stored value's name, its raw size and what it takes."""
        return [(name, stored.raw_bytes, stored.expected_bytes) for name, stored in self.stored.items()]

    def mask_bytes(self) -> dict[str, int]:
        calls = map(self.calls.__getitem__, self.script.stateful)
        return {call.step.output: count for call in calls if (count := call.kernel.mask_bytes())}

    def release_weights(self) -> None:
        for call in self.calls if len(self.tiling.tiles) > 1 else ():
            call.ready.clear()

    def _begin(self, whole: Mapping[Any, Tensor]) -> None:
        for index in self.script.stateful:
            step, kernel = self.calls[index].step, self.calls[index].kernel
            try:
                kernel.begin(list(map(whole.get, step.inputs)), self.tiling.parts[step.output])
            except CometError as error:
                raise CometError(f"{step.output!r}: {error}") from None
            if step.inputs[0] not in whole and isinstance(kernel, LiveNorm):
                kernel.measure(self._rehearse(str(step.inputs[0]), whole))

    def _fuse(self) -> dict[str, Stored]:
        """Sets up the chains. Returns the stored values that they don't write themselves."""
        writes = dict(self.stored)
        for chain in self.script.chains:
            stored, code = writes.get(chain.input), None
            if isinstance(stored, Normalised) and stored.norm is self.calls[chain.norm].kernel and chain.has_same_parts:
                code = stored
                del writes[chain.input]
            self.fused.update(dict.fromkeys(chain.steps, FusedNorm(chain, self.calls, code)))
        return writes

    def _rehearse(self, name: str, whole: Mapping[str, Tensor]) -> Iterator[tuple[Part, Tensor]]:
        """The tiles of a value that never exists whole, computed an extra time and with nothing saved."""
        steps, streams = self.schedule.leading_to(name), _Streams(whole)
        kernels = [self.calls[index].kernel for index in self.script.stateful if index in steps]
        kernels = [kernel for kernel in kernels if kernel.has_backward]
        for kernel in kernels:
            kernel.has_backward = False
        for tile in self.tiling.tiles:
            for action in tile.actions:
                if action.index in steps:
                    step = self.calls[action.index].step
                    streams.extend(step.output, action.part, self._compute(action, streams))
                    if step.output == name:
                        yield action.part, streams.read(name, action.part)
                streams.drop(action.finished)
        for kernel in kernels:
            kernel.has_backward = True

    def _compute(self, action: Action, values: "_Streams | _Slices") -> Tensor:
        call = self.calls[action.index]
        return call.forward(action.part, list(map(values.read, call.step.inputs, action.inputs)))

    def _forward_tile(
        self, storage: Storage, tile: Tile, values: "_Streams | _Slices", writes: Mapping[str, Stored], room: "_Room"
    ) -> dict[str, tuple[Part, Tensor]]:
        region, results = self.region, {}
        values.begin(tile)
        for name in region.inputs:
            if name in writes and name in tile.parts and not isinstance(writes[name], Kept):
                storage.encode(writes[name], tile.parts[name], values.read(name, tile.parts[name]))
        for action in tile.actions:
            if (fused := self.fused.get(action.index)) is None:
                value = self._compute(action, values)
            else:
                fused.hold(action.index, values.read, action.inputs)
                if action.index != fused.chain.steps[-1]:
                    values.drop(action.finished)
                    continue
                value = fused.forward(action.part, storage.encode, room.for_output)
            name = region.steps[action.index].output
            if name in region.outputs and name not in room.collector.placed:
                results[name] = action.part, value
            if (stored := writes.get(name)) is not None:
                if not isinstance(stored, Kept):
                    storage.encode(stored, action.part, value)
                elif name not in region.outputs:
                    stored.write(action.part, value)
                    storage.pinned.add(address(value))
            values.extend(name, action.part, value)
            del value
            values.drop(action.finished)
        return results

    def _keep_whole(self, storage: Storage, tensors: Mapping[str, Tensor]) -> None:
        """A kept value that exists whole anyway costs nothing more."""
        for name, stored in self.stored.items():
            if name in tensors and isinstance(stored, Kept):
                stored.write(Part(None if self.tiling.ragged else (0, self.tiling.rows)), tensors[name])
                storage.pinned.add(address(tensors[name]))

    def _plain_keeps(self, name: str, x: Tensor) -> bool:
        """Whether PyTorch would save this very tensor, and not a cast, a copy, or something made from it."""
        is_usual = x.dtype is not torch.bool and (x.is_contiguous() or x.is_contiguous(memory_format=channels_last(x)))
        return is_usual and any(self.calls[i].dtype in (None, x.dtype) for i in self.script.keepers.get(name, ()))

    def _open_sources(self, storage: Storage, whole: Mapping[str, Tensor]) -> None:
        sources, leaves = self.sources, self.leaves
        for name, index, derived_by in self.script.savings:
            norm: Any = None if index is None else self.calls[index].kernel
            if derived_by is not None:
                sources[name] = self._derive(derived_by, index)
            elif name in self.shared:
                sources[name] = Shared(whole[name])
            elif name in whole and name in storage.sources:
                sources[name] = storage.sources[name]
                leaves += [leaf for leaf in sources[name].leaves if leaf not in leaves]
            else:
                sources[name] = self.stored[name] = storage.open(name, norm, self.tiling.ragged)
                leaves.append(self.stored[name])

    def _derive(self, index: int, norm: int | None) -> Source:
        if norm is not None:
            code = self.sources.get(self.calls[norm].step.inputs[0] or "")
            if isinstance(code, Normalised) and code.norm is self.calls[norm].kernel:
                return NormOutput(code, rectify=norm != index)
        call = self.calls[index]
        parents = [self.sources.get(name or "") for name in call.step.inputs]
        if (
            call.step.kernel == "silu"
            and isinstance(first := parents[0], NormOutput)
            and not (first.rectify or first.silu)
        ):
            return NormOutput(first.code, rectify=False, silu=True)
        return Derived(call, parents, call.step.output not in self.schedule.passing)

    def _share_sources(self, storage: Storage) -> None:
        if not self.tiling.ragged:
            for name in (*self.region.inputs, *self.region.outputs):
                if name in self.sources:
                    storage.sources[name] = self.sources[name]


class _Room:
    """Finds memory for a chain's output: its place in a result, or an input that nothing reads again."""

    def __init__(self, region: Region, arguments: Mapping[str, Tensor], collector: Collector) -> None:
        self.region, self.arguments, self.collector = region, arguments, collector
        self.in_place: dict[str, bool] = {}

    def for_output(self, chain: Chain, part: Part, x: Tensor) -> Tensor:
        if chain.output in self.region.outputs:
            placed = self.collector.place(chain.output, part, x, self._busy(chain))
            return torch.empty_like(x) if placed is None else placed
        if chain.input not in self.in_place:
            is_last = chain.input in self.region.consumes and chain.input in chain.sole_reader_of
            self.in_place[chain.input] = is_last and self.collector.may_overwrite(x, self._busy(chain))
        return x if self.in_place[chain.input] else torch.empty_like(x)

    def _busy(self, chain: Chain) -> set[int]:
        return {address(self.arguments[name]) for name in self.region.inputs if name not in chain.sole_reader_of}


class _Slices:
    """The values that are alive, where no sample is cut."""

    def __init__(self, arguments: Mapping[str, Tensor], tiling: Tiling) -> None:
        self.arguments = arguments
        self.sliced = tiling.region.inputs if len(tiling.tiles) > 1 else ()
        self.alive: dict[Any, Any] = {None: None, **arguments}
        self.read: Callable[[str | None, Part], Tensor] = self.alive.get  # type: ignore[assignment]

    def begin(self, tile: Tile) -> None:
        for name in self.sliced:
            self.alive[name] = take(self.arguments[name], tile.parts[name])

    def extend(self, name: str, part: Part, value: Tensor) -> None:
        self.alive[name] = value

    def drop(self, finished: Sequence[tuple[str, int | None]]) -> None:
        for name, _ in finished:
            self.alive.pop(name, None)


class _Streams:
    """The stretch of each inner value that is alive."""

    def __init__(self, arguments: Mapping[str, Tensor]) -> None:
        self.arguments = arguments
        self.alive: dict[str, tuple[Part, Tensor]] = {}

    def begin(self, tile: Tile) -> None:
        """Arguments are cut as they are read, since each reader has its own halo."""

    def read(self, name: str | None, part: Part) -> Tensor:
        if name is None:
            return None  # type: ignore[return-value]
        if name in self.arguments:
            return take(self.arguments[name], part)
        held, value = self.alive[name]
        return value if part.axis is None else cut(value, part.axis, shifted(part.span, held.span[0]))

    def extend(self, name: str, part: Part, value: Tensor) -> None:
        if name in self.alive and part.axis is not None:
            held, earlier = self.alive[name]
            value, part = joined([earlier, value], part.axis), part._replace(span=(held.span[0], part.span[1]))
        self.alive[name] = part, value

    def drop(self, finished: Sequence[tuple[str, int | None]]) -> None:
        """Keeps only each value's rows from the given one on, in memory of their own."""
        for name, start in finished:
            if name not in self.alive:
                continue
            held, value = self.alive[name]
            if start is None or (held.axis is not None and start >= held.span[1]):
                del self.alive[name]
            elif held.axis is not None:
                span = max(start, held.span[0]), held.span[1]
                self.alive[name] = held._replace(span=span), cut(value, held.axis, shifted(span, held.span[0])).clone()
