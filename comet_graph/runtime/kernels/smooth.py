"""Activations and per-sample normalisations whose derivative depends on the values themselves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from comet_graph import native
from comet_graph.native import Activation
from comet_graph.runtime.kernels.base import (
    Gradients,
    Inputs,
    Pointwise,
    channels_last,
    named,
    padded,
)
from comet_graph.runtime.tiles import Part

_MOMENTS = WeakIdKeyDictionary()  # of a LayerNorm's replay, by its input


class Smooth(Pointwise):
    smooth = True

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))


class Curved(Smooth):
    bend = 0.5


@dataclass(kw_only=True)
class Saturating(Curved):
    """Backward reads the input, since an error there is relative in the result. Else it needs the result exactly."""

    from_output: int = 0

    bend = 0.25
    plain_keeps = "output"

    def __post_init__(self) -> None:
        self.reads_output = bool(self.from_output)

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return () if self.from_output else (0,)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        result = output if self.from_output else self.compute(inputs)
        return (self.through(grad.to(result.dtype), result),)

    def through(self, grad: Tensor, result: Tensor) -> Tensor:
        raise NotImplementedError


@named("sigmoid")
class Sigmoid(Saturating):
    def compute(self, inputs: Inputs) -> Tensor:
        return torch.sigmoid(inputs[0])

    def through(self, grad: Tensor, result: Tensor) -> Tensor:
        return torch.ops.aten.sigmoid_backward(grad, result)


@named("tanh")
class Tanh(Saturating):
    bend = 0.125

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.tanh(inputs[0])

    def through(self, grad: Tensor, result: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, result)


@named("softmax")
@dataclass
class Softmax(Saturating):
    axis: int

    precision = "full"

    def coupled(self, rank: int) -> Sequence[int]:
        return (self.axis,)

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.softmax(inputs[0], self.axis)

    def through(self, grad: Tensor, result: Tensor) -> Tensor:
        return torch.ops.aten._softmax_backward_data(grad, result, self.axis, result.dtype)


@named("softplus")
class Softplus(Curved):
    bend = 0.25
    has_soft_tails = True

    def compute(self, inputs: Inputs) -> Tensor:
        return F.softplus(inputs[0])


@named("mish")
class Mish(Curved):
    has_soft_tails = True

    def compute(self, inputs: Inputs) -> Tensor:
        return F.mish(inputs[0])


class SelfGated(Curved):
    """An activation that we have a CPU kernel for."""

    has_soft_tails = True

    @property
    def kind(self) -> Activation:
        raise NotImplementedError

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return native.activate(inputs[0], self.kind)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (native.activation_gradient(grad, inputs[0], self.kind),)


@named("silu")
class Silu(SelfGated):
    kind = "silu"

    def compute(self, inputs: Inputs) -> Tensor:
        return F.silu(inputs[0])


@named("hardswish")
class HardSwish(Curved):
    def compute(self, inputs: Inputs) -> Tensor:
        return F.hardswish(inputs[0])

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (torch.ops.aten.hardswish_backward(grad, inputs[0]),)


@named("gelu")
@dataclass
class Gelu(SelfGated):
    approximate: str

    @property
    def kind(self) -> Activation:
        return "gelu" if self.approximate == "none" else "gelu_tanh"

    def compute(self, inputs: Inputs) -> Tensor:
        return F.gelu(inputs[0], approximate=self.approximate)


@named("hardsigmoid")
@dataclass
class HardSigmoid(Curved):
    alpha: float
    beta: float

    def plain(self, inputs: Inputs) -> Tensor:
        is_torchs = math.isclose(self.alpha, 1 / 6, rel_tol=1e-6) and self.beta == 0.5
        return F.hardsigmoid(inputs[0]) if is_torchs else self.compute(inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        return F.hardtanh(inputs[0] * self.alpha + self.beta, 0.0, 1.0)


@named("elu")
@dataclass
class Elu(Curved):
    alpha: float

    def compute(self, inputs: Inputs) -> Tensor:
        return F.elu(inputs[0], self.alpha)


@named("lrn")
@dataclass
class LocalResponseNorm(Smooth):
    size: int
    alpha: float
    beta: float
    k: float

    def coupled(self, rank: int) -> Sequence[int]:
        return (1,)

    def compute(self, inputs: Inputs) -> Tensor:
        x = inputs[0]
        wide = x.float() if x.element_size() < 4 else x  # the CPU has no narrow kernel
        return F.local_response_norm(wide, self.size, self.alpha, self.beta, self.k).to(x.dtype)


class Norm(Smooth):
    weights = (1, 2)
    precision = "full"


@named("layer_norm")
@dataclass
class LayerNorm(Norm):
    dims: int
    eps: float

    def coupled(self, rank: int) -> Sequence[int]:
        return range(rank - self.dims, rank)

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        return F.layer_norm(x, x.shape[-self.dims :], weight, bias, self.eps)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        if torch._C._current_graph_task_id() < 0:
            return self.compute(inputs)
        x, weight, bias = padded(inputs, 3)
        y, *moments = torch.native_layer_norm(x, x.shape[-self.dims :], weight, bias, self.eps)
        _MOMENTS[x] = (self.dims, self.eps, x._version), moments  # its own backward soon follows
        return y

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, weight, bias = padded(inputs, 3)
        key, moments = _MOMENTS.pop(x, (None, None))
        is_known = key == (self.dims, self.eps, x._version)
        x, shape, wanted = x.contiguous(), x.shape[-self.dims :], [bool(need) for need in padded(needs, 3)]
        moments = moments if is_known else torch.native_layer_norm(x, shape, weight, bias, self.eps)[1:]
        return torch.ops.aten.native_layer_norm_backward(grad.contiguous(), x, shape, *moments, weight, bias, wanted)


@named("rms_norm")
@dataclass
class RmsNorm(Norm):
    dims: int
    eps: float

    def coupled(self, rank: int) -> Sequence[int]:
        return range(rank - self.dims, rank)

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight = padded(inputs, 2)
        return F.rms_norm(x, x.shape[-self.dims :], weight, self.eps)


@named("group_norm")
@dataclass
class GroupNorm(Norm):
    groups: int
    eps: float

    def coupled(self, rank: int) -> Sequence[int]:
        return range(1, rank)

    def plain(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        weight = torch.ones_like(bias) if weight is None and bias is not None else weight
        return torch.group_norm(x, self.groups, weight, bias, self.eps)

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight, bias = padded(inputs, 3)
        if weight is None and bias is not None:
            weight = torch.ones_like(bias)
        if x.is_cpu and x.dim() == 3 and x.stride(1) == 1 and not x.is_contiguous():  # channels last, as an image
            return self.compute([x.unsqueeze(2), weight, bias]).squeeze(2)
        if x.is_cpu and x.dim() > 3 and x.element_size() >= 4 and not x.is_contiguous():
            # The channels-last kernel loses precision when the mean is large, and the result doesn't depend on it.
            means = x.detach().mean(list(range(2, x.dim()))).unflatten(1, (self.groups, -1))
            means = means.mean(2, keepdim=True).expand_as(means).flatten(1)
            x = (x - means.reshape(*means.shape, *[1] * (x.dim() - 2))).contiguous(memory_format=channels_last(x))
        else:
            x = x.contiguous()
        return torch.group_norm(x, self.groups, weight, bias, self.eps)
