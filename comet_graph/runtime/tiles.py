"""Parts of a value: a range of rows and, inside one sample, a range along one more axis."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

Span = tuple[int, int]  # a half-open range
T = TypeVar("T")

# Per device type: the fewest bytes that still run at full speed, and how many tiles the network's largest value gets
# where no plan says.
_SLICING = {"cpu": (4 * 2**20, 16)}
_ACCELERATOR_SLICING = (32 * 2**20, 8)
_WEIGHT_MULTIPLE = 4  # each tile reads the weights and adds to their gradient, so it must outweigh them
_ONLY_READ = 16  # a frozen weight costs a tile this many times less
_WORTH_CUTTING = 1.5


class Part(NamedTuple):
    rows: Span | None = None  # along dimension 0; None is all of it
    axis: int | None = None
    span: Span = (0, 0)  # along `axis`


WHOLE = Part()


def least_tile_bytes(device: str) -> int:
    return _SLICING.get(device, _ACCELERATOR_SLICING)[0]


def weight_traffic(weights: Iterable[tuple[int, bool]]) -> int:
    """What each tile spends on the costliest weight, in bytes. `weights` has sizes, and whether each trains."""
    return max((size if trains else size // _ONLY_READ for size, trains in weights), default=0)


def prevents_cutting(weight_bytes: int, value_bytes: int, device: str) -> bool:
    """Whether a value is large enough for tiles, but would run whole in a region that trains this weight."""
    return least_tile_bytes(device) <= value_bytes < _WEIGHT_MULTIPLE * weight_bytes


def unplanned_count(value_bytes: float, share: float, weight_bytes: int, device: str, fineness: float) -> float:
    """Tiles for a region that was planned for another kind of device, or whose plan states none.

    `value_bytes` is the size of the region's largest value, and `share` its ratio to the network's largest.
    """
    least_bytes, most_tiles = _SLICING.get(device, _ACCELERATOR_SLICING)
    least_bytes = max(least_bytes, int(_WEIGHT_MULTIPLE * weight_bytes / fineness))
    return fineness * min(share * most_tiles, value_bytes / least_bytes)


def cuts_for(rows: int, count: float) -> tuple[int, int]:
    """Rows per slice, and tiles per sample. The batch is cut first, in powers of two so that regions' slices nest."""
    if count < _WORTH_CUTTING or not rows:
        return max(rows, 1), 1
    if count >= _WORTH_CUTTING * rows:
        return 1, round(count / rows)
    return 1 << (max(int(rows / count), 1).bit_length() - 1), 1


def split(length: int, size: int) -> list[Span]:
    return [(start, min(start + size, length)) for start in range(0, max(length, 1), size)]


def cut(tensor: Tensor, axis: int, span: Span) -> Tensor:
    return tensor if span == (0, tensor.shape[axis]) else tensor.narrow(axis, span[0], span[1] - span[0])


def take(tensor: Tensor, part: Part) -> Tensor:
    if part.rows is not None:
        tensor = cut(tensor, 0, part.rows)
    return tensor if part.axis is None else cut(tensor, part.axis, part.span)


def shape_of(part: Part, whole: tuple[int, ...]) -> tuple[int, ...]:
    shape = list(whole)
    if part.rows is not None:
        shape[0] = part.rows[1] - part.rows[0]
    if part.axis is not None:
        shape[part.axis] = part.span[1] - part.span[0]
    return tuple(shape)


def shifted(span: Span, start: int) -> Span:
    """The span, counted from `start`."""
    return span[0] - start, span[1] - start


def overlap(a: Span, b: Span) -> Span | None:
    start, stop = max(a[0], b[0]), min(a[1], b[1])
    return (start, stop) if start < stop else None


def within(inner: Part, outer: Part) -> Part | None:
    """Where `inner` lies in a tensor that holds `outer`, if all of it does."""
    if inner.rows != outer.rows:
        return None
    if outer.axis is None:
        return Part(None, inner.axis, inner.span)
    if inner.axis != outer.axis or overlap(inner.span, outer.span) != inner.span:
        return None
    return Part(None, inner.axis, shifted(inner.span, outer.span[0]))


def moved(tensor: Tensor, axis: int, held: Span, wanted: Span) -> Tensor:
    """A tensor that covers `held`, cut or filled with zeros to cover `wanted`."""
    shared = overlap(held, wanted)
    if shared == wanted:
        return cut(tensor, axis, shifted(wanted, held[0]))
    result = empty_like(tensor, shape_of(Part(None, axis, wanted), tensor.shape)).zero_()
    if shared is not None:
        cut(result, axis, shifted(shared, wanted[0])).copy_(cut(tensor, axis, shifted(shared, held[0])))
    return result


def empty_like(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """Another shape, with its axes in the same order in memory, and the batch outermost."""
    return tensor.new_empty_strided(shape, strides_like(tensor, shape), dtype=dtype)


def strides_like(tensor: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return _strides(tensor.shape, tensor.stride(), shape)


@functools.lru_cache(maxsize=4096)
def _strides(sizes: tuple[int, ...], strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    # An axis that is one long here ties with the axis outside it, unless it is the one that grows.
    order = sorted(range(1, len(shape)), key=lambda axis: (-strides[axis], sizes[axis] == shape[axis] == 1))
    found, stride = [0] * len(shape), 1
    for axis in reversed((0, *order)[: len(shape)]):
        found[axis], stride = stride, stride * max(shape[axis], 1)
    return tuple(found)


def joined(pieces: list[Tensor], axis: int) -> Tensor:
    """Like `torch.cat`, but a thin piece can't change the layout."""
    if len(pieces) == 1:
        return pieces[0]
    lengths = [piece.shape[axis] for piece in pieces]
    like = pieces[lengths.index(max(lengths))]
    result = empty_like(like, shape_of(Part(None, axis, (0, sum(lengths))), like.shape))
    for target, piece in zip(result.split(lengths, axis), pieces, strict=True):
        target.copy_(piece)
    return result


def address(tensor: Tensor) -> int:
    """Identifies the memory behind a tensor, on any device."""
    return tensor.untyped_storage()._cdata


def has_data(tensor: Tensor) -> bool:
    """False for meta and fake tensors."""
    return not tensor.is_meta if type(tensor) is Tensor else tensor.untyped_storage().device.type != "meta"


def tensor_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Chunks(Generic[T]):
    """Something written part by part, in order, that can be read back in other parts."""

    def __init__(self) -> None:
        self.items: dict[Part, T] = {}

    def gather(self, part: Part, read: Callable[[T, Part, Part], Tensor]) -> Tensor:
        """`read` gets an item, the part that it holds, and what is wanted of it, counted from its start."""
        if part in self.items:
            return read(self.items[part], part, WHOLE)
        found: dict[Span | None, list[Tensor]] = {}
        axis = None
        for chunk, item in self.items.items():
            if (wanted := _wanted_of(chunk, part)) is not None:
                found.setdefault(chunk.rows, []).append(read(item, chunk, wanted))
                axis = chunk.axis
        return joined([joined(pieces, axis or 0) for pieces in found.values()], 0)


def _wanted_of(chunk: Part, part: Part) -> Part | None:
    rows, span = part.rows, part.span
    if rows is not None and chunk.rows is not None:
        if (shared := overlap(rows, chunk.rows)) is None:
            return None
        rows = None if shared == chunk.rows else shifted(shared, chunk.rows[0])
    if part.axis is not None and part.axis == chunk.axis:
        if (shared := overlap(span, chunk.span)) is None:
            return None
        if shared == chunk.span:
            return Part(rows)
        span = shifted(shared, chunk.span[0])
    return Part(rows, part.axis, span)


def unpacked(packed: Any, wanted: Part, unpack: Callable[[Any, Span | None], Tensor]) -> Tensor:
    """A part of a packed tensor or mask, through a function of the codec's, which takes ranges along dimension 0."""
    axis, layout = wanted.axis, packed.layout
    if axis is None:
        return unpack(packed, wanted.rows)
    if layout.shape[0] > 1 or axis == 1:  # the codec counts channels along dimension 1
        return cut(unpack(packed, wanted.rows), axis, wanted.span)
    shape, strides = list(layout.shape), list(layout.strides)
    shape[0], shape[axis], strides[0], strides[axis] = shape[axis], 1, strides[axis], strides[0]
    turned = replace(packed, layout=replace(layout, shape=torch.Size(shape), strides=tuple(strides)))
    return unpack(turned, wanted.span).transpose(0, axis)


def torch_pads(pads: Sequence[int]) -> list[int]:
    """ONNX lists all begins, then all ends. Torch lists pairs, last dimension first."""
    rank = len(pads) // 2
    return [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
