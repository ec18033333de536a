"""Holds a network's bounds, decides which steps probe, and applies the policy to what they find."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from comet_graph.codec import mix
from comet_graph.errors import CometError, CometWarning
from comet_graph.runtime.bounds.allocation import allocate
from comet_graph.runtime.bounds.best_fit import Trials
from comet_graph.runtime.bounds.comet import CometRule
from comet_graph.runtime.bounds.findings import Findings
from comet_graph.runtime.bounds.noise import NoiseEstimate, from_version_1
from comet_graph.runtime.bounds.probe import Probe
from comet_graph.runtime.bounds.spots import Spots
from comet_graph.runtime.bounds.step_watch import StepWatch
from comet_graph.runtime.spec import Edge, Policy
from comet_graph.runtime.storage.bound import Bound
from comet_graph.runtime.storage.scales import Survey
from comet_graph.runtime.storage.sources import Coded, Normalised
from comet_graph.runtime.tiles import Part, has_data

STATE_VERSION = 2
_LONGEST_HISTORY = 512
_OPAQUE_BOUND = 0.03  # of the RMS, as for a value that a smooth kernel reads before any probe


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
        self.watch = StepWatch()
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

    def add_edges(self, edges: Mapping[str, Edge]) -> None:
        """Takes in one more graph. A known edge keeps its bound, and a new one is probed on the next steps."""
        if self._register(edges):
            self.noise.start_over()
            self.comet.next_step = min(self.comet.next_step, self.comet.steps + 1)

    def add_opaque(self, name: str, edge: Edge | None = None) -> None:
        """A value that an opaque call saves. No probe sees into the call, so its bound is cautious and stays put."""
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
        return self.__dict__ | {"optimizer": None, "hooks": [], "watch": StepWatch(), "surveys": {}}

    def turn(self) -> None:
        """Call before a forward or a backward pass. Near a probe, it looks whether a training step has ended."""
        if not (self._follows_noise() and self.noise.has_question(self.steps)):
            return
        if self.noise.turn(self.steps, self.watch.ending()):
            self._reallocate()

    def before_encoding(self, code: Coded, part: Part, value: Tensor) -> None:
        if self._wants_noise():  # which would also distort the step's time for a trial
            if has_data(value):
                self._look_at(code, part, value)
        elif self.refit and has_data(value):
            self.trials = self.trials or Trials(value.device)
            if code.name not in self.trials.sizes:
                value = code.turned(part, value)
                self.trials.run(code.name, value, code.grid(part, value), code.decodes)

    def _look_at(self, code: Coded, part: Part, value: Tensor) -> None:
        is_first = not code.chunks.items
        if self._is_free(code.name) and code.bound.relative and not isinstance(code, Normalised):
            self.surveys.setdefault(code.name, Survey(code.bound.scales)).add(value, part.axis)
            # Adam would remember even one step's noise for a long time, so the first can't wait for the survey.
            if not code.bound.surveyed and (is_first or code.scales is not None):
                own = Survey(code.scales)
                own.add(value, part.axis)
                code.scales = own.scales()
        value = code.turned(part, value)
        if is_first:
            code.spots = Spots(value)
        if code.spots is not None:
            code.spots.keep(part, value)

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
        # On a round's last step. Only dithered errors are independent, so that a few can stand for all.
        measures = self.policy.name == "noise" and self.noise.pending == 1 and self.observer is None
        return Probe(batch, comet, measures) if wanted and self.bounds else None

    def end_backward(self, probe: Probe | None) -> None:
        if self.trials is not None:
            coders = self.trials.choose({name: raw for name, (raw, _) in self.usage.items()})
            self.bounds.update({name: replace(self.bounds[name], coder=coder) for name, coder in coders.items()})
            self.refit, self.trials = False, None
        if probe is not None and self.observer is not None:
            self.observer(probe.findings())
            return
        if probe is not None:
            found = probe.findings()
            self.ratios |= {name: raw / max(stored, 1) for name, (raw, stored) in self.usage.items()}
            if self._wants_comet():
                self.comet.add(found)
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
        for name in sorted(filter(self._is_free, self.noise.hopeless())):
            self._give_up(name)
        free, noise = set(filter(self._is_free, self.bounds)), self.noise
        self._update(allocate(noise.weighted_shares(), noise.elements, self.bounds, free, noise.target, noise.smooth))

    def _give_up(self, name: str) -> None:
        if not self.given_up:
            warnings.warn(
                f"Tighter bounds didn't bring the gradient noise from {name!r} down to its target, so that value is "
                "kept exactly from now on, which takes more memory. comet_graph.report(net) lists all such values.",
                CometWarning,
                stacklevel=1,
            )
        self.given_up.add(name)
        del self.bounds[name]
        self.noise.forget(name)

    def _is_free(self, name: str) -> bool:
        return self.policy.name == "noise" and name in self.bounds and not self.edges[name].pinned

    def _follows_noise(self) -> bool:
        return self.policy.name in ("noise", "fixed") and self.observer is None and bool(self.bounds)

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
            "comet": self.comet.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Bounds carry over by name, also to edges that come later. The rest are found within a few steps."""
        if state.get("version") == 1:
            state = _from_version_1(state)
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
        for name in [name for name in self.given_up if self._is_free(name)]:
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
        self.comet.restore(state["comet"])
        if unknown:
            self.noise.start_over()


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    bounds = {name: [*bound, None, False] for name, bound in state["bounds"].items()}
    return {**state, "version": 2, "bounds": bounds, "given_up": [], "noise": from_version_1(state["noise"])}


class Pass:
    """One call of a module and its backward, as the manager sees them. It may span several graphs."""

    def __init__(self, manager: Manager, batch: int) -> None:
        self.manager = manager
        self.batch = batch
        self.exact = manager.exact
        self.probe: Probe | None = None
        self.begun = False
        self.entered = False
        self._seed: int | None = None

    def see_weights(self, weights: Iterable[Tensor]) -> None:
        """Their changes tell where a training step ends."""
        if self.manager.noise.is_near(self.manager.steps):
            self.manager.watch.see(weights)

    def bound(self, name: str, edge: Edge | None) -> Bound | None:
        """None keeps the value exact. `edge` is the calling graph's own, since another may compress the same name."""
        if self.exact or edge is None or edge.action == "keep":
            return None
        if not self.begun:
            self.begun = True
            self.manager.turn()
        return self.manager.bounds.get(name)

    def open_opaque(self, name: str, edge: Edge | None = None) -> Coded | None:
        """Somewhere to write a value that an opaque call saves, or None if it must stay exact."""
        self.manager.add_opaque(name, edge)
        bound = self.bound(name, self.manager.edges.get(name))
        return None if bound is None else Coded(name, bound, self.seed())

    def seed(self) -> int | None:
        """A new seed for one value's dither, different on each rank. None means rounding to nearest."""
        manager = self.manager
        if self._seed is not None:
            self._seed += 1
        elif manager.policy.name == "noise":
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            manager.forwards += 1
            self._seed = mix(manager.seed, torch.distributed.get_rank() if distributed else 0, manager.forwards)
        return self._seed

    def enter_backward(self, has_no_data: bool) -> Probe | None:
        """Only the first backward counts as a step, since a second would see the same batch."""
        if not (self.entered or self.exact or has_no_data):
            self.entered = True
            self.probe = self.manager.begin_backward(self.batch)
            torch.autograd.Variable._execution_engine.queue_callback(self._leave_backward)
        return self.probe

    def _leave_backward(self) -> None:
        probe, self.probe = self.probe, None
        self.manager.end_backward(probe)
