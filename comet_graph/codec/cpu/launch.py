"""Turns tensors into jobs for the kernels."""

import array
import ctypes
import math
import struct

import torch
from torch import Tensor

from comet_graph.codec.cpu import chunks, decoder, elementwise, encoder
from comet_graph.codec.cpu.elementwise import MaskJob, OffsetJob, StatisticsJob
from comet_graph.codec.cpu.kernels import compiled
from comet_graph.codec.cpu.rounding import GridFields
from comet_graph.codec.cpu.threads import new_counters, run, thread_count
from comet_graph.codec.cpu.tiles import Geometry
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import SLACK, Buffer, Packed, largest_size
from comet_graph.codec.seeds import dither_keys
from comet_graph.codec.window import WindowTables

_LEAST_PIECE = 2**16  # bytes


class _Tables:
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


def _geometry(layout: Layout, start: int, stop: int, per_channel: bool) -> Geometry:
    channels, inner = (layout.channels, layout.inner) if per_channel else (1, layout.count)
    return Geometry(layout.count, layout.columns, channels, inner, start, stop, *layout.chunk_range(start, stop))


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str) -> Buffer:
    """Fills pieces of scratch with about 4 bits per value each, usually one, then joins them at their exact size."""
    kernel = compiled(encoder.encode, x.dtype, grid.symbols)
    write_chunk = compiled(chunks.write_chunk, coder, layout.columns == 1)
    tables, threads = _Tables(), thread_count(layout.count)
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
        run(kernel, job + fields, threads, counters)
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
    tables, count = _Tables(), out.numel()
    grid = tables.grid_fields(packed.grid)
    scales = tables.of(1.0 if scale is None else scale)
    offsets: tuple[int, int] = (grid.origin, grid.origin_entries) if offset is None else tables.of(offset)
    per_channel = max(grid.step_entries, grid.origin_entries, scales[1], offsets[1]) > 1
    read_chunk = compiled(chunks.read_chunk, packed.coder, packed.layout.columns == 1)
    fields = decoder.DecodeFields(
        packed.buffer.data.data_ptr(), read_chunk.address, out.data_ptr(), *scales, *offsets, scale is not None, rectify
    )
    job = (*_geometry(packed.layout, start, start + count, per_channel), *grid, *fields)
    run(compiled(decoder.decode, packed.dtype, packed.grid.symbols), job, thread_count(count))


def statistics(x: Tensor) -> Tensor:
    count = x.numel()
    results = array.array("d", bytes(32 * -(-count // elementwise.PART)))
    job = StatisticsJob(count, x.data_ptr(), results.buffer_info()[0])
    run(compiled(elementwise.statistics, x.dtype), job, thread_count(count))
    squares, finite, non_zero = (sum(results[field::4]) for field in range(3))
    finite = max(finite, 1)
    return x.new_tensor([math.sqrt(squares / finite), non_zero / finite, max(results[3::4])], dtype=torch.float32)


def pack_mask(x: Tensor, words: Tensor) -> None:
    job = MaskJob(x.numel(), words.data_ptr(), 0, source=x.data_ptr())
    run(compiled(elementwise.pack_mask, x.dtype), job, thread_count(job.length))


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    job = MaskJob(out.numel(), words.data_ptr(), start, output=out.data_ptr())
    run(compiled(elementwise.unpack_mask), job, thread_count(job.length))


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, out: Tensor) -> None:
    (scale_bits,) = struct.unpack("q", struct.pack("d", scale))
    job = MaskJob(out.numel(), words.data_ptr(), start, grad.data_ptr(), out.data_ptr(), scale_bits)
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
