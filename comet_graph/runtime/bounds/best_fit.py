"""Chooses each edge's coder by measured bytes against time.

All coders decode to the same values, so a choice that follows the clock changes memory but never a gradient.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from comet_graph import codec

FASTEST = "blocks"
_TIME_SHARE = 0.02  # of a step: what the stronger coders may add, over all edges
_LEAST_SAVING = 0.03  # of an edge's bytes


class Trials:
    """Tries the coders on one slice of each edge, during one step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = self._now()
        self.sizes: dict[str, dict[str, float]] = {}  # by edge and coder, per raw byte
        self.delays: dict[str, list[float]] = {}  # by coder, seconds past the fastest, per raw byte

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For work that a settled step won't have, and that must not buy time for slower coders."""
        begun = self._now()
        try:
            yield
        finally:
            self.start += self._now() - begun

    def run(self, name: str, value: Tensor, grid: codec.Grid, decodes: int) -> None:
        # Dither hides the smoothness that Lorenzo's predictor needs.
        coders = [coder for coder in codec.CODERS if coder != "lorenzo" or grid.seed is None]
        with self.paused():
            codec.decode(codec.encode(value, grid, FASTEST))  # or the first coder would pay for filling the cache
            results = {coder: self._measure(value, grid, coder, decodes) for coder in coders}
        raw = max(value.numel() * value.element_size(), 1)
        self.sizes[name] = {coder: size / raw for coder, (size, _) in results.items()}
        for coder, (_, seconds) in results.items():
            self.delays.setdefault(coder, []).append((seconds - results[FASTEST][1]) / raw)

    def choose(self, raw_bytes: dict[str, int]) -> dict[str, str]:
        """Spends the time allowed on the edges that save the most bytes per second."""
        allowed = _TIME_SHARE * (self._now() - self.start)
        # One edge's time is too noisy to rank by, and may include compiling a kernel.
        delay = {coder: max(statistics.median_low(delays), 1e-15) for coder, delays in self.delays.items()}
        offers = []
        for name, sizes in self.sizes.items():
            best = min(sizes, key=sizes.__getitem__)
            saved = sizes[FASTEST] - sizes[best]
            if saved > _LEAST_SAVING * sizes[FASTEST] and name in raw_bytes:
                offers.append((saved / delay[best], name, best))
        chosen = dict.fromkeys(self.sizes, FASTEST)
        for _, name, coder in sorted(offers, reverse=True):
            seconds = delay[coder] * raw_bytes[name]
            if seconds <= allowed:
                chosen[name], allowed = coder, allowed - seconds
        return chosen

    def _measure(self, value: Tensor, grid: codec.Grid, coder: str, decodes: int) -> tuple[int, float]:
        """Once only: a repeat finds its branches predicted, and runs faster than training will."""
        before = self._now()
        packed = codec.encode(value, grid, coder)
        between = self._now()
        codec.decode(packed)
        seconds = between - before + decodes * (self._now() - between)
        return packed.nbytes, seconds

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
