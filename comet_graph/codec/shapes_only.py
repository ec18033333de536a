"""The back end for meta and fake tensors, which have shapes but no values."""

import torch
from torch import Tensor

from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str) -> Buffer:
    return Buffer(x.new_empty(0, dtype=torch.uint8))


def statistics(x: Tensor) -> Tensor:
    return x.new_empty(3, dtype=torch.float32)


def _leave_unfilled(*arguments: object, **options: object) -> None:
    """The caller has already made an output of the right shape."""


decode = pack_mask = unpack_mask = apply_mask = pack_offsets = unpack_offsets = _leave_unfilled
