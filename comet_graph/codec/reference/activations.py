"""Smooth activations, as PyTorch has them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.codec.vectors import Activation


def activate(x: Tensor, kind: Activation) -> Tensor:
    return F.silu(x) if kind == "silu" else F.gelu(x, approximate="none" if kind == "gelu" else "tanh")


def activation_gradient(grad: Tensor, x: Tensor, kind: Activation) -> Tensor:
    if kind == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="none" if kind == "gelu" else "tanh")
