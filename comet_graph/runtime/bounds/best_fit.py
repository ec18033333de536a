"""Chooses each edge's coder by measured bytes against time.

All coders decode to the same values, so a choice that follows the clock changes memory but never a gradient.
"""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from comet_graph import codec

FASTEST = "blocks"
_TIME_SHARE = 0.03  # of a step: what the stronger coders may add, over all edges
_LEAST_SAVING = 0.03  # of an edge's bytes


class Upgrade(NamedTuple):
    """What a coder gains over the fastest, per raw byte."""

    coder: str
    saved_bytes: float
    added_seconds: float

    @property
    def worth(self) -> float:
        return self.saved_bytes / max(self.added_seconds, 1e-15)


class Trials:
    """Tries every coder on one slice of each edge, during one step."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = self._now()
        self.upgrades: dict[str, Upgrade | None] = {}

    def run(self, name: str, value: Tensor, grid: codec.Grid, decodes: int) -> None:
        begun = self._now()
        results = {coder: self._measure(value, grid, coder, decodes) for coder in codec.CODERS}
        base_bytes, base_seconds = results[FASTEST]
        best = min(results, key=lambda coder: results[coder][0])
        saved, added = base_bytes - results[best][0], results[best][1] - base_seconds
        raw = max(value.numel() * value.element_size(), 1)
        self.upgrades[name] = Upgrade(best, saved / raw, added / raw) if saved > _LEAST_SAVING * base_bytes else None
        self.start += self._now() - begun  # the trial is no part of the step

    def choose(self, raw_bytes: dict[str, int]) -> dict[str, str]:
        """Spends the time allowed on the edges that save the most bytes per second."""
        allowed = _TIME_SHARE * (self._now() - self.start)
        chosen = dict.fromkeys(self.upgrades, FASTEST)
        offers = [(name, upgrade) for name, upgrade in self.upgrades.items() if upgrade and name in raw_bytes]
        for name, upgrade in sorted(offers, key=lambda offer: -offer[1].worth):
            seconds = max(upgrade.added_seconds, 0) * raw_bytes[name]
            if seconds <= allowed:
                chosen[name], allowed = upgrade.coder, allowed - seconds
        return chosen

    def _measure(self, value: Tensor, grid: codec.Grid, coder: str, decodes: int) -> tuple[int, float]:
        times = []
        for _ in range(2):  # the first round may compile the kernel
            before = self._now()
            packed = codec.encode(value, grid, coder)
            between = self._now()
            codec.decode(packed)
            times.append(between - before + decodes * (self._now() - between))
        return packed.nbytes, min(times)

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()
