"""The functions of `backends.Backend`. Each queues kernels and returns; float64 goes to the reference back end."""

import torch
from torch import Tensor

from comet_graph.codec import reference
from comet_graph.codec.cuda import jobs
from comet_graph.codec.cuda.compiler import GROUPS, TALLY_BYTES, VECTORS
from comet_graph.codec.cuda.device import Device, EntryPoint
from comet_graph.codec.cuda.scratch import Collector, LateBuffer
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import CODERS, Buffer, Packed, largest_size
from comet_graph.codec.window import WindowTables

_STRETCH_BYTES = 32 * 16 * VECTORS  # what a warp loads at once
_STATISTICS_WARPS = 2048  # 4 MiB in flight. It is the same on every GPU, so that the sums are too.

_collectors: dict[torch.device, Collector] = {}


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str) -> Buffer:
    if x.dtype == torch.float64:
        return reference.encode(x, layout, grid, coder)
    collector = _collector(x.device)
    rest = (*jobs.shape_fields(layout, grid.per_channel), *jobs.grid_fields(grid), layout.chunks, CODERS.index(coder))

    def launch(scratch: int, progress: int, size: int) -> None:
        collector.device.launch(jobs.ENCODE, x.dtype, layout.chunks, x.data_ptr(), scratch, progress, size, *rest)

    return collector.fill(largest_size(layout, x.element_size()), launch)


def decode(packed: Packed, start: int, out: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool) -> None:
    if out.dtype == torch.float64:
        return reference.decode(packed, start, out, scale, offset, rectify)
    collector, grid, stop = _collector(out.device), packed.grid, start + out.numel()
    collector.collect()
    data = packed.buffer.readable() if isinstance(packed.buffer, LateBuffer) else packed.buffer.data
    if data.data_ptr() % 4:  # bytes that were cut out of a larger tensor
        data = data.clone()
    first_chunk, last_chunk = packed.layout.chunk_range(start, stop)
    per_channel = grid.per_channel or any(table is not None and table.numel() > 1 for table in (scale, offset))
    collector.device.launch(
        jobs.DECODE,
        out.dtype,
        last_chunk - first_chunk,
        *(data.data_ptr(), data.numel() // 4, out.data_ptr(), start, stop),
        *jobs.shape_fields(packed.layout, per_channel),
        *jobs.grid_fields(grid),
        *jobs.table_fields(1.0 if scale is None else scale),
        *jobs.table_fields(grid.origin if offset is None else offset),
        *(first_chunk, last_chunk, CODERS.index(packed.coder), scale is not None, rectify),
    )


def statistics(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return reference.statistics(x)
    device, warps = _device(x.device), min(_stretches(x), _STATISTICS_WARPS)
    tallies, out = x.new_empty(warps * TALLY_BYTES, dtype=torch.uint8), x.new_empty(3, dtype=torch.float32)
    job = (x.data_ptr(), x.numel(), tallies.data_ptr(), warps, out.data_ptr())
    device.launch(jobs.TALLY, x.dtype, warps, *job)
    device.launch(jobs.SUMMARISE, x.dtype, 1, *job)
    return out


def pack_mask(x: Tensor, words: Tensor) -> None:
    if x.dtype == torch.float64:
        return pack_mask(x.as_strided((x.numel(),), (1,)) > 0, words)
    job = (x.data_ptr(), 0, words.data_ptr(), 0, x.numel(), 1.0)
    _device(x.device).launch(jobs.PACK_MASK, x.dtype, _stretches(x), *job)


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    job = (0, out.data_ptr(), words.data_ptr(), start, out.numel(), 1.0)
    _device(out.device).launch(jobs.UNPACK_MASK, out.dtype, _stretches(out), *job)


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, out: Tensor) -> None:
    if out.dtype == torch.float64:
        return reference.apply_mask(words, start, grad, scale, out)
    job = (grad.data_ptr(), out.data_ptr(), words.data_ptr(), start, out.numel(), scale)
    _device(out.device).launch(jobs.APPLY_MASK, out.dtype, _stretches(out), *job)


def pack_offsets(indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
    _launch_offsets(jobs.PACK_OFFSETS, indices, words, tables, inner, 0)


def unpack_offsets(words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None:
    _launch_offsets(jobs.UNPACK_OFFSETS, out, words, tables, inner, start)


def _launch_offsets(
    kernel: EntryPoint, indices: Tensor, words: Tensor, tables: WindowTables, inner: int, start: int
) -> None:
    _device(indices.device).launch(
        kernel,
        indices.dtype,
        -(-indices.numel() // (32 * GROUPS)),
        *(part.data_ptr() for part in (indices, words, tables.corners, tables.distances, tables.places)),
        *(start, indices.numel(), inner, tables.corners.numel()),
        *(tables.places.numel(), tables.input_count, tables.bits),
    )


def _stretches(x: Tensor) -> int:
    return -(-x.nbytes // _STRETCH_BYTES)


def release_scratch() -> None:
    """Give back the scratch of every finished encoding now, instead of during the next call."""
    for collector in list(_collectors.values()):
        collector.collect()


def _device(place: torch.device) -> Device:
    return _collector(place).device


def _collector(place: torch.device) -> Collector:
    return _collectors.get(place) or _collectors.setdefault(place, Collector(Device(place.index), place))
