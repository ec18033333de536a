"""BatchNorm, the one kernel that couples the rows of a batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, other_than_channels, per_channel
from comet_graph.runtime.regions.slices import Rows, take

_FARTHEST_THRESHOLD = 1e4  # in standard deviations; float32 still resolves a step that far out


@dataclass
class BatchNorm(Kernel):
    """Statistics are taken before the slices, and the gradient through them is added after, by `correction`."""

    eps: float
    momentum: float
    frozen: int

    weights = (1, 2, 3, 4)
    needs_whole_batch = True

    @property
    def uses_batch(self) -> bool:
        return self.training and not self.frozen

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0,) if needs[1] or (needs[0] and self.uses_batch) else ()

    def begin(self, inputs: Inputs, slices: Sequence[Rows]) -> None:
        x, weight, bias, running_mean, running_var = inputs
        wide = torch.promote_types(x.dtype, torch.float32)
        self.count = x.numel() // max(x.shape[1], 1)
        if self.uses_batch and self.count < 2:
            raise CometError(
                f"BatchNorm needs more than one value per channel in train(), but got shape {tuple(x.shape)}. "
                "Use a larger batch, or drop the last one."
            )
        if self.uses_batch or self.has_backward:  # the code's grid follows the batch even where the layer doesn't
            self.batch_mean, batch_var = _statistics(x, slices, wide)
            self.batch_std = (batch_var + self.eps).sqrt()
        if self.uses_batch:
            self.mean, self.var = self.batch_mean, batch_var
            unbiased = batch_var * (self.count / (self.count - 1))
            # Through `data`, as torch's own kernel leaves the version alone, or a second forward would void the first.
            running_mean.data.lerp_(self.mean.to(running_mean.dtype), self.momentum)
            running_var.data.lerp_(unbiased.to(running_var.dtype), self.momentum)
        else:
            self.mean, self.var = running_mean.to(wide, copy=True), running_var.to(wide, copy=True)
        self.weight, self.bias = weight.to(wide, copy=True), bias.to(wide, copy=True)
        self.inverse_std = (self.var + self.eps).rsqrt()
        self.gain = self.weight * self.inverse_std

    @cached_property
    def shift(self) -> Tensor:
        return torch.addcmul(self.bias, self.mean, self.gain, value=-1)

    def compute(self, inputs: Inputs) -> Tensor:
        x = inputs[0]
        if scales_quickly(x):
            return torch.addcmul(per_channel(self.shift, x), x, per_channel(self.gain, x))
        return torch.native_batch_norm(x, self.weight, self.bias, self.mean, self.var, False, 0.0, self.eps)[0]

    def trace(self, rows: Rows, inputs: Inputs) -> Tensor:
        mean, var = (None, None) if self.uses_batch else (self.mean, self.var)
        weight, bias = (tensor.to(self.mean.dtype) for tensor in inputs[1:3])
        return F.batch_norm(inputs[0], mean, var, weight, bias, self.uses_batch, 0.0, self.eps)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        """Treats the statistics as constants. Returns both sums whenever `correction` will need them."""
        if not self.reads(needs):
            dx = (grad * per_channel(self.gain, grad)).to(grad.dtype) if needs[0] else None
            return dx, None, grad.sum(other_than_channels(grad), dtype=self.gain.dtype) if needs[2] else None
        x = inputs[0]
        if grad.stride() != x.stride():  # unequal layouts fall onto a path several times slower
            grad = torch.empty_like(x).copy_(grad)
        return torch.ops.aten.native_batch_norm_backward(
            grad, x, self.weight, self.mean, self.var, self.mean, self.inverse_std, False, self.eps,
            [needs[0], True, True],
        )  # fmt: skip

    def correction(self, weight_grad: Tensor, bias_grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient through the batch's statistics is `scale * (x - mean) + offset`."""
        factor = self.gain / -self.count
        return factor * self.inverse_std * weight_grad, factor * bias_grad

    def threshold(self) -> tuple[Tensor, Tensor]:
        """Per channel, the input at which the output crosses zero, and the sign of its slope there."""
        sign = torch.ones_like(self.gain).copysign(self.gain)
        # No value lies more than sqrt(count) deviations out, so a crossing beyond that can be moved in.
        reach = min(math.sqrt(self.count) + 1, _FARTHEST_THRESHOLD)
        distance = sign * (self.mean - self.bias / self.gain - self.batch_mean) / self.batch_std
        distance = distance.nan_to_num(nan=reach).clamp(-reach, reach)
        return self.batch_mean + sign * distance * self.batch_std, sign


def scales_quickly(x: Tensor) -> bool:
    """Whether plain arithmetic with a vector per channel beats BatchNorm's own kernel: its inner loop must be long."""
    return x.is_cpu and x.dtype == torch.float32 and x.dim() > 2 and x.stride(1) == 1 and x.shape[1] >= 64


def _statistics(x: Tensor, slices: Sequence[Rows], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Mean and biased variance per channel. On a CPU, slices stay in cache for the second pass and sum more exactly."""
    if x.device.type != "cpu" or len(slices) == 1:
        return _moments(x, dtype)
    slices = slices[::-1]  # the last are still in cache, and the first are needed next
    means, variances = map(torch.stack, zip(*(_moments(take(x, rows), dtype) for rows in slices), strict=True))
    shares = torch.tensor([(stop - start) / x.shape[0] for start, stop in slices], dtype=dtype)[:, None]
    mean = (shares * means).sum(0)
    return mean, (shares * (variances + (means - mean).square())).sum(0)


def _moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if type(x) is Tensor and x.device.type in ("cpu", "cuda") and x.numel():
        # Unused running statistics of the wide type make the results wide too.
        unused = x.new_zeros((2, x.shape[1]), dtype=dtype)
        return torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
    var, mean = torch.var_mean(x.to(dtype), other_than_channels(x), correction=0)
    return mean, var
