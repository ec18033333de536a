"""Convolutions in one to three dimensions."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import along, matching
from comet_graph.runtime.operators.registry import Keeps, operator
from comet_graph.runtime.operators.windows import AutoPad, split_padding, window
from comet_graph.runtime.tiles import torch_pads


def for_rank(x: Tensor, *functions: Callable) -> Callable:
    """Choose among torch's 1-D, 2-D and 3-D forms of a function."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"needs an input with 1 to 3 spatial dimensions, not shape {list(x.shape)}")
    return functions[x.ndim - 3]


@operator(Keeps.INPUTS, ignores=("kernel_shape",))
def Conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    convolve = for_rank(x, F.conv1d, F.conv2d, F.conv3d)
    shape = window(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    padding = shape.begins
    if shape.begins != shape.ends:
        x, padding = F.pad(x, torch_pads(shape.pads)), [0] * len(padding)
    return convolve(matching(x, weight), weight, bias, shape.strides, padding, shape.dilations, group)


@operator(Keeps.INPUTS, ignores=("kernel_shape",))
def ConvTranspose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    convolve = for_rank(x, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
    sizes = x.shape[2:]
    shape = window(sizes, weight.shape[2:], strides, dilations, None if auto_pad == "VALID" else pads, "NOTSET")
    extra = list(output_padding or [0] * len(sizes))
    y = convolve(matching(x, weight), weight, None, shape.strides, 0, 0, group, shape.dilations)
    begins, ends = shape.begins, shape.ends
    if output_shape or auto_pad.startswith("SAME"):
        same = [size * stride for size, stride in zip(sizes, shape.strides, strict=True)]
        wanted = output_shape[-len(sizes) :] if output_shape else same
        totals = [full + more - size for full, more, size in zip(y.shape[2:], extra, wanted, strict=True)]
        begins = split_padding([max(total, 0) for total in totals], auto_pad)[0]
        ends = [total - begin for total, begin in zip(totals, begins, strict=True)]
    y = F.pad(y, torch_pads([-n for n in begins] + [more - n for more, n in zip(extra, ends, strict=True)]))
    return y if bias is None else y + along(bias.to(y.dtype), 1, y.ndim)
