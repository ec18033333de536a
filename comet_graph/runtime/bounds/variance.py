"""The gradients that an optimizer applies, and how much they vary from one batch to the next."""

import base64
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from comet_graph.runtime.bounds.findings import UPSTREAM, Findings, Term

# Of the gradient's own square. A repeated batch shows no variance, so that square stands in for it.
_LEAST_VARIANCE, _LEAST_IF_REPEATED = 3e-5, 0.25
_ZERO_GRADIENT = 3e-7  # of all variance: the floor for gradients that are always zero
_OWN_FLOOR = 0.3  # of the error at a bound of 1: the most that floor can be, so that it allows bounds of about 0.1
_SWAMPED = 30  # a variance that is mostly compression noise is taken to be this much smaller than it looks
_LONGEST_CYCLE = 4  # of tasks that take turns
_CLEARLY_CLOSER = 0.6
_BY_NAME = ("noise", "emphasis", "squares")


@dataclass
class StepSum:
    """What the backward passes of one step found, added up."""

    passes: int = 0
    errors: dict[Term, float] = field(default_factory=dict)  # predicted; squared and per squared bound
    emphasis: dict[str, float] = field(default_factory=dict)  # by weight
    squares: dict[str, float] = field(default_factory=dict)  # by weight, of each pass's gradient
    noise: dict[str, float] = field(default_factory=dict)  # by weight, the squared error that the samples carry
    samples: dict[str, np.ndarray] = field(default_factory=dict)  # scaled to have the whole gradient's norm
    data: float = 0.0  # equal for equal batches

    def add(self, found: Findings) -> None:
        self.passes += 1
        self.data += found.data
        for term, error in found.errors.items():
            before = self.errors.get(term, 0.0)
            self.errors[term] = max(before, error) if term.weight == UPSTREAM else before + error
        self.emphasis |= found.emphasis
        for name, error in found.predicted_errors().items():
            before = self.noise.get(name, 0.0)
            self.noise[name] = max(before, error) if name == UPSTREAM else before + error
        for name, values in found.samples.items():
            scaled = values * np.float32(math.sqrt(found.sizes[name] / max(values.size, 1)))
            self.squares[name] = self.squares.get(name, 0.0) + found.energy(name, values)
            earlier = self.samples.get(name)
            self.samples[name] = scaled if earlier is None or earlier.shape != scaled.shape else earlier + scaled

    def state(self) -> dict[str, Any]:
        return {
            "passes": self.passes,
            "data": self.data,
            "errors": [[*term, error] for term, error in self.errors.items()],
            **{key: dict(getattr(self, key)) for key in _BY_NAME},
            "samples": {k: base64.b64encode(x.astype("<f4").tobytes()).decode() for k, x in self.samples.items()},
        }

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "StepSum":
        tables: dict[str, Any] = {key: dict(state[key]) for key in _BY_NAME}
        tables["errors"] = {Term(*row[:3]): row[3] for row in state["errors"]}
        samples = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in state["samples"].items()}
        return cls(state["passes"], samples=samples, data=state["data"], **tables)


class Pair(NamedTuple):
    """Two steps of the same kind, and the variance that they show for one weight."""

    first: StepSum
    second: StepSum
    variance: float
    is_swamped: bool  # mostly by compression noise


def pairs_by_weight(steps: Sequence[StepSum]) -> dict[str, list[Pair]]:
    """Neighbouring steps are compared, unless tasks take turns: how those differ is no variance between batches."""
    best = neighbours = _pairs(steps, 1)
    closest = _CLEARLY_CLOSER
    for lag in range(2, min(len(steps), _LONGEST_CYCLE + 1)):
        pairs = _pairs(steps, lag)
        ratios = [
            (_mean_variance(pairs[name]) + 1e-300) / before
            for name in pairs.keys() & neighbours.keys()
            if (before := _mean_variance(neighbours[name])) > 0
        ]
        if ratios and (ratio := statistics.median(ratios)) < closest:
            best, closest = pairs, _CLEARLY_CLOSER * ratio
    floors = _floors(steps, best)
    return {
        name: [pair._replace(variance=pair.variance + floors[name]) for pair in _judged(pairs)]
        for name, pairs in best.items()
        if floors[name] > 0
    }


def _floors(steps: Sequence[StepSum], pairs: Mapping[str, Sequence[Pair]]) -> dict[str, float]:
    """A gradient can be tiny and still real, as behind a layer scale, and Adam gives it a full say."""
    common = _ZERO_GRADIENT * sum(map(_mean_variance, pairs.values()))
    own: dict[str, float] = defaultdict(float)
    for step in steps:
        for term, error in step.errors.items():
            own[term.weight] += _OWN_FLOOR * error / len(steps)
    return {name: min(common, own[name] or common) for name in pairs}


def _pairs(steps: Sequence[StepSum], lag: int) -> dict[str, list[Pair]]:
    found = {}
    for name in dict.fromkeys(name for step in steps for name in step.samples):
        own = [step for step in steps if name in step.samples]
        apart = zip(own, own[max(min(lag, len(own) - 1), 1) :], strict=False)
        if pairs := [_pair(name, a, b) for a, b in apart if a.samples[name].shape == b.samples[name].shape]:
            found[name] = pairs
    return found


def _pair(name: str, first: StepSum, second: StepSum) -> Pair:
    a, b = (step.samples[name].astype(np.float64) for step in (first, second))
    least = _LEAST_IF_REPEATED if first.data == second.data != 0 else _LEAST_VARIANCE
    seen, floor = float(np.square(a - b).sum()) / 2, least * float(np.square(a).sum() + np.square(b).sum()) / 2
    noise = (first.noise.get(name, 0.0) + second.noise.get(name, 0.0)) / 2
    if noise > max(seen, floor) / 2:
        return Pair(first, second, max(seen, floor) / _SWAMPED, is_swamped=True)
    return Pair(first, second, max(seen, floor), is_swamped=False)


def _trusted(pairs: Sequence[Pair]) -> Sequence[Pair]:
    return [pair for pair in pairs if not pair.is_swamped] or pairs[-1:]


def _judged(pairs: Sequence[Pair]) -> Sequence[Pair]:
    """A swamped pair says little of the variance, but its error counts all the more."""
    variance = min(pair.variance for pair in _trusted(pairs))
    return [pair._replace(variance=variance) if pair.is_swamped else pair for pair in pairs]


def _mean_variance(pairs: Sequence[Pair]) -> float:
    return statistics.fmean(pair.variance for pair in _trusted(pairs))
