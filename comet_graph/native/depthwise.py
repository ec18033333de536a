"""The one convolution kernel of our own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.native.loading import kernels

_CHANNELS_AT_ONCE = 8


def depthwise_gradient(
    grad: Tensor, x: Tensor, window: tuple[int, ...], stride: tuple[int, ...], padding: tuple[int, ...]
) -> Tensor | None:
    """The weight's gradient for an undilated 2-D convolution with one filter a channel. None if no kernel suits."""
    is_plain = all(type(each) is Tensor and each.dtype is torch.float32 and not each.is_neg() for each in (grad, x))
    if not is_plain or not x.is_cpu or not grad.numel() or x.shape[1] % _CHANNELS_AT_ONCE:
        return None
    if (module := kernels("depthwise_kernel")) is None:
        return None
    return module.depthwise_gradient(grad, F.pad(x, [padding[1]] * 2 + [padding[0]] * 2), window, stride)
