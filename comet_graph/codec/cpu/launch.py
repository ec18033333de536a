"""Turns tensors into jobs for the kernels."""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from comet_graph.codec.cpu import chunks, decoder, elementwise, encoder
from comet_graph.codec.cpu.elementwise import MaskJob, OffsetJob, StatisticsJob
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import SLACK, Buffer, Packed, largest_size
from comet_graph.codec.seeds import dither_keys
from comet_graph.codec.window import WindowTables
from comet_graph.native.kernels import PART, MachineCode, compiled
from comet_graph.native.threads import new_counters, run, thread_count

_LEAST_PIECE = 2**16  # bytes
_ORIGIN = slice(10, 12)  # in what `_tensor_job` returns


@functools.lru_cache(maxsize=16384)
def bits_of(number: float) -> int:
    """A float64 as a job's field."""
    return struct.unpack("q", struct.pack("d", number))[0]


def _tensor_job(layout: Layout, grid: Grid, start: int, stop: int, has_tables: bool) -> tuple[int, ...]:
    """A Geometry and GridFields. `has_tables` says that something other than the grid varies by channel."""
    step = (grid.step.data_ptr(), grid.step.numel()) if isinstance(grid.step, Tensor) else (bits_of(grid.step), 0)
    origin = (0, 0) if grid.origin is None else (grid.origin.data_ptr(), grid.origin.numel())
    channels = (layout.channels, layout.inner) if has_tables or step[1] > 1 or origin[1] > 1 else (1, layout.count)
    dither = (0, 0, 0) if grid.seed is None else (1, *dither_keys(grid.seed))
    held = (0, layout.chunks) if stop - start == layout.count else layout.chunk_range(start, stop)
    geometry = (layout.count, layout.columns, *channels, start, stop, *held)
    return *geometry, *step, *origin, bits_of(grid.below), *dither


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer:
    return run_encoder(compiled(encoder.encode, x.dtype, grid.symbols), x, layout, grid, coder, ())


def run_encoder(
    kernel: MachineCode, x: Tensor, layout: Layout, grid: Grid, coder: str, later_fields: tuple[int, ...]
) -> Buffer:
    """Fills pieces of scratch with about 4 bits per value each, usually one, then joins them at their exact size."""
    write_chunk = compiled(chunks.write_chunk, coder, layout.columns == 1)
    threads, item_size = thread_count(layout.count), x.element_size()
    job = (*_tensor_job(layout, grid, 0, layout.count, False), x.data_ptr(), write_chunk.address)
    allowance = max(layout.count // 2, _LEAST_PIECE)
    # Every thread may start one more part just short of the allowance.
    room = min(allowance + threads * encoder.largest_part(item_size), largest_size(layout, item_size))

    size, counters = array.array("q", (4 * layout.chunks,)), new_counters(threads)
    pieces: list[tuple[Tensor, int]] = []
    before = 0  # the first piece starts with the directory
    while True:
        limit = size[0] + allowance
        scratch = x.new_empty(size[0] - before + room, dtype=torch.uint8)
        directory = (pieces[0][0] if pieces else scratch).data_ptr()
        fields = (directory, scratch.data_ptr() - before, size.buffer_info()[0], limit)  # the rest of `EncodeFields`
        run(kernel, job + fields + later_fields, layout.count, counters)
        pieces.append((scratch, size[0] - before))
        before = size[0]
        if before < limit:  # a piece that isn't full was the last
            break

    data = x.new_empty(before + SLACK, dtype=torch.uint8)
    target = data.data_ptr()
    for scratch, length in pieces:
        ctypes.memmove(target, scratch.data_ptr(), length)
        target += length
    ctypes.memset(target, 0, SLACK)
    return Buffer(data)


def decode(
    packed: Packed, start: int, out: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool, silu: bool
) -> None:
    affine = None
    if scale is not None and offset is not None:
        affine = (scale.data_ptr(), scale.numel(), offset.data_ptr(), offset.numel())
    run_decoder(decoder.decode, packed, start, start + out.numel(), out.data_ptr(), affine, rectify, (), silu)


def run_decoder(
    write: Callable[..., None],
    packed: Packed,
    start: int,
    stop: int,
    output: int,
    affine: tuple[int, ...] | None,
    rectify: bool,
    later_fields: tuple[int, ...],
    *variant: bool,
) -> None:
    """Its job starts with a Geometry, GridFields and DecodeFields. `affine` is two tables, scale and offset."""
    read_chunk = compiled(chunks.read_chunk, packed.coder, packed.layout.columns == 1)
    job = _tensor_job(packed.layout, packed.grid, start, stop, affine is not None and max(affine[1::2]) > 1)
    tables = affine or (bits_of(1.0), 0, *job[_ORIGIN])
    job += (packed.buffer.data.data_ptr(), read_chunk.address, output, *tables, affine is not None, rectify)
    run(compiled(write, packed.dtype, packed.grid.symbols, *variant), job + later_fields, stop - start)


def statistics(x: Tensor) -> Tensor:
    count = x.numel()
    results = array.array("d", bytes(32 * -(-count // PART)))
    job = StatisticsJob(count, x.data_ptr(), results.buffer_info()[0])
    run(compiled(elementwise.statistics, x.dtype), job, count)
    finite = max(sum(results[1::4]), 1)
    found = (math.sqrt(sum(results[::4]) / finite), sum(results[2::4]) / finite, max(results[3::4]))
    return x.new_tensor(found, dtype=torch.float32)


def pack_mask(x: Tensor, words: Tensor) -> None:
    job = MaskJob(x.numel(), words.data_ptr(), 0, source=x.data_ptr())
    run(compiled(elementwise.pack_mask, x.dtype), job, job.length)


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    job = MaskJob(out.numel(), words.data_ptr(), start, output=out.data_ptr())
    run(compiled(elementwise.unpack_mask), job, job.length)


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, leak: float, out: Tensor) -> None:
    job = MaskJob(out.numel(), words.data_ptr(), start, grad.data_ptr(), out.data_ptr(), bits_of(scale), bits_of(leak))
    run(compiled(elementwise.apply_mask, out.dtype), job, job.length)


def pack_offsets(indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
    job = _offset_job(indices, words, 0, tables, inner, tables.places, len(tables.places) - 1)
    run(compiled(elementwise.pack_offsets), job, job.length)


def unpack_offsets(words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None:
    job = _offset_job(out, words, start, tables, inner, tables.distances, tables.input_count - 1)
    run(compiled(elementwise.unpack_offsets), job, job.length)


def _offset_job(
    indices: Tensor, words: Tensor, start: int, tables: WindowTables, inner: int, table: Tensor, largest: int
) -> OffsetJob:
    pixels = (inner, tables.corners.data_ptr(), tables.corners.numel())
    return OffsetJob(
        indices.numel(), words.data_ptr(), start, indices.data_ptr(), tables.bits, *pixels, table.data_ptr(), largest
    )
