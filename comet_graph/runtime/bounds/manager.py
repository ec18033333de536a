"""Holds a network's bounds, decides which steps probe, and applies the policy to what they find."""

import copy
import functools
import threading
import warnings
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from comet_graph import migrations
from comet_graph.codec import mix
from comet_graph.errors import CometError, CometWarning
from comet_graph.runtime.bounds.allocation import allocate
from comet_graph.runtime.bounds.audit import Audits
from comet_graph.runtime.bounds.best_fit import Trials
from comet_graph.runtime.bounds.comet import CometRule
from comet_graph.runtime.bounds.drift import widen
from comet_graph.runtime.bounds.findings import Findings
from comet_graph.runtime.bounds.noise import NoiseEstimate
from comet_graph.runtime.bounds.probe import Probe
from comet_graph.runtime.bounds.sampling import sample
from comet_graph.runtime.bounds.step_watch import Ending, StepWatch
from comet_graph.runtime.bounds.whitening import WhiteningWatch
from comet_graph.runtime.spec import Edge, Policy
from comet_graph.runtime.storage.bound import TIGHTEST, Bound
from comet_graph.runtime.storage.scales import Survey
from comet_graph.runtime.storage.sources import Coded, Normalised
from comet_graph.runtime.tiles import Part, has_data

STATE_VERSION = 3
_LONGEST_HISTORY = 512
_OPAQUE_BOUND = 0.03  # of the RMS, as for a value that a smooth kernel reads before any probe
_LOCK = threading.RLock()  # several threads may train one module

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _locked(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(method)
    def locked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _LOCK:
            return method(*args, **kwargs)

    return locked


class Moment(NamedTuple):
    """An edge just after an update. The ratio is that of the step before it."""

    step: int
    bound: float
    ratio: float | None
    predicted_noise: float | None


class Manager:
    def __init__(self, edges: Mapping[str, Edge], policy: Policy, salt: int = 0) -> None:
        """Equal networks that run in one step need different salts, or they would share their dither."""
        self.edges: dict[str, Edge] = {}
        self.policy = policy
        self.bounds: dict[str, Bound] = {}
        self.awaited: dict[str, Bound] = {}  # restored bounds of edges that no graph has brought yet
        self.given_up: set[str] = set()  # edges that stay exact, because no bound met the target
        self.exact = False
        self.optimizer: torch.optim.Optimizer | None = None
        self.hooks: list[RemovableHandle] = []
        # Follows torch.manual_seed without drawing from torch's generator.
        self.seed = mix(torch.initial_seed(), salt) if salt else torch.initial_seed()
        self.forwards = 0
        self.steps = 0  # backward passes
        self.noise = NoiseEstimate(policy.noise_share)
        self.audits = Audits()
        self.guesses_scales = False  # of a shadow, whose original is probing
        self.listings: dict[int, Any] = {}  # the latest of each graph, for printing
        self.watch = StepWatch()
        self.whitening = WhiteningWatch()
        self.surveys: dict[str, Survey] = {}
        self.comet = CometRule(policy)
        self.refit = False  # the bounds have moved since the coders were chosen
        self.trials: Trials | None = None
        self.usage: dict[str, tuple[int, int]] = {}  # raw and stored bytes, in the last step
        self.mask_bytes: dict[str, int] = {}  # bytes of masks and pooling offsets, in the last step
        self.kept_bytes: dict[str, int] = {}  # bytes that PyTorch's own nodes held exactly, in the last step
        self.ratios: dict[str, float] = {}  # in the last probed pass
        self.history: dict[str, list[Moment]] = {}
        # For diagnostics: called with each code, a part and its exact value, just after encoding it.
        self.inspector: Callable[[Coded, Part, Tensor], None] | None = None
        # For diagnostics: gets a probe's findings on every step, and the bounds stand still meanwhile.
        self.observer: Callable[[Findings], None] | None = None
        self.add_edges(edges)

    @_locked
    def add_edges(self, edges: Mapping[str, Edge]) -> None:
        """Takes in one more graph. A known edge keeps its bound, and a new one is probed on the next steps."""
        if self._register(edges):
            self.noise.start_over()
            self.comet.next_step = min(self.comet.next_step, self.comet.steps + 1)

    @_locked
    def is_audit_due(self, graph: str, sizes: Sequence[float]) -> bool:
        """Counts a run, whose inputs have these sizes. With data of another size, probes and audits start over."""
        if self.noise.is_stopped:
            return False
        if widen(self.audits.sizes.setdefault(graph, []), sizes):
            self.audits.start_over()
            self.noise.start_over(keeps_step=False)
        return self.audits.begin_run(graph)

    @_locked
    def add_opaque(self, name: str, edge: Edge | None = None) -> None:
        """A value that an opaque call saves. No probe sees into the call, so only an audit moves its bound."""
        if name not in self.edges and self.policy.name != "lossless":
            bound = _OPAQUE_BOUND * min(self.policy.noise_share / Policy.noise_share, 1.0) ** 0.5
            self._register({name: edge or Edge("compress", bound=bound)})

    def _register(self, edges: Mapping[str, Edge]) -> bool:
        """Whether any bound has yet to be found."""
        # A derived value has a bound too, for when a frozen layer upstream leaves nothing to derive it from.
        compresses = any(edge.action == "compress" for edge in edges.values())
        unknown = False
        for name, edge in edges.items():
            if not compresses or edge.action == "keep" or name in self.given_up:
                self.edges.setdefault(name, edge)
                continue
            if name not in self.bounds or edge.grid != self.edges[name].grid:
                self.edges[name], self.bounds[name] = edge, Bound(edge.bound, relative=not edge.pinned)
                if self.is_free(name) and self.noise.magnification > 1:
                    self.bounds[name] = self._scaled(name, self.noise.magnification**-0.5)
                unknown |= name not in self.awaited
                self._adopt(name)
        return unknown

    def _adopt(self, name: str) -> None:
        """Takes an edge's restored bound, if the policy could have chosen it."""
        bound = self.awaited.pop(name, None)
        if bound is None or self.edges[name].pinned:
            return
        if self.policy.name == "comet" or (self.policy.name == "noise" and bound.relative):
            self.bounds[name] = bound

    def __getstate__(self) -> dict[str, Any]:
        # A copy has weights of its own, which are in no optimizer.
        return self.__dict__ | {"optimizer": None, "hooks": [], "watch": StepWatch(), "surveys": {}, "listings": {}}

    @_locked
    def shadow(self, finer: Mapping[str, float]) -> "Manager":
        """Gives the same codes, once tightened by these factors. It never probes, and nothing that it notes is kept."""
        twin = copy.copy(self)
        twin.edges, twin.awaited, twin.bounds = dict(self.edges), dict(self.awaited), dict(self.bounds)
        twin.given_up, twin.audits = set(self.given_up), Audits()
        twin.noise, twin.refit, twin.trials = NoiseEstimate(0.0), False, None
        twin.noise.magnification = self.noise.magnification
        twin.usage, twin.mask_bytes, twin.kept_bytes = {}, {}, {}
        twin.noise.stop()
        twin.tighten(finer)
        twin.guesses_scales = self._wants_noise()
        return twin

    @_locked
    def see_weights(self, weights: Iterable[Tensor]) -> None:
        """Their changes tell where a training step ends."""
        self.watch.see(weights)

    @_locked
    def turn(self) -> None:
        """Call before a forward or a backward pass. Near a probe, it looks whether a training step has ended."""
        if self.policy.name == "noise" and not self.noise.is_stopped:
            self._follow_optimizer()
        if not (self._follows_noise() and self.noise.has_question(self.steps)):
            return
        if self.noise.turn(self.steps, self.watch.ending()):
            self._reallocate()

    def _follow_optimizer(self) -> None:
        """Bounds tighten at once, also those that no probe moves."""
        before, has_stepped = self.noise.magnification, self.noise.last_ending in (Ending.APPLIED, Ending.CLEARED)
        self.noise.magnification, was_guess = self.whitening.revise(before, not self.steps, has_stepped)
        factor = (before / self.noise.magnification) ** 0.5
        if factor < 1 or (factor > 1 and was_guess):
            self._update({name: self._scaled(name, factor) for name in filter(self.is_free, self.bounds)})

    def _scaled(self, name: str, factor: float) -> Bound:
        bound = self.bounds[name]
        most = self.audits.limits.get(name, max(bound.value, self.edges[name].bound))
        return bound.moved_to(max(min(bound.value * factor, most), TIGHTEST))

    def before_encoding(self, code: Coded, part: Part, value: Tensor) -> None:
        if self.guesses_scales or self._wants_noise():  # which would also distort the step's time for a trial
            if has_data(value):
                self._look_at(code, part, value)
        elif self.refit and has_data(value):
            self._try_coders(code, part, value)

    @_locked
    def _try_coders(self, code: Coded, part: Part, value: Tensor) -> None:
        self.trials = self.trials or Trials(value.device)
        if code.name not in self.trials.sizes:
            self.trials.run(code.name, code.turned(part, value), code.grid(part, value), code.decodes)

    @_locked
    def _look_at(self, code: Coded, part: Part, value: Tensor) -> None:
        is_first = not code.chunks.items
        if self.is_free(code.name) and code.bound.relative and not isinstance(code, Normalised):
            if not self.guesses_scales:
                self.surveys.setdefault(code.name, Survey(code.bound.scales)).add(value, part.axis)
            # Adam would remember even one step's noise for a long time, so the first can't wait for the survey.
            if not code.bound.surveyed and (is_first or code.scales is not None):
                own = Survey(code.scales)
                own.add(value, part.axis)
                code.scales = own.scales()
        if is_first:
            code.checksum = sample(value).nan_to_num(0.0, 0.0, 0.0).sum()

    @_locked
    def begin_backward(self, batch: int) -> Probe | None:
        self.turn()
        comet = self.policy.name == "comet"
        if comet and self.optimizer is None and self.observer is None:
            warnings.warn(
                "Policy 'comet' reads the optimizer's momentum, but no optimizer is attached, so the bounds stay where "
                "they started. Call comet_graph.attach(net, optimizer) before training.",
                CometWarning,
                stacklevel=1,
            )
        wanted = self._wants_noise() or self._wants_comet() or self.observer is not None
        return Probe(batch, comet) if wanted and self.bounds else None

    @_locked
    def end_backward(self, probe: Probe | None) -> None:
        if self.trials is not None:
            coders = self.trials.choose({name: raw for name, (raw, _) in self.usage.items()})
            for name in coders.keys() & self.bounds.keys():  # an audit may have given one up meanwhile
                self.bounds[name] = replace(self.bounds[name], coder=coders[name])
            self.refit, self.trials = False, None
        if probe is not None and self.observer is not None:
            self.observer(probe.findings())
            return
        if probe is not None:
            found = probe.findings()
            self.ratios |= {name: raw / max(stored, 1) for name, (raw, stored) in self.usage.items()}
            if self._wants_comet():
                self.comet.add(found)
            if self.policy.name == "noise":
                self.whitening.listen()
            if self._wants_noise() and self.noise.add(found):
                self._reallocate()
        while self.surveys:
            name, survey = self.surveys.popitem()
            if name in self.bounds:
                self.bounds[name] = replace(self.bounds[name], scales=survey.scales(), surveyed=True)
        if self._follows_noise() and self.noise.is_near(self.steps):
            self.watch.mark()
        self.steps += 1

    def _reallocate(self) -> None:
        for name in sorted(filter(self.is_free, self.noise.hopeless())):
            if not self.given_up:
                warnings.warn(
                    f"No bound brings the gradient noise from {name!r} down to its target, so that value is kept "
                    "exactly from now on, which takes more memory. comet_graph.report(net) lists all such values.",
                    CometWarning,
                    stacklevel=1,
                )
            self._give_up(name)
        free, noise = set(filter(self.is_free, self.bounds)), self.noise
        fresh = allocate(noise.weighted_shares(), noise.elements, self.bounds, free, noise.target, noise.smooth)
        self._update({name: bound.at_most(self.audits.limits.get(name, bound.value)) for name, bound in fresh.items()})

    @_locked
    def tighten(self, factors: Mapping[str, float]) -> None:
        """After a failed audit. An edge that would pass the tightest bound is kept exactly."""
        for name in filter(self.is_free, factors):
            limit = self.bounds[name].value * factors[name]
            if limit < TIGHTEST:
                self._give_up(name)
            else:
                self.audits.limits[name], self.bounds[name] = limit, self.bounds[name].at_most(limit)

    def _give_up(self, name: str) -> None:
        self.given_up.add(name)
        del self.bounds[name]
        self.noise.forget(name)

    def is_free(self, name: str) -> bool:
        return self.policy.name == "noise" and name in self.bounds and not self.edges[name].pinned

    def _follows_noise(self) -> bool:
        return self.policy.name in ("noise", "fixed") and self.observer is None and bool(self.bounds)

    def is_steady(self) -> bool:
        """Whether the next step only encodes and decodes."""
        return not (self._wants_noise() or self._wants_comet() or self.refit or self.observer or self.inspector)

    def _wants_noise(self) -> bool:
        return self.noise.pending > 0 and self._follows_noise()

    def _wants_comet(self) -> bool:
        return self.policy.name == "comet" and self.optimizer is not None and self.comet.due

    def attach(self, optimizer: torch.optim.Optimizer, weights: Callable[[], Mapping[str, Tensor]]) -> None:
        if self.policy.name != "comet":
            return
        for hook in self.hooks:
            hook.remove()
        self.optimizer = optimizer

        def after_step(*_: Any) -> None:
            if fresh := self.comet.after_step(optimizer, weights(), self.bounds, self.edges):
                self._update(fresh)

        self.hooks = [
            optimizer.register_step_pre_hook(lambda *_: self.comet.before_step(optimizer, weights())),
            optimizer.register_step_post_hook(after_step),
        ]

    def _update(self, fresh: Mapping[str, Bound]) -> None:
        self.bounds.update(fresh)
        self.refit = True
        predicted = self.noise.predicted(self.bounds)
        for name, bound in self.bounds.items():
            if name in self.ratios or name in self.noise.elements:
                moments = self.history.setdefault(name, [])
                moments.append(Moment(self.steps, bound.value, self.ratios.get(name), predicted.get(name)))
                if len(moments) > _LONGEST_HISTORY:
                    del moments[1:-1:2]

    @_locked
    def state(self) -> dict[str, Any]:
        """Plain lists, dicts and numbers, so that any checkpoint format can hold it.

        Coders and the ratios that they gave are left out: they follow the clock, and are chosen again.
        """
        return {
            "version": STATE_VERSION,
            "policy": self.policy.name,
            "seed": str(self.seed),
            "forwards": self.forwards,
            "steps": self.steps,
            "bounds": {name: bound.state() for name, bound in (self.bounds | self.awaited).items()},
            "given_up": sorted(self.given_up),
            "history": {
                name: [[moment.step, moment.bound, moment.predicted_noise] for moment in moments]
                for name, moments in self.history.items()
            },
            "noise": self.noise.state(),
            "audits": self.audits.state(),
            "comet": self.comet.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Bounds carry over by name, also to edges that come later. The rest are found within a few steps."""
        state = migrations.current_compression_state(state)
        if state.get("version") != STATE_VERSION:
            raise CometError(
                f"This compression state has version {state.get('version')!r}, and we read up to version "
                f"{STATE_VERSION}. Upgrade comet-graph."
            )
        self.seed, self.forwards = int(state["seed"]), state["forwards"]
        if state["policy"] != self.policy.name:
            return
        self.awaited = {name: Bound.restored(bound) for name, bound in state["bounds"].items()}
        revived, self.given_up = self.given_up - set(state["given_up"]), set(state["given_up"])
        self.bounds |= {name: Bound(self.edges[name].bound) for name in revived & self.edges.keys()}
        for name in [name for name in self.given_up if self.is_free(name)]:
            del self.bounds[name]
        self.watch.marks = []
        unknown = self.bounds.keys() - self.awaited.keys()
        for name in self.bounds:
            self._adopt(name)
        self.steps, self.refit = state["steps"], state["steps"] > 0
        self.history = {
            name: [Moment(step, bound, None, noise) for step, bound, noise in moments]
            for name, moments in state["history"].items()
        }
        self.noise.restore(state["noise"])
        self.audits.restore(state["audits"])
        self.comet.restore(state["comet"])
        if unknown:
            self.noise.start_over()


class Pass:
    """One call of a module and its backward, as the manager sees them. It may span several graphs."""

    def __init__(self, manager: Manager, batch: int) -> None:
        self.manager = manager
        self.batch = batch
        self.exact = manager.exact
        self.is_audited = manager.policy.name == "noise" and not (self.exact or manager.observer or manager.inspector)
        self.is_lossless = False  # for a graph that can't be audited
        self.probe: Probe | None = None
        self.begun = False
        self.entered = False
        self._seed: int | None = None
        self._reseeded: Collection[str] = ()

    def repeated(self) -> "Pass":
        """This pass as it stands, for `with_other_dither`."""
        twin = Pass(self.manager, self.batch)
        twin._seed = self.first_seed()
        return twin

    def with_other_dither(self, reseeded: Collection[str], finer: Mapping[str, float]) -> "Pass":
        """The same from here on, but for those edges' dither and these bounds. The manager doesn't see it."""
        twin = Pass(self.manager.shadow(finer), self.batch)
        twin._seed, twin._reseeded = self._seed, set(reseeded)
        return twin

    def begin_graph(self) -> None:
        """A submodule may run more than once, and needs other dither each time."""
        if self._seed is not None:
            self._seed += 1

    def begin(self) -> None:
        if not self.begun:
            self.begun = True
            self.manager.turn()

    def bound(self, name: str, edge: Edge | None) -> Bound | None:
        """None keeps the value exact. `edge` is the calling graph's own, since another may compress the same name."""
        if self.exact or edge is None or edge.action == "keep" or (self.is_lossless and not edge.pinned):
            return None
        if not self.begun:
            self.begin()
        return self.manager.bounds.get(name)

    def seed(self, name: str, use: int = 0) -> int | None:
        """For one value's dither, and different on each rank. None means rounding to nearest."""
        if (first := self._seed or self.first_seed()) is None:
            return None
        return first + ((zlib.crc32(name.encode(errors="replace"), use) << 1 | (name in self._reseeded)) << 24)

    def first_seed(self) -> int | None:
        manager = self.manager
        if self._seed is None and manager.policy.name == "noise":
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            manager.forwards += 1
            self._seed = mix(manager.seed, torch.distributed.get_rank() if distributed else 0, manager.forwards)
        return self._seed

    def enter_backward(self) -> Probe | None:
        """Only the first backward counts as a step, since a second would see the same batch."""
        if not (self.entered or self.exact):
            self.entered = True
            self.probe = self.manager.begin_backward(self.batch)
            torch.autograd.Variable._execution_engine.queue_callback(self._leave_backward)
        return self.probe

    def _leave_backward(self) -> None:
        probe, self.probe = self.probe, None
        self.manager.end_backward(probe)
