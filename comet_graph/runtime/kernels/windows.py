"""What kernels that slide over space share: a window's arithmetic, and running on a tile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, channels_last
from comet_graph.runtime.tiles import Part, Span, cut, moved, shifted


class Window(NamedTuple):
    """Along one axis."""

    span: int  # dilation included
    stride: int
    before: int
    after: int

    @classmethod
    def each(
        cls, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
    ) -> list["Window"]:
        rank = len(kernel)
        return [cls((kernel[i] - 1) * dilation[i] + 1, stride[i], padding[i], padding[rank + i]) for i in range(rank)]

    @property
    def always_touches(self) -> bool:
        """Whether no window lies wholly in the padding."""
        return max(self.before, self.after) < self.span

    def count(self, length: int, ceil_mode: int = 0) -> int:
        room = length + self.before + self.after - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= length + self.before)

    def reach(self, outputs: Span, length: int) -> tuple[Span, Span]:
        """The inputs behind some outputs, and the padding before and after them."""
        start, stop = outputs[0] * self.stride - self.before, (outputs[1] - 1) * self.stride - self.before + self.span
        return (max(start, 0), min(stop, length)), (max(-start, 0), max(stop - length, 0))


class Cropped(Kernel):
    """Runs unchanged on a stretch of its input, and drops the outputs that the stretch's false borders spoil."""

    def first_output(self, first_input: int) -> int:
        raise NotImplementedError

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        y = self.compute(inputs)
        return y if part.axis is None else cut(y, part.axis, shifted(part.span, self._offset(part)))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        if part.axis is not None:
            start, count = (
                self._offset(part),
                self.output_shape([() if x is None else x.shape for x in inputs])[part.axis],
            )
            grad = moved(grad, part.axis, part.span, (start, start + count))
        return super().backward(Part(part.rows), grad, inputs, output, needs)

    def _offset(self, part: Part) -> int:
        return self.first_output(self.reach(part, self.shapes)[0])


def linear_backward(kernel: Kernel, part: Part, grad: Tensor, inputs: Inputs) -> Gradients:
    """For a linear map with no weights, autograd finds the gradient from an input of zeros."""
    zeros = torch.zeros_like(inputs[0], memory_format=channels_last(inputs[0]))
    return Kernel.backward(kernel, part, grad, [zeros], None, [True])
