"""Finds room for an encoding before its size is known, and learns that size later, while the GPU has newer work.

A value that was encoded on earlier steps gets a little more room than it took then, and an overflow for safety. The
host never waits for those. Any other gets scratch of the worst-case size, and moves out of it once its size is known.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph.codec.cuda.device import Device
from comet_graph.codec.cuda.overflow import Overflow, OverflowPool
from comet_graph.codec.layout import CHUNK, Layout
from comet_graph.codec.packed import SLACK, Buffer, largest_size
from comet_graph.errors import CometError

# The host can run a whole step ahead of the GPU, and would hold every tensor's worst-case scratch if it never waited.
# It waits, for the oldest only, once this much is outstanding besides the newest tensor's.
BACKLOG_BYTES = 64 * 2**20
SLOTS = 4096  # sizes that may be outstanding; the driver queues fewer launches than this
MARGIN = 1.04  # the room that a value gets, over its forecast
_MOST_WASTE = 1.12  # room that exceeds the size by more is worth a copy
_MOST_SITES = 2**16
_SPARE_BYTES = 4 * CHUNK + 4 + SLACK  # the chunk that starts just below the limit must fit too
NO_LIMIT = 2**32  # words


class LateBuffer(Buffer):
    """`data` belongs to `stream`, which wrote it. Chunks that start at word `limit` or later are in the overflow."""

    def __init__(self, room: Tensor, stream: torch.cuda.Stream, collector: "Collector", forecast: int | None) -> None:
        super().__init__(room)
        self.stream = stream
        self.collector = collector
        self.overflow: Overflow | None = None
        self.limit = NO_LIMIT
        self.size = forecast
        self.reported = False  # `size` is then exact, and all the bytes are in `data`

    def expected_size(self) -> int:
        return self.settle().numel() if self.size is None else self.size

    def settle(self) -> Tensor:
        self.collector.settle(self)
        return self.readable()[0]

    def readable(self) -> tuple[Tensor, Overflow | None, int]:
        """`data`, `overflow` and `limit`, safe to read on the current stream. Never waits on the host."""
        with self.collector.lock:
            data, overflow, limit = self.data, self.overflow, self.limit
        current = self.collector.device.stream()
        if current is not self.stream:  # the caller can't guard a tensor that it doesn't see and that may have moved
            current.wait_stream(self.stream)
            data.record_stream(current)
            if overflow is not None:
                overflow.other_readers.add(current)
        return data, overflow, limit

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.settle(),)


class _Outstanding(NamedTuple):
    buffer: weakref.ref[LateBuffer]  # weak, so that dropping a packed tensor frees its room at once
    slot: int
    scratch_bytes: int  # 0 if the room follows a forecast
    site: Hashable
    elements: int


class Collector:
    """One GPU's outstanding sizes, oldest first. Each has a slot: two words of pinned memory and an event."""

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self.lock = threading.Lock()  # backward decodes in autograd's threads
        self._place = place
        self._overflows = OverflowPool(device)
        self._cursors: dict[torch.cuda.Stream, Tensor] = {}
        self._reports = _pinned_words(2 * SLOTS)
        self._report_values = self._reports.numpy()
        self._events = [torch.cuda.Event() for _ in range(SLOTS)]
        self._next_slot = 0
        self._outstanding: collections.deque[_Outstanding] = collections.deque()
        self._scratch_bytes = 0
        self._rates: dict[Hashable, tuple[float, float]] = {}  # bytes per element at each site, the last two times

    def cursor(self) -> int:
        """The address of a word for the current stream, which every kernel finds at 0 and leaves at 0."""
        stream = self.device.stream()
        if stream not in self._cursors:
            self._cursors.setdefault(stream, torch.zeros(1, dtype=torch.int64, device=self._place))
        return self._cursors[stream].data_ptr()

    def fill(self, layout: Layout, item_size: int, site: Hashable, launch: Callable[..., None]) -> LateBuffer:
        """Calls `launch` with the fields of a Storage, the cursor's address and that of the report."""
        if torch.cuda.is_current_stream_capturing():
            raise CometError(
                "Compression can't be captured in a CUDA graph, because its sizes depend on the data. "
                "Run this step without capture."
            )
        self.collect()  # first, so that the allocator can hand the same scratch out again
        buffer, scratch_bytes = self._new_buffer(layout, largest_size(layout, item_size), site)
        overflow = buffer.overflow
        with self.lock:
            if len(self._outstanding) == SLOTS:
                self._finish_oldest()
            slot = self._next_slot
            storage = (buffer.data.data_ptr(), overflow.address if overflow else 0, buffer.limit)
            launch(*storage, self.cursor(), self._reports.data_ptr() + 16 * slot)
            self._events[slot].record(buffer.stream)
            self._next_slot = (slot + 1) % SLOTS
            self._outstanding.append(_Outstanding(weakref.ref(buffer), slot, scratch_bytes, site, layout.count))
            self._scratch_bytes += scratch_bytes
            while scratch_bytes and self._scratch_bytes - scratch_bytes > BACKLOG_BYTES:
                self._finish_oldest()
        return buffer

    def _new_buffer(self, layout: Layout, largest: int, site: Hashable) -> tuple[LateBuffer, int]:
        """Also returns the bytes that count towards the backlog."""
        stream, rates = self.device.stream(), self._rates.get(site)
        forecast = min(round(max(rates) * layout.count), largest) if rates else largest
        limit = max(int(forecast * MARGIN) // 4, layout.chunks + 1)
        room = 4 * limit + _SPARE_BYTES
        overflow = self._overflows.take(largest, stream) if room < largest else None
        data = torch.empty(room if overflow else largest, dtype=torch.uint8, device=self._place)
        buffer = LateBuffer(data, stream, self, forecast if rates else None)
        if overflow:
            buffer.overflow, buffer.limit = overflow, limit
        return buffer, 0 if overflow or (rates and room >= largest) else largest

    def collect(self) -> None:
        """Take the sizes of whatever has finished, and give back what room it doesn't need, without waiting."""
        if self._outstanding and not torch.cuda.is_current_stream_capturing():
            with self.lock:
                while self._outstanding and self._events[self._outstanding[0].slot].query():
                    self._finish_oldest()

    def settle(self, buffer: LateBuffer) -> None:
        with self.lock:
            while not buffer.reported:
                self._finish_oldest()
            if buffer.size is not None and buffer.data.numel() != buffer.size:
                self._move(buffer, buffer.size, buffer.size)

    def _finish_oldest(self) -> None:
        reference, slot, scratch_bytes, site, elements = self._outstanding[0]
        self._events[slot].synchronize()
        size = self._report_values.item(2 * slot)
        if (buffer := reference()) is not None:
            if size - SLACK >= 4 * buffer.limit:
                self._move(buffer, self._report_values.item(2 * slot + 1), size)
            elif scratch_bytes or buffer.data.numel() > size * _MOST_WASTE + _SPARE_BYTES:
                self._move(buffer, size, size)
            buffer.size, buffer.reported, buffer.overflow, buffer.limit = size, True, None, NO_LIMIT
        if site is not None:
            if len(self._rates) >= _MOST_SITES:
                self._rates.clear()
            self._rates[site] = (size / elements, self._rates.get(site, (0.0,))[0])
        self._scratch_bytes -= scratch_bytes
        self._outstanding.popleft()  # last, so that running out of memory above loses nothing

    def _move(self, buffer: LateBuffer, in_room: int, size: int) -> None:
        """To an allocation of its own size, in the order of its stream, in which the allocator reuses the room."""
        with contextlib.nullcontext() if self.device.stream() is buffer.stream else torch.cuda.stream(buffer.stream):
            data = buffer.data.new_empty(size)
            data[:in_room].copy_(buffer.data[:in_room])
            if buffer.overflow is not None and in_room < size:
                self.device.copy(data.data_ptr() + in_room, buffer.overflow.address + in_room, size - in_room)
        buffer.data = data


def _pinned_words(count: int) -> Tensor:
    """Host memory that a kernel can write at the same address, thanks to unified addressing."""
    return torch.zeros(count, dtype=torch.int64, device="cpu", pin_memory=True)
