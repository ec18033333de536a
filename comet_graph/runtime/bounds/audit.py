"""Judges a whole gradient by running it with two dithers, and finds the edges that must be tightened if it fails.

Half the squared difference between the two is the true noise, whatever lies between an edge and a weight.
"""

import copy
import itertools
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_WELL_OVER = 2.5  # times the target; one step measures no more closely
# Per element, of a typical gradient's square: the noise on a gradient that has nothing else. That is usual for a bias
# before a norm, and for a norm's scale that a later norm undoes, and the network's function doesn't depend on those.
_ALWAYS_ZERO, _ALWAYS_ZERO_VECTOR = 1e-3, 3.0
_FAINT = 0.1  # noise over square, from which such a scale's leftover, as from a rare clip, is judged by a typical one
_SWAMPED_FACTOR = 1 / 16  # where noise hides how far there is to go
_SPARED_GROUPS = 8  # keeping every value exactly at once might not fit
# The first run; the one after the first probes, and after each round of them; and from then on every 256th.
_EARLY_RUNS, _GAP = (0, 2, 5, 19, 67, 131), 256


class Sketch(NamedTuple):
    """A linear summary of a gradient, with the same norm."""

    values: np.ndarray
    elements: int
    is_vector: bool

    @property
    def energy(self) -> float:
        return float(np.square(self.values).sum())

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())


Sketches = Mapping[str, Sketch]
# Runs the graph again: with other dither on some edges, and with some bounds multiplied by a factor, where 0 is exact.
Trial = Callable[[Collection[str], Mapping[str, float]], Sketches]


class Audits:
    """When each graph is next audited, and what the audits have found."""

    def __init__(self) -> None:
        self.runs: dict[str, int] = {}  # by graph
        self.due: dict[str, int] = {}
        self.sizes: dict[str, list[list[float]]] = {}  # the least and the most that each input has had at an audit
        self.unrepeatable: set[str] = set()  # graphs that gave other results when they ran again
        self.limits: dict[str, float] = {}  # by edge, the loosest bound that a policy may give it
        self.measured: dict[str, float] = {}  # noise shares by weight
        self.zeros: set[str] = set()  # gradients that showed nothing with far finer values either
        self.has_warned = False

    def begin_run(self, graph: str) -> bool:
        """Whether to audit it. An audit stays due until one has finished."""
        self.runs[graph] = count = self.runs.get(graph, -1) + 1
        return count >= self.due.get(graph, 0)

    def start_over(self) -> None:
        """For every graph, since new data can change a later one's gradients though not the size of its inputs."""
        self.runs, self.due = {}, {}

    def finish(self, graph: str) -> None:
        count = self.runs.get(graph, 0)
        self.due[graph] = next((run for run in _EARLY_RUNS if run > count), (count - 3) // _GAP * _GAP + _GAP + 3)

    def state(self) -> dict[str, Any]:
        tables = {key: dict(getattr(self, key)) for key in ("runs", "due", "limits", "measured")}
        tables["sizes"] = copy.deepcopy(self.sizes)
        return tables | {"unrepeatable": sorted(self.unrepeatable), "zeros": sorted(self.zeros)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.runs, self.due, self.limits, self.measured = (
            dict(state[k]) for k in ("runs", "due", "limits", "measured")
        )
        self.sizes = copy.deepcopy(state["sizes"])
        self.unrepeatable, self.zeros = set(state["unrepeatable"]), set(state["zeros"])


class Verdict:
    """A load is a gradient's noise over what it may have, so 1 is the limit."""

    def __init__(
        self, first: Sketches, second: Sketches, spreads: Mapping[str, float], target: float, real: Collection[str]
    ) -> None:
        """`spreads` has each gradient's variance between batches over its square. Those `real` aren't always zero."""
        self.shares: dict[str, float] = {}
        self.allowed: dict[str, float] = {}
        self.is_swamped = False
        self.excused: list[str] = []  # matrices that pass only if they are always zero
        noise = _noise(first, second)
        energy = {name: (first[name].energy + second[name].energy) / 2 for name in noise}
        clear = [energy[name] / first[name].elements for name in noise if 2 * noise[name] < energy[name] < math.inf]
        typical = statistics.median(clear or [0.0])
        for name, square in energy.items():
            if not square:
                continue
            elements, variance = first[name].elements, spreads[name] * square
            allowed = _WELL_OVER * target * variance * _allowance(elements)
            if 2 * noise[name] < square:
                self.shares[name] = noise[name] / variance
                if first[name].is_vector and name not in real and noise[name] > _FAINT * square:
                    allowed = max(allowed, target * typical * elements)
            else:
                floor = _ALWAYS_ZERO_VECTOR if first[name].is_vector else _ALWAYS_ZERO
                least = 0.0 if name in real else floor * typical * elements
                self.is_swamped |= not (least > allowed or noise[name] <= allowed)
                self.excused += [name] * (least >= noise[name] > allowed and not first[name].is_vector)
                allowed = max(allowed, least)
            self.allowed[name] = allowed
        self.load = self.load_between(first, second)

    def load_between(self, first: Sketches, second: Sketches) -> float:
        loads = [noise / self.allowed[name] for name, noise in _noise(first, second).items() if name in self.allowed]
        return math.inf if any(map(math.isnan, loads)) else max(loads, default=0.0)


def _allowance(elements: int) -> float:
    """For chance, which moves the noise in a small gradient, and can take a single number close to zero."""
    return 1 + 5 / math.sqrt(elements) + 200 / elements**2


def _noise(first: Sketches, second: Sketches) -> dict[str, float]:
    with np.errstate(invalid="ignore"):
        return {name: float(np.square(x.values - second[name].values).sum()) / 2 for name, x in first.items()}


def tightening(trial: Trial, edges: Sequence[str], verdict: Verdict, *ends: Sketches) -> dict[str, float]:
    """By edge, what its bound must be multiplied by. `ends` had other dither on no edge, and on all.

    Runs with other dither on the first i and the first j edges differ by the noise of those between, so each split of
    the loudest stretch takes one run.
    """
    runs = dict(zip((0, len(edges)), ends, strict=True))
    loads = {(0, len(edges)): verdict.load}
    for _ in range(len(edges).bit_length() + 2):
        wide = [span for span, load in loads.items() if span[1] - span[0] > 1 and load > 1 / _WELL_OVER]
        if not wide:
            break
        start, stop = max(wide, key=loads.__getitem__)
        middle = (start + stop) // 2
        runs[middle] = trial(edges[:middle], {})
        del loads[start, stop]
        loads |= {(a, b): verdict.load_between(runs[a], runs[b]) for a, b in itertools.pairwise((start, middle, stop))}
    quiet = 1 / _WELL_OVER / len(loads)
    loud = {span: load for span, load in loads.items() if load > quiet}
    factors: dict[str, float] = {}
    for (start, stop), load in loud.items():
        factor = math.sqrt(1 / _WELL_OVER / len(loud) / load)
        is_unknown = verdict.is_swamped and load > 1
        factors |= dict.fromkeys(edges[start:stop], min(factor, _SWAMPED_FACTOR if is_unknown else 0.9))
    return factors


def showing_signal(trial: Trial, edges: Sequence[str], names: Collection[str]) -> set[str]:
    """Of gradients that seem to be all noise, those that are real. Adam gives even a tiny one a full say."""
    finer = dict.fromkeys(edges, _SWAMPED_FACTOR)
    first, second = trial((), finer), trial(edges, finer)
    noise = _noise(first, second)
    return {name for name in names if 4 * noise[name] < first[name].energy + second[name].energy}


def exactly(trial: Trial, edges: Sequence[str]) -> Sketches:
    return trial((), dict.fromkeys(edges, 0.0))


def spoilers(trial: Trial, edges: Sequence[str], is_better: Callable[[Sketches], bool]) -> Sequence[str]:
    """Edges that mend a fault which both dithers share, if they are exact. Empty if the fault isn't theirs."""
    size = -(-len(edges) // _SPARED_GROUPS)
    groups = (edges[start : start + size] for start in range(0, len(edges), size))
    found = next((group for group in groups if is_better(exactly(trial, group))), ())
    while len(found) > 1:
        halves = found[: len(found) // 2], found[len(found) // 2 :]
        if (half := next((half for half in halves if is_better(exactly(trial, half))), None)) is None:
            break
        found = half
    return found
