"""Pooling windows, and the tables that turn a pooling index into a place in its window and back."""

import functools
import math
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from comet_graph.errors import CometError


@dataclass(frozen=True)
class Window:
    """A max-pool's geometry. Each field has one entry per spatial dimension."""

    input_size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    def __post_init__(self) -> None:
        for field in fields(self):  # lists are accepted, but a window must be hashable
            object.__setattr__(self, field.name, tuple(getattr(self, field.name)))
        if {len(part) for part in (self.kernel, self.stride, self.padding, self.dilation)} != {len(self.input_size)}:
            raise CometError(f"Every field of a window needs one entry per spatial dimension: {self}.")

    @property
    def bits(self) -> int:
        return (math.prod(self.kernel) - 1).bit_length()


@dataclass(frozen=True, eq=False)
class WindowTables:
    """index = corners[output pixel] + distances[place], so neither direction divides."""

    corners: Tensor  # int64, per output pixel: the index of its window's first place, which padding can make negative
    distances: Tensor  # int64, per place (2**bits entries): how far its index lies from the corner's
    places: Tensor  # int32, per distance: its place, or 0 if no place lies there
    bits: int
    input_count: int  # indices are clamped below this


@functools.lru_cache(maxsize=256)
def window_tables(window: Window, output_size: tuple[int, ...], device: torch.device) -> WindowTables:
    corners = distances = np.zeros(1, np.int64)
    for axis, size in enumerate(window.input_size):
        starts = np.arange(output_size[axis]) * window.stride[axis] - window.padding[axis]
        corners = np.add.outer(corners * size, starts).ravel()
        distances = np.add.outer(distances * size, np.arange(window.kernel[axis]) * window.dilation[axis]).ravel()
    places = np.zeros(distances.max() + 1, np.int32)
    # A window wider than the input has several places at one distance. Any of them gives the index back.
    places[distances] = np.arange(len(distances))
    distances = np.pad(distances, (0, 2**window.bits - len(distances)))
    corner_table, distance_table, place_table = (torch.from_numpy(t).to(device) for t in (corners, distances, places))
    return WindowTables(corner_table, distance_table, place_table, window.bits, math.prod(window.input_size))
