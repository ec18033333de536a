"""ONNX's Resize, where `F.interpolate` has no such mode or the output's size is known only in the run."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Axes, Gradients, Inputs, Kernel, Shape, first_only, named
from comet_graph.runtime.operators.common import along
from comet_graph.runtime.operators.resize import Interpolation, blend, scaled_sizes
from comet_graph.runtime.tiles import Part, Span

_Scaling = tuple[Interpolation, int, int, float]  # and the input's length, the output's, and the scale


@named("resample")
@dataclass
class Resample(Kernel):
    """One axis at a time, from tables of taps. Without `scales`, an empty input 1 has the output's spatial sizes."""

    mode: str
    coordinates: str
    rounding: str
    cubic: float
    antialias: int
    exclude_outside: int
    scales: Sequence[float] | None = None

    weights = (1,)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return (*shapes[0][:2], *(size for _, _, size, _ in self._scalings(shapes)))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        return first_only(2, shapes) if axis == 2 else None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        return _reach(self._scalings(shapes)[0], part.span)

    def compute(self, inputs: Inputs) -> Tensor:
        return self._resampled(inputs[0], self._scalings([x.shape for x in inputs]), None)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self._resampled(inputs[0], self._scalings(self.shapes), None if part.axis is None else part.span)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        grad, span = grad.movedim(1, -1), None if part.axis is None else part.span
        for axis, scaling in reversed(list(enumerate(self._scalings(self.shapes), 1))):
            places, weights = _taps(scaling, span if axis == 1 else None, grad.device)
            total = grad.new_zeros(*grad.shape[:axis], inputs[0].shape[axis + 1], *grad.shape[axis + 1 :])
            for tap, place in enumerate(places):
                share = grad if weights is None else grad * along(weights[tap].to(grad.dtype), axis, grad.dim())
                total.index_add_(axis, place, share)
            grad = total
        return [grad.movedim(-1, 1), None][: len(inputs)]

    def _resampled(self, x: Tensor, scalings: Sequence[_Scaling], span: Span | None) -> Tensor:
        y = x.movedim(1, -1)  # selecting makes its result contiguous, and this way that is channels-last
        for axis, scaling in enumerate(scalings, 1):
            y = blend(y, axis, *_taps(scaling, span if axis == 1 else None, x.device))
        return y.movedim(-1, 1)

    def _scalings(self, shapes: Sequence[Shape]) -> list[_Scaling]:
        how = Interpolation(
            self.mode, self.coordinates, self.rounding, self.cubic, self.antialias, self.exclude_outside
        )
        lengths = shapes[0][2:]
        sizes = scaled_sizes(lengths, self.scales) if self.scales else shapes[1][2:]
        scales = self.scales or [size / length for size, length in zip(sizes, lengths, strict=True)]
        return [(how, *numbers) for numbers in zip(lengths, sizes, scales, strict=True)]


@functools.lru_cache(maxsize=64)
def _table(scaling: _Scaling) -> tuple[Tensor, Tensor | None]:
    how, length, size, scale = scaling
    with torch.device("cpu"), torch.inference_mode(False):
        return how.taps(how.positions(length, size, scale), length, scale)


@functools.lru_cache(maxsize=4096)
def _reach(scaling: _Scaling, span: Span) -> Span:
    places = _table(scaling)[0][:, slice(*span)]
    return int(places.min()), int(places.max()) + 1


@functools.lru_cache(maxsize=1024)
def _taps(scaling: _Scaling, span: Span | None, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """For a stretch of the output, the places count from the start of its reach."""
    (places, weights), chosen = _table(scaling), slice(*span or (None,))
    with torch.inference_mode(False):
        places = places[:, chosen] - (_reach(scaling, span)[0] if span else 0)
        return places.to(device), None if weights is None else weights[:, chosen].to(device)
