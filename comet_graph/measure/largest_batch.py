"""Finds the largest batch under a memory cap in few trials, since each one is a real training step."""

import math
from collections.abc import Callable

_PRECISION = 0.03
_MOST_GROWTH = 4  # per trial, so that a poor guess can't run far past the cap
_LEAST_BATCH = 2  # BatchNorm may refuse a single sample
_MOST_BATCH = 2**16


def largest_batch(peak_at: Callable[[int], float], cap: int, batch: int, peak: float) -> int:
    """A batch that was seen to fit, within 3% of one that was seen not to; 0 if none fits.

    `peak` is the one already measured, at `batch`. `peak_at` gives infinity where memory runs out.
    """
    fits, fails = (0, 0.0), (_MOST_BATCH + 1, math.inf)
    trials = 0
    while True:
        if peak <= cap:
            fits = (batch, peak)
        else:
            fails = (batch, peak)
        margin = max(int(fits[0] * _PRECISION), 1)
        least, most = max(fits[0] + margin, _LEAST_BATCH), fails[0] - 1
        if least > most:
            return fits[0]
        trials += 1
        batch = min(max(_guess(fits, fails, cap, halve=trials > 4), least), most)
        peak = peak_at(batch)


def _guess(fits: tuple[int, float], fails: tuple[int, float], cap: int, halve: bool) -> int:
    """The peak is nearly a line in the batch size. Where that guides badly, halving takes over."""
    (low, low_peak), (high, high_peak) = fits, fails
    if high > _MOST_BATCH:
        growth = min(cap / max(low_peak, 1), _MOST_GROWTH)
        return int(low * max(growth, 1.25 if halve else 1))
    if halve or math.isinf(high_peak):
        return (low + high) // 2
    return int(low + (high - low) * (cap - low_peak) / (high_peak - low_peak))
