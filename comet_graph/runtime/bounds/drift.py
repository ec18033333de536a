"""Notices when a graph's inputs change in size, as with a sentinel value or another source of data."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.tiles import has_data

_FEWEST_ELEMENTS = 64  # the size of fewer varies by chance
_SHORTEST_ROW = 16
_FAR = 3
_LARGEST = 1e30


class SizeGauge:
    """A GPU's sizes come back later, so that nothing waits."""

    def __init__(self) -> None:
        self.queued: tuple[Tensor, Any] | None = None

    def read(self, inputs: Sequence[Any]) -> list[float]:
        """Two sizes for each input that has floats, in this run or an earlier one. Empty if none is known yet."""
        chosen = [x.detach() for x in inputs if _is_watched(x)]
        if not chosen:
            return []
        if chosen[0].is_cpu:
            return [size for x in chosen if x.is_cpu for size in _sizes(x).tolist()]
        if self.queued is not None and not self.queued[1].query():
            return []
        found, device = [] if self.queued is None else self.queued[0].tolist(), chosen[0].device
        sizes = torch.cat([_sizes(x) for x in chosen if x.device == device]).to("cpu", non_blocking=True)
        self.queued = sizes, torch.accelerator.current_stream(device).record_event()
        return found


def widen(ranges: list[list[float]], sizes: Sequence[float]) -> bool:
    """Whether a size is far outside its input's range, which then takes it in."""
    has_moved = False
    for position, size in enumerate(min(x, _LARGEST) if x > 0 else 0.0 for x in sizes):
        if position == len(ranges):
            ranges.append([size, size])
        low, high = ranges[position]
        if size and not low / _FAR <= size <= high * _FAR:
            ranges[position], has_moved = [min(low, size) or size, max(high, size)], True
    return has_moved


def _is_watched(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.layout is torch.strided and x.is_floating_point() and x.element_size() > 1
    return is_plain and x.numel() >= _FEWEST_ELEMENTS and has_data(x)


def _sizes(x: Tensor) -> Tensor:
    """The RMS, and the root of that of the quietest token or sample, which varies more by chance."""
    first = x.dim() - 1 if x.dim() < 4 and x.shape[-1] >= _SHORTEST_ROW else 1 % x.dim()
    wide = torch.float32 if x.dtype is torch.float16 else None  # whose range the norm would leave
    rows = torch.linalg.vector_norm(x, dim=list(range(first, x.dim())), dtype=wide).float()
    length = math.prod(x.shape[first:])
    quietest = F.threshold(rows, 0.0, math.inf).amin().div_(math.sqrt(length)).sqrt_().mul_(length >= _SHORTEST_ROW)
    return torch.stack([torch.linalg.vector_norm(rows) / math.sqrt(x.numel()), quietest.nan_to_num_(0.0, 0.0)])
