"""Smooth activations, which backward replays from a decoded value. On a CPU, PyTorch's cost more than the decoding."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.native.loading import kernels

Activation = Literal["silu", "gelu", "gelu_tanh"]


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Outside autograd. Agrees with PyTorch to within float32's rounding."""
    if x.is_cpu and suits_kernel(x) and (module := kernels("activation_kernels")):
        return module.launch(x, 0, kind)
    return F.silu(x) if kind == "silu" else F.gelu(x, approximate="none" if kind == "gelu" else "tanh")


def activation_gradient(grad: Tensor, x: Tensor, kind: Activation) -> Tensor:
    if x.is_cpu and suits_kernel(grad, x) and (module := kernels("activation_kernels")):
        return module.launch(x, grad.data_ptr(), kind)
    if kind == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="none" if kind == "gelu" else "tanh")


def suits_kernel(*tensors: Tensor) -> bool:
    """Whether the CPU's kernel takes an input, or a gradient and an input."""
    other, x = tensors[0], tensors[-1]
    for each in tensors:
        if type(each) is not Tensor or not each.is_cpu or each.dtype is not torch.float32 or each.is_neg():
            return False
    return other.shape == x.shape and _are_dense_alike(x.shape, x.stride(), other.stride())


@functools.lru_cache(maxsize=4096)
def _are_dense_alike(shape: torch.Size, strides: tuple[int, ...], others: tuple[int, ...]) -> bool:
    expected = 1
    for stride, other, size in sorted(zip(strides, others, shape, strict=True)):
        if size != 1 and not stride == other == expected:
            return False
        expected *= size
    return expected > 0
