"""What a probe found, as numbers on the host."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from comet_graph.runtime.storage.bound import Bound

UPSTREAM = ""  # stands in a Term for every weight upstream; its error is relative to the gradient's size


class Term(NamedTuple):
    """One way for an edge's error to reach a weight's gradient."""

    weight: str
    edge: str
    below: bool = False  # through the closed side of a split grid

    def bound(self, bounds: Mapping[str, Bound]) -> float:
        bound = bounds[self.edge]
        return bound.value * (bound.below_factor if self.below else 1.0)


class Layer(NamedTuple):
    """The paper's parameters for one layer and one edge that its input comes from."""

    weight: str
    edge: str
    is_weighted: bool  # a convolution or a linear layer, not a norm
    largest_grad: float  # the batch mean of each sample's largest output gradient
    spread: float  # the input's non-zero share, times the squared gain from the edge to the input


@dataclass
class Findings:
    """Errors are squared and per squared bound: double an edge's bound, and its terms grow fourfold."""

    batch: int
    errors: dict[Term, float] = field(default_factory=lambda: defaultdict(float))
    samples: dict[str, np.ndarray] = field(default_factory=dict)  # of each weight's gradient
    sizes: dict[str, int] = field(default_factory=dict)  # elements by weight
    elements: dict[str, int] = field(default_factory=dict)  # by edge
    rms: dict[str, float] = field(default_factory=dict)  # by edge
    smooth: set[str] = field(default_factory=set)  # edges that a smooth kernel reads
    layers: list[Layer] = field(default_factory=list)
    bounds: dict[str, Bound] = field(default_factory=dict)  # that the codes were written with
    # By weight: how many times its error counts, where some input channels get more than their share of it.
    emphasis: dict[str, float] = field(default_factory=dict)
    data: float = 0.0  # equal for equal batches, or 0 if unknown

    @property
    def finite(self) -> bool:
        """False after an overflowed step."""
        numbers = [*self.errors.values(), *(layer.largest_grad for layer in self.layers)]
        return all(map(math.isfinite, numbers)) and all(np.isfinite(x).all() for x in self.samples.values())

    def energy(self, weight: str, samples: np.ndarray) -> float:
        """The squared norm of a whole gradient, from sampled elements."""
        return float(np.square(samples, dtype=np.float64).mean()) * self.sizes[weight] if samples.size else 0.0

    def predicted_errors(self) -> dict[str, float]:
        """The squared error of each weight's gradient from the edges that it reads, and from the next BatchNorm.

        The entry for UPSTREAM is the relative error that all kernels together pass on to the layers before them.
        """
        totals: dict[str, float] = defaultdict(float)
        for term, error in self.errors.items():
            totals[term.weight] += error * term.bound(self.bounds) ** 2
        return dict(totals)
