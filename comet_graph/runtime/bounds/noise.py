"""Policy `noise`: the loosest bounds that keep each gradient's error at a share of its variance between batches."""

import base64
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from comet_graph.runtime.bounds.findings import UPSTREAM, Findings, Term
from comet_graph.runtime.bounds.state import LOOSEST, LOOSEST_BELOW, TIGHTEST, Bound

_FIRST_PAIRS = 4  # consecutive pairs of steps that are probed at the start
_FIRST_GAP, _LONGEST_GAP = 16, 256  # after that, one pair at steps 16, 32, ... and then every 256
_MOST_RETRIES = 4  # for a pair of similar batch sizes
_UPSTREAM_PART = 1 / 3  # of the share, for the error that norms and smooth kernels pass upstream, all together
_HOPELESS_PART = 0.1
_SWAMPED = 30  # a variance that is mostly compression noise is taken to be this much smaller than it looks
# A repeated batch shows no variance; the gradient's own size then stands in for it.
_LEAST_VARIANCE = 0.25
_ZERO_GRADIENT = 3e-7  # of all variance: the floor for gradients that are always zero


class NoiseEstimate:
    """Turns probes of consecutive steps into each term's noise share per squared bound."""

    def __init__(self) -> None:
        self.pending = _FIRST_PAIRS
        self.pairs = 0
        self.retries = 0
        self.next_step = _FIRST_GAP
        self.previous: Findings | None = None
        self.shares: dict[Term, float] = {}

    def wants_probe(self, step: int) -> bool:
        return self.pending > 0 or step >= self.next_step

    def start_over(self) -> None:
        """New edges get as many probes as the first ones did."""
        self.pending = _FIRST_PAIRS

    def add(self, step: int, found: Findings, bounds: Mapping[str, Bound]) -> bool:
        """Whether the estimate changed."""
        if step >= self.next_step:
            self.pending = max(self.pending, 1)
            self.next_step = step + min(step, _LONGEST_GAP)
        previous, self.previous = self.previous, found if found.finite else None
        if previous is None or self.previous is None:
            return False
        similar = 0.75 <= found.batch / max(previous.batch, 1) <= 4 / 3
        if not similar and self.retries < _MOST_RETRIES:
            self.retries += 1
            return False
        self.pairs += 1
        weight = max(1 / self.pairs, 0.5 if self.pairs > _FIRST_PAIRS else 0.0)
        fresh = _shares(previous, found, found.predicted_errors(bounds))
        self.shares |= {term: new * weight + self.shares.get(term, new) * (1 - weight) for term, new in fresh.items()}
        self.pending, self.retries = self.pending - 1, 0
        if not self.pending:
            self.previous = None
        return True

    def predicted(self, bounds: Mapping[str, Bound]) -> dict[str, float]:
        """By edge, the largest noise share among the weights that it affects."""
        loads: dict[str, float] = defaultdict(float)
        shares = {term: share for term, share in self.shares.items() if term.edge in bounds}
        for term, share in shares.items():
            loads[term.weight] += share * term.bound(bounds) ** 2
        upstream = loads.pop(UPSTREAM, 0.0)
        worst: dict[str, float] = defaultdict(float)
        for term in shares:
            worst[term.edge] = max(worst[term.edge], loads.get(term.weight, 0.0) + upstream)
        return dict(worst)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {key: getattr(self, key) for key in ("pending", "pairs", "retries", "next_step")}
        state["shares"] = [[*term, share] for term, share in self.shares.items()]
        if (found := self.previous) is not None:
            state["previous"] = {
                "batch": found.batch,
                "errors": [[*term, error] for term, error in found.errors.items()],
                "samples": {k: base64.b64encode(x.astype("<f4").tobytes()).decode() for k, x in found.samples.items()},
            }
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        self.pending, self.pairs, self.retries = state["pending"], state["pairs"], state["retries"]
        self.next_step = state["next_step"]
        self.shares = {Term(*term): share for *term, share in state["shares"]}
        self.previous = None
        if saved := state.get("previous"):
            errors = {Term(*term): error for *term, error in saved["errors"]}
            samples = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in saved["samples"].items()}
            self.previous = Findings(saved["batch"], errors, samples)


def _shares(first: Findings, second: Findings, own_noise: Mapping[str, float]) -> dict[Term, float]:
    variances = {}
    for name, b in second.samples.items():
        a = first.samples.get(name)
        if a is not None and a.shape == b.shape:
            size = (second.energy(name, a) + second.energy(name, b)) / 2
            variances[name] = max(second.energy(name, a - b) / 2, _LEAST_VARIANCE * size)
            if own_noise.get(name, 0.0) > variances[name] / 2:
                variances[name] /= _SWAMPED
    floor = _ZERO_GRADIENT * sum(variances.values())
    variances = {name: variance + floor for name, variance in variances.items() if floor > 0} | {UPSTREAM: 1.0}
    return {
        term: (error + first.errors.get(term, error)) / 2 / variances[term.weight]
        for term, error in second.errors.items()
        if term.weight in variances
    }


def allocate(
    shares: Mapping[Term, float],
    elements: Mapping[str, int],
    bounds: Mapping[str, Bound],
    free: set[str],
    target: float,
) -> dict[str, Bound]:
    """New bounds for the `free` edges that take the fewest bits while every weight meets the target.

    Bits fall with the logarithm of the bound, so this is reverse water-filling, solved through its dual.
    """
    terms = [term for term, share in shares.items() if term.edge in free and term.edge in elements and share > 0]
    if not terms:
        return {}
    weights = {name: i for i, name in enumerate(dict.fromkeys([UPSTREAM, *(term.weight for term in terms)]))}
    sides = {side: i for i, side in enumerate(dict.fromkeys(term[1:] for term in terms))}
    row, column = np.array([[weights[term.weight], sides[term[1:]]] for term in terms]).T
    gain = np.array([shares[term] for term in terms])
    size = np.array([elements[edge] / (2 if (edge, True) in sides else 1) for edge, _ in sides])
    loosest = np.array([LOOSEST_BELOW if below else LOOSEST for _, below in sides]) ** 2

    price = np.full(len(weights), size.mean() / target)
    for _ in range(60):
        squared = np.clip(size / np.bincount(column, gain * price[row]), TIGHTEST**2, loosest)
        parts = gain * squared[column]
        # What even the tightest bound can't fix, such as noise on a true gradient of zero, mustn't drag the rest down.
        parts = np.where(squared[column] > TIGHTEST**2, parts, np.minimum(parts, _HOPELESS_PART * target))
        load = np.bincount(row, parts, len(weights))
        room = np.full(len(weights), target - min(load[0], _UPSTREAM_PART * target))
        room[0] = _UPSTREAM_PART * target
        price = np.clip(price * np.clip(load / room, 0.1, 10), 1e-30, 1e30)
    excess = np.ones(len(sides))
    np.maximum.at(excess, column, (load / room)[row])
    chosen = dict(zip(sides, np.sqrt(np.maximum(squared / excess, TIGHTEST**2)).tolist(), strict=True))
    return {
        edge: replace(bounds[edge], value=value, below=chosen.get((edge, True), 0.0))
        for (edge, below), value in chosen.items()
        if not below
    }
