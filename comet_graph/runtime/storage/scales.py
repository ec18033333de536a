"""A scale for each channel of a value whose channels differ in size.

On one grid, a large feature would drown the small ones in noise, and Adam gives each of them the same say.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from comet_graph import codec

# Scales are needed where a tile's RMS is this many times the size of one channel in twenty, or of any channel.
_ABOVE_SOME, _ABOVE_ANY = 3, 10
_LEEWAY = 2**0.5  # each unit moves this far towards the median, since equal steps take the fewest bits
_MEAN_TO_RMS = 1.25  # for a normal distribution
_MOST_OVER_GEOMETRIC = 8  # a normal distribution's RMS is 1.9 times the geometric mean of its magnitudes
_MOST_OVER_MEDIAN = 4  # a channel that was loud may be as quiet as the others in the next batch
_ENOUGH_VALUES = 8
_CLEARLY_WIDER = 3


@dataclass(eq=False)
class Scales:
    """Only their ratios count, and those stand still between probes. Each tile has its own overall size."""

    axis: int  # 1, or -1 for the last
    units: np.ndarray
    _ready: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    def fits(self, value: Tensor, cut_axis: int | None) -> bool:
        return value.dim() > 1 and value.shape[self.axis] == len(self.units) and self.axis % value.dim() != cut_axis

    def on(self, device: torch.device) -> Tensor:
        if device not in self._ready:
            most = _MOST_OVER_MEDIAN * np.median(self.units)
            self._ready[device] = torch.tensor(self.units.clip(max=most), device=device)
        return self._ready[device]

    def state(self) -> list[Any]:
        return [self.axis, base64.b64encode(self.units.astype("<f4").tobytes()).decode()]

    @classmethod
    def restored(cls, state: Sequence[Any]) -> "Scales":
        return cls(state[0], np.frombuffer(base64.b64decode(state[1]), "<f4"))


class Survey:
    """Gathers the channels' sizes over the tiles of one value."""

    def __init__(self, earlier: Scales | None) -> None:
        self.earlier = earlier
        self.sums: dict[int, Tensor] = {}  # by axis: of the non-zero magnitudes, of their logarithms, and of ones
        self.largest_rms: Tensor | None = None

    def add(self, value: Tensor, cut_axis: int | None) -> None:
        axes = self._axes(value, cut_axis)
        if not axes:
            return
        rms = codec.statistics(value)[0]
        self.largest_rms = rms if self.largest_rms is None else torch.maximum(rms, self.largest_rms)
        others = {axis: [other for other in range(value.dim()) if other != axis % value.dim()] for axis in axes}
        magnitudes = value.detach().abs().nan_to_num_(0.0, 0.0)
        totals = {axis: [magnitudes.sum(dims, dtype=torch.float32)] for axis, dims in others.items()}
        logs = magnitudes.log_().nan_to_num_(0.0, 0.0, 0.0)
        for axis, dims in others.items():
            totals[axis].append(logs.sum(dims, dtype=torch.float32))
        counted = torch.abs(value.detach(), out=logs).nan_to_num_(0.0, 0.0).sign_()
        for axis, dims in others.items():
            sums = torch.stack([*totals[axis], counted.sum(dims, dtype=torch.float32)])
            is_alike = axis in self.sums and self.sums[axis].shape == sums.shape
            self.sums[axis] = self.sums[axis] + sums if is_alike else sums

    def scales(self) -> Scales | None:
        """None if one scale serves all channels. Waits for the device."""
        sums = {axis: x.cpu().numpy().astype(np.float64) for axis, x in self.sums.items()}
        by_axis = {axis: _sizes(*x) for axis, x in sums.items() if x[2].any()}
        if not by_axis or self.largest_rms is None:
            return self.earlier
        # Tokens differ in size too, but not in the same way on the next batch.
        axis = max(by_axis, key=lambda axis: np.log(by_axis[axis]).std() * (_CLEARLY_WIDER if axis == -1 else 1))
        sizes, rms = by_axis[axis], float(self.largest_rms)
        if self.earlier is None and rms < min(_ABOVE_SOME * np.quantile(sizes, 0.05), _ABOVE_ANY * sizes.min()):
            return None
        units = np.clip(np.median(sizes), sizes / _LEEWAY, sizes * _LEEWAY)
        units /= np.exp(np.log(units).mean())
        if self.earlier is not None and (self.earlier.axis, len(self.earlier.units)) == (axis, len(units)):
            units = np.sqrt(units * self.earlier.units)
        return Scales(axis, units.astype(np.float32))

    def _axes(self, value: Tensor, cut_axis: int | None) -> Sequence[int]:
        """Where the channels may lie."""
        if value.dim() < 2 or not value.numel():
            return ()
        if self.earlier is not None and self.earlier.fits(value, cut_axis):
            return [self.earlier.axis]
        axes = [1] if value.dim() == 2 or (value.stride(1) == 1 and value.shape[1] > 1) else [1, -1]
        return [axis for axis in axes if axis % value.dim() != cut_axis and value.shape[axis] > 1]


def _sizes(totals: np.ndarray, log_totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The size of each channel's non-zero values. A channel that has hardly any is taken to be like the others."""
    logs = np.log(np.maximum(_MEAN_TO_RMS * totals / np.maximum(counts, 1), 1e-30))
    logs = np.minimum(logs, log_totals / np.maximum(counts, 1) + np.log(_MOST_OVER_GEOMETRIC))  # outliers move a mean
    trust = np.minimum(counts / min(_ENOUGH_VALUES, counts.max()), 1)
    return np.exp(trust * logs + (1 - trust) * np.median(logs[counts > 0]))
