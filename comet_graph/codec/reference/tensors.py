"""Whole tensors, a slab of chunks at a time so that temporaries stay bounded."""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import BLOCK, Layout, in_memory_order
from comet_graph.codec.packed import SLACK, Buffer, Packed
from comet_graph.codec.reference.chunks import read_chunks, write_chunks
from comet_graph.codec.reference.coders import to_blocks, to_symbols
from comet_graph.codec.reference.fields import INTEGER_TYPES, Reader
from comet_graph.codec.reference.integers import counting
from comet_graph.codec.reference.rounding import Rounding, per_slot

_SLAB_CHUNKS = 256


def encode(x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer:
    flat = in_memory_order(x)
    bodies, sizes = [], []
    for blocks, elements, channels in _slabs(layout, 0, layout.chunks, x.device):
        real = elements < layout.count
        values = flat[elements * real]
        rounding = Rounding.of(grid, x.dtype, blocks, channels)
        symbols = rounding.quantise(values) * real
        exceptions = rounding.exceptions(values, symbols) & real
        bits = values.view(INTEGER_TYPES[x.element_size()])
        writer = write_chunks(to_blocks(symbols, coder), coder, bits.flatten(1), exceptions.flatten(1), real.flatten(1))
        bodies.append(writer.joined())
        sizes.append(writer.sizes())
    words = torch.cat(sizes) // 4
    directory = (layout.chunks + words.cumsum(0) - words).to(torch.int32)
    return Buffer(torch.cat([directory.view(torch.uint8), *bodies, bodies[0].new_zeros(SLACK)]))


def decode(
    packed: Packed, start: int, out: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool, silu: bool
) -> None:
    layout, data, size = packed.layout, packed.buffer.settle(), out.element_size()
    stop = start + out.numel()
    directory = data[: 4 * layout.chunks].view(torch.int32).long() & (2**32 - 1)
    for blocks, elements, channels in _slabs(layout, *layout.chunk_range(start, stop), out.device):
        reader = Reader(data, 4 * directory[blocks[:, 0] // BLOCK])
        coded, bits, exceptions = read_chunks(reader, packed.coder, size, (elements < layout.count).flatten(1))
        stored = bits.to(INTEGER_TYPES[size]).view(out.dtype).view_as(elements)

        rounding = Rounding.of(packed.grid, out.dtype, blocks, channels)
        scales, offsets = (None if t is None else per_slot(t, channels, out.dtype) for t in (scale, offset))
        values = torch.where(
            exceptions.view_as(elements),
            rounding.restore_exceptions(stored, scales, offsets, rectify),
            rounding.restore(to_symbols(coded, packed.coder), scales, offsets, rectify),
        )
        wanted = (elements >= start) & (elements < stop)
        in_memory_order(out)[elements[wanted] - start] = values[wanted]
    if silu:
        torch.nn.functional.silu(out, inplace=True)


def statistics(x: Tensor) -> Tensor:
    finite = x.isfinite()
    sizes = x.where(finite, 0).abs().to(torch.promote_types(x.dtype, torch.float32))
    count, largest = finite.sum().clamp(min=1), sizes.max()
    unit = largest.where(largest > 0, 1)  # dividing by this keeps the squares from overflowing
    rms = ((sizes / unit).square().sum() / count).sqrt() * unit
    return torch.stack([rms, sizes.count_nonzero() / count, largest]).float()


def _slabs(layout: Layout, first: int, last: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Block numbers [chunks, 32], and the element and channel of each slot [chunks, 32, 32]."""
    for chunk in range(first, last, _SLAB_CHUNKS):
        blocks = torch.arange(BLOCK * chunk, BLOCK * min(chunk + _SLAB_CHUNKS, last), device=device).view(-1, BLOCK)
        bands, columns = blocks[..., None] // layout.columns, blocks[..., None] % layout.columns
        elements = (bands * BLOCK + counting(BLOCK, blocks)) * layout.columns + columns
        yield blocks, elements, elements // layout.inner % layout.channels
