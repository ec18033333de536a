"""Bit manipulation on int64 tensors."""

import torch
from torch import Tensor


def counting(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)


def bit_length(values: Tensor) -> Tensor:
    return ((values[..., None] >> counting(32, values)) != 0).sum(-1)


def zigzag(values: Tensor) -> Tensor:
    """0, -1, 1, -2, ... become 0, 1, 2, 3, ..."""
    return (values << 1) ^ (values >> 63)


def unzigzag(values: Tensor) -> Tensor:
    return (values >> 1) ^ -(values & 1)


def join_bits(bits: Tensor) -> Tensor:
    """The last dimension as one number, lowest bit first."""
    return (bits.long() << counting(bits.shape[-1], bits)).sum(-1)


def split_bits(numbers: Tensor, count: int) -> Tensor:
    return (numbers[..., None] >> counting(count, numbers)) & 1


def to_planes(values: Tensor, count: int) -> Tensor:
    """[..., 32] values as [..., count] words, in which bit j of word p is bit p of value j."""
    planes = values.new_empty((*values.shape[:-1], count))
    for plane in range(count):
        planes[..., plane] = join_bits((values >> plane) & 1)
    return planes


def from_planes(planes: Tensor) -> Tensor:
    values = planes.new_zeros((*planes.shape[:-1], 32))
    for plane in range(planes.shape[-1]):
        values |= split_bits(planes[..., plane], 32) << plane
    return values
