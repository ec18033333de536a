"""Policy `noise`: when to probe, and each gradient's error as a share of its variance between batches."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.runtime.bounds.findings import UPSTREAM, Findings, Term
from comet_graph.runtime.bounds.step_watch import Ending
from comet_graph.runtime.bounds.variance import Pair, StepSum, pairs_by_weight
from comet_graph.runtime.storage.bound import TIGHTEST, Bound

_FIRST_ROUND, _LATER_ROUND, _LONGEST_ROUND = 5, 3, 8  # steps in a row that are probed
_FIRST_GAP, _LONGEST_GAP = 16, 256  # later rounds begin at steps 16, 32, ... and then every 256
_MOST_PASSES = 12  # a longer accumulation is taken in pieces, which have the same share
_FEWEST_SINGLES = 3  # enough to notice two kinds of pass that take turns
_NEVER = 2**62
_HOPELESS = 2  # times the target, at the tightest bound


class NoiseEstimate:
    """Probes come in rounds of a few steps. A step is all the backward passes that the optimizer applies together."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.magnification = 1.0  # of a gradient's share, in the optimizer's update
        self.pending = _FIRST_ROUND  # steps that this round still needs
        self.next_step = _FIRST_GAP  # counted in backward passes
        self.open: StepSum | None = None
        self.last_ending: Ending | None = Ending.UNKNOWN
        self.round: list[StepSum] = []
        # A long first step mustn't keep the starting bounds, so its first passes stand in for steps.
        self.singles: list[StepSum] | None = []
        self.earlier: dict[Term, float] = {}  # the shares before this round
        self.shares: dict[Term, float] = {}  # predicted, per squared bound
        self.emphasis: dict[str, float] = {}  # by weight
        self.elements: dict[str, int] = {}  # by edge
        self.smooth: set[str] = set()
        self.spreads: dict[str, float] = {}  # by weight: its gradient's variance over the square of one pass's

    @property
    def target(self) -> float:
        return self.share / self.magnification

    def is_near(self, passes: int) -> bool:
        """Whether steps must be told apart: in a round, and from the pass before it."""
        return self.pending > 0 or passes + 1 >= self.next_step

    def start_over(self, keeps_step: bool = True) -> None:
        """New edges, or new data, get as many probes as the first did. New data has no step to be compared with."""
        if not self.is_stopped:
            self.pending, self.round = _FIRST_ROUND, self.round[-1:] if keeps_step else []

    def stop(self) -> None:
        self.pending, self.next_step, self.open = 0, _NEVER, None

    @property
    def is_stopped(self) -> bool:
        return self.next_step == _NEVER

    def add(self, found: Findings) -> bool:
        """Takes one backward pass. Returns whether the shares have changed."""
        if not found.finite:  # the loss scale is about to change, so no earlier step compares with a later one
            self.pending = max(self.pending, 2)
            self.open, self.round, self.earlier, self.singles = None, [], dict(self.shares), self.singles and []
            return False
        self.elements |= found.elements
        self.smooth |= found.smooth
        self.open = self.open or StepSum()
        self.open.add(found)
        if self.singles is None or len(self.singles) == _FIRST_ROUND:
            return False
        self.singles.append(StepSum())
        self.singles[-1].add(found)
        if self.open.passes < _FEWEST_SINGLES:
            return False
        self._estimate(self.singles, pairs_by_weight(self.singles))
        return True

    def has_question(self, passes: int) -> bool:
        """Whether it matters how the last pass's step has ended."""
        return self.open is not None if self.pending else passes >= self.next_step

    def turn(self, passes: int, ending: Ending | None) -> bool:
        """Call between backward passes, with None while a step goes on. Returns whether the shares have changed."""
        if self.open is None:
            if ending is not None or passes >= self.next_step + _MOST_PASSES:
                self.pending, self.last_ending = _LATER_ROUND, ending or Ending.UNKNOWN
            return False
        if ending is None and self.open.passes < _MOST_PASSES:
            return False
        step, before, self.open, self.last_ending = self.open, self.last_ending, None, ending
        # While the weights train, a gradient that is thrown away says nothing: a GAN's critic gets one on every turn.
        is_discarded = before is Ending.APPLIED and ending is Ending.CLEARED
        if is_discarded or (before is None and step.passes < _MOST_PASSES):  # or it is the rest of a long step
            return False
        self.round.append(step)
        self.pending = min(self.pending, 2 if step.passes >= _MOST_PASSES else self.pending) - 1
        if has_pairs := len(self.round) > 1:
            self.singles = None
            self._estimate(self.round, pairs_by_weight(self.round))
        appearances = Counter(name for each in self.round for name in each.samples)
        if not self.pending and 1 in appearances.values() and len(self.round) < _LONGEST_ROUND:
            self.pending = 1
        if not self.pending:
            self._end_round(passes)
        return has_pairs

    def _end_round(self, passes: int) -> None:
        lengths = [step.passes for step in self.round]
        begun = passes - sum(lengths)
        gap = min(max(begun, _FIRST_GAP * max(lengths)), _LONGEST_GAP * max(lengths))
        self.next_step = max(begun + gap, passes + 1)
        self.round, self.earlier = [], dict(self.shares)

    def _estimate(self, steps: Sequence[StepSum], pairs: Mapping[str, Sequence[Pair]]) -> None:
        for term in dict.fromkeys(term for step in steps for term in step.errors):
            if term.weight == UPSTREAM:
                shares = [step.errors[term] for step in steps if term in step.errors]
            else:
                shares = [_share(term, pair) for pair in pairs.get(term.weight, ())]
            if positive := [share for share in shares if share > 0]:
                # One pair of batches that happen to agree would dominate a plain mean.
                fresh = statistics.geometric_mean(positive) * len(positive) / len(shares)
                # Too much noise is put right at once, and too little by halves.
                self.shares[term] = max(fresh, (fresh + self.earlier.get(term, fresh)) / 2)
        for name in dict.fromkeys(name for step in steps for name in step.emphasis):
            self.emphasis[name] = statistics.median_low(step.emphasis[name] for step in steps if name in step.emphasis)
        for name, own in pairs.items():
            squares = [(pair.variance, pair.first.squares.get(name), pair.second.squares.get(name)) for pair in own]
            if spreads := [2 * variance / (a + b) for variance, a, b in squares if a and b]:
                self.spreads[name] = statistics.geometric_mean(spreads)

    def weighted_shares(self) -> dict[Term, float]:
        """What the bounds are chosen by."""
        return {term: share * self.emphasis.get(term.weight, 1.0) for term, share in self.shares.items()}

    def hopeless(self) -> set[str]:
        """Edges that no bound brings near the target. Predictions count only when their round is complete."""
        shares = {} if self.pending else self.shares
        return {term.edge for term, share in shares.items() if share * TIGHTEST**2 > _HOPELESS * self.target}

    def forget(self, edge: str) -> None:
        for table in (self.shares, self.earlier, *(step.errors for step in self.round)):
            for term in [term for term in table if term.edge == edge]:
                del table[term]

    def predicted(self, bounds: Mapping[str, Bound]) -> dict[str, float]:
        """By edge, the largest noise share among the weights that it affects."""
        terms = [term for term in self.shares if term.edge in bounds]
        return _worst_by_edge({term: self.shares[term] * term.bound(bounds) ** 2 for term in terms})

    def by_edge(self, shares: Mapping[str, float]) -> dict[str, float]:
        """The same, from shares by weight."""
        worst: dict[str, float] = {}
        for term in self.shares:
            if term.weight in shares:
                worst[term.edge] = max(worst.get(term.edge, 0.0), shares[term.weight])
        return worst

    def state(self) -> dict[str, Any]:
        return {
            "magnification": self.magnification,
            "pending": self.pending,
            "next_step": self.next_step,
            "last_ending": self.last_ending and self.last_ending.name,
            "shares": [[*term, share] for term, share in self.shares.items()],
            "earlier": [[*term, share] for term, share in self.earlier.items()],
            "emphasis": dict(self.emphasis),
            "elements": dict(self.elements),
            "smooth": sorted(self.smooth),
            "spreads": dict(self.spreads),
            "round": [step.state() for step in self.round],
            "open": self.open and self.open.state(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.magnification = state["magnification"]
        self.pending, self.next_step = state["pending"], state["next_step"]
        self.last_ending = state["last_ending"] and Ending[state["last_ending"]]
        self.shares, self.earlier = ({Term(*row[:3]): row[3] for row in state[key]} for key in ("shares", "earlier"))
        self.emphasis, self.elements = dict(state["emphasis"]), dict(state["elements"])
        self.smooth = set(state["smooth"])
        self.spreads = dict(state["spreads"])
        self.round = [StepSum.restored(step) for step in state["round"]]
        self.open = state["open"] and StepSum.restored(state["open"])
        self.singles = None if self.shares else [StepSum.restored(x) for x in (*state["round"], state["open"]) if x]


def _share(term: Term, pair: Pair) -> float:
    errors = [step.errors[term] for step in (pair.first, pair.second) if term in step.errors]
    return statistics.fmean(errors or [0.0]) / pair.variance


def _worst_by_edge(shares: Mapping[Term, float]) -> dict[str, float]:
    loads: dict[str, float] = defaultdict(float)
    for term, share in shares.items():
        loads[term.weight] += share
    upstream = loads.pop(UPSTREAM, 0.0)
    worst: dict[str, float] = defaultdict(float)
    for term in shares:
        worst[term.edge] = max(worst[term.edge], loads.get(term.weight, 0.0) + upstream)
    return dict(worst)
