"""Room for the chunks that outgrow a forecast.

It must suffice for data that doesn't compress at all, yet take nothing from the GPU. So it is pinned host memory, which
kernels write directly. A code holds its share only until its size is known, so the total follows the host's lead.
"""

import contextlib
import weakref
from pathlib import Path

import psutil
import torch
from torch import Tensor

HOST_SHARE = 1 / 8  # of the memory that is free at first, for all GPUs together
_SMALLEST_SLAB, _USUAL_SLAB = 2**21, 2**28
_ALIGNMENT = 256
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


class Arena:
    """Cuts blocks from slabs, in order. With its last block, a slab goes back to PyTorch's cache of pinned memory.

    That cache rounds up to powers of two and keeps each size apart, so slabs are such powers and never get smaller.
    """

    def __init__(self) -> None:
        self.budget = int(HOST_SHARE * _free_host_bytes() / max(torch.cuda.device_count(), 1))
        self._slab = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._slab_bytes, self._left = _SMALLEST_SLAB, 0
        self._slabs: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []

    @property
    def held_bytes(self) -> int:
        self._slabs = [(storage, size) for storage, size in self._slabs if storage() is not None]
        return sum([size for _, size in self._slabs])

    @property
    def largest_block(self) -> int:
        """The budget has room for two slabs of this size."""
        return 1 << self.budget.bit_length() >> 2

    def take(self, size: int) -> Tensor | None:
        """None if that would exceed the budget."""
        if size > self._left and not self._start_slab(size):
            return None
        start = self._slab_bytes - self._left
        self._left -= size + -size % _ALIGNMENT
        return self._slab[start : start + size]

    def release(self) -> None:
        self._slab, self._left = self._slab.new_empty(0), 0

    def _start_slab(self, size: int) -> bool:
        if size > self.largest_block:
            return False
        self.release()
        least = 1 << (size - 1).bit_length()
        wanted = max(2 * least, min(8 * least, _USUAL_SLAB))  # several blocks, so that the unused end is small
        self._slab_bytes = min(max(self._slab_bytes, wanted), self.largest_block)
        if self.held_bytes + self._slab_bytes > self.budget:
            return False
        try:
            self._slab = pinned_bytes(self._slab_bytes)
        except RuntimeError:  # the system pins no more, as under WSL2
            self.budget = self.held_bytes
            return False
        self._slabs.append((weakref.ref(self._slab.untyped_storage()), self._slab_bytes))
        self._left = self._slab_bytes
        return True


def guard(block: Tensor, place: torch.device) -> None:
    """Keeps PyTorch from reusing the slab while the current stream may read it. It learns of that only from a copy."""
    torch.empty(1, dtype=torch.uint8, device=place).copy_(block[:1], non_blocking=True)


def pinned_bytes(count: int) -> Tensor:
    """Host memory that a kernel can write at the same address, thanks to unified addressing."""
    switch = torch.utils.deterministic
    fills, switch.fill_uninitialized_memory = switch.fill_uninitialized_memory, False  # type: ignore[attr-defined]
    try:
        return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)
    finally:
        switch.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            free = min(free, int(Path(file).read_text(encoding="ascii")))
    return free
