"""Frozen linear layers whose weight is quantised as bitsandbytes does it. It is unpacked only while it is used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Shape, first_only, named
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.tiles import Part


@named("packed_linear")
@dataclass
class PackedLinear(Weighted):
    """Inputs: x, the packed weight, a bias, and the weight's scales.

    If those are quantised too, there follow their own scales, their table and their offset.
    """

    format: str  # "nf4", "fp4", or "int8" with a scale for each row
    shape: Sequence[int]  # [out, in]
    blocks: Sequence[int] = ()  # how many weights share a scale, and how many scales
    stored: str = ""  # a type that backward rounds the weight to

    weights = (1, 2, 3, 4, 5, 6)  # type: ignore[assignment]
    uncast_inputs = (1, 3, 4, 5, 6)

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (1, *range(3, len(needs)))

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][:-1], self.shape[0])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return first_only(axis, shapes) if axis < len(output) - 1 else None

    def compute(self, inputs: Inputs) -> Tensor:
        x, _, bias = inputs[:3]
        return F.linear(x, self.unpacked(inputs, x.dtype), bias)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        dtype = getattr(torch, self.stored) if self.stored else grad.dtype
        dx = grad @ self.unpacked(inputs, dtype).to(grad.dtype) if needs[0] else None
        return dx, None, grad.reshape(-1, grad.shape[-1]).sum(0) if needs[2] else None

    def unpacked(self, inputs: Inputs, dtype: torch.dtype) -> Tensor:
        _, packed, _, scales, *nested = inputs
        if self.format == "int8":
            return packed.to(dtype).mul_(scales[:, None] * (1 / 127))  # type: ignore[no-any-return]
        library = torch.ops.bitsandbytes
        if nested:
            scales = library.dequantize_blockwise(scales, *nested[:2], self.blocks[1], torch.float32) + nested[2]
        return library.dequantize_4bit(packed.view(-1, 1), scales, self.blocks[0], self.format, self.shape, dtype)  # type: ignore[no-any-return]

    def fan_in(self, weight: Tensor) -> float:
        return self.shape[1]
