"""Cutting a batch into slices, and putting per-slice results back together."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

Rows = tuple[int, int]  # a half-open range along dimension 0
T = TypeVar("T")

# Per device type: the fewest bytes that still run at full speed, and how many slices the network's largest value gets.
_SLICING = {"cpu": (6 * 2**20, 16)}
_ACCELERATOR_SLICING = (32 * 2**20, 8)
_WEIGHT_MULTIPLE = 4  # each slice reads the weights and adds to their gradient, so it must outweigh them


def rows_per_slice(rows: int, value_bytes: float, share: float, weight_bytes: int, device: str) -> int:
    """How many rows a region handles at once: all, or a power of two so that different regions' slices nest.

    `value_bytes` is the size of the region's largest value, and `share` its ratio to the network's largest.
    """
    least_bytes, most_slices = _SLICING.get(device, _ACCELERATOR_SLICING)
    count = min(share * most_slices, value_bytes / max(least_bytes, _WEIGHT_MULTIPLE * weight_bytes))
    if count < 1.5:
        return max(rows, 1)
    return 1 << (max(int(rows / count), 1).bit_length() - 1)


def split(rows: int, size: int) -> list[Rows]:
    return [(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def take(tensor: Tensor, rows: Rows) -> Tensor:
    return tensor if rows == (0, tensor.shape[0]) else tensor[rows[0] : rows[1]]


def address(tensor: Tensor) -> int:
    """Identifies the memory behind a tensor, on any device."""
    return tensor.untyped_storage()._cdata


def has_data(tensor: Tensor) -> bool:
    """False for meta and fake tensors."""
    return tensor.untyped_storage().device.type != "meta"


def tensor_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _fills_storage(tensor: Tensor) -> bool:
    return tensor_bytes(tensor) == tensor.untyped_storage().nbytes()


class Chunks(Generic[T]):
    """Something written slice by slice that can be read back in slices of another size."""

    def __init__(self) -> None:
        self.items: dict[Rows, T] = {}

    def gather(self, rows: Rows, read: Callable[[T, Rows | None], Tensor]) -> Tensor:
        """`read` gets an item and the rows wanted from it, counted from its start; None means all."""
        if rows in self.items:
            return read(self.items[rows], None)
        parts = [
            read(item, (max(rows[0], start) - start, min(rows[1], stop) - start))
            for (start, stop), item in self.items.items()
            if start < rows[1] and rows[0] < stop
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class Collector:
    """Builds whole tensors from slices. Each result owns its memory, so a later region may overwrite it."""

    def __init__(self, rows: int, donors: Iterable[Tensor], borrowed: Iterable[Tensor], pinned: Collection[int] = ()):
        """`donors` may be overwritten, each slice once it has been read, unless their address is in `pinned`."""
        self.rows = rows
        self.donors = list(donors)
        self.taken = {address(tensor) for tensor in borrowed}
        self.pinned = pinned
        self.results: dict[str, Tensor] = {}

    def add(self, rows: Rows, parts: Mapping[str, Tensor]) -> None:
        if rows == (0, self.rows):
            self.results.update({name: self.own(part) for name, part in parts.items()})
            return
        in_use = {address(part) for part in parts.values()}
        for name, part in parts.items():
            if name not in self.results:
                self.results[name] = self._allocate(part, in_use)
            take(self.results[name], rows).copy_(part)

    def own(self, tensor: Tensor) -> Tensor:
        if address(tensor) in self.taken or not _fills_storage(tensor):
            tensor = tensor.clone()
        self.taken.add(address(tensor))
        return tensor

    def _allocate(self, part: Tensor, in_use: set[int]) -> Tensor:
        shape = (self.rows, *part.shape[1:])
        for index, donor in enumerate(self.donors):
            free = address(donor) not in in_use and address(donor) not in self.pinned
            if free and (donor.shape, donor.dtype, donor.stride()[1:]) == (shape, part.dtype, part.stride()[1:]):
                return self.donors.pop(index).detach()
        order = sorted(range(1, part.dim()), key=lambda axis: -part.stride()[axis])
        return torch.empty_permuted(shape, (0, *order), dtype=part.dtype, device=part.device)
