"""Little-endian fields, written to or read from many chunks at once.

A field is a tensor whose first dimension runs over chunks, with a mask of the entries that are present.
"""

import torch
from torch import Tensor

from comet_graph.codec.reference.integers import counting

INTEGER_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Writer:
    def __init__(self) -> None:
        self._bytes: list[Tensor] = []
        self._present: list[Tensor] = []

    def put(self, values: Tensor, size: int, present: Tensor | None = None) -> None:
        present = torch.ones_like(values, dtype=torch.bool) if present is None else present.expand_as(values)
        narrow = values.to(INTEGER_TYPES[size]).flatten().contiguous()
        self._bytes.append(narrow.view(torch.uint8).view(len(values), values[0].numel() * size))
        self._present.append(present.reshape(len(values), values[0].numel()).repeat_interleave(size, 1))

    def pad_to_words(self) -> None:
        sizes = self.sizes()
        self.put(sizes.new_zeros((len(sizes), 3)), 1, counting(3, sizes) < (-sizes % 4)[:, None])

    def sizes(self) -> Tensor:
        return torch.stack([present.sum(1) for present in self._present]).sum(0)

    def replace(self, chunks: Tensor, other: "Writer") -> None:
        """Take the chunks where `chunks` is set from `other`."""
        self._bytes += other._bytes
        self._present = [p & ~chunks[:, None] for p in self._present] + [p & chunks[:, None] for p in other._present]

    def joined(self) -> Tensor:
        return torch.cat(self._bytes, 1)[torch.cat(self._present, 1)]


class Reader:
    def __init__(self, data: Tensor, starts: Tensor) -> None:
        self._data = data
        self._cursors = starts

    def get(self, size: int, present: Tensor) -> Tensor:
        """The entries without sign, and 0 where absent."""
        flat = present.reshape(len(present), present[0].numel())
        starts = self._cursors[:, None] + (flat.cumsum(1) - 1) * size
        self._cursors = self._cursors + flat.sum(1) * size
        found = self._data[starts[flat][:, None] + counting(size, starts)].long()
        values = torch.zeros_like(starts)
        values[flat] = (found << 8 * counting(size, found)).sum(1)
        return values.view(present.shape)
