"""Finds room for an encoding before its size is known, and learns that size later, while the GPU has newer work.

A value that was encoded on earlier steps gets a little more room than it took then, and an overflow for safety. The
host waits for those only if overflows fill their budget. Any other value gets scratch of the worst-case size, and moves
out of it once its size is known.
"""

import collections
import contextlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph.codec.cuda import overflow
from comet_graph.codec.cuda.device import Device, EntryPoint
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


class Storage(NamedTuple):
    """Chunks that start at word `limit` or later are in the overflow."""

    room: Tensor
    overflow: Tensor | None = None
    limit: int = NO_LIMIT


class LateBuffer(Buffer):
    """`data` belongs to `stream`, which wrote it."""

    def __init__(
        self, storage: Storage, stream: torch.cuda.Stream, collector: "Collector", forecast: int | None
    ) -> None:
        self.storage = storage  # replaced whole, so that another thread never sees half of a move
        self.data = storage.room
        self.stream = stream
        self.collector = collector
        self.size = forecast
        self.reported = False  # `size` is then exact, and all the bytes are in `data`

    def expected_size(self) -> int:
        return self.settle().numel() if self.size is None else self.size

    def settle(self) -> Tensor:
        self.collector.settle(self)
        return self.readable().room

    def readable(self) -> Storage:
        """`storage`, safe to read on the current stream. Never waits on the host."""
        collector = self.collector
        if collector.outstanding and not torch.cuda.is_current_stream_capturing() and collector.oldest_event.query():
            collector.collect()
        storage, device = self.storage, collector.device
        current = device.streams[device.handle()]
        if current is not self.stream:  # the caller can't guard a tensor that it doesn't see and that may have moved
            current.wait_stream(self.stream)
            storage.room.record_stream(current)
            if storage.overflow is not None:
                overflow.guard(storage.overflow, storage.room.device)
        return storage

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.settle(),)


class _Outstanding(NamedTuple):
    buffer: weakref.ref[LateBuffer]  # weak, so that dropping a packed tensor frees its room at once
    slot: int
    scratch_bytes: int  # 0 if the room follows a forecast
    site: Hashable
    elements: int
    overflow: Tensor | None  # which the kernel may write even if the buffer is dropped
    limit: int
    stream: torch.cuda.Stream


class Collector:
    """One GPU's outstanding sizes, oldest first. Each has a slot: two words of pinned memory and an event."""

    def __init__(self, device: Device, place: torch.device) -> None:
        self.device = device
        self.arena = overflow.Arena()
        self.outstanding: collections.deque[_Outstanding] = collections.deque()
        self._lock = threading.Lock()  # backward decodes in autograd's threads
        self._place = place
        self._cursors: dict[torch.cuda.Stream, Tensor] = {}
        self._reports = _pinned_words(2 * SLOTS)
        self._report_values = self._reports.numpy()
        self._events = [torch.cuda.Event() for _ in range(SLOTS)]
        self.oldest_event = self._events[0]  # of those outstanding. Until it has passed, there is nothing to collect.
        self._next_slot = 0
        self._scratch_bytes = 0
        self._rates: dict[Hashable, tuple[float, float]] = {}  # bytes per element at each site, the last two times

    def cursor(self, stream: torch.cuda.Stream) -> Tensor:
        """A word for the current stream, which every kernel finds at 0 and leaves at 0."""
        if stream not in self._cursors:
            self._cursors.setdefault(stream, torch.zeros(1, dtype=torch.int64, device=self._place))
        return self._cursors[stream]

    def fill(self, kernel: EntryPoint, x: Tensor, layout: Layout, site: Hashable, fields: tuple[float, ...]) -> Buffer:
        """Launches an encoder, whose job has `fields` after the address of its report."""
        if torch.cuda.is_current_stream_capturing():
            raise CometError(
                "Compression can't be captured in a CUDA graph, because its sizes depend on the data. "
                "Run this step without capture."
            )
        stream = self.device.streams[self.device.handle()]
        largest, outstanding = largest_size(layout, x.element_size()), self.outstanding
        cursor = self._cursors[stream] if stream in self._cursors else self.cursor(stream)
        with self._lock:
            while outstanding and self._events[outstanding[0].slot].query():
                self._finish_oldest()  # first, so that the allocators can hand the same memory out again
            if len(outstanding) == SLOTS:
                self._finish_older_half()

            rates = self._rates.get(site)
            forecast = min(round(max(rates) * layout.count), largest) if rates else largest
            limit = max(int(forecast * MARGIN) // 4, layout.chunks + 1)
            room, block = 4 * limit + _SPARE_BYTES, None
            if room < largest and (block := self.arena.take(largest - 4 * limit)) is None:
                block = self._wait_for_overflow(largest - 4 * limit)
            scratch_bytes = 0 if block is not None or (rates and room >= largest) else largest
            if block is None:
                room, limit = largest, NO_LIMIT
            data = torch.empty(room, dtype=torch.uint8, device=self._place)
            buffer = LateBuffer(Storage(data, block, limit), stream, self, forecast if rates else None)

            slot = self._next_slot
            places = (x.data_ptr(), data.data_ptr(), 0 if block is None else block.data_ptr(), limit, cursor.data_ptr())
            self.device.launch(kernel, x.dtype, layout.chunks, *places, self._reports.data_ptr() + 16 * slot, *fields)
            self._events[slot].record(stream)
            self._next_slot = (slot + 1) % SLOTS
            outstanding.append(
                _Outstanding(weakref.ref(buffer), slot, scratch_bytes, site, layout.count, block, limit, stream)
            )
            self._scratch_bytes += scratch_bytes
            while scratch_bytes and self._scratch_bytes - scratch_bytes > BACKLOG_BYTES:
                self._finish_oldest()
        return buffer

    def collect(self) -> None:
        """Take the sizes of whatever has finished, and give back what room it doesn't need, without waiting."""
        if self.outstanding and not torch.cuda.is_current_stream_capturing():
            with self._lock:
                while self.outstanding and self._events[self.outstanding[0].slot].query():
                    self._finish_oldest()

    def release(self) -> None:
        self.collect()
        with self._lock:
            self.arena.release()

    def settle(self, buffer: LateBuffer) -> None:
        with self._lock:
            while not buffer.reported:
                self._finish_oldest()
            if buffer.size is not None and buffer.data.numel() != buffer.size:
                self._move(buffer, buffer.size, buffer.size)

    def _wait_for_overflow(self, size: int) -> Tensor | None:
        """None if no wait can make room for it."""
        block = None
        while block is None and self.outstanding and size <= self.arena.largest_block:
            self._finish_older_half()
            block = self.arena.take(size)
        return block

    def _finish_older_half(self) -> None:
        """One wait, after which the GPU still has the newer half to work on."""
        count = (len(self.outstanding) + 1) // 2
        self._events[self.outstanding[count - 1].slot].synchronize()
        for _ in range(count):
            self._finish_oldest()

    def _finish_oldest(self) -> None:
        reference, slot, scratch_bytes, site, elements, block, limit, stream = self.outstanding[0]
        self._events[slot].synchronize()
        size, buffer = self._report_values.item(2 * slot), reference()
        overflowed = size - SLACK >= 4 * limit
        if overflowed and block is not None:
            with torch.cuda.stream(stream):
                overflow.guard(block, self._place)  # decoders may be queued
        if buffer is not None:
            if overflowed:
                self._move(buffer, self._report_values.item(2 * slot + 1), size)
            elif scratch_bytes or buffer.data.numel() > size * _MOST_WASTE + _SPARE_BYTES:
                self._move(buffer, size, size)
            buffer.storage, buffer.size, buffer.reported = Storage(buffer.data), size, True
        if site is not None:
            if len(self._rates) >= _MOST_SITES:
                self._rates.clear()
            self._rates[site] = (size / elements, self._rates.get(site, (0.0,))[0])
        self._scratch_bytes -= scratch_bytes
        self.oldest_event = self._events[(slot + 1) % SLOTS]
        self.outstanding.popleft()  # last, so that running out of memory above loses nothing

    def _move(self, buffer: LateBuffer, in_room: int, size: int) -> None:
        """To an allocation of its own size, in the order of its stream, in which the allocator reuses the room."""
        room, block, limit = buffer.storage
        is_current = self.device.streams[self.device.handle()] is buffer.stream
        with contextlib.nullcontext() if is_current else torch.cuda.stream(buffer.stream):
            data = room.new_empty(size)
            data[:in_room].copy_(room[:in_room])
            if block is not None and in_room < size:
                data[in_room:].copy_(block[in_room - 4 * limit : size - 4 * limit], non_blocking=True)
        buffer.data, buffer.storage = data, Storage(data)


def _pinned_words(count: int) -> Tensor:
    return overflow.pinned_bytes(8 * count).view(torch.int64)
