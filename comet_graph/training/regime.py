"""The numbers of a run, settled from the flags, a Caffe solver and the defaults, in that order."""

import math
from dataclasses import dataclass
from typing import TypeVar

from comet_graph.errors import CometError
from comet_graph.recipe import Recipe, Solver
from comet_graph.training.settings import Settings

_T = TypeVar("_T")
_DEFAULTS = {"sgd": (0.01, 1e-4), "adamw": (1e-3, 0.01)}  # learning rate and weight decay


@dataclass(frozen=True)
class Regime:
    batch: int  # per process
    accumulate: int
    steps: int
    steps_per_epoch: float
    optimizer: str  # "sgd", "adamw", or a Caffe solver's type
    lr: float
    momentum: float
    weight_decay: float
    clip: float | None
    schedule: str  # a --schedule, or "solver"
    warmup: int
    log_every: int
    validate_every: int
    checkpoint_every: int
    solver: Solver | None

    def rate(self, step: int) -> float:
        """The learning rate of step number `step`, counted from 0."""
        if step < self.warmup:
            return self.lr * (step + 1) / (self.warmup + 1) * self._decay(step, 0)
        return self.lr * self._decay(step, (step - self.warmup) / max(1, self.steps - self.warmup))

    def _decay(self, step: int, done: float) -> float:
        if self.schedule == "solver" and self.solver:
            return _caffe_decay(self.solver, step, self.steps)
        return {
            "cosine": (1 + math.cos(math.pi * done)) / 2,
            "step": 0.1 ** int(3 * done),
            "linear": 1 - done,
            "constant": 1.0,
        }[self.schedule]


def _caffe_decay(solver: Solver, step: int, steps: int) -> float:
    match solver.lr_policy:
        case "step":
            return solver.gamma ** (step // solver.stepsize)
        case "multistep":
            return solver.gamma ** sum(step >= value for value in solver.stepvalue)
        case "exp":
            return solver.gamma**step
        case "inv":
            return (1 + solver.gamma * step) ** -solver.power
        case "poly":
            return (1 - step / steps) ** solver.power
        case "sigmoid":
            return (1 + math.tanh(solver.gamma * (step - solver.stepsize) / 2)) / 2  # can't overflow, unlike exp
    return 1.0


def _either(given: _T | None, otherwise: _T) -> _T:
    return otherwise if given is None else given


def choose_batch(settings: Settings, recipe: Recipe | None, preferred: int | None, samples: int, ranks: int) -> int:
    """`preferred` is the batch size that the model was planned for."""
    feed_batch = recipe.train.batch_size if recipe and recipe.train else None
    batch = settings.batch or max(1, min(preferred or feed_batch or 32, samples // ranks))
    if batch * ranks > samples:
        raise CometError(
            f"There are {samples} training samples, too few for {ranks} × {batch} in a batch. Lower --batch."
        )
    return batch


def optimizer_name(settings: Settings, solver: Solver | None) -> str:
    return settings.optimizer or (solver.type if solver else "sgd")


def settle(settings: Settings, solver: Solver | None, batch: int, batches_per_epoch: int) -> Regime:
    """With --optimizer, the solver's rate, momentum and decay are left aside too, since they suit only its own."""
    own = solver if settings.optimizer is None else None
    optimizer = optimizer_name(settings, solver)
    lr, weight_decay = (own.base_lr, own.weight_decay) if own else _DEFAULTS[optimizer]
    given = solver or Solver()
    accumulate = settings.accumulate or given.iter_size
    per_epoch = batches_per_epoch / accumulate
    steps = settings.steps or (0 if settings.epochs else given.max_iter)
    steps = steps or math.ceil((settings.epochs or 10) * per_epoch)
    # Caffe clips the sum of the accumulated gradients, and we clip their mean.
    solver_clip = given.clip_gradients / accumulate if given.clip_gradients else None
    return Regime(
        batch=batch,
        accumulate=accumulate,
        steps=steps,
        steps_per_epoch=per_epoch,
        optimizer=optimizer,
        lr=_either(settings.lr, lr),
        momentum=_either(settings.momentum, own.momentum if own else 0.9),
        weight_decay=_either(settings.weight_decay, weight_decay),
        clip=settings.clip or solver_clip,
        schedule=settings.schedule or ("solver" if solver else "cosine"),
        warmup=settings.warmup,
        log_every=settings.log_every or given.display or min(50, max(1, steps // 20)),
        validate_every=settings.validate_every or given.test_interval or math.ceil(per_epoch),
        checkpoint_every=settings.checkpoint_every or given.snapshot or 1000,
        solver=solver,
    )
