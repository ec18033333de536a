"""All that belongs to one wrapped module: its settings, its bounds, and a program for each graph captured in it."""

import contextlib
import dataclasses
import fnmatch
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comet_graph import codec
from comet_graph.errors import CometError, CometWarning
from comet_graph.runtime.bounds.manager import Manager, Pass
from comet_graph.runtime.parts import Part
from comet_graph.runtime.spec import Policy
from comet_graph.runtime.steps.saved import UNCAPTURED, SavedValues
from comet_graph.runtime.steps.tape import Tape
from comet_graph.settings import Settings
from comet_graph.sizes import format_size
from comet_graph.wrapping import capture, dynamo, ties
from comet_graph.wrapping.double_backward import mentions_create_graph
from comet_graph.wrapping.outputs import checked_keys, rebuilt, without_others
from comet_graph.wrapping.planner import Planner
from comet_graph.wrapping.replays import SAVED
from comet_graph.wrapping.signatures import describe_call

PICKLE_VERSION = 1
_FLOATS_VARY_AFTER = 4  # calls that needed a new capture
_MOST_CAPTURES = 32  # such calls in a row
_NEVER_ENTERED = (
    "the wrapped module has not been entered with gradients on, so it has saved nothing. "
    "Train what `wrap` returned, and not the module that was passed to it"
)
_FIRST_PASSES: weakref.WeakSet[Pass] = weakref.WeakSet()  # of any wrapped module, while their autograd graphs live
_SALTING = threading.Lock()


class Session:
    def __init__(self, settings: Settings, outputs: Sequence[str | int] | None) -> None:
        self.settings = settings
        self.outputs = checked_keys(outputs)
        policy = Policy(settings.policy, settings.noise_share, settings.momentum_share, settings.update_interval)
        self.manager = Manager({}, policy)
        self.planner = Planner(settings, self.manager)
        self.uncaptured: dict[str, None] = {}  # the reasons, in order
        self.last_call: dict[str, Any] | None = None  # shapes and types, for export_onnx
        self.entries: dict[Any, Callable[..., Any]] = {}
        self.forwards: dict[Any, Any] = {}  # by class; Dynamo's guards don't notice one being replaced
        self.calls = 0
        self.captures = 0  # calls that brought a new graph
        self.captures_in_a_row = 0
        self.patterns_checked = False
        self.lock = threading.RLock()  # threads may share a module
        self.step: tuple[int, set[Any]] = 0, set()  # the last one, and the ways in that it took
        self._differentiates: bool | None = None

    def entry(self, target: nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
        """One for each way in, so that Dynamo doesn't take their differing sizes for sizes that vary."""
        with self.lock:
            if any(cls.forward != forward for cls, forward in self.forwards.items()):
                self.entries, self.forwards = {}, {}
            hooks = capture.global_hooks()
            if (key := (hooks, type(target), function)) not in self.entries:
                self.entries = {other: entry for other, entry in self.entries.items() if other[0] in ((), hooks)}
                self.entries[key] = capture.new_entry()
            return self.entries[key]

    def call(
        self, net: nn.Module, target: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, is_forward: bool
    ) -> Any:
        """`function(target, *args, **kwargs)`, with less held for backward. The target is `net` or a part of it."""
        outer, keys = capture.listener(), self.outputs if is_forward else None
        if not torch.is_grad_enabled() or _is_transformed() or _is_checkpointed():
            result = function(target, *args, **kwargs)
            result = result if keys is None else without_others(result, keys)
        elif isinstance(outer, Call) and outer.session is self:  # by recursion
            return self.entry(target, function)(target, function, None, args, kwargs)
        else:
            entry = functools.partial(self.entry(target, function), target, function, keys)
            result = self._step(net, (id(target), function), entry, args, kwargs)
            if is_forward and (self.last_call is None or self.captures_in_a_row):
                self.last_call = describe_call(args, kwargs)
        return result if keys is None else rebuilt(result[0], result[1], keys)

    def _step(self, net: nn.Module, way: Any, entry: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        with self.lock:
            with self._adding_up(way):
                call, graphs = Call(self, net, inputs), len(self.planner.programs)
            self._salt(call.current)
            self.calls += 1
        with call.running():
            result = entry(args, kwargs)
        call.saved.collect(UNCAPTURED, tree_leaves(result))
        call.saved.finish(lambda: itertools.chain(inputs, net.buffers()))
        with self.lock:
            is_new = len(self.planner.programs) > graphs
            if is_new or not self.forwards:
                self.note_classes(net)
            self._count(is_new)
            if isinstance(budget := self.settings.memory_budget, int) and not self.planner.is_whole:
                self._check_held(budget)
            if not (self.patterns_checked or self.manager.exact):
                self.patterns_checked = True
                if complaint := self.unmatched_pattern():
                    warnings.warn(complaint, CometWarning, stacklevel=2)
        return result

    @contextlib.contextmanager
    def _adding_up(self, way: Any) -> Iterator[None]:
        """A new call starts the report afresh, but `decode` after `encode` belongs to the same step."""
        manager, (step, ways) = self.manager, self.step
        held = manager.usage, manager.mask_bytes, manager.kept_bytes
        yield
        if step == manager.steps and ways and way not in ways:
            manager.usage, manager.mask_bytes, manager.kept_bytes = held
            ways.add(way)
        else:
            self.step = manager.steps, {way}

    def note_classes(self, net: nn.Module) -> None:
        classes = {type(part) for part in net.modules() if not isinstance(part, torch.jit.ScriptModule)}
        self.forwards = {cls: cls.forward for cls in classes}

    def differentiates(self, net: nn.Module) -> bool:
        if self._differentiates is None:
            self._differentiates = mentions_create_graph(net)
        return self._differentiates

    def _salt(self, current: Pass) -> None:
        """Equal blocks differ in their dither by their order in the first step, which another run repeats."""
        if not self.manager.forwards and not current.exact:
            with _SALTING:
                if place := sum(not other.entered for other in _FIRST_PASSES):
                    self.manager.seed = codec.mix(self.manager.seed, place)
                _FIRST_PASSES.add(current)

    def _count(self, captured: bool) -> None:
        self.captures += captured
        if self.captures_in_a_row < _MOST_CAPTURES:
            self.captures_in_a_row = self.captures_in_a_row + 1 if captured else 0
            if self.captures_in_a_row == _MOST_CAPTURES:
                reason = f"each of {_MOST_CAPTURES} calls in a row needed a new capture, so no more are made"
                self.uncaptured[reason] = None
                warnings.warn(
                    f"A wrapped module will save less memory: {reason}. TORCH_LOGS=recompiles shows what changes.",
                    CometWarning,
                    stacklevel=2,
                )

    def _check_held(self, budget: int) -> None:
        manager = self.manager
        held = sum(n for _, n in manager.usage.values()) + sum((manager.mask_bytes | manager.kept_bytes).values())
        if held > budget:
            warnings.warn(
                f"This call holds more than the memory budget of {format_size(budget)}. It is captured in several "
                "graphs, which can't share out a budget; `comet_graph.report` says why.",
                CometWarning,
                stacklevel=2,
            )

    def unmatched_pattern(self) -> str | None:
        names = [*self.manager.edges, *self.manager.kept_bytes]
        for pattern in self.settings.error_bounds:
            if not any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names):
                return f"The error bound for {pattern!r} matches no edge. `comet_graph.report` lists them."
        return None

    def part(self, net: nn.Module) -> Part:
        reference = weakref.ref(net)  # the manager keeps `weights`, and must not keep the module alive

        def weights() -> dict[str, Tensor]:
            owner = reference()
            return {} if owner is None else dict(owner.named_parameters(remove_duplicate=False))

        return Part(self.manager, weights, tuple(self.uncaptured) if self.calls else (_NEVER_ENTERED, *self.uncaptured))

    def to_data(self) -> dict[str, Any]:
        return {
            "version": PICKLE_VERSION,
            "settings": dataclasses.asdict(self.settings),
            "outputs": self.outputs,
            "state": self.manager.state(),
            "last_call": self.last_call,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Session":
        if data["version"] > PICKLE_VERSION:
            raise CometError(
                f"This pickled module has version {data['version']}, and we read up to {PICKLE_VERSION}. "
                "Upgrade comet-graph."
            )
        session = cls(Settings(**data["settings"]), data["outputs"])
        session.manager.restore(data["state"])
        session.last_call = data["last_call"]
        return session


class Call(capture.Listener):
    """One call of a wrapped module, which may run several graphs."""

    def __init__(self, session: Session, net: nn.Module, inputs: Sequence[Tensor]) -> None:
        self.session, self.net = session, net
        batch = next((x.shape[0] for x in inputs if x.dim() and not x.is_nested), 1)
        self.current = Pass(session.manager, batch)
        self.saved = SavedValues(self.current, session.settings.error_bounds)
        self.floats_vary = session.captures >= _FLOATS_VARY_AFTER

    def wants(self, frame: Any) -> bool:
        return self.session.captures_in_a_row < _MOST_CAPTURES

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        token, reasons = SAVED.set(self.saved), len(self.session.uncaptured)
        try:
            with _modes_restored(), capture.capturing(self):
                yield
        except Exception:
            for reason in list(self.session.uncaptured)[reasons:]:
                if reason.startswith(dynamo.FAILED):  # on a bad input, and it would never try that code again
                    del self.session.uncaptured[reason]
                    self.session.entries.clear()
            raise
        finally:
            SAVED.reset(token)

    def run_graph(self, graph: capture.Graph, arguments: Sequence[Any]) -> Any:
        if graph.break_reason is not None:
            self.note_uncaptured(graph.break_reason)
        if not graph.is_whole and self.session.differentiates(self.net):  # autograd.grad always breaks the graph
            self.note_uncaptured("the module's own code uses create_graph, so nothing is compressed")
            self.saved.error_bounds = {"*": 0.0}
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
        if program is None or _is_transformed():
            results = graph.module(*arguments)
        else:
            results = program.run(Tape(program.edges, self.saved, True, budget, 1), arguments)
        self.saved.collect(UNCAPTURED, results)
        return results

    def note_uncaptured(self, reason: str) -> None:
        self.session.uncaptured[reason] = None


@contextlib.contextmanager
def _modes_restored() -> Iterator[None]:
    """After an error. In a graph a `with` block is two calls, and the second hasn't run."""
    autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.set_grad_enabled(True)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        for _ in range(torch.autocast_increment_nesting() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


def _is_checkpointed() -> bool:
    """Inside the user's checkpoint nothing is held anyway."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def _is_transformed() -> bool:
    """Under torch.func, forward-mode gradients or a tracer, only the plain module will do."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    )
