"""Holds the predicted noise against what was measured on exactly kept values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from comet_graph.runtime.bounds.findings import Term

WELL_OVER = 2  # times the target or the prediction; one step measures no more closely
_TIGHTENED = 2  # a bound this many times smaller must at least halve the noise


class Reading(NamedTuple):
    share: float
    bound: float


class Audit:
    def __init__(self, target: float) -> None:
        self.target = target
        self.latest: dict[Term, Reading] = {}
        self.suspects: set[str] = set()  # weights that failed when they were last measured
        self.distrusted: set[str] = set()  # those that have failed twice in a row
        self.first_failures: dict[Term, Reading] = {}  # of their terms that have failed ever since

    def add(self, readings: Mapping[Term, Reading], predicted: Mapping[str, float]) -> None:
        """Takes one step's readings, and the share that was predicted for each weight."""
        self.latest |= readings
        totals = _by_weight(readings)
        failed = {
            name
            for name, total in totals.items()
            if total > WELL_OVER * max(self.target, 0.0 if name in self.distrusted else predicted.get(name, 0.0))
        }
        self.distrusted |= failed & self.suspects
        self.suspects = (self.suspects - totals.keys()) | failed
        for term, reading in readings.items():
            if term.weight in failed & self.distrusted and reading.share > self.target:
                self.first_failures.setdefault(term, reading)
            else:
                self.first_failures.pop(term, None)

    def corrected(self, shares: Mapping[Term, float]) -> dict[Term, float]:
        """Predictions per squared bound, raised to what was measured for the weights where they have failed."""
        return dict(shares) | {
            term: max(share / bound**2, shares.get(term, 0.0))
            for term, (share, bound) in self.latest.items()
            if term.weight in self.distrusted
        }

    def hopeless(self) -> set[str]:
        """Edges that a tighter bound hasn't helped."""
        return {
            term.edge
            for term, first in self.first_failures.items()
            if self.latest[term].bound * _TIGHTENED <= first.bound and self.latest[term].share > first.share / 2
        }

    def forget(self, edge: str) -> None:
        self.suspects -= {term.weight for term in self.latest if term.edge == edge}
        self.latest, self.first_failures = (
            {term: reading for term, reading in table.items() if term.edge != edge}
            for table in (self.latest, self.first_failures)
        )

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {key: sorted(getattr(self, key)) for key in ("suspects", "distrusted")}
        return state | {key: [[*t, *x] for t, x in getattr(self, key).items()] for key in ("latest", "first_failures")}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.suspects, self.distrusted = set(state["suspects"]), set(state["distrusted"])
        self.latest, self.first_failures = (
            {Term(*row[:3]): Reading(*row[3:]) for row in state[key]} for key in ("latest", "first_failures")
        )


def _by_weight(readings: Mapping[Term, Reading]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for term, reading in readings.items():
        totals[term.weight] += reading.share
    return totals
