"""The bytes of a chunk: its header, block headers, bit planes, exceptions and unary stream."""

import torch
from torch import Tensor

from comet_graph.codec import packed as fmt
from comet_graph.codec.layout import CHUNK
from comet_graph.codec.reference.coders import Blocks, read_modes
from comet_graph.codec.reference.fields import Reader, Writer
from comet_graph.codec.reference.integers import (
    bit_length,
    counting,
    from_planes,
    join_bits,
    split_bits,
    to_planes,
    unzigzag,
    zigzag,
)

_LONGEST_STREAM = 32 * 96 // 8  # bytes


def write_chunks(blocks: Blocks, coder: str, bits: Tensor, exceptions: Tensor, real: Tensor) -> Writer:
    """`bits` holds the values' bit patterns; `real` is False for padding. These three are [chunks, 1024]."""
    size, count = bits.element_size(), exceptions.sum(1)
    widths, _, unary = read_modes(blocks.modes, coder)
    coded = Writer()
    _write_headers(coded, blocks, count)
    present = _first(widths)
    coded.put(to_planes(blocks.residuals, present.shape[-1]), 4, present)
    coded.put(bits, size, exceptions)
    coded.put(counting(CHUNK, bits).expand_as(bits), 2, exceptions)
    if coder == "entropy":
        _write_unary(coded, blocks.residuals >> widths[..., None], unary)
    coded.pad_to_words()

    raw = Writer()
    raw.put(torch.full_like(count, fmt.RAW), 4)
    raw.put(bits, size, real)
    raw.pad_to_words()
    coded.replace((count >= fmt.RAW) | (coded.sizes() > raw.sizes()), raw)
    return coded


def read_chunks(reader: Reader, coder: str, size: int, real: Tensor) -> tuple[Blocks, Tensor, Tensor]:
    """The blocks, the bit patterns of the values that are stored as they are, and where those belong."""
    count, modes, anchors = _read_headers(reader, torch.ones_like(real[:, 0]))
    widths, _, unary = read_modes(modes, coder)
    residuals = from_planes(reader.get(4, _first(widths)))

    raw = (count == fmt.RAW)[:, None]
    listed = (counting(CHUNK, count) < count[:, None]) & ~raw
    bits = reader.get(size, torch.where(raw, real, listed))
    exceptions = raw & real
    chunk, slot = listed.nonzero()[:, 0], reader.get(2, listed)[listed]
    bits[chunk, slot] = bits[listed]
    exceptions[chunk, slot] = True

    if coder == "entropy":
        residuals |= _read_unary(reader, unary) << widths[..., None]
    return Blocks(modes, anchors, residuals), bits, exceptions


def _first(counts: Tensor) -> Tensor:
    """A mask of the first `counts` entries along a new last dimension."""
    return counting(int(counts.max()), counts) < counts[..., None]


def _write_headers(writer: Writer, blocks: Blocks, exception_count: Tensor) -> None:
    mode_base = blocks.modes.amin(1)
    modes = blocks.modes - mode_base[:, None]
    mode_planes = bit_length(modes.amax(1))

    near = (blocks.anchors >= -128) & (blocks.anchors <= 127)
    centre = (blocks.anchors.where(near, 127).amin(1) + blocks.anchors.where(near, -128).amax(1) + 1) >> 1
    anchors = zigzag(blocks.anchors - centre[:, None])
    # An anchor that needs more planes than the chunk has is "far", and takes a word. Find the cheapest split.
    choices = counting(32, anchors)
    far_counts = (bit_length(anchors)[..., None] > choices).sum(1)
    words = choices + far_counts + (far_counts > 0)
    anchor_planes = (32 * words - choices).argmin(1)  # of equals, the one with most planes
    far = anchors >> anchor_planes[:, None] != 0

    header = exception_count | (centre & 255) << fmt.CENTRE_AT | far.any(1).long() << fmt.FAR_AT
    header |= mode_base << fmt.MODE_BASE_AT | mode_planes << fmt.MODE_PLANES_AT | anchor_planes << fmt.ANCHOR_PLANES_AT
    writer.put(header, 4)
    writer.put(join_bits(far), 4, far.any(1))
    writer.put(to_planes(modes, int(mode_planes.max())), 4, _first(mode_planes))
    writer.put(to_planes(anchors, int(anchor_planes.max())), 4, _first(anchor_planes))
    writer.put(anchors, 4, far)


def _read_headers(reader: Reader, everywhere: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    header = reader.get(4, everywhere)
    far = split_bits(reader.get(4, header >> fmt.FAR_AT == 1), 32) == 1
    modes = from_planes(reader.get(4, _first(header >> fmt.MODE_PLANES_AT & 7)))
    anchors = from_planes(reader.get(4, _first(header >> fmt.ANCHOR_PLANES_AT & 31)))
    anchors = torch.where(far, reader.get(4, far), anchors)
    mode_base = header >> fmt.MODE_BASE_AT & 127
    centre = ((header >> fmt.CENTRE_AT & 255) ^ 128) - 128
    return header & 255, modes + mode_base[:, None], unzigzag(anchors) + centre[:, None]


def _write_unary(writer: Writer, highs: Tensor, unary: Tensor) -> None:
    """Each number h as h ones and a zero, so that sparse symbols give zero bytes, which can be left out."""
    ends = ((highs + 1) * unary[..., None]).flatten(1).cumsum(1)
    bits = counting(8 * _LONGEST_STREAM + 1, ends) <= ends[:, -1:]
    stream = join_bits(bits.scatter_(1, ends, False)[:, 1:].unflatten(1, (-1, 8)))
    length = (ends[:, -1] + 7) >> 3
    map_length = (length + 7) >> 3
    sparse = map_length + (stream != 0).sum(1) < length

    writer.put(length | sparse * fmt.SPARSE_TAIL, 2, length > 0)
    byte_map = join_bits((stream != 0).unflatten(1, (-1, 8)))
    writer.put(byte_map, 1, counting(byte_map.shape[1], ends) < (map_length * sparse)[:, None])
    writer.put(stream, 1, torch.where(sparse[:, None], stream != 0, counting(_LONGEST_STREAM, ends) < length[:, None]))


def _read_unary(reader: Reader, unary: Tensor) -> Tensor:
    tag = reader.get(2, unary.any(1))[:, None]
    length, sparse = tag & (fmt.SPARSE_TAIL - 1), tag >= fmt.SPARSE_TAIL
    byte_map = reader.get(1, sparse & (8 * counting(_LONGEST_STREAM // 8, tag) < length))
    present = torch.where(sparse, split_bits(byte_map, 8).flatten(1) == 1, counting(_LONGEST_STREAM, tag) < length)
    zeros_so_far = (1 - split_bits(reader.get(1, present), 8).flatten(1)).cumsum(1)

    coded = unary.repeat_interleave(32, 1)
    rank = coded.cumsum(1)
    ends = torch.searchsorted(zeros_so_far, rank) + (rank > 0)
    lengths = ends.diff(dim=1, prepend=torch.zeros_like(tag))
    return ((lengths - 1) * coded).unflatten(1, (32, 32))
