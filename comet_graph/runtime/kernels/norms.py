"""Norms whose statistics span tiles. One protocol serves Batch, Group and InstanceNorm.

Forward takes partial moments, combines them, and applies them tile by tile. Backward treats the statistics as
constants while it gathers partial sums, and then adds a correction for the gradient that flows through them.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.codec import Moments, Vector
from comet_graph.codec.norms import KERNEL_TYPES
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
from comet_graph.runtime.running_statistics import momentum_now
from comet_graph.runtime.tiles import Part, joined, take

_norm_backward = torch.ops.aten.native_batch_norm_backward.default


def _row(vector: Vector) -> Any:
    return property(lambda statistics: statistics.row(vector))


@dataclass(eq=False)
class Statistics:
    """Vectors with an entry per channel, for the whole batch or for one sample. `codec.Vector` describes them."""

    table: Tensor
    eps: float
    count: int  # values per channel
    affine_type: torch.dtype  # of the layer's own weight and bias
    _rows: dict[Vector, Tensor] = field(default_factory=dict)

    mean, var, inverse_std = _row(Vector.MEAN), _row(Vector.VARIANCE), _row(Vector.INVERSE_STD)
    weight, bias, gain = _row(Vector.WEIGHT), _row(Vector.BIAS), _row(Vector.GAIN)

    def row(self, vector: Vector) -> Tensor:
        if vector not in self._rows:
            self._rows[vector] = self.table.select(0, vector)
        return self._rows[vector]

    def fuses(self, x: Tensor, addend: Tensor | None = None) -> bool:
        return self.table.dtype == torch.float32 and codec.fuses(x, addend)

    def apply(self, x: Tensor) -> Tensor:
        if not self.fuses(x):
            return torch.native_batch_norm(x, self.weight, self.bias, self.mean, self.var, False, 0.0, self.eps)[0]
        out = torch.empty_like(x)
        codec.normalise(x, self.table, None, 1.0, out)
        return out


class LiveNorm(Pointwise):
    """Inputs: x, weight, bias, and any running statistics."""

    eps: float
    sets: list[Statistics]
    dtype: torch.dtype  # of the output
    grid: tuple[Any, ...] = ()  # of the input's code, which sets it before `begin`: fields of `NormSettings`
    group = 1  # channels that share their statistics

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
        if self.group == 1:
            return vector
        return vector.unflatten(-1, (-1, self.group)).mean(-1).repeat_interleave(self.group, -1)

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        x, *self.vectors = padded(inputs, 5)
        shape = self.shapes[0]
        for own in self.shapes[1:]:
            if own and own[0] != shape[1]:
                raise CometError(f"This norm has {own[0]} channels, but its input has shape {list(shape)}.")
        if x is None:
            return
        if len(parts) == 1:
            return self.measure([(parts[0], x)])
        if not x.is_cpu or codec.fuses(x):  # PyTorch's CPU kernel takes two passes, and sums tiles more exactly
            parts = list(dict.fromkeys(Part(part.rows if self.one_sample else None) for part in parts))
        # The last tiles are still in cache, and the first are needed next.
        self.measure([(part, take(x, part)) for part in reversed(parts)])

    def measure(self, tiles: Iterable[tuple[Part, Tensor]]) -> None:
        """Makes `sets` from the tiles of the input, which it reads only if it must."""
        raise NotImplementedError

    def _moments(self, tiles: Iterable[tuple[Part, Tensor]]) -> list[Moments]:
        found: dict[int, list[tuple[int, Tensor, Tensor]]] = {}
        for part, x in tiles:
            found.setdefault(self.place(part), []).append((x.numel(), *codec.moments(x)))
            del x
        return [_combined(found[place]) for place in sorted(found)]

    def _statistics(
        self, found: Moments, used: Moments, count: int, running: Moments | None = None, momentum: float = 0.0
    ) -> Statistics:
        weight, bias = self.vectors[:2]
        if weight is None or bias is None:
            given = bias if weight is None else weight
            ones, zeros = _neutral(len(found.mean), (found.mean if given is None else given).dtype, found.mean)
            weight, bias = ones if weight is None else weight, zeros if bias is None else bias
        affine_type = torch.promote_types(weight.dtype, bias.dtype)
        settings = codec.NormSettings(self.eps, count, momentum, *self.grid)._replace(group=self.group)
        return Statistics(codec.norm_table(found, used, weight, bias, running, settings), self.eps, count, affine_type)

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
        x, grad = inputs[0], _laid_out_as(inputs[0], grad)
        with_dx = needs[0] and grad.is_cpu  # CUDA's own comes back channels-first
        dx, *sums = _norm_backward(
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

    def correct_from(self, place: int, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Completes a table from the fused kernels' sums. Returns the gradients of the weight and the bias."""
        stats = self.sets[place]
        # The gradients of several sets are added up first, so those stay wide.
        is_final = len(self.sets) == 1 and stats.affine_type in KERNEL_TYPES
        dtype = stats.affine_type if is_final else torch.float32
        return codec.norm_correction(sums, stats.table, stats.count if self.uses_batch else 0, dtype, self.group)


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
        running = None if running_mean is None else Moments(running_mean, running_var)
        if self.uses_batch:
            (weight, bias), momentum = self.vectors[:2], momentum_now(self.momentum)
            if isinstance(tiles, list) and len(tiles) == 1 and weight is not None and bias is not None:
                settings = codec.NormSettings(self.eps, count, momentum, *self.grid)
                table = codec.measured_table(tiles[0][1], weight, bias, running, settings)
                self.sets = [Statistics(table, self.eps, count, torch.promote_types(weight.dtype, bias.dtype))]
            else:
                found = self._moments(tiles)[0]
                self.sets = [self._statistics(found, found, count, running, momentum)]
            return
        used = Moments(running_mean, running_var)
        # The code's grid follows the batch even where the layer doesn't.
        self.sets = [self._statistics(self._moments(tiles)[0] if self.grid else used, used, count)]

    def whole_backward(self, grad: Tensor, x: Tensor) -> Gradients:
        """With the whole batch at hand, one call gives the gradient through the statistics too."""
        stats = self.sets[0]
        saved = (stats.mean, stats.inverse_std)
        return _norm_backward(_laid_out_as(x, grad), x, stats.weight, None, None, *saved, True, self.eps, [True] * 3)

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

    def compute(self, inputs: Inputs) -> Tensor:
        return GroupNorm(self.groups, self.eps).plain(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def measure(self, tiles: Iterable[tuple[Part, Tensor]]) -> None:
        self.group, count = self.shapes[0][1] // self.groups, math.prod(self.shapes[0][2:])
        self.sets = [self._statistics(own, own, count) for own in self._moments(tiles)]


def _neutral(channels: int, dtype: torch.dtype, like: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of a norm that has none."""
    return like.new_ones(channels, dtype=dtype), like.new_zeros(channels, dtype=dtype)


def _laid_out_as(x: Tensor, grad: Tensor) -> Tensor:
    """Unequal layouts fall onto a path several times slower."""
    return grad if grad.stride()[1:] == x.stride()[1:] else torch.empty_like(x).copy_(grad)


def _scaled(x: Tensor, vector: Tensor) -> Tensor:
    return torch.mul(x, per_channel(vector, x), out=torch.empty_like(x))


def _combined(partial: Sequence[tuple[int, Tensor, Tensor]]) -> Moments:
    if len(partial) == 1:
        return Moments(*partial[0][1:])
    counts, means, variances = zip(*partial, strict=True)
    shares = [count / sum(counts) for count in counts]  # as numbers, since a tensor would be copied to the device
    mean = torch.stack(torch._foreach_mul(means, shares)).sum(0)
    around_mean = torch.stack(variances) + (torch.stack(means) - mean).square()
    return Moments(mean, torch.stack(torch._foreach_mul(around_mean.unbind(), shares)).sum(0))
