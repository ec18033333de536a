"""Policy `comet`: the paper's rule, `bound = σ / (a · L̄ · √(N·R))` with σ a share of the mean momentum."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet_graph.runtime.bounds.findings import Findings, Layer
from comet_graph.runtime.bounds.sampling import sample
from comet_graph.runtime.spec import Edge, Policy
from comet_graph.runtime.storage.bound import LOOSEST, TIGHTEST, Bound

_A = 0.32  # the paper's fitted coefficient
_OWN_MOMENTUM = 0.9
_OWN_STEPS = 30  # an average that we keep ourselves only needs the steps just before an update


class CometRule:
    """Counts optimizer steps, so the backward passes of an accumulated step are taken together."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.steps = 0
        self.next_step = 1
        self.interval = policy.interval
        self.found: list[Findings] = []  # since the last optimizer step
        self.averages: dict[str, Tensor] = {}
        self.applied: dict[str, float] = {}

    @property
    def due(self) -> bool:
        return self.steps + 1 >= self.next_step

    def add(self, found: Findings) -> None:
        # An overflow anywhere makes the scaler skip the step, and with it the passes accumulated so far.
        self.found = [*self.found, found] if found.finite else []

    def before_step(self, optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> None:
        """Notes the gradients' size as the optimizer gets them, before it can overwrite them."""
        if self.due and self.found:
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self.applied = _gradient_energies(weights, 1.0 if scale is None else float(scale))

    def after_step(
        self,
        optimizer: torch.optim.Optimizer,
        weights: Mapping[str, Tensor],
        bounds: Mapping[str, Bound],
        edges: Mapping[str, Edge],
    ) -> dict[str, Bound]:
        if self.steps + _OWN_STEPS >= self.next_step:
            self._average(optimizer, weights)
        found, self.found = self.found, []
        applied, self.applied = self.applied, {}
        due = self.due
        self.steps += 1
        if not (due and found):
            return {}
        # With a closure, backward runs inside the step, so the gradients can only be read now.
        unscale = _unscale_factor(found, applied or _gradient_energies(weights, 1.0))
        fresh = self._assess(found, unscale, optimizer, weights, bounds, edges)
        if self.steps >= self.policy.interval:
            moved = any(not 0.5 <= new.value / bounds[name].value <= 2 for name, new in fresh.items())
            self.interval = max(self.interval // 2, 1) if moved else self.policy.interval
        self.next_step = self.steps + min(self.steps, self.interval)  # early on, momentum is still building up
        return fresh

    def _assess(
        self,
        found: list[Findings],
        unscale: float,
        optimizer: torch.optim.Optimizer,
        weights: Mapping[str, Tensor],
        bounds: Mapping[str, Bound],
        edges: Mapping[str, Edge],
    ) -> dict[str, Bound]:
        last = found[-1]
        batch = sum(part.batch for part in found)
        # The paper looks at convolutions. A norm stands in where none reads the edge.
        read_by_weighted = {layer.edge for layer in last.layers if layer.is_weighted}
        wanted: dict[str, float] = {}
        for layer in last.layers:
            if edges[layer.edge].pinned or (layer.edge in read_by_weighted and not layer.is_weighted):
                continue
            sigma = self.policy.momentum_share * self._momentum(layer, optimizer, weights)
            spread = _A * layer.largest_grad * unscale * math.sqrt(batch * layer.spread)
            if sigma > 0 and spread > 0:
                wanted[layer.edge] = min(wanted.get(layer.edge, math.inf), sigma / spread)
        return {
            name: _clamped(bounds[name], value, last.rms.get(name), edges[name].bound if name in last.smooth else None)
            for name, value in wanted.items()
        }

    def _momentum(self, layer: Layer, optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> float:
        if layer.weight not in weights:  # computed in the graph, so no optimizer knows it
            return 0.0
        momentum = _momentum_of(optimizer, weights[layer.weight])
        if momentum is None:
            momentum = self.averages.get(layer.weight)
        value = 0.0 if momentum is None else float(torch.linalg.vector_norm(momentum, 1)) / momentum.numel()
        return value if math.isfinite(value) else 0.0

    def _average(self, optimizer: torch.optim.Optimizer, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            if weight.grad is not None and _momentum_of(optimizer, weight) is None:
                grad = sample(weight.grad).nan_to_num(0.0, 0.0, 0.0)
                previous = self.averages.get(name)
                self.averages[name] = grad if previous is None else grad + _OWN_MOMENTUM * previous.to(grad.device)

    def state(self) -> dict[str, Any]:
        averages = {name: values.tolist() for name, values in self.averages.items()}
        return {"steps": self.steps, "next_step": self.next_step, "interval": self.interval, "averages": averages}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps, self.next_step, self.interval = state["steps"], state["next_step"], state["interval"]
        self.averages = {name: torch.tensor(values) for name, values in state["averages"].items()}
        self.found = []


def _momentum_of(optimizer: torch.optim.Optimizer, weight: Tensor) -> Tensor | None:
    state = optimizer.state.get(weight, {})
    return state.get("exp_avg", state.get("momentum_buffer"))


def _gradient_energies(weights: Mapping[str, Tensor], scale: float) -> dict[str, float]:
    grads = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    return {name: float((sample(grad).double() / scale).square().sum()) for name, grad in grads.items()}


def _unscale_factor(found: list[Findings], applied: Mapping[str, float]) -> float:
    """From the gradients that backward saw to those the optimizer applied: loss scale, clipping and averaging."""
    names = [name for name in applied if all(name in part.samples for part in found)]
    totals = [np.sum([part.samples[name] for part in found], axis=0, dtype=np.float64) for name in names]
    seen = sum(float(np.square(total).sum()) for total in totals)
    factor = math.sqrt(sum(applied[name] for name in names) / seen) if seen > 0 else 0.0
    return factor if math.isfinite(factor) else 0.0


def _clamped(old: Bound, value: float, rms: float | None, cap: float | None) -> Bound:
    """`value` is in the old bound's units. `cap` is for edges that smooth operators read, which the rule ignores."""
    loosest = LOOSEST if cap is None else cap
    if rms is None:  # a BatchNorm's input stays in standard deviations
        return replace(old, value=min(max(value, TIGHTEST), loosest))
    if rms <= 0:
        return old
    absolute = value * rms if old.relative else value
    return replace(old, value=min(max(absolute, TIGHTEST * rms), loosest * rms), relative=False)
