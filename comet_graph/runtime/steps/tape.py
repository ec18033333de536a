"""One forward pass of a network: runs its regions as autograd nodes and decides how each value is stored."""

import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.spec import Budget, Edge, Region
from comet_graph.runtime.steps.forward import Run
from comet_graph.runtime.steps.listing import ListedPass, ListedRun, Unlisted
from comet_graph.runtime.steps.node import RegionNode, meter
from comet_graph.runtime.steps.saved import SEEN, SavedValues, Slot
from comet_graph.runtime.steps.schedule import schedule_for
from comet_graph.runtime.storage.sources import Coded, Kept, Normalised, Source, Stored
from comet_graph.runtime.storage.spill import SpillStore
from comet_graph.runtime.tiles import Part, address
from comet_graph.runtime.transfers import moved_to

_RELEASED = object()


class Held:
    """What one run of a graph has saved, in a form that another run of it can replace."""

    def __init__(self) -> None:
        self.edges: dict[str, None] = {}  # that got a code, in order
        self.nodes: list[weakref.ref[Any]] = []
        self.slots: dict[tuple[str, int], Slot] = {}

    def release(self) -> None:
        for node in filter(None, (reference() for reference in self.nodes)):
            node.run = node.run and _RELEASED
        for slot in self.slots.values():
            slot.value = None

    def refill(self, other: "Held") -> None:
        for own, theirs in zip(self.nodes, other.nodes, strict=True):
            if (node := own()) is not None and node.run is _RELEASED and (source := theirs()) is not None:
                node.run, source.run = source.run, None
        for key, slot in self.slots.items():
            if (filled := other.slots.get(key)) is not None:
                slot.value, slot.view, filled.value = filled.value, filled.view, None


class Tape:
    """Lives only as long as forward, so that each saved value is freed by the last region that reads it."""

    def __init__(
        self, edges: Mapping[str, Edge], saved: SavedValues, training: bool, budget: Budget | None, batch: int
    ) -> None:
        self.edges = edges
        self.saved = saved
        self.current = saved.current
        self.manager = saved.current.manager
        self.training = training
        self.budget = None if self.current.exact else budget
        self.batch = batch
        self.sources: dict[str, Source] = {}  # what later regions may read without storing it again
        self.pinned: set[int] = set()  # addresses of memory that must not be overwritten
        self.resident: deque[Stored] = deque()  # under a budget: what could be spilled, oldest first
        self.resident_bytes = 0
        self.unspillable_bytes = 0
        self.last_run: Run | ListedRun | None = None  # of those that have a backward
        self.is_watching = False  # for the end of a training step
        self.spill_store = SpillStore()
        self.private: set[str] = set()  # values whose gradients only regions see
        self.borrowed: list[Kept] = []  # kept as they are, though plain PyTorch wouldn't hold them
        self.held: Held | None = None
        self.listed: ListedPass | None = None

    def repeater(self) -> Callable[[Collection[str], Mapping[str, float]], "Tape"]:
        """Makes tapes that start where this one stands, with the arguments of `Pass.with_other_dither`."""
        start, edges, bounds = self.current.repeated(), self.edges, self.saved.error_bounds
        rest = self.training, self.budget, self.batch
        return lambda *dither: Tape(edges, SavedValues(start.with_other_dither(*dither), bounds), *rest)

    def record(self) -> Held:
        self.held = Held()
        self.saved.slots, self.saved.edges = self.held.slots, self.held.edges
        return self.held

    def finish(self, arguments: Iterable[Any], results: Sequence[Any]) -> None:
        """Ends the graph. The caller may change its arguments and results wherever plain PyTorch allows that."""
        self.saved.end_graph(results)
        if self.listed is not None:
            self.listed.finish()
        if self.borrowed:
            exposed = {address(x) for x in (*arguments, *results) if isinstance(x, Tensor) and torch._C._has_storage(x)}
            for kept in self.borrowed:
                kept.copy(exposed)

    def run(self, region: Region, *tensors: Tensor) -> Any:
        """The region's output, or a tuple if it has several."""
        device, needs, has_gradients = tensors[0].device, [], torch.is_grad_enabled()
        for x in tensors:
            if x.device != device:  # values made from shapes start on the CPU
                return self.run(region, *_on_one_device(region, tensors, device if x.is_cpu else x.device))
            needs.append(has_gradients and x.requires_grad)
        is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_cast else None
        listed = self.listed
        run: Run | ListedRun | Unlisted | None = (
            None if listed is None or listed.is_new else listed.next_run(tensors, autocast)
        )
        if run is None:
            run = Run(schedule_for(region, self.edges, needs, self.training), tensors, autocast)
            if listed is not None and listed.is_new and not listed.listing.is_refused:
                run = Unlisted(run, listed, tensors, autocast)
            else:
                self.listed = None
        if True not in needs:
            with torch._C._DisableAutocast():  # regions apply its rules themselves
                outputs = run.forward(self, list(map(Tensor.detach, tensors)))
            return outputs if len(outputs) > 1 else outputs[0]
        layouts, seen = [], []
        for position, (name, x) in enumerate(zip(region.arguments, tensors, strict=True)):
            if needs[position] and name not in self.private:
                layouts.append((position, x.stride() if x.is_contiguous() or type(x) is Parameter else None))
                seen += [x] * (x.grad_fn is not None)
        if seen or self.saved.waiting:
            self.saved.collect(region.inputs[0], seen)
        if self.is_watching:
            self.manager.see_weights(tensors[len(region.inputs) :])
        if self.budget is not None:
            self._make_room(region, self.budget)
        if self.current.exact:
            self.pinned.update(map(address, tensors))
        with torch._C._DisableAutocast():
            outputs = RegionNode.apply(self, run, layouts, *tensors)
        self._settle(run.result if isinstance(run, Unlisted) else run, tensors, outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    def open(self, name: str, norm: LiveNorm | None, exact: bool) -> Stored:
        """Somewhere to write a value. One whose planned derivation isn't on offer is compressed instead."""
        bound = None if exact else self.current.bound(name, self.edges.get(name))
        if bound is None:
            return Kept(name)
        edge, seed = self.edges[name], self.current.seed(name)
        if self.held is not None:
            self.held.edges[name] = None
        if norm is not None and edge.grid != "rms":
            return Normalised(name, edge, bound, seed, norm)
        return Coded(name, edge, bound, seed)

    def encode(self, stored: Stored, part: Part, value: Tensor, encoder: Callable[..., Any] | None = None) -> None:
        assert isinstance(stored, Coded)
        inspector = self.manager.inspector
        exact = value.clone() if inspector and encoder else value  # a fused encoder may write over its input
        self.manager.before_encoding(stored, part, value)
        stored.write(part, value, encoder)
        if inspector is not None:
            inspector(stored, part, exact)

    def _settle(self, run: Run | ListedRun, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.private.update(run.region.private)
        self.borrowed += run.borrowed
        if self.current.exact:
            return
        for y in outputs:
            node: Any = y.grad_fn
            if node is not None:
                node.metadata[SEEN] = None  # a region stores its own values
                if self.held is not None:
                    self.held.nodes.append(weakref.ref(node))
                if y.is_cpu:  # elsewhere sizes arrive late, and backward collects them
                    meter(node)
                break
        for position, name in run.script.read_weights:
            if type(tensors[position]) is Tensor:
                self.saved.note(name, tensors[position])
        if self.budget is not None:
            run.earlier = self.last_run.leaves if self.last_run is not None else ()
            if isinstance(run, ListedRun):
                run.expose_codes()
        self.last_run = run
        for name, stored in run.stored.items():
            if name in self.edges and self.edges[name].offload:
                stored.spill(self.spill_store)
            elif isinstance(stored, Kept):
                for x in stored.chunks.items.values():
                    if name in self.manager.edges:
                        self.saved.leave_out(x)
                    else:
                        self.saved.note(name, x)

    def _make_room(self, region: Region, budget: Budget) -> None:
        """Spill the oldest values if the data has compressed worse than planned."""
        if self.last_run is None:
            return
        self.unspillable_bytes += sum(self.last_run.mask_bytes().values())
        for name, stored in self.last_run.stored.items():
            if name in self.edges and not stored.is_spilled:
                self.resident.append(stored)
                self.resident_bytes += stored.allocated_bytes
        working = region.working_bytes * self.batch / budget.batch
        room = budget.room - working - self.unspillable_bytes
        if self.resident_bytes > room:  # exact sizes wait for a GPU, so only ask when the estimate is too high
            self.resident_bytes = sum(stored.nbytes for stored in self.resident)
        while self.resident_bytes > room and self.resident:
            oldest = self.resident.popleft()
            self.resident_bytes -= oldest.nbytes
            oldest.spill(self.spill_store)


def _on_one_device(region: Region, tensors: tuple[Tensor, ...], device: torch.device) -> tuple[Tensor, ...]:
    strays = [(name, x) for name, x in zip(region.arguments, tensors, strict=True) if x.device != device]
    for name, x in strays:
        if isinstance(x, Parameter):
            raise CometError(f"{name!r} is on {x.device}, but its input is on {device}. Call net.to('{device}').")
    return tuple(moved_to(x, device) for x in tensors) if strays else tensors
