"""Norms whose statistics span tiles. One protocol serves Batch, Group and InstanceNorm.

Forward takes partial moments, combines them, and applies them tile by tile. Backward treats the statistics as
constants while it gathers partial sums, and then adds a correction for the gradient that flows through them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.kernels.base import (
    Gradients,
    Inputs,
    Pointwise,
    named,
    other_than_channels,
    padded,
    per_channel,
)
from comet_graph.runtime.kernels.smooth import GroupNorm
from comet_graph.runtime.regions.slices import Part, joined, take
from comet_graph.runtime.running_statistics import momentum_now

_FARTHEST_THRESHOLD = 1e4  # in standard deviations; float32 still resolves a step that far out


@dataclass(eq=False)
class Statistics:
    """Vectors with an entry per channel, for the whole batch or for one sample."""

    mean: Tensor  # that the norm subtracts
    var: Tensor
    eps: float
    weight: Tensor
    bias: Tensor
    count: int  # values per channel
    moments: tuple[Tensor, Tensor] | None  # each channel's own mean and variance, which its code's grid follows

    def __post_init__(self) -> None:
        self.inverse_std = (self.var + self.eps).rsqrt()
        self.gain = self.weight * self.inverse_std

    @property
    def batch_mean(self) -> Tensor:
        assert self.moments is not None
        return self.moments[0]

    @cached_property
    def batch_std(self) -> Tensor:
        assert self.moments is not None
        return (self.moments[1] + self.eps).sqrt()

    @cached_property
    def shift(self) -> Tensor:
        return torch.addcmul(self.bias, self.mean, self.gain, value=-1)

    def apply(self, x: Tensor) -> Tensor:
        if scales_quickly(x):
            return torch.addcmul(per_channel(self.shift, x), x, per_channel(self.gain, x))
        return torch.native_batch_norm(x, self.weight, self.bias, self.mean, self.var, False, 0.0, self.eps)[0]

    def threshold(self) -> tuple[Tensor, Tensor]:
        """Per channel, the input at which the output crosses zero, and the sign of its slope there."""
        sign = torch.ones_like(self.gain).copysign(self.gain)
        # No value lies more than sqrt(count) deviations out, so a crossing beyond that can be moved in.
        reach = min(math.sqrt(self.count) + 1, _FARTHEST_THRESHOLD)
        distance = sign * (self.mean - self.bias / self.gain - self.batch_mean) / self.batch_std
        distance = distance.nan_to_num(nan=reach).clamp(-reach, reach)
        return self.batch_mean + sign * distance * self.batch_std, sign


class LiveNorm(Pointwise):
    """Inputs: x, weight, bias, and any running statistics."""

    eps: float
    sets: list[Statistics]
    dtype: torch.dtype  # of the output

    weights = (1, 2, 3, 4)
    needs_whole_batch = True  # or else the region makes its input twice
    plain_keeps = "input"

    @property
    def uses_batch(self) -> bool:
        """Whether the statistics come from the input."""
        return True

    def coupled(self, rank: int) -> Sequence[int]:
        return (1,)

    def place(self, part: Part) -> int:
        """Which of `sets` holds for a part."""
        return 0

    def pooled(self, vector: Tensor) -> Tensor:
        """For each channel, the mean over those that share its statistics."""
        return vector

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        x, *self.vectors = padded(inputs, 5)
        if wrong := {len(vector) for vector in self.vectors if vector is not None} - {self.shapes[0][1]}:
            raise CometError(f"This norm has {wrong.pop()} channels, but its input has shape {list(self.shapes[0])}.")
        if x is not None:
            if not x.is_cpu:  # on a CPU, tiles stay in cache for the second pass and sum more exactly
                parts = list(dict.fromkeys(Part(part.rows if self.one_sample else None) for part in parts))
            # The last tiles are still in cache, and the first are needed next.
            self.measure((part, take(x, part)) for part in reversed(parts))

    def measure(self, tiles: Iterable[tuple[Part, Tensor]]) -> None:
        """Makes `sets` from the tiles of the input, which it reads only if it must."""
        raise NotImplementedError

    def _moments(self, tiles: Iterable[tuple[Part, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        found: dict[int, list[tuple[int, Tensor, Tensor]]] = {}
        for part, x in tiles:
            found.setdefault(self.place(part), []).append((x.numel(), *_partial_moments(x)))
            del x
        return [_combined(found[place]) for place in sorted(found)]

    def _affine(self, like: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.vectors[:2]
        return (
            torch.ones_like(like) if weight is None else weight.to(like.dtype, copy=True),
            torch.zeros_like(like) if bias is None else bias.to(like.dtype, copy=True),
        )

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x = inputs[0]
        self.dtype = x.dtype
        if not self.one_sample or len(x) == 1:
            return self.sets[self.place(part)].apply(x)
        return joined(
            [each.apply(row) for each, row in zip(self.sets[self.place(part) :], x.split(1), strict=False)], 0
        )

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        """Treats the statistics as constants. Returns both sums whenever `corrections` will need them."""
        stats, needs = self.sets[self.place(part)], padded(needs, 3)
        if not (needs[1] or (needs[0] and self.uses_batch)):
            sums = grad.sum(other_than_channels(grad), dtype=stats.gain.dtype) if needs[2] else None
            return _scaled(grad, stats.gain) if needs[0] else None, None, sums
        x = inputs[0]
        if grad.stride()[1:] != x.stride()[1:]:  # unequal layouts fall onto a path several times slower
            grad = torch.empty_like(x).copy_(grad)
        with_dx = needs[0] and grad.is_cpu  # CUDA's own comes back channels-first
        dx, *sums = torch.ops.aten.native_batch_norm_backward(
            grad, x, stats.weight, stats.mean, stats.var, stats.mean, stats.inverse_std, False, self.eps,
            [with_dx, True, True],
        )  # fmt: skip
        return _scaled(grad, stats.gain) if needs[0] and not with_dx else dx, *sums

    def corrections(self, sums: Mapping[int, Tensor]) -> list[tuple[Tensor, Tensor]]:
        """For each set, the gradient through its statistics is `scale * (x - mean) + offset`."""
        found = []
        for place, stats in enumerate(self.sets):
            through = self.pooled(sums[place] * stats.weight) * (stats.inverse_std / -stats.count)
            found.append((through[0] * stats.inverse_std, through[1]))
        return found


@named("batch_norm")
@dataclass
class BatchNorm(LiveNorm):
    eps: float
    momentum: float
    frozen: int

    @property
    def uses_batch(self) -> bool:
        return self.training and not self.frozen

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0,) if any(needs[1:2]) or (needs[0] and self.uses_batch) else ()

    def plain(self, inputs: Inputs) -> Tensor:
        x, weight, bias, mean, var = padded(inputs, 5)
        return F.batch_norm(x, mean, var, weight, bias, self.uses_batch, self.momentum, self.eps)

    def measure(self, tiles: Iterable[tuple[Part, Tensor]]) -> None:
        shape, (running_mean, running_var) = self.shapes[0], self.vectors[2:]
        count = math.prod(shape) // max(shape[1], 1)
        if self.uses_batch and count < 2:
            raise CometError(
                f"BatchNorm needs more than one value per channel in train(), but got shape {tuple(shape)}. "
                "Use a larger batch, or drop the last one."
            )
        # The code's grid follows the batch even where the layer doesn't.
        moments = self._moments(tiles)[0] if self.uses_batch or self.has_backward else None
        if moments is None or not self.uses_batch:
            wide = torch.promote_types(running_mean.dtype, torch.float32)
            mean, var = running_mean.to(wide, copy=True), running_var.to(wide, copy=True)
        else:
            mean, var = moments
        if self.uses_batch and running_mean is not None:
            # Through `data`, as torch's own kernel leaves the version alone, or a second forward would void the first.
            momentum = momentum_now(self.momentum)
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((var * (count / (count - 1))).to(running_var.dtype), momentum)
        self.sets = [Statistics(mean, var, self.eps, *self._affine(mean), count, moments)]

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        stats = self.sets[0]
        mean, var = (None, None) if self.uses_batch else (stats.mean, stats.var)
        weight, bias = (None if x is None else x.to(stats.mean.dtype) for x in padded(inputs, 3)[1:3])
        return F.batch_norm(inputs[0], mean, var, weight, bias, self.uses_batch, 0.0, self.eps)


@named("tiled_group_norm")
@dataclass
class TiledGroupNorm(LiveNorm):
    """GroupNorm, or InstanceNorm with a group per channel, for samples that are too large to take whole."""

    groups: int
    eps: float

    one_sample = True
    precision = "full"

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))

    def place(self, part: Part) -> int:
        return 0 if part.rows is None else part.rows[0]

    def pooled(self, vector: Tensor) -> Tensor:
        if vector.shape[-1] == self.groups:
            return vector
        grouped = vector.unflatten(-1, (self.groups, -1))
        return grouped.mean(-1, keepdim=True).expand_as(grouped).flatten(-2)

    def compute(self, inputs: Inputs) -> Tensor:
        return GroupNorm(self.groups, self.eps).plain(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def measure(self, tiles: Iterable[tuple[Part, Tensor]]) -> None:
        moments, count = self._moments(tiles), math.prod(self.shapes[0][2:])
        affine, self.sets = self._affine(moments[0][0]), []
        for own_mean, own_var in moments:
            mean = self.pooled(own_mean)
            var = self.pooled(own_var + (own_mean - mean).square())
            self.sets.append(Statistics(mean, var, self.eps, *affine, count, (own_mean, own_var)))


def scales_quickly(x: Tensor) -> bool:
    """Whether plain arithmetic with a vector per channel beats BatchNorm's own kernel: its inner loop must be long."""
    return x.is_cpu and x.dtype == torch.float32 and x.dim() > 2 and x.stride(1) == 1 and x.shape[1] >= 64


def _scaled(x: Tensor, vector: Tensor) -> Tensor:
    return torch.mul(x, per_channel(vector, x), out=torch.empty_like(x))


def _partial_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mean and biased variance per channel, in at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if type(x) is Tensor and x.device.type in ("cpu", "cuda") and x.numel():
        # Unused running statistics of the wide type make the results wide too.
        unused = x.new_zeros((2, x.shape[1]), dtype=wide)
        return torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)
    var, mean = torch.var_mean(x.to(wide), other_than_channels(x), correction=0)
    return mean, var


def _combined(partial: Sequence[tuple[int, Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    if len(partial) == 1:
        return partial[0][1:]
    counts, means, variances = zip(*partial, strict=True)
    shares = [count / sum(counts) for count in counts]  # as numbers, since a tensor would be copied to the device
    mean = torch.stack(torch._foreach_mul(means, shares)).sum(0)
    around_mean = torch.stack(variances) + (torch.stack(means) - mean).square()
    return mean, torch.stack(torch._foreach_mul(around_mean.unbind(), shares)).sum(0)
