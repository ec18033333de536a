"""Activation functions."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import matching
from comet_graph.runtime.operators.registry import Keeps, operator


@operator(Keeps.OUTPUT)
def Relu(x: Tensor) -> Tensor:
    return torch.relu(x)


@operator(Keeps.OUTPUT)
def Sigmoid(x: Tensor) -> Tensor:
    return torch.sigmoid(x)


@operator(Keeps.OUTPUT)
def Tanh(x: Tensor) -> Tensor:
    return torch.tanh(x)


@operator(Keeps.INPUTS)
def HardSwish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@operator(Keeps.INPUTS)
def Mish(x: Tensor) -> Tensor:
    return F.mish(x)


@operator(Keeps.INPUTS)
def Softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@operator(Keeps.INPUTS)
def Softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@operator(Keeps.INPUTS)
def LeakyRelu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator(Keeps.INPUTS)
def PRelu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * matching(slope, x))


@operator(Keeps.INPUTS)
def Elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator(Keeps.INPUTS)
def Celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator(Keeps.INPUTS)
def Selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return gamma * F.elu(x, alpha)


@operator(Keeps.INPUTS)
def Gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator(Keeps.INPUTS)
def Swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x)


@operator(Keeps.INPUTS)
def SwiGLU(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return Swish(gate, alpha=alpha) * x


@operator(Keeps.INPUTS)
def GeGLU(gate: Tensor, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(gate, approximate=approximate) * x


@operator(Keeps.INPUTS)
def HardSigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return F.hardtanh(alpha * x + beta, 0.0, 1.0)


@operator(Keeps.INPUTS)
def Clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


@operator(Keeps.INPUTS)
def ThresholdedRelu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.threshold(x, alpha, 0.0)


@operator(Keeps.MASK)
def Shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)).to(x.dtype)


@operator(Keeps.OUTPUT)
def Softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.softmax(x, axis)


@operator(Keeps.OUTPUT)
def LogSoftmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.log_softmax(x, axis)


@operator()
def Hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if x.numel() == 0:
        return torch.zeros_like(x)
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)
