"""Room for the chunks that outgrow a forecast.

It must suffice for data that doesn't compress at all, yet cost nothing while it is unused. So it is managed memory
that prefers the host: only the pages that a kernel touches ever exist, and they take nothing from the GPU.
"""

import collections

import torch
from cupy.cuda import runtime

from comet_graph.codec.cuda.device import Device

_SMALLEST_BLOCK = 2**21  # the driver's page


class OverflowPool:
    """Blocks are reused in their stream's order and never freed, because freeing waits for the GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        # Without paging on demand, as on Windows, managed memory is allocated whole on the GPU.
        self.available = bool(runtime.deviceGetAttribute(runtime.cudaDevAttrConcurrentManagedAccess, device.index))
        self._free: dict[tuple[torch.cuda.Stream, int], list[int]] = collections.defaultdict(list)

    def take(self, size: int, stream: torch.cuda.Stream) -> "Overflow | None":
        size = max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK)
        free = self._free[stream, size]
        try:
            address = free.pop()
        except IndexError:
            address = self._reserve(size)
        return Overflow(address, free, stream) if address else None

    def _reserve(self, size: int) -> int:
        if not self.available:
            return 0
        try:
            with self._device.made_current():
                address = runtime.mallocManaged(size)
                runtime.memAdvise(address, size, runtime.cudaMemAdviseSetPreferredLocation, runtime.cudaCpuDeviceId)
                runtime.memAdvise(address, size, runtime.cudaMemAdviseSetAccessedBy, self._device.index)
        except RuntimeError:  # no address space left, or a driver that refuses: encoding then waits instead
            self.available = False
            return 0
        return address


class Overflow:
    """One block, which goes back to its pool with the last reference."""

    def __init__(self, address: int, free: list[int], stream: torch.cuda.Stream) -> None:
        self.address, self._free, self._stream = address, free, stream
        self.other_readers: set[torch.cuda.Stream] = set()

    def __del__(self) -> None:
        for reader in self.other_readers:
            self._stream.wait_stream(reader)
        self._free.append(self.address)
