"""Holds a network's bounds, decides which steps probe, and applies the policy to what they find."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from comet_graph.errors import CometError, CometWarning
from comet_graph.runtime.bounds.best_fit import Trials
from comet_graph.runtime.bounds.comet import CometRule
from comet_graph.runtime.bounds.findings import Findings
from comet_graph.runtime.bounds.noise import NoiseEstimate, allocate
from comet_graph.runtime.bounds.probe import Probe
from comet_graph.runtime.bounds.state import TIGHTEST, Bound
from comet_graph.runtime.regions.slices import Rows, has_data
from comet_graph.runtime.spec import Edge, Policy
from comet_graph.runtime.storage.sources import Coded, mix

STATE_VERSION = 1
_LONGEST_HISTORY = 512


class Moment(NamedTuple):
    """An edge just after an update. The ratio is that of the step before it."""

    step: int
    bound: float
    ratio: float | None
    predicted_noise: float | None


class Manager:
    def __init__(self, edges: Mapping[str, Edge], policy: Policy) -> None:
        self.edges = edges
        self.policy = policy
        # A derived value has a bound too, for when a frozen layer upstream leaves nothing to derive it from.
        compresses = any(edge.action == "compress" for edge in edges.values())
        lossy = {name: edge for name, edge in edges.items() if compresses and edge.action != "keep"}
        self.bounds = {name: Bound(edge.bound, relative=not edge.pinned) for name, edge in lossy.items()}
        self.exact = False
        self.optimizer: torch.optim.Optimizer | None = None
        self.hooks: list[RemovableHandle] = []
        self.seed = torch.initial_seed()  # follows torch.manual_seed without drawing from torch's generator
        self.forwards = 0
        self.steps = 0
        self.noise = NoiseEstimate()
        self.comet = CometRule(policy)
        self.refit = False  # the bounds have moved since the coders were chosen
        self.trials: Trials | None = None
        self.usage: dict[str, tuple[int, int]] = {}  # raw and stored bytes, in the last step
        self.mask_bytes: dict[str, int] = {}  # bytes of masks and pooling offsets, in the last step
        self.history: dict[str, list[Moment]] = {}
        # For diagnostics: called with each code, a slice's rows and its exact value, just after encoding it.
        self.inspector: Callable[[Coded, Rows, Tensor], None] | None = None
        # For diagnostics: gets a probe's findings on every step, and the bounds stand still meanwhile.
        self.observer: Callable[[Findings], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"optimizer": None, "hooks": []}  # a copy's weights are in no optimizer

    def before_encoding(self, code: Coded, rows: Rows, value: Tensor) -> None:
        if self.refit and not self._wants_noise() and has_data(value):  # a probe would distort the step's time
            self.trials = self.trials or Trials(value.device)
            if code.name not in self.trials.sizes:
                self.trials.run(code.name, value, code.grid(rows, value), code.decodes)

    def begin_backward(self, batch: int) -> Probe | None:
        comet = self.policy.name == "comet"
        if comet and self.optimizer is None and self.observer is None:
            warnings.warn(
                "Policy 'comet' reads the optimizer's momentum, but no optimizer is attached, so the bounds stay where "
                "they started. Call comet_graph.attach(net, optimizer) before training.",
                CometWarning,
                stacklevel=1,
            )
        wanted = self._wants_noise() or self._wants_comet() or self.observer is not None
        return Probe(batch, with_layers=comet) if wanted and self.bounds else None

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
            if self._wants_comet():
                self.comet.add(found)
            if self._wants_noise() and self.noise.add(self.steps, found, self.bounds):
                free = {name for name in self.bounds if self.policy.name == "noise" and not self.edges[name].pinned}
                self._update(allocate(self.noise.shares, found.elements, self.bounds, free, self.policy.noise_share))
        self.steps += 1

    def _wants_noise(self) -> bool:
        return self.policy.name in ("noise", "fixed") and self.noise.wants_probe(self.steps)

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
        self._warn_of_noise(predicted)
        for name, (raw, stored) in self.usage.items():
            if name in self.bounds:
                moments = self.history.setdefault(name, [])
                moments.append(Moment(self.steps, self.bounds[name].value, raw / max(stored, 1), predicted.get(name)))
                if len(moments) > _LONGEST_HISTORY:
                    del moments[1:-1:2]

    def _warn_of_noise(self, predicted: Mapping[str, float]) -> None:
        if self.policy.name != "noise" or self.noise.pending:
            return
        for name, share in predicted.items():
            stuck = self.bounds[name].value <= 1.01 * TIGHTEST and not self.edges[name].pinned
            if stuck and share > 10 * self.policy.noise_share:
                warnings.warn(
                    f"Some gradients are so sensitive to {name!r} that the tightest bound leaves them over ten times "
                    "the target noise. Keep that edge exact with an error bound of 0, or use policy 'lossless'.",
                    CometWarning,
                    stacklevel=1,
                )
                return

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
            "bounds": {name: [bound.value, bound.relative, bound.below] for name, bound in self.bounds.items()},
            "history": {
                name: [[moment.step, moment.bound, moment.predicted_noise] for moment in moments]
                for name, moments in self.history.items()
            },
            "noise": self.noise.state(),
            "comet": self.comet.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Bounds only carry over between equal plans; otherwise they are found again within a few steps."""
        if state.get("version") != STATE_VERSION:
            raise CometError(
                f"This compression state has version {state.get('version')!r}, and this comet-graph reads version "
                f"{STATE_VERSION}. Upgrade comet-graph."
            )
        self.seed, self.forwards = int(state["seed"]), state["forwards"]
        saved = {name: Bound(*bound) for name, bound in state["bounds"].items()}
        if state["policy"] != self.policy.name or saved.keys() != self.bounds.keys():
            return
        for name, bound in saved.items():
            movable = self.policy.name == "comet" or (self.policy.name == "noise" and bound.relative)
            if movable and not self.edges[name].pinned:
                self.bounds[name] = bound
        self.steps, self.refit = state["steps"], state["steps"] > 0
        self.history = {
            name: [Moment(step, bound, None, noise) for step, bound, noise in moments]
            for name, moments in state["history"].items()
        }
        self.noise.restore(state["noise"])
        self.comet.restore(state["comet"])


class Pass:
    """One forward pass and its backward, as the manager sees them."""

    def __init__(self, manager: Manager, batch: int) -> None:
        self.manager = manager
        self.batch = batch
        self.exact = manager.exact
        self.probe: Probe | None = None
        self.entered = False
        self._seed: int | None = None

    def seed(self) -> int | None:
        """Seeds this pass's dither, differently on each rank. None means rounding to nearest."""
        manager = self.manager
        if self._seed is None and manager.policy.name == "noise":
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
