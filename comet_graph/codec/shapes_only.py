"""The back end for meta and fake tensors, which have shapes but no values."""

from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer, Packed
from comet_graph.codec.vectors import Moments, Vector


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer:
    return Buffer(x.new_empty(0, dtype=torch.uint8))


def statistics(x: Tensor) -> Tensor:
    return x.new_empty(3, dtype=torch.float32)


def typical_step(x: Tensor, factor: float, scales: Tensor | None, *limits: object) -> Tensor:
    return x.new_empty(1 if scales is None else scales.numel(), dtype=torch.float32)


def moments(x: Tensor) -> Moments:
    return Moments(x.new_empty(x.shape[1], dtype=torch.float32), x.new_empty(x.shape[1], dtype=torch.float32))


def norm_table(found: Moments, *arguments: object, **options: object) -> Tensor:
    return found.mean.new_empty((len(Vector), found.mean.numel()), dtype=torch.float32)


def measured_table(x: Tensor, *arguments: object, **options: object) -> Tensor:
    return norm_table(moments(x))


def normalise_and_encode(x: Tensor, *arguments: object, **options: object) -> Buffer:
    return Buffer(x.new_empty(0, dtype=torch.uint8))


def norm_sums(packed: Packed, table: Tensor, *arguments: object, **options: object) -> Tensor:
    return table.new_empty(0)


def norm_correction(sums: Tensor, table: Tensor, share: float, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor]:
    return table.new_empty(table.shape[1], dtype=dtype), table.new_empty(table.shape[1], dtype=dtype)


def _leave_unfilled(*arguments: object, **options: object) -> None:
    """The caller has already made an output of the right shape."""


decode = pack_mask = unpack_mask = apply_mask = pack_offsets = unpack_offsets = _leave_unfilled
normalise = norm_gradient = run_chain = _leave_unfilled
