"""Operators of detection and geometry. Those from torchvision import it late, because that takes a second."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Ints, ints, matching, widened
from comet_graph.runtime.operators.registry import Keeps, operator
from comet_graph.runtime.operators.windows import window
from comet_graph.runtime.tiles import torch_pads


@operator(Keeps.INPUTS)
def GridSample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if x.ndim not in (4, 5) or (x.ndim == 5 and name == "bicubic"):
        raise ValueError("GridSample is supported in 2-D, and in 3-D unless it is cubic")
    return F.grid_sample(x, matching(grid, x), name, padding_mode, bool(align_corners))


@operator(host=(1,))
def AffineGrid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    lines = []
    for count in ints(size)[2:]:
        edge = 1 if align_corners else 1 - 1 / count
        lines.append(torch.linspace(-edge, edge, count, dtype=theta.dtype, device=theta.device))
    axes = torch.meshgrid(lines, indexing="ij")
    points = torch.stack([*reversed(axes), torch.ones_like(axes[0])], -1)
    return torch.einsum("...j,nij->n...i", points, theta)


@operator(Keeps.INDICES, host=(1, 2))
def Col2Im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    sizes = ints(image_shape)
    shape = window(sizes, ints(block_shape), strides, dilations, pads, "NOTSET")
    padded = [size + begin + end for size, begin, end in zip(sizes, shape.begins, shape.ends, strict=True)]
    places = torch.arange(math.prod(padded), device=x.device).reshape(padded)
    for axis, (span, stride, dilation) in enumerate(zip(shape.spans, shape.strides, shape.dilations, strict=True)):
        places = places.unfold(axis, span, stride)[..., ::dilation]
    places = places.reshape(-1, math.prod(shape.kernel)).T
    columns = x.reshape(len(x), -1, places.numel())
    image = x.new_zeros(*columns.shape[:2], math.prod(padded)).index_add(2, places.reshape(-1), columns)
    return F.pad(image.unflatten(2, padded), torch_pads([-n for n in shape.pads]))


@operator(Keeps.INPUTS, ignores=("kernel_shape", "group", "offset_group"))  # the shapes tell all three
def DeformConv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    from torchvision.ops import deform_conv2d

    if x.ndim != 4:
        raise ValueError("DeformConv is supported in 2-D only")
    shape = window(x.shape[2:], weight.shape[2:], strides, dilations, pads, "NOTSET")
    tensors = [
        None if t is None else widened(t) for t in (F.pad(x, torch_pads(shape.pads)), offset, weight, bias, mask)
    ]
    return deform_conv2d(*tensors[:4], shape.strides, 0, shape.dilations, tensors[4]).to(x.dtype)


@operator(Keeps.INDICES)
def RoiAlign(
    x: Tensor,
    boxes: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    from torchvision.ops import roi_align

    wide = widened(x)
    regions = torch.cat([batch_indices[:, None].to(wide.dtype), boxes.to(wide.dtype)], 1)
    aligned = coordinate_transformation_mode == "half_pixel"
    return roi_align(wide, regions, (output_height, output_width), spatial_scale, sampling_ratio, aligned).to(x.dtype)


@operator(host=(2, 3, 4))
def NonMaxSuppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    from torchvision.ops import nms

    a, b = boxes.detach().float().chunk(2, -1)
    corners = torch.cat([a - b / 2, a + b / 2] if center_point_box else [a.minimum(b), a.maximum(b)], -1)
    lowest = -math.inf if score_threshold is None else float(score_threshold)
    overlap = 0.0 if iou_threshold is None else float(iou_threshold)
    rows = [torch.zeros(0, 3, dtype=torch.int64, device=boxes.device)]
    for sample, label in itertools.product(range(scores.shape[0]), range(scores.shape[1])):
        own = scores[sample, label].detach().float()
        candidates = (own > lowest).nonzero()[:, 0]
        kept = candidates[nms(corners[sample, candidates], own[candidates], overlap)][
            : 0 if most is None else int(most)
        ]
        rows.append(torch.stack([torch.full_like(kept, sample), torch.full_like(kept, label), kept], 1))
    return torch.cat(rows)
