"""Pooling, means and resizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, channels_last, torch_padding
from comet_graph.runtime.regions.slices import Chunks, Rows


@dataclass
class MaxPool(Kernel):
    """Keeps each maximum's place in its window, in a few bits."""

    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: int

    def __post_init__(self) -> None:
        self.rank = len(self.kernel)
        begins, ends = list(self.padding[: self.rank]), list(self.padding[self.rank :])
        native = begins == ends and all(2 * pad <= size for pad, size in zip(begins, self.kernel, strict=True))
        self.inner_padding = begins if native else [0] * self.rank
        self.outer_padding = [] if native else torch_padding(self.padding)
        self.offsets: Chunks[codec.PackedBits] = Chunks()

    def mask_bits(self) -> int:
        return (math.prod(self.kernel) - 1).bit_length()

    def mask_bytes(self) -> int:
        return sum(bits.nbytes for bits in self.offsets.items.values())

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        x = self._pad(inputs[0])
        y, indices = self._pool(x, inputs[0].shape[2:])
        if self.has_backward:
            geometry = (x.shape[2:], self.kernel, self.stride, self.inner_padding, self.dilation)
            self.window = codec.Window(*map(tuple, geometry))
            self.offsets.items[rows] = codec.pack_offsets(indices, self.window)
        return y

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        # The maximum of lossy values would be biased upwards; the recorded winner isn't.
        x, indices = self._pad(inputs[0]), self._indices(rows)
        if self.rank == 1:  # sequences stay channels-first
            return x.gather(2, indices)
        picked = _pixels(x).gather(1, _pixels(indices))
        return picked.unflatten(1, indices.shape[2:]).movedim(-1, 1)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        size = self.window.input_size
        if self.rank > 1 and not self.outer_padding:  # unlike a scatter, this is repeatable on a GPU
            layout = channels_last(grad)
            backward = getattr(torch.ops.aten, f"max_pool{self.rank}d_with_indices_backward")
            geometry = (self.kernel, self.stride, self.inner_padding, self.dilation, bool(self.ceil_mode))
            x = torch.empty_like(inputs[0], memory_format=layout)  # only its shape and layout are read
            return (backward(grad, x, *geometry, self._indices(rows)),)
        if self.rank == 1:
            dx = grad.new_zeros((*grad.shape[:2], *size)).scatter_add_(2, self._indices(rows), grad)
        else:
            dx = grad.new_zeros((grad.shape[0], math.prod(size), grad.shape[1]))
            dx = dx.scatter_add_(1, _pixels(self._indices(rows)), _pixels(grad)).unflatten(1, size).movedim(-1, 1)
        return (F.pad(dx, [-amount for amount in self.outer_padding]) if self.outer_padding else dx,)

    def _pad(self, x: Tensor) -> Tensor:
        x = F.pad(x, self.outer_padding, value=-math.inf) if self.outer_padding else x
        return x.contiguous(memory_format=channels_last(x))

    def _pool(self, x: Tensor, unpadded: Sequence[int]) -> tuple[Tensor, Tensor]:
        pool = (F.max_pool1d_with_indices, F.max_pool2d_with_indices, F.max_pool3d_with_indices)[self.rank - 1]
        y, indices = pool(x, self.kernel, self.stride, self.inner_padding, self.dilation, bool(self.ceil_mode))
        if self.outer_padding and self.ceil_mode:
            # Rounding up never starts a window in the end padding, which torch can't see here.
            for axis, (size, begin, stride) in enumerate(zip(unpadded, self.padding, self.stride, strict=False), 2):
                count = y.shape[axis] - ((y.shape[axis] - 1) * stride >= size + begin)
                y, indices = y.narrow(axis, 0, count), indices.narrow(axis, 0, count)
        return y, indices

    def _indices(self, rows: Rows) -> Tensor:
        return self.offsets.gather(rows, lambda bits, part: codec.unpack_offsets(bits, self.window, part))


def _pixels(tensor: Tensor) -> Tensor:
    """[rows, pixels, channels], which is a view of a channels-last tensor."""
    return tensor.movedim(1, -1).flatten(1, -2)


class Resampling(Kernel):
    """A linear map with no weights, so autograd finds its gradient from an input of zeros."""

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        zeros = torch.zeros_like(inputs[0], memory_format=channels_last(inputs[0]))
        return super().backward(rows, grad, [zeros], output, needs)


@dataclass
class AvgPool(Resampling):
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: int
    count_include_pad: int

    def compute(self, inputs: Inputs) -> Tensor:
        x, rank = inputs[0], len(self.kernel)
        pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[rank - 1]
        wide = x.float() if rank == 3 and x.element_size() < 4 else x  # the CPU has no narrow 3-D kernel
        y = pool(
            wide, self.kernel, self.stride, self.padding[:rank], bool(self.ceil_mode), bool(self.count_include_pad)
        )
        return y.to(x.dtype)


@dataclass
class Resize(Resampling):
    scales: Sequence[float]
    mode: str
    align_corners: int

    def compute(self, inputs: Inputs) -> Tensor:
        corners = None if self.mode.startswith("nearest") else bool(self.align_corners)
        return F.interpolate(inputs[0], scale_factor=tuple(self.scales), mode=self.mode, align_corners=corners)


@dataclass
class Mean(Kernel):
    axes: Sequence[int]
    keepdims: int

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].mean(tuple(self.axes), bool(self.keepdims))

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        shape = inputs[0].shape
        kept = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        return ((grad.reshape(kept) / math.prod(shape[axis] for axis in self.axes)).expand(shape),)
