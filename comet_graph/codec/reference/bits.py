"""Masks and pooling offsets, as bit planes of 32 elements."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from comet_graph.codec.layout import BLOCK, in_memory_order
from comet_graph.codec.reference.integers import counting, to_planes
from comet_graph.codec.window import WindowTables

_SLAB = 2**20  # elements at a time, so that temporaries stay bounded


def pack_mask(x: Tensor, words: Tensor) -> None:
    for elements, part in _slabs(x, 0):
        _write(words, 1, elements, (part > 0).long())


def unpack_mask(words: Tensor, start: int, out: Tensor) -> None:
    for elements, part in _slabs(out, start):
        part.copy_(_read(words, 1, elements))


def apply_mask(words: Tensor, start: int, grad: Tensor, scale: float, leak: float, out: Tensor) -> None:
    for (elements, part), source in zip(_slabs(out, start), in_memory_order(grad).split(_SLAB), strict=True):
        part.copy_(torch.where(_read(words, 1, elements) == 1, source * scale, source * leak if leak else 0))


def pack_offsets(indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
    for elements, part in _slabs(indices, 0):
        distances = part - tables.corners[elements // inner % len(tables.corners)]
        _write(words, tables.bits, elements, tables.places[distances.clamp(0, len(tables.places) - 1)].long())


def unpack_offsets(words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None:
    for elements, part in _slabs(out, start):
        corners = tables.corners[elements // inner % len(tables.corners)]
        part.copy_((corners + tables.distances[_read(words, tables.bits, elements)]).clamp(0, tables.input_count - 1))


def _slabs(x: Tensor, start: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Element numbers, and the part of x that they cover."""
    for number, part in enumerate(in_memory_order(x).split(_SLAB)):
        yield start + number * _SLAB + counting(len(part), part), part


def _write(words: Tensor, planes: int, elements: Tensor, values: Tensor) -> None:
    groups = pad(values, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    words.view(-1, planes)[elements[::BLOCK] // BLOCK] = to_planes(groups, planes).to(torch.int32)


def _read(words: Tensor, planes: int, elements: Tensor) -> Tensor:
    values = torch.zeros_like(elements)
    for plane in range(planes):
        values |= (words[elements // BLOCK * planes + plane] >> elements % BLOCK & 1) << plane
    return values
