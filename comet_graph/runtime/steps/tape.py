"""One forward pass of a network: runs its regions as autograd nodes and decides how each value is stored."""

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.base import channels_last
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.spec import Budget, Edge, Region
from comet_graph.runtime.steps.backward import Backward, traced_gradients
from comet_graph.runtime.steps.forward import Run
from comet_graph.runtime.steps.saved import SavedValues, Slot
from comet_graph.runtime.steps.schedule import schedule_for
from comet_graph.runtime.storage.sources import Coded, Kept, Normalised, Source, Stored
from comet_graph.runtime.storage.spill import SpillStore
from comet_graph.runtime.tiles import Part, address, has_data
from comet_graph.runtime.transfers import moved_to

_AS_IT_IS = contextlib.nullcontext()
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
        self.last_run: Run | None = None
        self.spill_store = SpillStore()
        self.private: set[str] = set()  # values whose gradients only regions see
        self.borrowed: list[Kept] = []  # kept as they are, though plain PyTorch wouldn't hold them
        self.held: Held | None = None

    def repeater(self) -> Callable[[Collection[str], Collection[str]], "Tape"]:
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
        if self.borrowed:
            exposed = {address(x) for x in (*arguments, *results) if isinstance(x, Tensor) and torch._C._has_storage(x)}
            for kept in self.borrowed:
                kept.copy(exposed)

    def run(self, region: Region, *tensors: Tensor) -> Any:
        """The region's output, or a tuple if it has several."""
        device = "cpu"
        for x in tensors:
            if not x.is_cpu:  # values made from shapes start on the CPU
                tensors, device = _on_one_device(region, tensors, x.device), x.device.type
                break
        if not _autocast_is_on(device):
            return self._run(region, tensors, None)
        dtype = torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return self._run(region, tensors, dtype)

    def _run(self, region: Region, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> Any:
        needs = [x.requires_grad for x in tensors] if torch.is_grad_enabled() else [False] * len(tensors)
        run = Run(schedule_for(region, self.edges, needs, self.training), tensors, autocast)
        if True in needs:
            self.saved.collect(region.inputs[0], tensors)
            self.current.see_weights(tensors[len(region.inputs) :])
            if self.budget is not None:
                self._make_room(region, self.budget)
            outputs = _RegionNode.apply(self, run, *tensors)
            self._settle(run, tensors, outputs)
        else:
            outputs = run.forward(self, [x.detach() for x in tensors])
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

    def _settle(self, run: Run, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.private.update(run.region.private)
        self.borrowed += run.borrowed
        if self.current.exact:
            self.pinned.update(address(x) for x in tensors)
            return
        for y in outputs:
            if (node := y.grad_fn) is not None:
                self.saved.skip(node)
                if y.is_cpu:  # elsewhere sizes arrive late, and backward collects them
                    _meter(node)
                break
        for position, name in run.script.read_weights:
            if type(tensors[position]) is Tensor:
                self.saved.note(name, tensors[position])
        if self.last_run is not None:
            run.earlier = self.last_run.leaves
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
        self.unspillable_bytes += sum(call.kernel.mask_bytes() for call in self.last_run.calls)
        for name, stored in self.last_run.stored.items():
            if name in self.edges and not stored.spilled:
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


class _RegionNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Tape, run: Run, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.run, ctx.current, ctx.is_metered = run, tape.current, False
        if tape.held is not None:
            tape.held.nodes.append(weakref.ref(ctx))
        ctx.layouts = [
            (position, x.stride() if x.is_contiguous() or type(x) is Parameter else None)
            for position, (name, x) in enumerate(zip(run.region.arguments, tensors, strict=True))
            if x.requires_grad and name not in tape.private
        ]
        if tape.current.exact:  # every argument is saved, for double backward
            tape.pinned.update(address(x) for x in tensors)
            ctx.save_for_backward(*tensors)
        else:  # so that autograd notices a weight that changes before backward
            ctx.save_for_backward(*[tensors[position] for position, _ in run.script.read_weights])
        # Autograd forbids changing a function's output in place if that is a view.
        outputs = tuple([y.detach() if y._is_view() else y for y in run.forward(tape, tensors)])
        ctx.set_materialize_grads(False)
        if run.script.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[position] for position in run.script.constant_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        run, current = ctx.run, ctx.current
        if run is None:
            raise CometError(
                "Backward has already run through this forward pass and freed its saved values. "
                "Pass retain_graph=True to the first backward() to run another."
            )
        region = run.region
        incoming = {name: grad for name, grad in zip(region.outputs, grads, strict=True) if grad is not None}
        results: Mapping[str, Tensor] = {}
        if incoming:
            first = next(iter(incoming.values()))
            is_traced = torch.is_grad_enabled() or not torch._C._has_storage(first)  # or batched
            has_values, device = is_traced or has_data(first), "cpu" if first.is_cpu else first.device.type
            if has_values and not (ctx.is_metered or current.exact):
                _meter(ctx)
            with torch.autocast(device, enabled=False) if _autocast_is_on(device) else _AS_IT_IS:
                results = _traced(ctx, incoming) if is_traced else _differentiate(ctx, incoming, has_values)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.run = None
        found = list(map(results.get, region.arguments))
        for position, strides in ctx.layouts:
            if (grad := found[position]) is not None and torch._C._has_storage(grad):
                found[position] = _as_plain(grad, strides)
        return (None, None, *found)


def _as_plain(grad: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """Other code may count on plain PyTorch's layout: a contiguous value's or a weight's own, and else a usual one.

    That includes axes of length 1, by whose strides some kernels choose their path, and of which DDP warns.
    """
    if strides is None:
        return grad if grad.is_contiguous(memory_format=channels_last(grad)) else grad.contiguous()
    if grad.stride() == strides or 0 in strides:
        return grad
    if all(n == 1 or own == wanted for n, own, wanted in zip(grad.shape, grad.stride(), strides, strict=True)):
        return grad.as_strided(grad.shape, strides)
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def _traced(ctx: Any, incoming: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    if not ctx.current.exact:
        kind = "Double backward (create_graph=True)" if torch.is_grad_enabled() else "A batch of gradients"
        raise CometError(
            f"{kind} can't pass through {ctx.run.region.outputs[0]!r}, whose saved values are compressed or packed. "
            "Run that forward pass inside `with comet_graph.exact(net):`."
        )
    return traced_gradients(ctx.run, ctx.saved_tensors, incoming)


def _differentiate(ctx: Any, incoming: Mapping[str, Tensor], has_values: bool) -> Mapping[str, Tensor]:
    run, current = ctx.run, ctx.current
    # Unpacking a weight makes autograd check that it hasn't changed.
    if current.exact:
        slots = ctx._raw_saved_tensors
        for position, _ in run.script.read_weights:
            slots[position].unpack()
    else:
        _ = ctx.saved_tensors
    for stored in run.leaves:
        stored.fetch()
    for stored in run.earlier:
        stored.prefetch()
    return Backward(run, current.enter_backward(not has_values)).gradients(incoming)


def _on_one_device(region: Region, tensors: tuple[Tensor, ...], device: torch.device) -> tuple[Tensor, ...]:
    strays = [(name, x) for name, x in zip(region.arguments, tensors, strict=True) if x.device != device]
    for name, x in strays:
        if isinstance(x, Parameter):
            raise CometError(f"{name!r} is on {x.device}, but its input is on {device}. Call net.to('{device}').")
    return tuple(moved_to(x, device) for x in tensors) if strays else tensors


def _meter(node: Any) -> None:
    """Adds, since a submodule may run more than once in a step."""
    node.is_metered, manager = True, node.current.manager
    for name, stored in node.run.stored.items():
        raw, held = manager.usage.get(name, (0, 0))
        manager.usage[name] = (raw + stored.raw_bytes, held + stored.expected_bytes)
    for index in node.run.script.stateful:
        call = node.run.calls[index]
        if noted := call.kernel.mask_bytes():
            manager.mask_bytes[call.step.output] = manager.mask_bytes.get(call.step.output, 0) + noted


def _autocast_is_on(device: str) -> bool:
    may_be = torch._C._is_any_autocast_enabled() if device == "cpu" else torch.amp.is_autocast_available(device)
    return may_be and torch.is_autocast_enabled(device)
