"""Arithmetic on activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import (
    Axes,
    Gradients,
    Inputs,
    Kernel,
    Pointwise,
    Shape,
    named,
)
from comet_graph.runtime.tiles import Part


@named("add")
class Add(Pointwise):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] + inputs[1]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad, grad


@named("sub")
class Sub(Pointwise):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] - inputs[1]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad, -grad if needs[1] else None


class Product(Pointwise):
    smooth = True

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return [1 - position for position in (0, 1) if needs[position]]


@named("mul")
class Mul(Product):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] * inputs[1]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad * inputs[1] if needs[0] else None, grad * inputs[0] if needs[1] else None


@named("matmul")
class MatMul(Product):
    cheap = False
    precision = "low"

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        a, b = shapes
        return (*torch.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        if axis < len(output) - 2:
            return super().cut_axes(axis, shapes, output)
        return [len(shapes[0]) - 2, None] if axis == len(output) - 2 else None

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] @ inputs[1]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad @ inputs[1].mT if needs[0] else None, inputs[0].mT @ grad if needs[1] else None


@named("affine")
@dataclass
class Affine(Pointwise):
    scale: float = 1.0
    shift: float = 0.0

    def compute(self, inputs: Inputs) -> Tensor:
        scaled = inputs[0] if self.scale == 1 else inputs[0] * self.scale
        return scaled + self.shift if self.shift else scaled

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad if self.scale == 1 else grad * self.scale,)


@named("mean")
@dataclass
class Mean(Kernel):
    axes: Sequence[int]
    keepdims: int

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(1 if i in self.axes else n for i, n in enumerate(shapes[0]) if self.keepdims or i not in self.axes)

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        own = axis if self.keepdims else [i for i in range(len(shapes[0])) if i not in self.axes][axis]
        # What is left of a pooled image is its channels, along which no layer around it can be cut.
        return None if own in self.axes or math.prod(output[1:]) == output[axis] else [own]

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].mean(tuple(self.axes), bool(self.keepdims))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        shape = inputs[0].shape
        kept = [1 if axis in self.axes else size for axis, size in enumerate(shape)]
        return ((grad.reshape(kept) / math.prod(shape[axis] for axis in self.axes)).expand(shape),)
