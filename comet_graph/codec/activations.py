"""Smooth activations, which backward replays from a decoded value. On a CPU, PyTorch's cost more than the decoding."""

import torch
from torch import Tensor

from comet_graph.codec import backends, reference
from comet_graph.codec.layout import is_dense
from comet_graph.codec.vectors import Activation


def activate(x: Tensor, kind: Activation) -> Tensor:
    """Outside autograd. Back ends agree to within float32's rounding."""
    return _backend(x, x).activate(x, kind)


def activation_gradient(grad: Tensor, x: Tensor, kind: Activation) -> Tensor:
    return _backend(x, grad).activation_gradient(grad, x, kind)


def _backend(x: Tensor, other: Tensor) -> backends.Backend:
    for each in (x, other):
        if type(each) is not Tensor or not each.is_cpu or each.dtype is not torch.float32 or each.is_neg():
            return reference
    shape, strides = x.shape, x.stride()
    is_alike = other.shape == shape and all(
        n == 1 or a == b for n, a, b in zip(shape, strides, other.stride(), strict=True)
    )
    return backends.backend_for(x) if is_alike and 0 not in shape and is_dense(shape, strides) else reference
