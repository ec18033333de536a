"""Kernels that only captured modules need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Pointwise, Shape, named
from comet_graph.runtime.kernels.smooth import Smooth
from comet_graph.runtime.kernels.windows import Cropped, linear_backward
from comet_graph.runtime.tiles import Part, Span


@named("function")
@dataclass
class Function(Smooth):
    """One of PyTorch's pointwise functions that has no kernel of its own."""

    name: str
    settings: Sequence[float]

    def __post_init__(self) -> None:
        sharpness = self.settings[0] if self.name == "softplus" else 1 / self.settings[0] if self.settings else 1
        self.bend = 0.0 if self.name == "square" else 0.25 / abs(sharpness)
        self.has_soft_tails = self.name in ("softplus", "logsigmoid")

    def compute(self, inputs: Inputs) -> Tensor:
        return getattr(F if hasattr(F, self.name) else torch, self.name)(inputs[0], *self.settings)


@named("divide")
@dataclass
class Divide(Pointwise):
    """Multiplying by the reciprocal would round differently, which a later `floor` would show."""

    divisor: float

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] / self.divisor

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad / self.divisor,)


@named("pixel_shuffle")
@dataclass
class PixelShuffle(Cropped):
    factor: int

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        rows, channels, height, width = shapes[0]
        return rows, channels // self.factor**2, height * self.factor, width * self.factor

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [2] if axis == 2 else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        return part.span[0] // self.factor, -(-part.span[1] // self.factor)

    def first_output(self, first_input: int) -> int:
        return first_input * self.factor

    def compute(self, inputs: Inputs) -> Tensor:
        return F.pixel_shuffle(inputs[0], self.factor)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return linear_backward(self, part, grad, inputs)
