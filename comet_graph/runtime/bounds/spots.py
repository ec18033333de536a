"""Values of a code that a probe step keeps exactly, so that backward can measure the real error."""

import itertools
import math

import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.tiles import Part

_PER_TILE = 4096
_SPARSEST = 256


class Spots:
    """Every n-th value of each tile. A whole exact tile of every edge would raise the peak by half."""

    def __init__(self, first_tile: Tensor) -> None:
        count = max(first_tile.numel(), 1)
        least = min(math.ceil(count / _PER_TILE), _SPARSEST)
        # With a common factor, some channels would never be kept.
        self.every = next(n for n in itertools.count(least) if math.gcd(n, count) == 1)
        self.values: dict[Part, Tensor] = {}

    def keep(self, part: Part, value: Tensor) -> None:
        self.values[part] = self._picked(value.detach())

    def repair(self, part: Part, packed: codec.Packed) -> Tensor:
        """What must be added to a decoded tile to make these values exact."""
        errors = self.values[part] - self._picked(codec.decode(packed))
        change = errors.new_zeros(packed.shape)
        change.view(-1)[:: self.every] = errors.nan_to_num_(0.0, 0.0, 0.0)
        return change

    def checksum(self) -> Tensor:
        return next(iter(self.values.values())).float().nan_to_num(0.0, 0.0, 0.0).sum()

    def _picked(self, value: Tensor) -> Tensor:
        return torch.take(value, torch.arange(0, value.numel(), self.every, device=value.device))
