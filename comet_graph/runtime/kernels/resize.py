"""Resizing, in every mode of `F.interpolate` that doesn't antialias."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Kernel, Shape, channels_last, named
from comet_graph.runtime.kernels.windows import linear_backward
from comet_graph.runtime.tiles import Part, Span

_CUBIC = -0.75  # torch's coefficient
_NEAREST_BACKWARD = [getattr(torch.ops.aten, f"upsample_nearest{rank}d_backward") for rank in (1, 2, 3)]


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
        if repeats := self._repeats(self.shapes):
            y = self._interpolate(x, [n * count for n, count in zip(x.shape[2:], repeats, strict=True)], ())
            return y.narrow(2, part.span[0] % repeats[0], part.span[1] - part.span[0])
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
        if not (repeats := self._repeats(self.shapes)):
            return linear_backward(self, part, grad, inputs)
        shape, count = inputs[0].shape, repeats[0]
        dx = torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=channels_last(grad))
        # A tile may begin and end among the copies of one row.
        head = min(-part.span[0] % count, grad.shape[2])
        whole, tail = divmod(grad.shape[2] - head, count)
        source = target = 0
        for rows, copies in ((1, head), (whole, count), (1, tail)):
            if rows and copies:
                _add_copies(grad.narrow(2, source, rows * copies), dx.narrow(2, target, rows))
                source, target = source + rows * copies, target + rows
        return (dx,)

    def _repeats(self, shapes: Sequence[Shape]) -> tuple[int, ...]:
        """Along each axis, how many outputs copy each input. Empty unless that is all that happens."""
        if not self.mode.startswith("nearest"):
            return ()
        return _repeats(tuple(shapes[0][2:]), tuple(self.size or ()), tuple(self.scales or ()), self.mode)

    def _interpolate(self, x: Tensor, size: Sequence[int] | None, scales: Sequence[float]) -> Tensor:
        corners = None if self.mode.startswith(("nearest", "area")) else bool(self.align_corners)
        return F.interpolate(x, size and tuple(size), None if size else tuple(scales), self.mode, corners)

    def _along_axis(self, shapes: Sequence[Shape]) -> tuple[int, int, float | None, str, bool]:
        scale = None if self.size else self.scales[0]
        return shapes[0][2], self.output_shape(shapes)[2], scale, self.mode, bool(self.align_corners)


def _add_copies(grad: Tensor, out: Tensor) -> None:
    backward, layout = _NEAREST_BACKWARD[grad.dim() - 3], torch.channels_last
    if grad.dim() == 4 and grad.is_contiguous(memory_format=layout) and out.is_contiguous(memory_format=layout):
        backward.grad_input(grad, grad.shape[2:], out.shape, grad_input=out)
    else:  # CUDA's kernels take the layout of their result for granted
        out.copy_(backward.default(grad, grad.shape[2:], out.shape))


@functools.lru_cache(maxsize=1024)
def _repeats(lengths: Shape, size: Shape, scales: tuple[float, ...], mode: str) -> tuple[int, ...]:
    found = []
    for axis, length in enumerate(lengths):
        count = size[axis] if size else math.floor(length * scales[axis])
        if not length or not count or count % length or not (size or scales[axis] == count // length):
            return ()
        found.append(count // length)
        # In float32, a position can fall just short of a whole number.
        places = [at // found[-1] for at in range(count)]
        if any(_taps(length, count, None, each, False)[0][0].tolist() != places for each in (mode, "nearest")):
            return ()
    return tuple(found)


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
