"""The functions of `backends.Backend`. Each queues kernels and returns; float64 goes to the reference back end."""

from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec import reference
from comet_graph.codec.chain import AXES, MOST_LINKS, MOST_TENSORS, Chain
from comet_graph.codec.cuda import jobs
from comet_graph.codec.cuda.compiler import CHAIN_ITEMS, GROUPS, TALLY_BYTES, VECTORS
from comet_graph.codec.cuda.device import Device, EntryPoint
from comet_graph.codec.cuda.scratch import Collector, LateBuffer, Storage
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import CODERS, Buffer, Packed
from comet_graph.codec.window import WindowTables

_STRETCH_BYTES = 32 * 16 * VECTORS  # what a warp loads at once
_NO_NUMBERS = (0.0,) * MOST_LINKS
_STATISTICS_WARPS = 2048  # 4 MiB in flight. It is the same on every GPU, so that the sums are too.


class _Collectors(dict[torch.device, Collector]):
    def __missing__(self, place: torch.device) -> Collector:
        return self.setdefault(place, Collector(Device(place.index), place))


collectors = _Collectors()


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer:
    if x.dtype == torch.float64:
        return reference.encode(x, layout, grid, coder, site)
    fields = (*jobs.code_fields(layout, grid), layout.chunks, CODERS.index(coder))
    return collectors[x.device].fill(jobs.ENCODE, x, layout, site, fields)


def decode(
    packed: Packed, start: int, out: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool, silu: bool
) -> None:
    if out.dtype == torch.float64:
        return reference.decode(packed, start, out, scale, offset, rectify, silu)
    affine = None
    if scale is not None and offset is not None:
        affine = (scale.data_ptr(), scale.numel() > 1, 0.0, offset.data_ptr(), offset.numel() > 1, 0.0)
    launch_decoder(jobs.DECODE, packed, start, out, affine, rectify, (silu,))


def launch_decoder(
    kernel: EntryPoint,
    packed: Packed,
    start: int,
    out: Tensor | None,
    affine: jobs.Fields | None,
    rectify: bool,
    later_fields: jobs.Fields,
    warps: int | None = None,
) -> None:
    """`affine` is the fields of two tables, scale and offset. With no `out`, the range is the whole tensor."""
    buffer, layout = packed.buffer, packed.layout
    collector = collectors[buffer.data.device]
    data, overflow, limit = buffer.readable() if isinstance(buffer, LateBuffer) else Storage(buffer.data)
    if data.data_ptr() % 4:  # bytes that were cut out of a larger tensor
        data = data.clone()
    stop = layout.count if out is None else start + out.numel()
    first_chunk, last_chunk = (0, layout.chunks) if stop - start == layout.count else layout.chunk_range(start, stop)
    fields = jobs.code_fields(layout, packed.grid, affine is not None and any(affine[1::3]))
    collector.device.launch(
        kernel,
        packed.dtype,
        warps or last_chunk - first_chunk,
        *(data.data_ptr(), 0 if overflow is None else overflow.data_ptr(), limit, data.numel() // 4),
        *(0 if out is None else out.data_ptr(), start, stop),
        *fields,
        *(affine or (0, 0, 1.0, *fields[jobs.ORIGIN])),
        *(first_chunk, last_chunk, CODERS.index(packed.coder), affine is not None, rectify),
        *later_fields,
    )


def typical_step(x: Tensor, factor: float, scales: Tensor | None, most: Tensor | float, most_by_size: float) -> Tensor:
    if x.dtype == torch.float64:
        return reference.typical_step(x, factor, scales, most, most_by_size)
    address, channels = (0, 1) if scales is None else (scales.data_ptr(), scales.numel())
    most_at, most = (most.data_ptr(), 0.0) if isinstance(most, Tensor) else (0, most)
    out = x.new_empty(channels, dtype=torch.float32)
    job = (x.data_ptr(), x.numel(), address, channels, x.stride(1) if channels > 1 else 1, most_at, out.data_ptr())
    collectors[x.device].device.launch(jobs.TYPICAL_STEP, x.dtype, 1, *job, factor, most, most_by_size)
    return out


def statistics(x: Tensor) -> Tensor:
    if x.dtype == torch.float64:
        return reference.statistics(x)
    collector, warps = collectors[x.device], min(-(-x.nbytes // _STRETCH_BYTES), _STATISTICS_WARPS)
    tallies, out = x.new_empty(warps * TALLY_BYTES, dtype=torch.uint8), x.new_empty(3, dtype=torch.float32)
    cursor = collector.cursor(collector.device.streams[collector.device.handle()])
    job = (x.data_ptr(), x.numel(), tallies.data_ptr(), warps, cursor.data_ptr(), out.data_ptr())
    collector.device.launch(jobs.STATISTICS, x.dtype, warps, *job)
    return out


def pack_mask(x: Tensor, words: Tensor) -> None:
    if x.dtype == torch.float64:
        return pack_mask(x.as_strided((x.numel(),), (1,)) > 0, words)
    job = (x.data_ptr(), 0, words.data_ptr(), 0, x.numel(), 1.0, 0.0)
    collectors[x.device].device.launch(jobs.PACK_MASK, x.dtype, -(-x.nbytes // _STRETCH_BYTES), *job)


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    job = (0, out.data_ptr(), words.data_ptr(), start, out.numel(), 1.0, 0.0)
    collectors[out.device].device.launch(jobs.UNPACK_MASK, out.dtype, -(-out.nbytes // _STRETCH_BYTES), *job)


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, leak: float, out: Tensor) -> None:
    if out.dtype == torch.float64:
        return reference.apply_mask(words, start, grad, scale, leak, out)
    job = (grad.data_ptr(), out.data_ptr(), words.data_ptr(), start, out.numel(), scale, leak)
    collectors[out.device].device.launch(jobs.APPLY_MASK, out.dtype, -(-out.nbytes // _STRETCH_BYTES), *job)


def run_chain(chain: Chain, *tensors: Tensor) -> None:
    (program, walk, numbers), unused = chain, (0,) * (MOST_TENSORS - len(tensors))
    threads = walk[0] * walk[1] * walk[2] * -(-walk[3] // CHAIN_ITEMS)
    job = (*walk, *unused * (AXES - 1), *map(Tensor.data_ptr, tensors), *unused, *(numbers + _NO_NUMBERS)[:MOST_LINKS])
    collectors[tensors[-1].device].device.launch(jobs.RUN_CHAIN, program, -(-threads // 32), *job)


def pack_offsets(indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
    _launch_offsets(jobs.PACK_OFFSETS, indices, words, tables, inner, 0)


def unpack_offsets(words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None:
    _launch_offsets(jobs.UNPACK_OFFSETS, out, words, tables, inner, start)


def _launch_offsets(
    kernel: EntryPoint, indices: Tensor, words: Tensor, tables: WindowTables, inner: int, start: int
) -> None:
    collectors[indices.device].device.launch(
        kernel,
        indices.dtype,
        -(-indices.numel() // (32 * GROUPS)),
        *map(Tensor.data_ptr, (indices, words, tables.corners, tables.distances, tables.places)),
        *(start, indices.numel(), inner, tables.corners.numel()),
        *(tables.places.numel(), tables.input_count, tables.bits),
    )


def release_scratch() -> None:
    """Give back the scratch of every finished encoding now, instead of during the next call."""
    for collector in list(collectors.values()):
        collector.release()
