"""Kernels that move elements about, so that a region needn't end there."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Kernel, Pointwise, Shape, named
from comet_graph.runtime.kernels.windows import linear_backward
from comet_graph.runtime.tiles import Part, Span, cut, moved, shape_of, torch_pads


@named("concat")
@dataclass
class Concat(Kernel):
    axis: int

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shape_of(Part(None, self.axis, (0, sum(shape[self.axis] for shape in shapes))), shapes[0])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return None if axis == self.axis else [axis] * len(shapes)

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.cat(list(inputs), self.axis)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad.split([x.shape[self.axis] for x in inputs], self.axis)


@named("transpose")
@dataclass
class Transpose(Kernel):
    perm: Sequence[int]

    plain_keeps = "view"

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(shapes[0][axis] for axis in self.perm)

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [self.perm[axis]]

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].permute(*self.perm)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad.movedim(tuple(range(len(self.perm))), tuple(self.perm)),)


@named("reshape")
@dataclass
class Reshape(Kernel):
    """Dimension 0 stays. In `shape`, "2" is the input's size along axis 2, and -1 is what is left."""

    shape: Sequence[int | str]

    plain_keeps = "view"

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return _reshaped(tuple(shapes[0]), tuple(self.shape))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        x, outer = shapes[0], math.prod(output[1:axis])
        same = [own for own in range(1, len(x)) if x[own] == output[axis] and math.prod(x[1:own]) == outer]
        return same[:1] or None

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].reshape(self.output_shape([inputs[0].shape]))

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return inputs[0].reshape(shape_of(part, self.output_shape(self.shapes)))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad.reshape(inputs[0].shape),)


@functools.lru_cache(maxsize=4096)
def _reshaped(x: Shape, shape: tuple[int | str, ...]) -> Shape:
    rest = [x[int(size)] if isinstance(size, str) else size for size in shape[1:]]
    left = math.prod(x[1:]) // max(-math.prod(rest), 1)
    return (x[0], *(left if size == -1 else size for size in rest))


@named("slice")
@dataclass
class Slice(Kernel):
    """`start` and `stop` count as in Python."""

    axis: int
    start: int = 0
    stop: int | None = None

    plain_keeps = "view"

    def span(self, shape: Shape) -> Span:
        start, stop, _ = slice(self.start, self.stop).indices(shape[self.axis])
        return start, max(stop, start)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shape_of(Part(None, self.axis, self.span(shapes[0])), shapes[0])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [axis]

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        start = self.span(shapes[0])[0] if part.axis == self.axis else 0
        return part.span[0] + start, part.span[1] + start

    def compute(self, inputs: Inputs) -> Tensor:
        return cut(inputs[0], self.axis, self.span(inputs[0].shape))

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return inputs[0] if part.axis == self.axis else self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        shape = inputs[0].shape
        return (grad if part.axis == self.axis else moved(grad, self.axis, self.span(shape), (0, shape[self.axis])),)


@named("pad")
@dataclass
class Pad(Kernel):
    """`padding` has the begins and then the ends, for all axes. The modes are those of `F.pad`."""

    padding: Sequence[int]
    mode: str = "constant"
    value: float = 0.0

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return tuple(size + sum(self._sides(axis)) for axis, size in enumerate(shapes[0]))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        sides = self._sides(axis)
        return None if any(sides) and (self.mode == "circular" or min(sides) < 0) else [axis]

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        assert part.axis is not None
        return _sources(part.span, self._sides(part.axis)[0], shapes[0][part.axis], self.mode == "reflect")[0]

    def compute(self, inputs: Inputs) -> Tensor:
        return self._pad(inputs[0], self.padding)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x, axis = inputs[0], part.axis
        if axis is None:
            return self.compute(inputs)
        before, length, (start, stop) = self._sides(axis)[0], self.shapes[0][axis], part.span
        padding = [0 if place % x.dim() == axis else amount for place, amount in enumerate(self.padding)]
        if before <= start and stop <= before + length:
            return self._pad(x, padding)
        x = x.index_select(axis, _places(part.span, before, length, self.mode == "reflect", x.device))
        if self.mode == "constant":
            x.narrow(axis, 0, min(max(before - start, 0), stop - start)).fill_(self.value)
            x.movedim(axis, 0)[max(before + length - start, 0) :].fill_(self.value)
        return self._pad(x, padding)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return linear_backward(self, part, grad, inputs)

    def _sides(self, axis: int) -> tuple[int, int]:
        return self.padding[axis], self.padding[len(self.padding) // 2 + axis]

    def _pad(self, x: Tensor, padding: Sequence[int]) -> Tensor:
        amounts = torch_pads(padding)
        if self.mode == "constant":
            return F.pad(x, amounts, value=self.value)
        # These modes take one pair for each axis after the first one or two.
        return F.pad(x, amounts[: -2 if x.dim() == 2 or any(amounts[-4:-2]) else -4], self.mode)


@functools.lru_cache(maxsize=4096)
def _sources(span: Span, before: int, length: int, reflect: bool) -> tuple[Span, list[int]]:
    """The inputs that a stretch of a padded axis comes from, and at a border, each output's place among them."""
    if before <= span[0] and span[1] <= before + length:
        return (span[0] - before, span[1] - before), []
    last, outputs = length - 1, range(span[0] - before, span[1] - before)
    places = [last - abs(last - abs(at)) if reflect else min(max(at, 0), last) for at in outputs]
    first = min(places)
    return (first, max(places) + 1), [place - first for place in places]


@functools.lru_cache(maxsize=256)
def _places(span: Span, before: int, length: int, reflect: bool, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(_sources(span, before, length, reflect)[1], device=device)


@named("cast")
@dataclass
class Cast(Pointwise):
    dtype: str  # a floating-point type's name in torch

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].to(getattr(torch, self.dtype))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad,)
