"""An edge's current bound."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from comet_graph.runtime.storage.scales import Scales

# Relative bounds stay in this range, whatever the gradients do: about 16 bits a value to about 1.
TIGHTEST = 5e-5
LOOSEST = 1.0
LOOSEST_BELOW = 2.0
# A curved function turns unbiased error into bias, which no number of steps averages out. It grows with the square.
LOOSEST_SMOOTH = 0.25


@dataclass(frozen=True)
class Bound:
    value: float  # half the step of the grid
    relative: bool = True  # in units of the value's typical size, or of each channel's standard deviation
    below: float = 0.0  # on a split grid, the bound where the ReLU is closed, if that is looser
    coder: str = "blocks"
    scales: Scales | None = None  # where the channels of a value that no norm reads differ in size
    surveyed: bool = False  # a probe has looked at those channels

    @property
    def below_factor(self) -> float:
        return max(self.below / self.value, 1.0)

    def at_most(self, limit: float) -> "Bound":
        return self if self.value <= limit else self.moved_to(limit)

    def moved_to(self, value: float) -> "Bound":
        """Both sides of a split grid move alike."""
        return replace(self, value=value, below=self.below * value / self.value)

    def state(self) -> list[Any]:
        """The coder is left out: it follows the clock, and is chosen again."""
        return [self.value, self.relative, self.below, self.scales and self.scales.state(), self.surveyed]

    @classmethod
    def restored(cls, state: Sequence[Any]) -> "Bound":
        value, relative, below, scales, surveyed = state
        return cls(value, relative, below, scales=scales and Scales.restored(scales), surveyed=surveyed)
