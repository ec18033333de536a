"""Resize in all of ONNX's modes, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from comet_graph.runtime.operators.common import along, ints, widened
from comet_graph.runtime.operators.registry import operator
from comet_graph.runtime.transfers import moved_to

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


@operator(host=(1, 2, 3))
def Resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    axes = axes or range(x.ndim)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    region = roi.tolist() if crops and roi is not None and roi.numel() else [0.0] * len(axes) + [1.0] * len(axes)
    targets = _targets([x.shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" or x.is_floating_point() else widened(x)
    how = Interpolation(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    outside = []
    for axis, (size, scale), start, end in zip(axes, targets, region[: len(axes)], region[len(axes) :], strict=True):
        length = x.shape[axis]
        if size == length and scale == 1 and (start, end) == (0, 1):
            continue
        source = how.positions(length, size, scale, start, end)
        y = blend(y, axis, *how.taps(source, length, scale))
        if crops:
            outside.append(along((source < 0) | (source > length - 1), axis, x.ndim))
    for mask in outside:
        y = y.masked_fill(moved_to(mask, x.device), extrapolation_value)
    if y.dtype != x.dtype:
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max).to(x.dtype)
    return y


@operator(host=(1,))
def Upsample(x: Tensor, scales: Tensor, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    return Resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _targets(lengths: list[int], scales: Tensor | None, sizes: Tensor | None, policy: str) -> list[tuple[int, float]]:
    """The output size and the scale of each axis."""
    wanted = ints(sizes)
    if not wanted:
        if scales is None:
            raise ValueError("Resize needs scales or sizes")
        return list(zip(scaled_sizes(lengths, scales.tolist()), scales.tolist(), strict=True))
    ratios = [size / length if length else 1.0 for size, length in zip(wanted, lengths, strict=True)]
    if policy == "stretch":
        return list(zip(wanted, ratios, strict=True))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * length + 0.5), scale) for length in lengths]


def scaled_sizes(lengths: Sequence[int], scales: Sequence[float]) -> list[int]:
    """The product is rounded to float32, so that 10 * 0.7 gives 7."""
    return [int(np.float32(scale) * np.float32(length)) for length, scale in zip(lengths, scales, strict=True)]


class Interpolation(NamedTuple):
    """How one axis is resized."""

    mode: str
    coordinates: str
    rounding: str
    cubic: float
    antialias: int
    exclude_outside: int

    def positions(self, length: int, size: int, scale: float, start: float = 0.0, end: float = 1.0) -> Tensor:
        """Where each output element lies in the input."""
        steps, kind = torch.arange(size, dtype=torch.float64), self.coordinates
        if kind == "asymmetric":
            return steps / scale
        if kind == "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        if kind in ("align_corners", "tf_crop_and_resize"):
            if size == 1:
                return steps + (0 if kind == "align_corners" else (start + end) / 2 * (length - 1))
            return start * (length - 1) + steps * (end - start) * (length - 1) / (size - 1)
        if kind == "pytorch_half_pixel" and size == 1:
            return steps
        offset = length / 2 * (1 - size / (scale * length)) if kind == "half_pixel_symmetric" else 0
        return offset + (steps + 0.5) / scale - 0.5

    def taps(self, source: Tensor, length: int, scale: float) -> tuple[Tensor, Tensor | None]:
        """Input indices and their weights, each of shape [taps, output size]. The nearest input has no weight."""
        if self.mode == "nearest":
            return _nearest(source, self.rounding).clamp(0, length - 1)[None], None
        stretch, a = min(scale, 1.0) if self.antialias else 1.0, self.cubic
        reach = math.ceil((1 if self.mode == "linear" else 2) / stretch)
        indices = source.floor() + torch.arange(1 - reach, reach + 1)[:, None]
        distance = (indices - source).abs() * stretch
        if self.mode == "linear":
            weights = (1 - distance).clamp(min=0)
        else:
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = torch.where(distance <= 1, near, far * (distance < 2))
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < length))
        total = weights.sum(0)
        return indices.long().clamp(0, length - 1), weights / torch.where(total == 0, 1, total)


def _nearest(source: Tensor, rounding: str) -> Tensor:
    slack = 1e-9  # positions that are whole or half in exact arithmetic must not fall to the wrong side
    if rounding in ("floor", "round_prefer_ceil"):
        return (source + (0 if rounding == "floor" else 0.5) + slack).floor().long()
    return (source - (0 if rounding == "ceil" else 0.5) - slack).ceil().long()


def blend(x: Tensor, axis: int, indices: Tensor, weights: Tensor | None) -> Tensor:
    indices = moved_to(indices, x.device)
    y = x.index_select(axis, indices[0])
    if weights is None:
        return y
    weights = moved_to(weights.to(x.dtype), x.device)
    y = y * along(weights[0], axis, x.ndim)
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        y = y.addcmul(x.index_select(axis, index), along(weight, axis, x.ndim))
    return y
