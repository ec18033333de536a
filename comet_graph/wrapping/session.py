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
from comet_graph.runtime.steps.saved import UNCAPTURED
from comet_graph.settings import Settings
from comet_graph.sizes import format_size
from comet_graph.wrapping import capture, summary
from comet_graph.wrapping.call import Call
from comet_graph.wrapping.double_backward import mentions_create_graph
from comet_graph.wrapping.frames import Frames
from comet_graph.wrapping.lengths import lengths_free
from comet_graph.wrapping.modes import is_checkpointed, is_transformed
from comet_graph.wrapping.outputs import Keys, checked_keys, rebuilt, without_others
from comet_graph.wrapping.planner import Planner
from comet_graph.wrapping.signatures import describe_call
from comet_graph.wrapping.subclasses import is_blind_to

PICKLE_VERSION = 1
_MOST_CAPTURES = 32  # such calls in a row
_LARGE = 2**20  # a value's bytes
_VALUES_AT_ONCE = 6  # at most, in a plain call without gradients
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
        self.taken: set[tuple[Any, bool]] = set()  # all ways in so far, with and without gradients
        self.declined: set[Any] = set()  # those on which tensors keep their subclass
        self.swelling: dict[Any, float] = {}  # by way in, the largest value's bytes for each element of the inputs
        self.plain_bytes = 0  # what plain PyTorch would have saved in the step's graphs
        self.has_told = False
        self.frames = Frames(), Frames()  # without gradients, and with
        self._differentiates: bool | None = None

    def entry(
        self, target: nn.Module, function: Callable[..., Any], stripped: frozenset[type] = frozenset()
    ) -> Callable[..., Any]:
        """One for each way in, so that Dynamo doesn't take their differing sizes for sizes that vary."""
        with self.lock:
            if any(cls.forward != forward for cls, forward in self.forwards.items()):
                self.entries, self.forwards = {}, {}
            hooks = capture.global_hooks()
            if (key := (hooks, type(target), function, stripped, torch.is_grad_enabled())) not in self.entries:
                self.entries = {other: entry for other, entry in self.entries.items() if other[0] in ((), hooks)}
                self.entries[key] = capture.new_entry(functools.partial(is_blind_to, stripped) if stripped else None)
            return self.entries[key]

    def call(
        self, net: nn.Module, target: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, is_forward: bool
    ) -> Any:
        """`function(target, *args, **kwargs)`, in less memory. The target is `net` or a part of it."""
        outer, keys, way = capture.listener(), self.outputs if is_forward else None, (id(target), function)
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_wanted = torch.is_grad_enabled() or self._is_large(way, inputs, args, kwargs, keys)
        if not is_wanted or is_transformed() or is_checkpointed():
            result = function(target, *args, **kwargs)
            result = result if keys is None else without_others(result, keys)
        elif isinstance(outer, Call) and outer.session is self:  # by recursion
            return self.entry(target, function)(target, function, None, args, kwargs)
        else:
            result = self._step(net, way, inputs, lambda call: call.run(target, function, keys, args, kwargs))
            if is_forward and torch.is_grad_enabled() and (self.last_call is None or self.captures_in_a_row):
                self.last_call = describe_call(args, kwargs)
        return result if keys is None else rebuilt(result[0], result[1], keys)

    def _is_large(self, way: Any, inputs: Sequence[Tensor], args: Any, kwargs: Any, keys: Keys | None) -> bool:
        """Whether the plain module might need more without gradients than training does. Generation passes a cache."""
        if self.manager.exact or describe_call(args, kwargs) is None:
            return False
        if way not in self.swelling:
            return keys is not None
        largest = self.swelling[way] * _elements(inputs)
        return largest >= _LARGE and _VALUES_AT_ONCE * largest > summary.held_bytes(self.manager)

    def _step(self, net: nn.Module, way: Any, inputs: Sequence[Tensor], run: Callable[[Call], Any]) -> Any:
        with self.lock:
            graphs = len(self.planner.programs)
            with self._adding_up(way) if torch.is_grad_enabled() else contextlib.nullcontext():
                call = Call(self, net, inputs)
            if call.trains:
                self._salt(call.current)
                self.calls += 1
            is_first = (way, call.trains) not in self.taken
            self.taken.add((way, call.trains))
        with lengths_free(inputs if is_first else ()):
            result = run(call)
        if call.trains:
            call.saved.collect(UNCAPTURED, tree_leaves(result))
            call.saved.finish(lambda: itertools.chain(inputs, net.buffers()))
        with self.lock:
            is_new = len(self.planner.programs) > graphs
            if is_new or not self.forwards:
                self.note_classes(net)
            self._count(is_new)
            if call.trains and (is_new or is_first):
                self.swelling[way] = max((graph.largest_bytes for graph in call.graphs), default=0) / _elements(inputs)
            if call.trains and not call.current.exact:
                self._review(call, result)
        return result

    def _review(self, call: Call, result: Any) -> None:
        is_one_graph = self.planner.is_whole and len(self.step[1]) == 1
        if isinstance(budget := self.settings.memory_budget, int) and not is_one_graph:
            self._check_held(budget)
        if not self.patterns_checked:
            self.patterns_checked = True
            if complaint := self.unmatched_pattern():
                warnings.warn(complaint, CometWarning, stacklevel=2)
        if not self.has_told:
            self.plain_bytes += sum(graph.plain_bytes for graph in call.graphs)
            summary.after_backward(tree_leaves(result), functools.partial(self._tell, type(call.net).__name__))

    def _tell(self, name: str) -> None:
        with self.lock:
            has_told, self.has_told = self.has_told, True
        if not has_told:
            summary.tell(name, self.manager, self.plain_bytes, list(self.uncaptured))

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
            self.step, self.plain_bytes = (manager.steps, {way}), 0

    @property
    def has_stopped_capturing(self) -> bool:
        return self.captures_in_a_row >= _MOST_CAPTURES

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
        if summary.held_bytes(self.manager) > budget:
            warnings.warn(
                f"This call holds more than the memory budget of {format_size(budget)}. It is captured in several "
                "graphs, which share out a budget only once a call has shown their sizes, and code between them is "
                "kept exactly; `comet_graph.report` says where it breaks.",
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


def _elements(inputs: Sequence[Tensor]) -> int:
    return max([1, *(x.numel() for x in inputs)])
