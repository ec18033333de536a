"""Pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.kernels.base import (
    Axes,
    Gradients,
    Inputs,
    Kernel,
    Shape,
    channels_last,
    named,
)
from comet_graph.runtime.kernels.windows import Cropped, Window, linear_backward
from comet_graph.runtime.tiles import WHOLE, Chunks, Part, Span, shape_of, take, torch_pads


@named("max_pool")
@dataclass
class MaxPool(Kernel):
    """Keeps each maximum's place in its window, in a few bits."""

    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: int

    plain_keeps = "input"

    def __post_init__(self) -> None:
        self.rank = len(self.kernel)
        self.windows = Window.each(self.kernel, self.stride, self.padding, self.dilation)
        self.native = all(
            w.before == w.after and 2 * w.before <= k for w, k in zip(self.windows, self.kernel, strict=True)
        )
        self.offsets: Chunks[codec.PackedBits] = Chunks()

    def mask_bits(self) -> int:
        return (math.prod(self.kernel) - 1).bit_length()

    def mask_bytes(self) -> int:
        return sum(bits.nbytes for bits in self.offsets.items.values())

    def plain(self, inputs: Inputs) -> Tensor:
        x, (inner, outer) = inputs[0], self._paddings(WHOLE)
        return self._pool(F.pad(x, outer, value=-math.inf) if outer else x, inner, self.output_shape([x.shape])[2:])[0]

    def plain_mask_bytes(self, device: str) -> int:
        return 8

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        x = shapes[0]
        return (*x[:2], *(w.count(n, self.ceil_mode) for w, n in zip(self.windows, x[2:], strict=True)))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [2] if axis == 2 and self.windows[0].always_touches else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        return self.windows[0].reach(part.span, shapes[0][2])[0]

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        x, inner = self._pad(part, inputs[0]), self._paddings(part)[0]
        y, indices = self._pool(x, inner, shape_of(part, self.output_shape(self.shapes))[2:])
        if self.has_backward:
            window = codec.Window(*map(tuple, (x.shape[2:], self.kernel, self.stride, inner, self.dilation)))
            self.offsets.items[part] = codec.pack_offsets(indices, window)
        return y

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        # The maximum of lossy values would be biased upwards; the recorded winner isn't.
        x, indices = self._pad(part, inputs[0]), self._indices(part)
        if self.rank == 1:  # sequences stay channels-first
            return x.gather(2, indices)
        picked = _pixels(x).gather(1, _pixels(indices))
        return picked.unflatten(1, indices.shape[2:]).movedim(-1, 1)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        (inner, outer), indices = self._paddings(part), self._indices(part)
        size = [n + sum(outer[::-1][2 * axis : 2 * axis + 2]) for axis, n in enumerate(inputs[0].shape[2:])]
        if self.rank > 1 and self.native:  # unlike a scatter, this is repeatable on a GPU
            backward = getattr(torch.ops.aten, f"max_pool{self.rank}d_with_indices_backward")
            geometry = (self.kernel, self.stride, inner, self.dilation, bool(self.ceil_mode))
            # Only its shape and layout are read.
            x = torch.empty(
                (*grad.shape[:2], *size), dtype=grad.dtype, device=grad.device, memory_format=channels_last(grad)
            )
            dx = backward(grad, x, *geometry, indices)
        elif self.rank == 1:
            dx = grad.new_zeros((*grad.shape[:2], *size)).scatter_add_(2, indices, grad)
        else:
            dx = grad.new_zeros((grad.shape[0], math.prod(size), grad.shape[1]))
            dx = dx.scatter_add_(1, _pixels(indices), _pixels(grad)).unflatten(1, size).movedim(-1, 1)
        return (F.pad(dx, [-amount for amount in outer]) if outer else dx,)

    def _paddings(self, part: Part) -> tuple[list[int], list[int]]:
        """The padding that torch's pooling applies, and the one that goes before it, in `F.pad`'s order."""
        inner = list(self.padding[: self.rank]) if self.native else [0] * self.rank
        outer = [0] * 2 * self.rank if self.native else list(self.padding)
        if part.axis is not None:
            inner[0], (outer[0], outer[self.rank]) = 0, self.windows[0].reach(part.span, self.shapes[0][2])[1]
        return inner, torch_pads(outer) if any(outer) else []

    def _pad(self, part: Part, x: Tensor) -> Tensor:
        outer = self._paddings(part)[1]
        x = F.pad(x, outer, value=-math.inf) if outer else x
        return x.contiguous(memory_format=channels_last(x))

    def _pool(self, x: Tensor, padding: list[int], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        pool = (F.max_pool1d_with_indices, F.max_pool2d_with_indices, F.max_pool3d_with_indices)[self.rank - 1]
        y, indices = pool(x, self.kernel, self.stride, padding, self.dilation, bool(self.ceil_mode))
        if self.ceil_mode and not self.native:
            # Rounding up never starts a window in the end padding, which torch can't see here.
            for axis, count in enumerate(size, 2):
                y, indices = y.narrow(axis, 0, count), indices.narrow(axis, 0, count)
        return y, indices

    def _indices(self, part: Part) -> Tensor:
        """Places in the padded input of `part`."""

        def read(bits: codec.PackedBits, held: Part, wanted: Part) -> Tensor:
            assert bits.window is not None
            indices = take(codec.unpack_offsets(bits, bits.window, wanted.rows), wanted._replace(rows=None))
            distance = self._first_row(held) - self._first_row(part)
            return indices + distance * math.prod(bits.window.input_size[1:]) if distance else indices

        return self.offsets.gather(part, read)

    def _first_row(self, part: Part) -> int:
        """Where the padded input of `part` begins in the whole, unpadded one."""
        window = self.windows[0]
        return 0 if part.axis is None and self.native else part.span[0] * window.stride - window.before


def _pixels(tensor: Tensor) -> Tensor:
    """[rows, pixels, channels], which is a view of a channels-last tensor."""
    return tensor.movedim(1, -1).flatten(1, -2)


@named("avg_pool")
@dataclass
class AvgPool(Cropped):
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: int
    count_include_pad: int

    plain_keeps = "input"

    def __post_init__(self) -> None:
        self.windows = Window.each(self.kernel, self.stride, self.padding, [1] * len(self.kernel))

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        x = shapes[0]
        return (*x[:2], *(w.count(n, self.ceil_mode) for w, n in zip(self.windows, x[2:], strict=True)))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [2] if axis == 2 else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        window = self.windows[0]
        start, stop = window.reach(part.span, shapes[0][2])[0]
        start = max(min(start, stop - window.span), 0)  # torch's 3-D pooling refuses less than a window
        return start - start % window.stride, min(max(stop, window.span), shapes[0][2])

    def first_output(self, first_input: int) -> int:
        return first_input // self.stride[0]

    def compute(self, inputs: Inputs) -> Tensor:
        x, rank = inputs[0], len(self.kernel)
        wide = x.float() if rank == 3 and x.element_size() < 4 else x  # the CPU has no narrow 3-D kernel
        if rank < 3 and any(self.padding) and not x.is_cpu:
            # CUDA's channels-last backward omits the padding's offset in torch 2.11. A copy has no doubtful strides.
            wide = wide.clone(memory_format=torch.contiguous_format)
        pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[rank - 1]
        y = pool(
            wide, self.kernel, self.stride, self.padding[:rank], bool(self.ceil_mode), bool(self.count_include_pad)
        )
        return y.to(x.dtype)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return linear_backward(self, part, grad, inputs)
