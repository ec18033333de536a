"""Encoding writes to scratch of the worst-case size. This moves each result to an allocation of its own size.

The size is needed on the host, so it is collected during later calls, while the GPU has newer work to do.
"""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph.codec.cuda.device import Device
from comet_graph.codec.packed import Buffer
from comet_graph.errors import CometError

# The host can run a whole step ahead of the GPU, and would hold every tensor's scratch if it never waited.
# It waits, for the oldest only, once this much is outstanding besides the newest tensor's.
BACKLOG_BYTES = 64 * 2**20
SLOTS = 256  # sizes that may be outstanding


class LateBuffer(Buffer):
    """`data` belongs to `stream`, which wrote it."""

    def __init__(self, scratch: Tensor, stream: torch.cuda.Stream, collector: "Collector") -> None:
        super().__init__(scratch)
        self.stream = stream
        self.collector = collector
        self.settled = False

    def settle(self) -> Tensor:
        if not self.settled:
            self.collector.wait_for(self)
        return self.readable()

    def readable(self) -> Tensor:
        """`data`, safe to read on the current stream. Never waits on the host."""
        data, current = self.data, self.collector.device.stream()
        if current is not self.stream:  # the caller can't guard a tensor that it doesn't see and that may have moved
            current.wait_stream(self.stream)
            data.record_stream(current)
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.settle(),)


class _Outstanding(NamedTuple):
    buffer: weakref.ref[LateBuffer]  # weak, so that dropping a packed tensor frees its scratch at once
    slot: int
    scratch_bytes: int


class Collector:
    """One GPU's outstanding sizes, oldest first. Each has a slot: a counter, a word of pinned memory and an event."""

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self._progress = torch.zeros(SLOTS, dtype=torch.int64, device=place)
        device.stream().synchronize()  # once, because any stream may use those zeros
        self._sizes = _pinned_words(SLOTS)
        self._size_values = self._sizes.numpy()
        self._events = [torch.cuda.Event() for _ in range(SLOTS)]
        self._next_slot = 0
        self._outstanding: collections.deque[_Outstanding] = collections.deque()
        self._outstanding_bytes = 0
        self._lock = threading.Lock()  # backward decodes in autograd's threads

    def fill(self, scratch_bytes: int, launch: Callable[[int, int, int], None]) -> LateBuffer:
        """Calls `launch` with the addresses of the scratch, of a zeroed counter and of where the size goes."""
        if torch.cuda.is_current_stream_capturing():
            raise CometError(
                "Compression can't be captured in a CUDA graph, because its sizes depend on the data. "
                "Run this step without capture."
            )
        self.collect()  # first, so that the allocator can hand the same scratch out again
        buffer = LateBuffer(self._progress.new_empty(scratch_bytes, dtype=torch.uint8), self.device.stream(), self)
        with self._lock:
            if len(self._outstanding) == SLOTS:
                self._finish_oldest()
            slot = self._next_slot
            launch(buffer.data.data_ptr(), self._progress.data_ptr() + 8 * slot, self._sizes.data_ptr() + 8 * slot)
            self._events[slot].record(buffer.stream)
            self._next_slot = (slot + 1) % SLOTS
            self._outstanding.append(_Outstanding(weakref.ref(buffer), slot, scratch_bytes))
            self._outstanding_bytes += scratch_bytes
            while self._outstanding_bytes - scratch_bytes > BACKLOG_BYTES:
                self._finish_oldest()
        return buffer

    def collect(self) -> None:
        """Give back the scratch of whatever has finished, without waiting."""
        if self._outstanding and not torch.cuda.is_current_stream_capturing():
            with self._lock:
                while self._outstanding and self._events[self._outstanding[0].slot].query():
                    self._finish_oldest()

    def wait_for(self, buffer: LateBuffer) -> None:
        with self._lock:
            while not buffer.settled:
                self._finish_oldest()

    def _finish_oldest(self) -> None:
        reference, slot, scratch_bytes = self._outstanding[0]
        self._events[slot].synchronize()
        if (buffer := reference()) is not None:
            used = buffer.data[: self._size_values.item(slot)]
            if self.device.stream() is buffer.stream:
                buffer.data = used.clone()
            else:  # the allocator reuses the scratch in its own stream's order, so the copy must be in that order
                with torch.cuda.stream(buffer.stream):
                    buffer.data = used.clone()
            buffer.settled = True
        self._outstanding_bytes -= scratch_bytes
        self._outstanding.popleft()  # last, so that running out of memory above loses nothing


def _pinned_words(count: int) -> Tensor:
    """Host memory that a kernel can write at the same address, thanks to unified addressing."""
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)
