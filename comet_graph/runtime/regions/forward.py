"""A region's forward pass: exact, a slice at a time, saving what the schedule asks for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.batch_norm import BatchNorm
from comet_graph.runtime.regions.runner import StepRunner
from comet_graph.runtime.regions.schedule import Schedule
from comet_graph.runtime.regions.slices import Collector, Rows, address, rows_per_slice, split, take, tensor_bytes
from comet_graph.runtime.spec import Region
from comet_graph.runtime.storage.sources import Derived, Kept, Normalised, NormOutput, Shared, Source, Stored

if TYPE_CHECKING:
    from comet_graph.runtime.regions.tape import Tape


class Run:
    """One forward pass through a region, and all that its backward needs."""

    def __init__(self, tape: "Tape", schedule: Schedule, tensors: Sequence[Tensor]) -> None:
        self.schedule = schedule
        self.region = region = schedule.region
        self.rows = tensors[0].shape[0]
        # A dimension that only broadcasts at run time can't be sliced, so every argument is then seen whole.
        self.ragged = any(x.shape[0] != self.rows for x in tensors[: len(region.inputs)])
        self.shared = set(region.arguments if self.ragged else region.shared)
        if self.ragged:
            self.rows = max(x.shape[0] for x in tensors[: len(region.inputs)])
        size = max(self.rows, 1) if self.ragged else _slice_size(region, tensors)
        self.slices = split(self.rows, size)
        whole = {*self.shared, *schedule.producers} if self.ragged else self.shared
        self.calls = [StepRunner(step, schedule.new_kernel(step), whole, tape.autocast) for step in region.steps]
        self.sources: dict[str, Source] = {}
        self.stored: dict[str, Stored] = {}  # the sources that this run writes
        self.earlier: Sequence[Stored] = ()  # what the region before reads, to prefetch

    @property
    def leaves(self) -> list[Stored]:
        return list(dict.fromkeys(leaf for source in self.sources.values() for leaf in source.leaves))

    def forward(self, tape: "Tape", tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        region, needed = self.region, self.schedule.needed
        whole = dict(zip(region.arguments, tensors, strict=True))
        for call in self.calls:
            call.kernel.has_backward = call.step.output in self.schedule.flows or call.step.output in needed
            try:
                call.kernel.begin([whole.get(name or "") for name in call.step.inputs], self.slices)
            except CometError as error:
                raise CometError(f"{call.step.output!r}: {error}") from None
        self._open_sources(tape, whole)
        self._keep_whole(tape, whole)
        collector = Collector(self.rows, [whole[name] for name in region.consumes], tensors, tape.pinned)
        for rows in self.slices:
            collector.add(rows, self._forward_slice(tape, rows, whole))
        self._keep_whole(tape, collector.results)
        self._share_sources(tape)
        self.release_weights()
        return tuple(collector.results[name] for name in region.outputs)

    def release_weights(self) -> None:
        for call in self.calls:
            call.ready.clear()

    def _forward_slice(self, tape: "Tape", rows: Rows, whole: dict[str, Tensor]) -> dict[str, Tensor]:
        values = {name: x if name in self.shared else take(x, rows) for name, x in whole.items()}
        for name in self.region.inputs:
            self._write(tape, name, rows, values[name])
        for call, dead in zip(self.calls, self.schedule.dead, strict=True):
            name = call.step.output
            values[name] = call.forward(rows, [None if key is None else values[key] for key in call.step.inputs])
            self._write(tape, name, rows, values[name])
            for key in dead:
                del values[key]
        return {name: values[name] for name in self.region.outputs}

    def _write(self, tape: "Tape", name: str, rows: Rows, value: Tensor) -> None:
        stored = self.stored.get(name)
        if stored is None:
            return
        if not isinstance(stored, Kept):
            tape.encode(stored, rows, value)
        elif name not in self.region.inputs and name not in self.region.outputs:
            stored.write(rows, value)
            tape.pinned.add(address(value))

    def _keep_whole(self, tape: "Tape", tensors: dict[str, Tensor]) -> None:
        """A kept value that exists whole anyway costs nothing more."""
        for name, tensor in tensors.items():
            if isinstance(self.stored.get(name), Kept):
                self.stored[name].write((0, self.rows), tensor)
                tape.pinned.add(address(tensor))

    def _open_sources(self, tape: "Tape", whole: dict[str, Tensor]) -> None:
        schedule = self.schedule
        norms = {call.step.inputs[0]: call.kernel for call in self.calls if isinstance(call.kernel, BatchNorm)}
        for name in self.region.arguments:
            if name not in schedule.needed:
                continue
            if name in self.shared:
                self.sources[name] = Shared(whole[name])
            elif name in tape.sources:
                self.sources[name] = tape.sources[name]
            else:
                self.sources[name] = self.stored[name] = tape.open(name, norms.get(name), self.ragged)
        for call in self.calls:
            name = call.step.output
            if name in schedule.needed and schedule.is_derived(name):
                self.sources[name] = self._derive(call)
            elif name in schedule.needed:
                self.sources[name] = self.stored[name] = tape.open(name, None, self.ragged)

    def _derive(self, call: StepRunner) -> Source:
        norm = self.schedule.split_norm(call.step) or call.step
        code = self.sources.get(norm.inputs[0] or "")
        if norm.kernel == "batch_norm" and isinstance(code, Normalised):
            return NormOutput(code, rectify=norm is not call.step)
        return Derived(call, [None if name is None else self.sources[name] for name in call.step.inputs])

    def _share_sources(self, tape: "Tape") -> None:
        if not self.ragged:
            names = (*self.region.inputs, *self.region.outputs)
            tape.sources.update({name: self.sources[name] for name in names if name in self.sources})


def _slice_size(region: Region, tensors: Sequence[Tensor]) -> int:
    first = tensors[0]
    weight_bytes = max((tensor_bytes(x) for x in tensors[len(region.inputs) :]), default=0)
    largest = region.growth * tensor_bytes(first)
    return rows_per_slice(first.shape[0], largest, region.share, weight_bytes, first.device.type)
