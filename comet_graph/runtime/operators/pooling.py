"""Pooling in one to three dimensions."""

import contextlib
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Ints, Outputs, ints
from comet_graph.runtime.operators.convolution import for_rank
from comet_graph.runtime.operators.registry import Keeps, operator
from comet_graph.runtime.operators.windows import AutoPad, Window, window
from comet_graph.runtime.tiles import torch_pads


def _padded(x: Tensor, shape: Window, ceil_mode: int, value: float, beyond: float) -> Tensor:
    """Pad so that plain windows give the result. `beyond` fills what ceil_mode adds after the padding."""
    padded = F.pad(x, torch_pads(shape.pads), value=value)
    if not ceil_mode:
        return padded
    return F.pad(padded, torch_pads([0] * len(shape.kernel) + shape.overhang(x.shape[2:])), value=beyond)


def _window_sums(x: Tensor, shape: Window) -> Tensor:
    convolve = for_rank(x, F.conv1d, F.conv2d, F.conv3d)
    ones = x.new_ones(x.shape[1], 1, *shape.kernel)
    # Autocast would lower a convolution's precision, but not a pooling's.
    with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        return convolve(x, ones, None, shape.strides, 0, shape.dilations, x.shape[1])


def _flat_indices(indices: Tensor, padded: Sequence[int], x: Tensor, begins: Sequence[int], by_column: int) -> Tensor:
    """Torch counts within one padded plane, and ONNX within the whole unpadded tensor."""
    flat = torch.arange(x.shape[0] * x.shape[1], device=x.device).reshape(*x.shape[:2], *[1] * len(begins))
    axes = range(len(begins))
    for axis in reversed(axes) if by_column else axes:
        position = indices // math.prod(padded[axis + 1 :]) % padded[axis] - begins[axis]
        flat = flat * x.shape[2 + axis] + position
    return flat


@operator(Keeps.INPUTS)
def MaxPool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    outputs: int = 1,
) -> Outputs:
    pool = for_rank(x, F.max_pool1d, F.max_pool2d, F.max_pool3d)
    shape = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if shape.suits_torch_pooling and outputs == 1 and x.is_floating_point():
        return pool(x, shape.kernel, shape.strides, shape.begins, shape.dilations, bool(ceil_mode))
    padded = _padded(x if x.is_floating_point() else x.float(), shape, ceil_mode, -math.inf, -math.inf)
    y, indices = pool(padded, shape.kernel, shape.strides, 0, shape.dilations, return_indices=True)
    if outputs == 1:
        return y.to(x.dtype)
    return y.to(x.dtype), _flat_indices(indices, padded.shape[2:], x, shape.begins, storage_order)


@operator(Keeps.INPUTS)
def AveragePool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    shape = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if shape.suits_torch_pooling and shape.spans == shape.kernel and x.ndim < 5:  # torch's 3-D form has more limits
        pool = for_rank(x, F.avg_pool1d, F.avg_pool2d)
        if x.is_cuda and any(shape.begins):
            # CUDA's channels-last backward ignores the padding (pytorch/pytorch#107201). The strides choose it, and
            # `contiguous` would leave those of a single channel as they are.
            x = x.flatten().view(x.shape)
        return pool(x, shape.kernel, shape.strides, shape.begins, bool(ceil_mode), bool(count_include_pad))
    if ceil_mode and count_include_pad and shape.spans != shape.kernel and max(shape.overhang(x.shape[2:])) > 0:
        # Without dilations, PyTorch and Caffe settle it: what lies beyond the padding doesn't count.
        raise ValueError(
            "with dilations, ceil_mode and count_include_pad, ONNX's reference and onnxruntime divide the last"
            " window by different counts. Pad explicitly instead of using ceil_mode"
        )
    counted = _padded(x.new_ones(1, 1, *x.shape[2:]), shape, ceil_mode, count_include_pad, 0)
    return _window_sums(_padded(x, shape, ceil_mode, 0, 0), shape) / _window_sums(counted, shape).clamp(min=1)


@operator(Keeps.BOTH)
def LpPool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: int = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    shape = window(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    sums = _window_sums(_padded(x.abs() ** p, shape, ceil_mode, 0, 0), shape)
    return torch.relu(sums) ** (1 / p)  # relu stops the infinite slope at an all-zero window


@operator()
def GlobalAveragePool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@operator(Keeps.BOTH)
def GlobalMaxPool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x


@operator(Keeps.BOTH)
def GlobalLpPool(x: Tensor, *, p: int = 2) -> Tensor:
    return torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x.abs()


@operator(Keeps.INDICES, host=(2,))
def MaxUnpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    shape = window(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
    sizes = ints(output_shape) or list(x.shape[:2]) + [
        (size - 1) * stride + span - begin - end
        for size, stride, span, begin, end in zip(
            x.shape[2:], shape.strides, shape.kernel, shape.begins, shape.ends, strict=True
        )
    ]
    return x.new_zeros(math.prod(sizes)).scatter(0, indices.reshape(-1), x.reshape(-1)).reshape(sizes)
