"""Channels-last convolutions, by the routes that are fast on a CPU. Other devices get PyTorch's own call."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph import native

HAS_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"
_HAS_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"
_SMALL_SECTION = 20480  # channels × depth × height; the threshold is PyTorch's
_LARGE_IMAGE, _MANY_CHANNELS = 2**17, 32  # elements and channels, from which transposing a tile pays
_BLOCK = 16  # channels in oneDNN's widest vectors
_WIDE_WINDOWS = range(4, 14)  # oneDNN is fast on narrower ones, and the sums of wider ones outgrow the registers
_TINY = 40960  # elements of the unfolded input, and of the weight
_unfolded = torch._C._nn.thnn_conv2d  # type: ignore[attr-defined]
_unfolded_backward = torch.ops.aten._slow_conv2d_backward.output_mask
_backward = torch.ops.aten.convolution_backward.default


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @property
    def of_planes(self) -> "Geometry":
        inner = (self.stride[1:], self.padding[1:], self.dilation[1:])
        return Geometry(*inner, self.transposed, self.output_padding[1:], self.groups)

    @property
    def of_one_row(self) -> "Geometry":
        outer = ((1, *self.stride), (0, *self.padding), (1, *self.dilation))
        return Geometry(*outer, self.transposed, (0, *self.output_padding), self.groups)


POINTWISE = Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


def suits_onednn(x: Tensor) -> bool:
    plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32
    return plain and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    if not x.is_cpu:
        return torch.convolution(x, weight, bias, *geometry)
    if _is_tiny(x, weight, geometry):
        return _unfolded(x, weight, weight.shape[2:], bias, geometry.stride, geometry.padding)
    geometry = _for_one_thread(x, weight, geometry)
    if not _misses_onednn(x, geometry) or (x.requires_grad and torch.is_grad_enabled()):
        return torch.convolution(x, weight, bias, *geometry)
    if geometry.transposed:
        return _transposed_by_planes(x, weight, bias, geometry)
    return torch.mkldnn_convolution(x, weight, bias, geometry.padding, geometry.stride, geometry.dilation, 1)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> Sequence[Tensor | None]:
    """Of the input, the weight and the bias."""
    if not x.is_cpu:
        return _backward(grad, x, weight, grad.shape[1:2] if wanted[2] else None, *geometry, wanted)
    if _is_tiny(x, weight, geometry):
        return _unfolded_backward(grad, x, weight, weight.shape[2:], geometry.stride, geometry.padding, wanted)
    geometry = _for_one_thread(x, weight, geometry)
    if _misses_onednn(x, geometry):
        dx, dw = _gradients_by_planes(grad, x, weight, geometry, wanted)
    elif wanted[1] and _HAS_AVX2_ONLY and _is_lone_volume(x, geometry):  # its weight's gradient would be unfolded
        dx = _backward(grad, x, weight, None, *geometry, [True, False, False])[0] if wanted[0] else None
        dw = _gradients_by_planes(grad, x, weight, geometry, [False, True])[1]
    elif wanted[1] and (dw := _faster_weight_gradient(grad, x, weight, geometry)) is not None:
        dx = _backward(grad, x, weight, None, *geometry, [True, False, False])[0] if wanted[0] else None
    else:
        return _backward(grad, x, weight, grad.shape[1:2] if wanted[2] else None, *geometry, wanted)
    return dx, dw, grad.movedim(1, -1).flatten(0, -2).sum(0) if wanted[2] else None


def _faster_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor | None:
    if _prefers_channels_first(x, weight, geometry):
        return _channels_first_weight_gradient(grad, x, weight, geometry)
    is_depthwise = geometry.groups > 1 and weight.shape[:2] == (geometry.groups, 1) and not geometry.transposed
    if is_depthwise and x.is_cpu and geometry.dilation == (1, 1) and weight.shape[3] in _WIDE_WINDOWS:
        return native.depthwise_gradient(grad, x, weight.shape[2:], geometry.stride, geometry.padding)
    return None


def _is_tiny(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """Then unfolding it takes less time than oneDNN needs to start."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype is torch.float32
    return is_plain and _unfolds_to_little(x.shape, x.stride(), weight.shape, weight.stride(), geometry)


@functools.lru_cache(maxsize=4096)
def _unfolds_to_little(
    x: torch.Size, strides: tuple[int, ...], weight: torch.Size, weight_strides: tuple[int, ...], geometry: Geometry
) -> bool:
    if len(x) != 4 or geometry.transposed or geometry.groups > 1 or max(geometry.dilation) > 1 or 0 in (*x, *weight):
        return False
    # Called directly, the backward kernel misreads other layouts.
    dense = [(shape[1:].numel(), 1, shape[3] * shape[1], shape[1]) for shape in (x, weight)]
    if strides != dense[0] or any(n > 1 and a != b for n, a, b in zip(weight, weight_strides, dense[1], strict=True)):
        return False
    return max(x.numel() * weight[2:].numel() / math.prod(geometry.stride), weight.numel()) <= _TINY


def _for_one_thread(x: Tensor, weight: Tensor, geometry: Geometry) -> Geometry:
    """There PyTorch keeps a small batch's 1×1 window from oneDNN, at half the speed, unless it is dilated."""
    is_missed = torch.get_num_threads() == 1 and geometry == POINTWISE and weight.shape[2:] == (1, 1)
    return geometry._replace(dilation=(2, 2)) if is_missed and suits_onednn(x) else geometry


def _is_lone_volume(x: Tensor, geometry: Geometry) -> bool:
    return x.dim() == 5 and x.shape[0] == 1 and geometry.groups == 1 and suits_onednn(x)


def _misses_onednn(x: Tensor, geometry: Geometry) -> bool:
    """PyTorch gives a lone volume with a small cross-section to a slow kernel that unfolds it whole."""
    return _is_lone_volume(x, geometry) and math.prod(x.shape[1:4]) <= _SMALL_SECTION


def _prefers_channels_first(x: Tensor, weight: Tensor, geometry: Geometry) -> bool:
    """For the weight's gradient."""
    if max(geometry.stride) > 1 and x.is_cpu and math.prod(weight.shape[2:]) == 1 and min(weight.shape[:2]) < _BLOCK:
        return True  # in channels-last, oneDNN gets these wrong and writes past its buffer
    # With AVX2, channels-last falls to a third of the speed as an image leaves the cache.
    (outputs, inputs, *window), shape = weight.shape, x.shape
    if not _HAS_AVX2_ONLY or inputs < _MANY_CHANNELS or len(shape) != 4 or geometry.transposed or geometry.groups > 1:
        return False
    is_large = math.prod(shape[1:]) >= _LARGE_IMAGE and outputs >= _MANY_CHANNELS / 2
    return is_large and math.prod(window) > 1 and suits_onednn(x)


def _channels_first_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """A few images at a time, since each is copied once here and once more by oneDNN."""
    total, count = None, max(-(-_LARGE_IMAGE // max(math.prod(x.shape[1:]), 1)), 1)
    for pair in zip(grad.split(count), x.split(count), strict=True):
        planar = *map(_channels_first, pair), weight.new_empty(weight.shape)
        dw = _backward(*planar, None, *geometry, [False, True, False])[1]
        total = dw if total is None else total.add_(dw)
    assert total is not None
    return total


def _channels_first(images: Tensor) -> Tensor:
    result = images.new_empty(images.shape)
    for target, image in zip(result, images, strict=True):  # only matrices are transposed in blocks
        target.flatten(1).copy_(image.flatten(1))
    return result


def _planes(volume: Tensor, depths: slice = slice(None)) -> Tensor:
    """A lone channels-last volume as a batch of channels-last images."""
    return volume[0, :, depths].transpose(0, 1)


def _dense(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)


def _taps(x: Tensor, y: Tensor, weight: Tensor, geometry: Geometry) -> Iterator[tuple[int, slice, slice]]:
    """Each depth of the window joins some planes of the input to as many of the output."""
    stride, (near, far) = geometry.stride[0], (x.shape[2], y.shape[2])[:: 1 if geometry.transposed else -1]
    for tap in range(weight.shape[2]):
        shift = tap * geometry.dilation[0] - geometry.padding[0]
        first, stop = max(-(shift // stride), 0), min((far - 1 - shift) // stride + 1, near)
        if first < stop:
            run, strided = slice(first, stop), slice(first * stride + shift, (stop - 1) * stride + shift + 1, stride)
            yield (tap, run, strided) if geometry.transposed else (tap, strided, run)


def _transposed_by_planes(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    axes = zip(x.shape[2:], weight.shape[2:], *geometry[:3], geometry.output_padding, strict=True)
    sizes = [(n - 1) * stride - 2 * pad + spacing * (k - 1) + 1 + more for n, k, stride, pad, spacing, more in axes]
    y = x.new_empty((1, *sizes, weight.shape[1])).copy_(0 if bias is None else bias).movedim(-1, 1)  # type: ignore[arg-type]
    for tap, inputs, outputs in _taps(x, y, weight, geometry):
        added = torch.convolution(_planes(x, inputs), _dense(weight[:, :, tap]), None, *geometry.of_planes)
        _planes(y, outputs).add_(added)
    return y


def _gradients_by_planes(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    dx = torch.zeros_like(x, memory_format=torch.channels_last_3d) if wanted[0] else None
    dw = torch.zeros_like(weight) if wanted[1] else None
    flat, images = geometry.of_planes, (_planes(grad), _planes(x))
    # Every depth of the window reads nearly all planes, so they are transposed once.
    is_planar = dw is not None and _prefers_channels_first(images[1], weight[:, :, 0], flat)
    planar: Any = list(map(_channels_first, images)) if is_planar else None
    for tap, inputs, outputs in _taps(x, grad, weight, geometry):
        kernel, mask = _dense(weight[:, :, tap]), [dx is not None, dw is not None and not is_planar, False]
        if any(mask):
            found = _backward(_dense(images[0][outputs]), _dense(images[1][inputs]), kernel, None, *flat, mask)
        if dx is not None:
            _planes(dx, inputs).add_(found[0])
        if is_planar:
            only_weight = (kernel.new_empty(kernel.shape), None, *flat, [False, True, False])
            found = _backward(planar[0][outputs], planar[1][inputs].contiguous(), *only_weight)
        if dw is not None:
            dw[:, :, tap] = found[1]
    return dx, dw
