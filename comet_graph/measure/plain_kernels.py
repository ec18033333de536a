"""Each region kernel as the ordinary PyTorch call that a hand-written model would make."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime import operators as op
from comet_graph.runtime.kernels.base import padded, torch_padding

Sizes = list[int]


def _symmetric(padding: Sizes) -> Sizes | None:
    begins, ends = padding[: len(padding) // 2], padding[len(padding) // 2 :]
    return begins if begins == ends else None


def _conv(x: Tensor, w: Tensor, b: Tensor | None = None, *, padding: Sizes, **options: Any) -> Tensor:
    inner = _symmetric(padding)
    x = x if inner else F.pad(x, torch_padding(padding))
    return (F.conv1d, F.conv2d, F.conv3d)[x.dim() - 3](x, w, b, padding=inner or 0, **options)


def _conv_transpose(x: Tensor, w: Tensor, b: Tensor | None = None, *, padding: Sizes, **options: Any) -> Tensor:
    function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[x.dim() - 3]
    return function(x, w, b, padding=padding[: x.dim() - 2], **options)


def _max_pool(x: Tensor, *, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: int) -> Tensor:
    pool: Callable[..., Tensor] = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[len(kernel) - 1]
    inner = _symmetric(padding)
    if inner and all(2 * pad <= size for pad, size in zip(inner, kernel, strict=True)):
        return pool(x, kernel, stride, inner, dilation, bool(ceil_mode))
    y = pool(F.pad(x, torch_padding(padding), value=-math.inf), kernel, stride, 0, dilation, bool(ceil_mode))
    if not ceil_mode:
        return y
    # Rounding up must not add a window that starts in the end padding.
    for axis, (size, begin, step) in enumerate(zip(x.shape[2:], padding, stride, strict=False), 2):
        y = y.narrow(axis, 0, min(y.shape[axis], math.ceil((size + begin) / step)))
    return y


def _avg_pool(x: Tensor, *, kernel: Sizes, stride: Sizes, padding: Sizes, **flags: int) -> Tensor:
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[len(kernel) - 1]
    return pool(x, kernel, stride, padding[: len(kernel)], **{name: bool(flag) for name, flag in flags.items()})


def _batch_norm(*inputs: Tensor, eps: float, momentum: float, frozen: int, training: bool) -> Tensor:
    x, weight, bias, mean, variance = inputs
    return F.batch_norm(x, mean, variance, weight, bias, training and not frozen, momentum, eps)


def _group_norm(x: Tensor, w: Tensor | None = None, b: Tensor | None = None, *, groups: int, eps: float) -> Tensor:
    return torch.group_norm(x, groups, torch.ones_like(b) if w is None and b is not None else w, b, eps)


def _attention(*inputs: Any, scale: float, causal: int, dropout: float, training: bool) -> Tensor:
    query, key, value, mask = padded(inputs, 4)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout * training, bool(causal), scale=scale)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    per_channel = slope.dim() >= x.dim() - 1 and slope.numel() == x.shape[1] == slope.shape[1 - x.dim()]
    return F.prelu(x, slope.flatten()) if per_channel or slope.numel() == 1 else torch.where(x > 0, x, x * slope)


def _hardsigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    is_torchs = math.isclose(alpha, 1 / 6, rel_tol=1e-6) and beta == 0.5
    return F.hardsigmoid(x) if is_torchs else F.hardtanh(x * alpha + beta, 0.0, 1.0)


def _resize(x: Tensor, *, scales: Sequence[float], mode: str, align_corners: int) -> Tensor:
    corners = None if mode.startswith("nearest") else bool(align_corners)
    return F.interpolate(x, None, tuple(scales), mode, corners)


FOLLOW_TRAINING = {"attention", "batch_norm", "drop_path", "dropout"}
PLAIN_KERNELS: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, inplace=False: a.add_(b) if inplace else a + b,
    "attention": _attention,
    "avg_pool": _avg_pool,
    "batch_norm": _batch_norm,
    "clip": lambda x, low, high: F.hardtanh(x, low, high),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "drop_path": op.DropPath,
    "dropout": lambda x, ratio, training: F.dropout(x, ratio, training),
    "elu": F.elu,
    "gelu": F.gelu,
    "group_norm": _group_norm,
    "hardsigmoid": _hardsigmoid,
    "hardswish": F.hardswish,
    "layer_norm": lambda x, w=None, b=None, *, dims, eps: F.layer_norm(x, x.shape[-dims:], w, b, eps),
    "leaky_relu": lambda x, alpha: F.leaky_relu(x, alpha),
    "linear": lambda x, w, b=None, *, transposed: F.linear(x, w.t() if transposed else w, b),
    "lrn": F.local_response_norm,
    "matmul": torch.matmul,
    "max_pool": _max_pool,
    "mean": lambda x, axes, keepdims: x.mean(axes, bool(keepdims)),
    "mish": F.mish,
    "mul": torch.mul,
    "prelu": _prelu,
    "relu": F.relu,
    "resize": _resize,
    "rms_norm": lambda x, w=None, *, dims, eps: F.rms_norm(x, x.shape[-dims:], w, eps),
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "softmax": lambda x, axis: x.softmax(axis),
    "softplus": F.softplus,
    "sub": torch.sub,
    "tanh": torch.tanh,
    "transpose": lambda x, perm: x.permute(perm),
}
