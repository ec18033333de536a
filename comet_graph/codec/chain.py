"""A chain of pointwise operations, which a back end runs in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

AXES, MOST_TENSORS, MOST_LINKS = 4, 12, 16
_SHORTEST_ROW = 16


class Link(NamedTuple):
    """Works in float32 and rounds to `dtype`, as the PyTorch call that it stands for does.

    The operations are add, sub, mul, scale, cast and mask, and each `native.Activation` and its `_gradient`. Of two
    inputs, the second is the mask or the activation's input. `scale` and `mask` multiply by the link's number.
    """

    operation: str
    inputs: tuple[int, ...]
    dtype: torch.dtype


class Program(NamedTuple):
    """Values are numbered: first the loaded ones, then the links' results. A loaded bool is a packed mask."""

    loads: tuple[torch.dtype, ...]
    links: tuple[Link, ...]
    stores: tuple[int, ...]

    @property
    def types(self) -> list[torch.dtype]:
        return [*self.loads, *(link.dtype for link in self.links)]


class Chain(NamedTuple):
    """A program's tensors are those loaded, then those stored. One that is stored may also be loaded."""

    program: Program
    walk: tuple[int, ...]  # the AXES sizes, then each tensor's strides but for the last, which is 1
    numbers: tuple[float, ...]  # one for each link


def walk_of(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """Takes each tensor's strides. None unless they all have long rows in common, and few other axes."""
    axes: list[tuple[int, ...]] = []  # a size and its strides, outermost first
    for size, *steps in sorted(zip(shape, *strides, strict=True), key=lambda axis: axis[-1], reverse=True):
        if axes and axes[-1][1:] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        if size > 1:
            axes.append((size, *steps))
    if not (0 < len(axes) <= AXES and 0 not in shape and axes[-1][0] >= _SHORTEST_ROW and set(axes[-1][1:]) == {1}):
        return None
    sizes, *by_tensor = zip(*[(1, *[0] * len(strides))] * (AXES - len(axes)), *axes, strict=True)
    return (*sizes, *(step for steps in by_tensor for step in steps[:-1]))
