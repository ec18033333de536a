"""Turns gradients into a step: PyTorch's optimizers, set up to do what the flags or a Caffe solver say."""

import math
from collections import defaultdict
from typing import Any

import torch

from comet_graph.errors import CometError
from comet_graph.recipe import Recipe, Solver
from comet_graph.training.regime import Regime


class Stepper:
    def __init__(self, net: torch.nn.Module, regime: Regime, recipe: Recipe | None, scaler: torch.amp.GradScaler):
        self.regime = regime
        self.scaler = scaler
        self.parameters = {name: p for name, p in net.named_parameters() if p.requires_grad}
        if not self.parameters:
            raise CometError("The network has no weights to train. Loosen --freeze, or add --unfreeze.")
        self.optimizer = _optimizer(regime, self._groups(recipe))

    def _groups(self, recipe: Recipe | None) -> list[dict[str, Any]]:
        grouped = defaultdict(list)
        for name, parameter in self.parameters.items():
            if recipe and (recipe.solver or recipe.losses):
                multipliers = recipe.lr_mult.get(name, 1.0), recipe.decay_mult.get(name, 1.0)
            else:
                multipliers = 1.0, float(parameter.squeeze().ndim > 1)  # biases and norms don't decay
            # A weight that Caffe holds still trains only because the user unfroze it, so it needs a rate.
            grouped[multipliers[0] or 1.0, multipliers[1]].append(parameter)
        solver = self.regime.solver
        l1 = solver is not None and self.regime.optimizer == solver.type and solver.regularization_type == "L1"
        return [
            {
                "params": parameters,
                "lr_mult": lr_mult,
                "weight_decay": 0.0 if l1 else decay_mult * self.regime.weight_decay,
                "l1_decay": decay_mult * self.regime.weight_decay if l1 else 0.0,
            }
            for (lr_mult, decay_mult), parameters in grouped.items()
        ]

    @torch.no_grad()
    def step(self, number: int) -> None:
        """Apply and clear the gradients. A step that overflowed under float16 changes no weight."""
        self.scaler.unscale_(self.optimizer)
        if self.regime.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.regime.clip)
        rate = self.regime.rate(number)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_mult"]
            if self.regime.optimizer == "Adam" and (solver := self.regime.solver):
                # Caffe adds delta before the bias correction, and PyTorch adds eps after it.
                group["eps"] = solver.delta / math.sqrt(1 - solver.momentum2 ** (number + 1))
            for parameter in group["params"] if group["l1_decay"] else ():
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.sign(), alpha=group["l1_decay"])
        if self.regime.optimizer in ("SGD", "Nesterov") and number and rate > 0:
            self._rescale_momentum(self.regime.rate(number - 1) / rate)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _rescale_momentum(self, factor: float) -> None:
        """Caffe's history holds past rates times gradients, and PyTorch's holds gradients alone."""
        if factor != 1:
            for state in self.optimizer.state.values():
                if state.get("momentum_buffer") is not None:
                    state["momentum_buffer"].mul_(factor)

    def state(self) -> dict[str, torch.Tensor]:
        """Keyed `kind/parameter name`. The rest of an optimizer's state follows from the settings."""
        return {
            f"{kind}/{name}": value
            for name, parameter in self.parameters.items()
            for kind, value in self.optimizer.state.get(parameter, {}).items()
            if value is not None
        }

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        for key, value in state.items():
            kind, _, name = key.partition("/")
            parameter = self.parameters[name]
            # Step counts live on the host. Moments take their weight's device and layout.
            restored = value.clone() if kind == "step" else torch.empty_like(parameter).copy_(value)
            self.optimizer.state[parameter][kind] = restored


def _optimizer(regime: Regime, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    solver, lr, momentum = regime.solver or Solver(), regime.lr, regime.momentum
    match regime.optimizer:
        case "adamw":
            return torch.optim.AdamW(groups, lr, betas=(momentum, 0.999))
        case "Adam":
            return torch.optim.Adam(groups, lr, betas=(momentum, solver.momentum2), eps=solver.delta)
        case "AdaGrad":
            return torch.optim.Adagrad(groups, lr, eps=solver.delta)
        case "RMSProp":
            return torch.optim.RMSprop(groups, lr, alpha=solver.rms_decay, eps=solver.delta)
        case "AdaDelta":
            return torch.optim.Adadelta(groups, lr, rho=momentum, eps=solver.delta)
    return torch.optim.SGD(groups, lr, momentum, nesterov=regime.optimizer == "Nesterov" and momentum > 0)
