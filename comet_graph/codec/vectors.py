"""A norm's per-channel vectors, as the rows of one tensor: one launch fills them, and one address passes them."""

import enum
import functools
from typing import NamedTuple

from torch import Tensor

FARTHEST_THRESHOLD = 1e4  # in standard deviations; float32 still resolves a step that far out
SILU = -1.0  # in place of an activation's leak


class Vector(enum.IntEnum):
    """The rows of a table. The normal value is x̂ = (x - mean) * inverse_std, and the output is x̂ * weight + bias."""

    MEAN = 0
    VARIANCE = 1
    INVERSE_STD = 2
    WEIGHT = 3
    BIAS = 4
    GAIN = 5  # weight * inverse_std
    UNITS = 6  # what the code's bound is a multiple of; negative where a split grid's output falls as x rises
    STEP = 7  # this and the next are the code's grid
    ORIGIN = 8
    OUTPUT_AT_ORIGIN = 9
    NORMAL_AT_ORIGIN = 10
    SLOPE = 11  # the gradient through the statistics is slope * x̂ + offset; both are 0 until backward sets them
    OFFSET = 12


class Moments(NamedTuple):
    """One entry per channel. The variance is biased."""

    mean: Tensor
    variance: Tensor


class NormSettings(NamedTuple):
    eps: float
    samples: int  # values per channel
    momentum: float = 0.0  # of the running statistics
    step: float = 1.0  # of the grid, in units
    relative: bool = True  # a unit is the standard deviation; otherwise it is that, but at most 1
    split: bool = False  # the grid's origin is where the output crosses zero; otherwise it is the mean
    group: int = 1  # neighbouring channels whose moments are pooled before the layer uses them

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def numbers(self) -> tuple[float, ...]:
        """What kernels take: eps, momentum, Bessel's factor, step, the largest unit, and how far an origin may lie."""
        # No value lies more than sqrt(count) deviations out, so a crossing beyond that can be moved in.
        reach = min(self.samples**0.5 + 1, FARTHEST_THRESHOLD) if self.split else 0.0
        bessel = self.samples / max(self.samples - 1, 1)
        return self.eps, self.momentum, bessel, self.step, float("inf") if self.relative else 1.0, reach
