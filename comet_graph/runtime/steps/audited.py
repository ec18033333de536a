"""Runs a graph so that its backward can be audited first.

The forward pass is the usual one. When its gradients arrive, all that it saved is let go, the audit runs the graph
again on detached arguments, and one more forward pass, with the bounds and the dither that passed, puts it all back.
Autograd then goes on through the graph that the caller has, so hooks and `.grad` see one step.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from comet_graph.errors import CometError
from comet_graph.runtime.bounds.audit import Sketch, Sketches
from comet_graph.runtime.bounds.drift import SizeGauge
from comet_graph.runtime.bounds.enforcement import enforce
from comet_graph.runtime.bounds.sampling import sketch
from comet_graph.runtime.steps.arrivals import on_arrival
from comet_graph.runtime.steps.listing import Listings
from comet_graph.runtime.steps.repeats import Arguments, Circumstances, Outcome
from comet_graph.runtime.steps.tape import Held, Tape
from comet_graph.runtime.tiles import has_data

Compute = Callable[[Tape, Sequence[Any]], tuple[Any, ...]]

_MOST_WAITING_BYTES = 8 * 2**20  # of activations that other graphs hold for their audits; past it, graphs take turns
_UNDER_OVERFLOW = 2.0**-10  # brings a gradient back into float16's range
_TRIES = 3  # another thread may draw from the generator meanwhile
_WAITING: "weakref.WeakSet[_Audit]" = weakref.WeakSet()
_LOCK = threading.RLock()  # the generators are shared


class AuditedGraph:
    def __init__(self, key: str, names: Sequence[str], inputs: Collection[str], written: Collection[str]) -> None:
        """`key` names the graph in the compression state. Of the arguments, a run changes those `written`."""
        self.key, self.names = key, names
        self.written = {position for position, name in enumerate(names) if name in written}
        self.inputs = [position for position, name in enumerate(names) if name in inputs]
        self.gauge, self.listings = SizeGauge(), Listings()
        self.copied: set[int] = set()  # the arguments that the caller changes before backward
        self.is_deterministic = False  # it has been seen to repeat itself, and draws nothing

    def run(self, compute: Compute, tape: Tape, arguments: Sequence[Any]) -> tuple[Any, ...]:
        current, manager = tape.current, tape.manager
        if current.exact or not torch.is_grad_enabled():
            return _complete(compute, tape, arguments)
        inputs = list(map(arguments.__getitem__, self.inputs))
        with _LOCK:
            current.begin()
            current.begin_graph()
            is_due = current.is_audited and manager.is_audit_due(self.key, self.gauge.read(inputs))
            is_meta = any(isinstance(x, Tensor) and x.is_meta for x in inputs)  # where nothing is ever probed
            tape.is_watching = manager.noise.is_near(manager.steps) and not is_meta
            if is_due and _has_say(tape) and _may_wait(arguments):
                return _Audit(self, compute, tape, arguments).forward(tape, arguments)
            is_lossless = current.is_audited and self.key in manager.audits.unrepeatable
            if (is_meta or manager.is_steady()) and not is_lossless:
                tape.listed = self.listings.for_run(current, inputs)
        return _complete(compute, tape, arguments, is_lossless)


def _complete(compute: Compute, tape: Tape, arguments: Sequence[Any], is_lossless: bool = False) -> tuple[Any, ...]:
    tape.current.is_lossless = is_lossless
    results = compute(tape, arguments)
    tape.finish(arguments, results)
    tape.current.is_lossless = False
    return results


def _has_say(tape: Tape) -> bool:
    """Whether any bound could be ours to move."""
    return "*" not in tape.saved.error_bounds or any(map(tape.manager.is_free, tape.edges))


def _may_wait(arguments: Sequence[Any]) -> bool:
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.layout is torch.strided]
    if not (any(x.requires_grad for x in tensors) and all(map(has_data, tensors))):
        return False
    waiting = sum(audit.arguments.activation_bytes for audit in _WAITING)
    return waiting <= _MOST_WAITING_BYTES or all(x.grad_fn is None for x in tensors)


class _Audit:
    """Of one run. The caller's autograd graph owns it."""

    def __init__(self, graph: AuditedGraph, compute: Compute, tape: Tape, arguments: Sequence[Any]) -> None:
        self.graph, self.compute, self.manager = graph, compute, tape.manager
        self.new_tape = tape.repeater()
        self.arguments = Arguments(arguments, graph.written, graph.copied)
        self.circumstances = Circumstances(arguments)
        self.scale = 1.0

    def forward(self, tape: Tape, arguments: Sequence[Any]) -> tuple[Any, ...]:
        graph, audits, rehearsed = self.graph, self.manager.audits, None
        if not graph.is_deterministic:  # what is let go can't be had back from a graph that doesn't repeat itself
            with self.circumstances.restored():
                rehearsed = Outcome(_complete(self.compute, self.new_tape((), {}), self.arguments.again()), arguments)
        self.held = tape.record()
        first_node = torch.autograd._get_sequence_nr()
        results = _complete(self.compute, tape, arguments, graph.key in audits.unrepeatable)
        self.outcome = Outcome(results, arguments)
        was_unrepeatable = graph.key in audits.unrepeatable
        is_repeatable = rehearsed is None or self.outcome.matches(rehearsed)
        graph.is_deterministic = is_repeatable and not self.circumstances.has_drawn(self.outcome)
        (audits.unrepeatable.discard if is_repeatable else audits.unrepeatable.add)(graph.key)
        if not (is_repeatable and any(map(self.manager.is_free, self.held.edges))):
            if not (is_repeatable and was_unrepeatable):
                audits.finish(graph.key)
            return results
        _WAITING.add(self)
        return on_arrival(results, arguments, first_node, self._backward)

    def _backward(self, grads: Mapping[tuple[int, bool], Tensor]) -> None:
        """`grads` goes by a result's position, and whether the gradient is that of the tensor which it is a view of."""
        if self not in _WAITING:
            return
        trials = self.manager.trials
        try:
            with _LOCK, trials.paused() if trials else contextlib.nullcontext():
                _WAITING.discard(self)
                self._audit(grads)
        finally:
            vars(self).clear()

    def _audit(self, grads: Mapping[tuple[int, bool], Tensor]) -> None:
        changed = self.arguments.changed()
        self.graph.copied |= {position for position in changed if not self.arguments.is_weight(position)}
        if changed or not grads or not self.outcome.is_finite or not _is_plain_backward(grads.values()):
            return
        self.held.release()
        try:
            weights = [name for i, name in enumerate(self.graph.names) if self.arguments.is_weight(i)]
            trial = functools.partial(self._trial, grads)
            enforce(
                self.manager, list(self.held.edges), trial, weights, self.arguments.has_zero_factor(self.graph.names)
            )
            self.manager.audits.finish(self.graph.key)
        finally:
            results, held = self._repeat(self.arguments.again, (), {})
            self.held.refill(held)
            del results

    def _repeat(
        self, arguments: Callable[[], Sequence[Any]], reseeded: Collection[str], finer: Mapping[str, float]
    ) -> tuple[tuple[Any, ...], Held]:
        for _ in range(_TRIES):
            tape, given = self.new_tape(reseeded, finer), arguments()
            held = tape.record()
            with self.circumstances.restored():
                results = _complete(self.compute, tape, given)
                if self.outcome.matches(Outcome(results, given)):
                    return results, held
            del results, held
        raise CometError(
            "The module gave other results when its step was run again, as it is now and then to check the gradients. "
            "Leave its inputs and torch's generator alone until backward has run, or use policy='lossless'."
        )

    def _trial(
        self, grads: Mapping[tuple[int, bool], Tensor], reseeded: Collection[str], finer: Mapping[str, float]
    ) -> Sketches:
        leaves, found = self.arguments.leaves(), {}

        def note(name: str, leaf: Tensor) -> None:
            if leaf.grad is not None:
                found[name], leaf.grad = (sketch(leaf.grad), leaf), None

        for position, leaf in leaves.items():
            if leaf.requires_grad:
                leaf.register_post_accumulate_grad_hook(functools.partial(note, self.graph.names[position]))
        results = self._repeat(lambda: self.arguments.again(leaves), reseeded, finer)[0]
        ends = [(results[i]._base if of_base else results[i], grad) for (i, of_base), grad in grads.items()]
        starts = [(torch.autograd.graph.get_gradient_edge(y), grad) for y, grad in ends if y.requires_grad]
        del results, ends
        if starts:
            scaled = [grad if self.scale == 1 else grad * self.scale for _, grad in starts]
            inputs = [leaf for leaf in leaves.values() if leaf.requires_grad]
            torch.autograd.backward([start for start, _ in starts], scaled, inputs=inputs)
        sketches = {
            name: Sketch(x.cpu().double().numpy(), leaf.numel(), _is_vector(leaf)) for name, (x, leaf) in found.items()
        }
        if self.scale == 1 and not (reseeded or finer or all(each.is_finite for each in sketches.values())):
            self.scale = _UNDER_OVERFLOW  # a loss scale that is too high is no fault of the codes
            return self._trial(grads, reseeded, finer)
        return sketches


def _is_vector(leaf: Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) and sum(size > 1 for size in leaf.shape) < 2


def _is_plain_backward(grads: Collection[Tensor]) -> bool:
    """Not a double, a batched or an overflowed one."""
    is_plain = not torch.is_grad_enabled() and all(map(torch._C._has_storage, grads))
    return is_plain and all(sketch(x).isfinite().all() for x in grads)
