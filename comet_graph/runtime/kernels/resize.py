"""Resizing, in every mode of `F.interpolate` that doesn't antialias."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Kernel, Shape, named
from comet_graph.runtime.kernels.windows import linear_backward
from comet_graph.runtime.tiles import Part, Span

_CUBIC = -0.75  # torch's coefficient


@named("resize")
@dataclass
class Resize(Kernel):
    """A tile is resized along its axis from a table of taps, since positions there depend on the whole length."""

    scales: Sequence[float]
    mode: str
    align_corners: int
    size: Sequence[int] | None = None  # in place of `scales`

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        x = shapes[0]
        return (*x[:2], *(self.size or (math.floor(n * scale) for n, scale in zip(x[2:], self.scales, strict=True))))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return [2] if axis == 2 and self.mode != "area" else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        places = _taps(*self._along_axis(shapes))[0][:, slice(*part.span)]
        return int(places.min()), int(places.max()) + 1

    def compute(self, inputs: Inputs) -> Tensor:
        return self._interpolate(inputs[0], self.size, self.scales)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        if part.axis is None:
            return self.compute(inputs)
        x = inputs[0]
        places, factors = _tile_taps(self._along_axis(self.shapes), part.span, x.device)
        rows = x.movedim(1, -1)  # selecting makes its result contiguous, and this way that is channels-last
        y = rows.index_select(1, places[0])
        if len(places) > 1:
            factors = factors.to(torch.promote_types(x.dtype, torch.float32)).view(*factors.shape, *[1] * (x.dim() - 2))
            y = y * factors[0]
            for place, factor in zip(places[1:], factors[1:], strict=True):
                y = torch.addcmul(y, rows.index_select(1, place), factor)
        y = y.to(x.dtype).movedim(-1, 1)
        return self._interpolate(y, self.size and [y.shape[2], *self.size[1:]], [1.0, *self.scales[1:]])

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return linear_backward(self, part, grad, inputs)

    def _interpolate(self, x: Tensor, size: Sequence[int] | None, scales: Sequence[float]) -> Tensor:
        corners = None if self.mode.startswith(("nearest", "area")) else bool(self.align_corners)
        return F.interpolate(x, size and tuple(size), None if size else tuple(scales), self.mode, corners)

    def _along_axis(self, shapes: Sequence[Shape]) -> tuple[int, int, float | None, str, bool]:
        scale = None if self.size else self.scales[0]
        return shapes[0][2], self.output_shape(shapes)[2], scale, self.mode, bool(self.align_corners)


@functools.lru_cache(maxsize=256)
def _taps(length: int, count: int, scale: float | None, mode: str, corners: bool) -> tuple[Tensor, Tensor]:
    """For each tap and output, the input that it reads and that input's weight."""
    with torch.device("cpu"), torch.inference_mode(False):
        if mode.startswith("nearest"):  # which side of a tie wins is best left to torch
            inputs = torch.arange(length, dtype=torch.float32 if length <= 2**24 else torch.float64)
            places = F.interpolate(inputs.view(1, 1, -1), None if scale else count, scale, mode)
            return places[0].long(), torch.ones(1, count)
        outputs = torch.arange(count, dtype=torch.float64)
        if corners:
            at = outputs * (length - 1) / max(count - 1, 1)
        elif count == length and mode != "bicubic":
            at = outputs
        else:
            at = (outputs + 0.5) / (scale or count / length) - 0.5
        offsets = torch.arange(-1, 3) if mode == "bicubic" else torch.arange(2)
        places = at.floor() + offsets[:, None]
        gap = (places - at).abs()
        near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap**2 + 1
        far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
        return places.long().clamp(0, length - 1), torch.where(gap <= 1, near, far) if mode == "bicubic" else 1 - gap


@functools.lru_cache(maxsize=1024)
def _tile_taps(along_axis: tuple[Any, ...], span: Span, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        places, factors = (table[:, slice(*span)] for table in _taps(*along_axis))
        return (places - places.min()).to(device), factors.to(device)
