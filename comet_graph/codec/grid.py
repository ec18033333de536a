"""The grid that values are rounded to."""

import enum
import math
from ctypes import c_float
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from comet_graph.codec.layout import Layout, layout_of
from comet_graph.errors import CometError

# The dither's hash: a Weyl sequence put through MurmurHash3's finaliser.
COUNTER_FACTOR = 0x9E3779B1
MIX_FACTORS = (0x85EBCA6B, 0xC2B2AE35)

LEAST_RMS = 1e-30  # keeps the step of an all-zero tensor usable
SAMPLE, REACH = 1024, 16  # see typical.py

LARGEST_STEP = float(np.finfo(np.float32).max)
_SMALLEST_STEP = 2.0**-120  # below this, half a step and its reciprocal leave float32's normal range


class Symbols(enum.Enum):
    """How a position t = (x - origin) / step becomes an integer."""

    PLAIN = 0  # one uniform grid
    SIGNED = 1  # t == 0 has its own symbol, and the sign of t is exact
    SPLIT = 2  # whether t > 0 is exact, and t <= 0 may have a wider step

    __hash__ = object.__hash__  # Enum's own is slow, and every launch looks a kernel up by this


@dataclass(frozen=True)
class Grid:
    """Where to round to. The error is at most |step| / 2, or `below` times that where SPLIT has t <= 0.

    A packed tensor refers to `step` and `origin` without copying them, so never change them in place.
    """

    step: float | Tensor  # one number, or one per channel (dimension 1); a negative entry flips its channel
    origin: Tensor | None = None
    symbols: Symbols = Symbols.PLAIN
    below: float = 1.0
    seed: int | None = None  # None rounds to nearest; a seed gives subtractive dither

    def fitted(self, x: Tensor) -> tuple["Grid", Layout]:
        """This grid as back ends take it: checked, in float32 and on x's device. And the layout of x's code on it."""
        if not 1.0 <= self.below < math.inf:
            raise CometError(f"A grid's `below` must be finite and at least 1, not {self.below}.")
        shape, device, step, origin = x.shape, x.device, self.step, self.origin
        if isinstance(step, Tensor):
            (step,) = channel_values(shape, device, step=step)
        elif type(step) is not float or not (_SMALLEST_STEP <= step <= LARGEST_STEP and c_float(step).value == step):
            step = _towards_zero(float(step))
        if origin is not None:
            (origin,) = channel_values(shape, device, origin=origin)
        per_channel = (isinstance(step, Tensor) and step.numel() != 1) or (origin is not None and origin.numel() != 1)
        is_same = step is self.step and origin is self.origin
        grid = self if is_same else Grid(step, origin, self.symbols, self.below, self.seed)
        return grid, layout_of(shape, x.stride(), per_channel)


def channel_values(shape: tuple[int, ...], device: torch.device, **named: Tensor) -> list[Tensor]:
    """Each as contiguous float32 on `device`, with one entry or one per channel of `shape`."""
    channels, found = shape[1] if len(shape) > 1 else 1, []
    for name, values in named.items():
        if values.numel() not in (1, channels):
            raise CometError(
                f"`{name}` has {values.numel()} entries for a tensor of shape {tuple(shape)}. "
                f"Give one, or {channels}: one for each index of dimension 1."
            )
        if values.requires_grad:
            values = values.detach()
        if values.dtype != torch.float32 or values.device != device:
            values = values.to(device, torch.float32)
        found.append(values.contiguous())
    return found


def _towards_zero(step: float) -> float:
    """The nearest float32 that is no larger in size, because a larger step would loosen the bound."""
    if not math.isfinite(step):
        return step
    if abs(step) < _SMALLEST_STEP:
        return 0.0
    fraction, exponent = math.frexp(max(-LARGEST_STEP, min(step, LARGEST_STEP)))
    return math.ldexp(math.trunc(fraction * 2**24), exponent - 24)
