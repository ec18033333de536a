"""One call of a wrapped module: what is captured in it, and how each graph runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comet_graph.runtime.bounds.manager import Pass
from comet_graph.runtime.steps.saved import UNCAPTURED, SavedValues
from comet_graph.runtime.steps.tape import Tape
from comet_graph.wrapping import capture, dynamo, ties
from comet_graph.wrapping.children import children_run_by
from comet_graph.wrapping.modes import is_checkpointed, is_transformed, modes_restored
from comet_graph.wrapping.outputs import Keys, without_others
from comet_graph.wrapping.replays import SAVED
from comet_graph.wrapping.subclasses import Bare, hinders_capture

if TYPE_CHECKING:
    from comet_graph.wrapping.session import Session

_FLOATS_VARY_AFTER = 4  # calls that needed a new capture
_NUMBERS = itertools.count()


class Call(capture.Listener):
    def __init__(self, session: "Session", net: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.session, self.net = session, net
        batch = next((x.shape[0] for x in inputs if x.dim() and not x.is_nested), 1)
        self.current = Pass(session.manager, batch)
        self.saved = SavedValues(self.current, session.settings.error_bounds)
        self.floats_vary = session.captures >= _FLOATS_VARY_AFTER
        self.trains = torch.is_grad_enabled()
        self.number = next(_NUMBERS)
        self.bare: Bare | None = None
        self.graphs: list[capture.Graph] = []  # that have run

    def wants(self, frame: Any) -> bool:
        if self.session.has_stopped_capturing:
            return False
        return self.session.frames[self.trains].is_worthwhile(frame, self.number)

    def note_captured(self, frame: Any, graphs: Sequence[capture.Graph]) -> None:
        self.session.frames[self.trains].note(frame, graphs, self.number)

    def run(self, target: nn.Module, function: Callable[..., Any], keys: Keys | None, args: Any, kwargs: Any) -> Any:
        session, bare = self.session, Bare(args, kwargs)
        if bare.classes and (way := (type(target), function, bare.classes)) not in session.declined:
            self.bare = bare
            try:
                with self._running():
                    return bare.restored(
                        session.entry(target, function, bare.classes)(target, function, keys, *bare.call)
                    )
            except capture.Declined:
                session.declined.add(way)
            finally:
                self.bare = None
        if any(map(hinders_capture, tree_leaves((args, kwargs)))) and self._may_split():
            self.note_uncaptured(f"a tensor subclass is only taken off for the submodules of {type(target).__name__}")
            with capture.capturing(self), children_run_by(target, self._run_child):
                result = function(target, *args, **kwargs)
            return result if keys is None else without_others(result, keys)
        with self._running():
            return session.entry(target, function)(target, function, keys, args, kwargs)

    def _may_split(self) -> bool:
        """Each submodule's graph will pass for a whole call."""
        return not isinstance(self.session.settings.memory_budget, int) and not self.session.differentiates(self.net)

    def _run_child(self, child: nn.Module, args: Any, kwargs: Any) -> Any:
        is_ours = capture.listener() is self and self.bare is None and torch.is_grad_enabled() == self.trains
        if not is_ours or is_transformed() or is_checkpointed():
            return child._call_impl(*args, **kwargs)
        return self.run(child, type(child)._call_impl, None, args, kwargs)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        token, reasons = SAVED.set(self.saved), len(self.session.uncaptured)
        try:
            with modes_restored(), capture.capturing(self):
                yield
        except Exception:
            for reason in list(self.session.uncaptured)[reasons:]:
                if reason.startswith(dynamo.FAILED):  # on a bad input, and it would never try that code again
                    self.session.uncaptured.pop(reason, None)
                    self.session.entries = {}
            raise
        finally:
            SAVED.reset(token)

    def run_graph(self, graph: capture.Graph, arguments: Sequence[Any]) -> Any:
        self.graphs.append(graph)
        if self.bare is None:
            return self._run_graph(graph, arguments)
        return self.bare.run(graph, arguments, lambda: self._run_graph(graph, arguments), self.note_uncaptured)

    def _run_graph(self, graph: capture.Graph, arguments: Sequence[Any]) -> Any:
        if graph.break_reason is not None:
            self.note_uncaptured(graph.break_reason)
        if not graph.is_whole and self.session.differentiates(self.net):  # autograd.grad always breaks the graph
            self.note_uncaptured("the module's own code uses create_graph, so nothing is compressed")
            self.saved.error_bounds = {"*": 0.0}
            return graph.module(*arguments)
        if self.current.exact and graph.inlined is not None:  # nothing would make up for the checkpoints
            return graph.module(*arguments)
        self.saved.collect(UNCAPTURED, arguments)
        with self.session.lock:
            program, budget = self.session.planner.program_for(graph, self.net, arguments, self.note_uncaptured)
        if graph.tied:
            arguments = [ties.shared(x) if i in graph.tied else x for i, x in enumerate(arguments)]
        if graph.subclasses:
            arguments = [
                x.as_subclass(Tensor) if program and i in graph.subclasses else x for i, x in enumerate(arguments)
            ]
        if program is None or is_transformed():
            results = graph.module(*arguments)
        else:
            results = program.run(Tape(program.edges, self.saved, True, budget, 1), arguments)
        self.saved.collect(UNCAPTURED, results)
        return results

    def note_uncaptured(self, reason: str) -> None:
        self.session.uncaptured[reason] = None
