"""Turns tensors into jobs for the kernels."""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec.cpu import chunks, decoder, elementwise, encoder
from comet_graph.codec.cpu.elementwise import MaskJob, OffsetJob, StatisticsJob
from comet_graph.codec.cpu.kernels import MachineCode, compiled
from comet_graph.codec.cpu.rounding import GridFields
from comet_graph.codec.cpu.threads import new_counters, run, thread_count
from comet_graph.codec.cpu.tiles import Geometry
from comet_graph.codec.grid import LEAST_RMS, Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import SLACK, Buffer, Packed, largest_size
from comet_graph.codec.seeds import dither_keys
from comet_graph.codec.window import WindowTables

_LEAST_PIECE = 2**16  # bytes


class Tables:
    """Addresses and lengths of float32 tables. Plain numbers stay valid for as long as this object lives."""

    def __init__(self) -> None:
        self._numbers: list[array.array] = []

    def of(self, values: Tensor | float) -> tuple[int, int]:
        if isinstance(values, Tensor):
            return values.data_ptr(), values.numel()
        self._numbers.append(array.array("f", (values,)))
        return self._numbers[-1].buffer_info()

    def grid_fields(self, grid: Grid) -> GridFields:
        origin = self.of(0.0 if grid.origin is None else grid.origin)
        dither = (0, 0, 0) if grid.seed is None else (1, *dither_keys(grid.seed))
        return GridFields(*self.of(grid.step), *origin, self.of(grid.below)[0], *dither)


def bits_of(number: float) -> int:
    """A float64 as a job's field."""
    return struct.unpack("q", struct.pack("d", number))[0]


@functools.lru_cache(maxsize=4096)
def _geometry(layout: Layout, start: int, stop: int, per_channel: bool) -> Geometry:
    channels, inner = (layout.channels, layout.inner) if per_channel else (1, layout.count)
    return Geometry(layout.count, layout.columns, channels, inner, start, stop, *layout.chunk_range(start, stop))


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer:
    return run_encoder(compiled(encoder.encode, x.dtype, grid.symbols), x, layout, grid, coder, ())


def run_encoder(
    kernel: MachineCode, x: Tensor, layout: Layout, grid: Grid, coder: str, later_fields: tuple[int, ...]
) -> Buffer:
    """Fills pieces of scratch with about 4 bits per value each, usually one, then joins them at their exact size."""
    write_chunk = compiled(chunks.write_chunk, coder, layout.columns == 1)
    tables, threads = Tables(), thread_count(layout.count)
    job = (*_geometry(layout, 0, layout.count, grid.per_channel), *tables.grid_fields(grid))
    allowance = max(layout.count // 2, _LEAST_PIECE)
    # Every thread may start one more part just short of the allowance.
    room = min(allowance + threads * encoder.largest_part(x.element_size()), largest_size(layout, x.element_size()))

    size = ctypes.c_int64(4 * layout.chunks)
    directory = array.array("B", bytes(size.value))
    pieces: list[tuple[object, int, int]] = [(directory, *directory.buffer_info())]
    counters = new_counters(threads)
    while True:
        scratch, before = x.new_empty(room, dtype=torch.uint8), size.value
        output = (scratch.data_ptr() - before, ctypes.addressof(size), before + allowance)
        fields = encoder.EncodeFields(x.data_ptr(), write_chunk.address, directory.buffer_info()[0], *output)
        run(kernel, job + fields + later_fields, threads, counters)
        pieces.append((scratch, scratch.data_ptr(), size.value - before))
        if size.value - before < allowance:  # a piece that isn't full was the last
            break

    data = x.new_empty(size.value + SLACK, dtype=torch.uint8)
    target = data.data_ptr()
    for _, address, length in pieces:
        ctypes.memmove(target, address, length)
        target += length
    ctypes.memset(target, 0, SLACK)
    return Buffer(data)


def decode(packed: Packed, start: int, out: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool) -> None:
    tables, count = Tables(), out.numel()
    scales, offsets = (None, None) if scale is None or offset is None else (tables.of(scale), tables.of(offset))
    job = decoding_job(packed, tables, start, start + count, out.data_ptr(), scales, offsets, rectify)
    run(compiled(decoder.decode, packed.dtype, packed.grid.symbols), job, thread_count(count))


def decoding_job(
    packed: Packed,
    tables: Tables,
    start: int,
    stop: int,
    output: int,
    scales: tuple[int, int] | None,
    offsets: tuple[int, int] | None,
    rectify: bool,
) -> tuple[int, ...]:
    """A Geometry, GridFields and DecodeFields."""
    grid, rescaled = tables.grid_fields(packed.grid), scales is not None
    scales, offsets = scales or tables.of(1.0), offsets or (grid.origin, grid.origin_entries)
    per_channel = max(grid.step_entries, grid.origin_entries, scales[1], offsets[1]) > 1
    read_chunk = compiled(chunks.read_chunk, packed.coder, packed.layout.columns == 1)
    fields = (packed.buffer.data.data_ptr(), read_chunk.address, output, *scales, *offsets, rescaled, rectify)
    return *_geometry(packed.layout, start, stop, per_channel), *grid, *fields


def statistics(x: Tensor) -> Tensor:
    return x.new_tensor(_statistics(x), dtype=torch.float32)


def rms_step(x: Tensor, factor: float) -> float:
    rms = array.array("f", (max(_statistics(x)[0], LEAST_RMS), factor))
    return array.array("f", (rms[0] * rms[1],))[0]  # rounded as on other devices


def _statistics(x: Tensor) -> tuple[float, float, float]:
    count = x.numel()
    results = array.array("d", bytes(32 * -(-count // elementwise.PART)))
    job = StatisticsJob(count, x.data_ptr(), results.buffer_info()[0])
    run(compiled(elementwise.statistics, x.dtype), job, thread_count(count))
    finite = max(sum(results[1::4]), 1)
    return math.sqrt(sum(results[::4]) / finite), sum(results[2::4]) / finite, max(results[3::4])


def pack_mask(x: Tensor, words: Tensor) -> None:
    job = MaskJob(x.numel(), words.data_ptr(), 0, source=x.data_ptr())
    run(compiled(elementwise.pack_mask, x.dtype), job, thread_count(job.length))


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    job = MaskJob(out.numel(), words.data_ptr(), start, output=out.data_ptr())
    run(compiled(elementwise.unpack_mask), job, thread_count(job.length))


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, out: Tensor) -> None:
    job = MaskJob(out.numel(), words.data_ptr(), start, grad.data_ptr(), out.data_ptr(), bits_of(scale))
    run(compiled(elementwise.apply_mask, out.dtype), job, thread_count(job.length))


def pack_offsets(indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
    job = _offset_job(indices, words, 0, tables, inner, tables.places, len(tables.places) - 1)
    run(compiled(elementwise.pack_offsets), job, thread_count(job.length))


def unpack_offsets(words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None:
    job = _offset_job(out, words, start, tables, inner, tables.distances, tables.input_count - 1)
    run(compiled(elementwise.unpack_offsets), job, thread_count(job.length))


def _offset_job(
    indices: Tensor, words: Tensor, start: int, tables: WindowTables, inner: int, table: Tensor, largest: int
) -> OffsetJob:
    pixels = (inner, tables.corners.data_ptr(), tables.corners.numel())
    return OffsetJob(
        indices.numel(), words.data_ptr(), start, indices.data_ptr(), tables.bits, *pixels, table.data_ptr(), largest
    )
