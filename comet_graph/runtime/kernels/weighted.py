"""Convolutions and linear layers: linear in their input, so its error reaches only the weight's gradient."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels import cpu_convolution
from comet_graph.runtime.kernels.base import (
    Axes,
    Gradients,
    Inputs,
    Kernel,
    Shape,
    channels_last,
    first_only,
    named,
    padded,
)
from comet_graph.runtime.kernels.windows import Cropped, Window
from comet_graph.runtime.tiles import Part, Span, torch_pads

_LEAST_ROWS, _LEAST_FEATURES = 256, 16
_HEAVY = 8  # a weight with this many times its input's elements


class Weighted(Kernel):
    weights = (1, 2)
    cheap = False
    precision = "low"

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0, 1) if needs[1] else (1,)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.plain(inputs)

    def fan_in(self, weight: Tensor) -> float:
        """How many weights feed one output element."""
        raise NotImplementedError


@named("conv")
@dataclass
class Conv(Weighted):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] | None = None  # given for a transposed convolution only

    plain_keeps = "input"

    def __post_init__(self) -> None:
        rank = len(self.stride)
        even = [min(pair) for pair in zip(self.padding[:rank], self.padding[rank:], strict=True)]
        self.transposed = self.output_padding is not None
        self.uneven = torch_pads([total - part for total, part in zip(self.padding, even * 2, strict=True)])
        spacing, extra = (tuple(self.stride), tuple(even), tuple(self.dilation)), self.output_padding or [0] * rank
        self.geometry = cpu_convolution.Geometry(*spacing, self.transposed, tuple(extra), self.groups)
        # PyTorch keeps channels last only for images and volumes, so a sequence runs as an image of one row.
        self.as_image = self.geometry.of_one_row if rank == 1 else None
        self.tiles: dict[Span, Conv] = {}
        # A tile at a border is padded on one side. Padding both and dropping a row spares a copy of the input.
        self.wider: Conv | None = None
        if rank > 1 and self.stride[0] == 1 and any(self.uneven) and not (self.transposed or any(self.uneven[:-2])):
            self.wider = Conv(self.stride, [max(self.padding[::rank]), *even[1:]] * 2, self.dilation, self.groups)

    def windows(self, shapes: Sequence[Shape]) -> list[Window]:
        return Window.each(shapes[1][2:], self.stride, self.padding, self.dilation)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        x, weight = shapes[:2]
        return (x[0], weight[0], *(w.count(n) for w, n in zip(self.windows(shapes), x[2:], strict=True)))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return first_only(2, shapes) if axis == 2 and self.windows(shapes)[0].always_touches else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        return self.windows(shapes)[0].reach(part.span, shapes[0][2])[0]

    def plain(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        stride, padding, dilation, _, extra, groups = self.geometry
        if self.transposed:
            function = getattr(F, f"conv_transpose{len(stride)}d")
            return function(x, weight, bias, stride, padding, extra, groups, dilation)
        return getattr(F, f"conv{len(stride)}d")(self._pad(x), weight, bias, stride, padding, dilation, groups)

    def on(self, part: Part) -> "Conv":
        """This convolution for a tile, which is padded only at the true borders."""
        if part.axis is None:
            return self
        if part.span not in self.tiles:
            padding = list(self.padding)
            padding[0], padding[len(self.stride)] = self.windows(self.shapes)[0].reach(part.span, self.shapes[0][2])[1]
            self.tiles[part.span] = Conv(self.stride, padding, self.dilation, self.groups)
        return self.tiles[part.span]

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self.on(part).compute(inputs)

    def cast(self, position: int, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        layout = torch.preserve_format if self.as_image else channels_last(tensor)
        return tensor if tensor.dtype is dtype else tensor.to(dtype, memory_format=layout)

    def arrange(self, position: int, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and self._is_mostly_weight:
            return tensor if position else tensor.contiguous()
        if position == 2:
            return tensor.contiguous()
        image = tensor.unsqueeze(2) if self.as_image else tensor
        if position and image.shape[1] == 1:
            # This is contiguous in both layouts. Only new strides give a grey image a channels-last output.
            image = image.clone(memory_format=channels_last(image))
        else:
            image = image.contiguous(memory_format=channels_last(image))
        return image.squeeze(2) if self.as_image else image

    @functools.cached_property
    def _is_mostly_weight(self) -> bool:
        """Then channels-last copies of the weight and of its gradient would cost more than they gain."""
        return bool(self.shapes) and math.prod(self.shapes[1]) > _HEAVY * math.prod(self.shapes[0])

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        if self.as_image:
            x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        if self.wider is not None and len(x) == 1:  # one sample's rows can be cropped with no copy
            y = self.wider.compute([x, weight, bias])
            return y.narrow(2, self.uneven[-1], y.shape[2] - sum(self.uneven))
        y = cpu_convolution.convolve(self._pad(x), weight, bias, self.as_image or self.geometry)
        if y.is_meta:  # that kernel forgets the layout, which decides what the steps after it do
            y = torch.empty_like(y, memory_format=channels_last(y))
        elif self._is_mostly_weight:
            y = y.contiguous(memory_format=channels_last(y))
        return y.squeeze(2) if self.as_image else y

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return self.on(part).gradients(grad, inputs, needs)

    def gradients(self, grad: Tensor, inputs: Inputs, needs: Sequence[bool]) -> Gradients:
        wanted = [bool(need) for need in padded(needs, 3)]
        grad, x, weight = self.arrange(0, grad), *inputs[:2]
        if self.as_image:
            grad, x, weight = grad.unsqueeze(2), x.unsqueeze(2), weight.unsqueeze(2)
        dx, dw, db = cpu_convolution.gradients(grad, self._pad(x), weight, self.as_image or self.geometry, wanted)
        if dx is not None and any(self.uneven):
            for axis, before in zip(range(-1, -dx.dim(), -1), self.uneven[::2], strict=False):
                dx = dx.narrow(axis, before, x.shape[axis])
        if self.as_image:
            dx, dw = (None if each is None else each.squeeze(2) for each in (dx, dw))
        return dx, dw, db

    def fan_in(self, weight: Tensor) -> float:
        if self.transposed:
            return weight[:, 0].numel() / self.groups / math.prod(self.stride)
        return weight[0].numel()

    def _pad(self, x: Tensor) -> Tensor:
        return F.pad(x, self.uneven) if any(self.uneven) else x


@named("conv_transpose")
class ConvTranspose(Cropped, Conv):
    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        x, weight = shapes[:2]
        sizes = zip(self.windows(shapes), x[2:], self.output_padding or (), strict=True)
        return (
            x[0],
            weight[1] * self.groups,
            *((n - 1) * w.stride + w.span - w.before - w.after + more for w, n, more in sizes),
        )

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return first_only(2, shapes) if axis == 2 else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        window, (start, stop), length = self.windows(shapes)[0], part.span, shapes[0][2]
        first = min(-((window.span - 1 - window.before - start) // window.stride), start // window.stride, length - 1)
        # Far enough for every contribution, and for the cropped output to cover the stretch.
        last = max(
            (stop - 1 + window.before) // window.stride, -((window.span - 2 * window.before - stop) // window.stride)
        )
        return max(first, 0), min(max(last, first) + 1, length)

    def first_output(self, first_input: int) -> int:
        return first_input * self.stride[0]

    def on(self, part: Part) -> "Conv":
        return self


@named("linear")
@dataclass
class Linear(Weighted):
    transposed: int  # the weight is [in, out]

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][:-1], shapes[1][1 if self.transposed else 0])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return first_only(axis, shapes) if axis < len(output) - 1 else None

    def plain(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        return F.linear(x, weight.t() if self.transposed else weight, bias)

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        return _linear(x, weight.t() if self.transposed else weight, bias)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, weight = inputs[:2]
        flat = grad.flatten(0, -2)
        dx = dw = None
        if needs[0]:
            dx = _linear(flat, weight if self.transposed else weight.t(), None).view(x.shape)
        if needs[1]:
            x = x.flatten(0, -2)
            dw = x.t() @ flat if self.transposed else flat.t() @ x
        return dx, dw, flat.sum(0) if any(needs[2:]) else None

    def fan_in(self, weight: Tensor) -> float:
        return weight.shape[0 if self.transposed else 1]


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, as a 1×1 convolution where that is faster: on AMD, oneDNN uses AVX-512 and MKL's products don't."""
    rows, (outputs, inputs) = math.prod(x.shape[:-1]), weight.shape
    # A convolution makes up to two copies of the weight, so the activations must outweigh those.
    suits = rows >= max(_LEAST_ROWS, 2 * min(outputs, inputs)) and min(outputs, inputs) >= _LEAST_FEATURES
    if not (suits and cpu_convolution.HAS_WIDE_VECTORS and cpu_convolution.suits_onednn(x)):
        return F.linear(x, weight, bias)
    image = x.reshape(1, rows, 1, inputs).permute(0, 3, 1, 2)
    kernel = weight.contiguous().view(outputs, 1, 1, inputs).permute(0, 3, 1, 2)
    y = cpu_convolution.convolve(image, kernel, bias, cpu_convolution.POINTWISE)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], outputs)
