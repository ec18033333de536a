"""Operators that read shapes or rearrange elements."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Ints, Outputs, first, ints
from comet_graph.runtime.operators.registry import Keeps, operator
from comet_graph.runtime.tiles import torch_pads


@operator(view=True)
def Identity(x: Tensor) -> Tensor:
    return x


@operator()
def Shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


@operator()
def Size(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), dtype=torch.int64, device="cpu")


@operator(host=(1,), view=True)
def Reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(ints(shape))])


@operator(view=True)
def Flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator(host=(1,), view=True)
def Squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    chosen = ints(axes)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"cannot squeeze axes {chosen} of shape {list(x.shape)}")
    return x.squeeze() if axes is None else x.squeeze(chosen)


@operator(host=(1,), view=True)
def Unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    chosen = ints(axes)
    rank = x.ndim + len(chosen)
    for axis in sorted(axis + rank if axis < 0 else axis for axis in chosen):
        x = x.unsqueeze(axis)
    return x


@operator(view=True)
def Transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(reversed(range(x.ndim)) if perm is None else perm))


@operator(host=(1,), view=True)
def Expand(x: Tensor, shape: Ints) -> Tensor:
    sizes = ints(shape)
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    added = len(sizes) - x.ndim
    return x.expand([x.shape[i - added] if n == 1 and i >= added else n for i, n in enumerate(sizes)])


@operator(host=(1,))
def Tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(ints(repeats))


@operator()
def Concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@operator(host=(1,), view=True, ignores=("num_outputs",))
def Split(x: Tensor, split: Ints | None = None, *, axis: int = 0, outputs: int = 1) -> Outputs:
    sizes = ints(split)
    if not sizes:
        each = -(-x.shape[axis] // outputs)
        sizes = [max(0, min(each, x.shape[axis] - i * each)) for i in range(outputs)]
    return first(outputs, *x.split(sizes, axis))


@operator(host=(1, 2, 3, 4), view=True)
def Slice(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    begins = ints(starts)
    chosen = ints(axes) or range(len(begins))
    for axis, start, end, step in zip(chosen, begins, ints(ends), ints(steps) or [1] * len(begins), strict=True):
        size = x.shape[axis]
        if step < 0:  # torch has no negative steps
            start = size - 1 - min(max(start + size if start < 0 else start, 0), size - 1)
            end = size - 1 - min(max(end + size if end < 0 else end, -1), size - 1)
            x, step = x.flip(axis), -step
        index = [slice(None)] * x.ndim
        index[axis] = slice(*slice(start, end, min(step, max(size, 1))).indices(size))
        x = x[tuple(index)]
    return x


@operator(host=(1, 2, 3))
def Pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts = ints(pads)
    chosen = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints(axes)]
    full = [0] * (2 * x.ndim)
    for axis, begin, end in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        full[axis], full[axis + x.ndim] = begin, end
    crops = torch_pads([min(n, 0) for n in full])
    if mode == "constant":
        fill = 0 if value is None or not value.numel() else value.item()
        x = F.pad(x, torch_pads([max(n, 0) for n in full]), value=fill)
        return F.pad(x, crops) if any(crops) else x
    if any(crops):
        x = F.pad(x, crops)
    for axis in chosen:
        begin, end = max(full[axis], 0), max(full[axis + x.ndim], 0)
        if begin or end:
            positions = torch.arange(-begin, x.shape[axis] + end, device=x.device)
            x = x.index_select(axis, _fold_inside(positions, x.shape[axis], mode))
    return x


def _fold_inside(positions: Tensor, size: int, mode: str) -> Tensor:
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - (positions % (2 * size - 2) - (size - 1)).abs()


@operator(host=(1,))
def CenterCropPad(x: Tensor, shape: Ints, *, axes: Sequence[int] | None = None) -> Tensor:
    changes = [size - x.shape[axis] for axis, size in zip(axes or range(x.ndim), ints(shape), strict=True)]
    begins = [int(change / 2) for change in changes]
    return Pad(x, begins + [change - begin for change, begin in zip(changes, begins, strict=True)], None, axes)


@operator()
def DepthToSpace(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@operator()
def SpaceToDepth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return x.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x


@operator(host=(1,))
def Trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


@operator(Keeps.INDICES)
def ReverseSequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = x.movedim((time_axis, batch_axis), (0, 1))
    steps = torch.arange(x.shape[0], device=x.device)[:, None]
    source = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x[source, torch.arange(x.shape[1], device=x.device)].movedim((0, 1), (time_axis, batch_axis))
