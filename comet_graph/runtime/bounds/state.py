"""An edge's current bound."""

from dataclasses import dataclass

# Relative bounds stay in this range, whatever the gradients do: about 16 bits a value to about 1.
TIGHTEST = 5e-5
LOOSEST = 1.0
LOOSEST_BELOW = 2.0


@dataclass(frozen=True)
class Bound:
    value: float  # half the step of the grid
    relative: bool = True  # in units of the value's RMS, or of each channel's standard deviation
    below: float = 0.0  # on a split grid, the bound where the ReLU is closed, if that is looser
    coder: str = "blocks"

    @property
    def below_factor(self) -> float:
        return max(self.below / self.value, 1.0)
