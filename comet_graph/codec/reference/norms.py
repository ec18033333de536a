"""The fused operations of a norm, one torch call at a time."""

from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer, Packed, PackedBits
from comet_graph.codec.reference.bits import unpack_mask
from comet_graph.codec.reference.tensors import decode, encode
from comet_graph.codec.vectors import SILU, Moments, NormSettings, Vector


def moments(x: Tensor) -> Moments:
    wide = torch.promote_types(x.dtype, torch.float32)
    if type(x) is Tensor and x.device.type in ("cpu", "cuda") and x.numel():
        # Unused running statistics of the wide type make the results wide too.
        unused = x.new_empty((2, x.shape[1]), dtype=wide)
        return Moments(*torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0))
    variance, mean = torch.var_mean(x.to(wide), _other_than_channels(x), correction=0)
    return Moments(mean, variance)


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    eps, momentum, bessel, step, largest_unit, reach = settings.numbers()
    wide = torch.promote_types(found.mean.dtype, torch.float32)
    found = Moments(found.mean.to(wide), found.variance.to(wide))
    mean, variance, weight, bias = (vector.detach().to(wide) for vector in (*used, weight, bias))
    if settings.group > 1:
        pooled = _pooled(mean, settings.group)
        mean, variance = pooled, _pooled(variance + (mean - pooled).square(), settings.group)
    inverse_std = 1 / (variance + eps).sqrt()
    gain, spread = weight * inverse_std, (found.variance + eps).sqrt()
    # A frozen layer takes no notice of an outlier, so its code mustn't either.
    origin, units = found.mean, torch.minimum(spread, (variance + eps).sqrt()).clamp(max=largest_unit)
    if reach:
        sign = torch.ones_like(gain).copysign(gain)
        distance = sign * (mean - bias / gain - found.mean) / spread
        origin = found.mean + sign * distance.nan_to_num(nan=reach).clamp(-reach, reach) * spread
        units = units * sign
    origin = origin.float().to(gain.dtype)  # grids are float32
    grid = (units, units * step, origin, (origin - mean) * gain + bias, (origin - mean) * inverse_std)
    zeros = torch.zeros_like(gain)
    table = torch.stack((mean, variance, inverse_std, weight, bias, gain, *grid, zeros, zeros))
    if running is not None:
        for old, new in zip(running, (found.mean, found.variance * bessel), strict=True):
            # Through `data`, as torch's own kernel leaves the version alone, or a second forward would void the first.
            old.data.copy_(old.data + (new - old.data) * momentum)
    return table


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    found = moments(x)
    return norm_table(found, found, weight, bias, running, settings)


def normalise(x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    mean, gain, bias = _spread(table, x, Vector.MEAN, Vector.GAIN, Vector.BIAS)
    y = ((x - mean) * gain + bias).to(x.dtype)
    if addend is not None:
        y = y + addend
    out.copy_(torch.nn.functional.silu(y) if leak == SILU else _leaked(y, ~(y < 0), leak))


def normalise_and_encode(
    x: Tensor,
    layout: Layout,
    table: Tensor,
    addend: Tensor | None,
    leak: float,
    out: Tensor,
    grid: Grid,
    coder: str,
    site: Hashable,
) -> Buffer:
    buffer = encode(x, layout, grid, coder, site)
    normalise(x, layout, table, addend, leak, out)
    return buffer


def norm_sums(
    packed: Packed,
    table: Tensor,
    grad: Tensor,
    extra: Tensor | None,
    gate: Tensor | PackedBits | None,
    leak: float,
    out: Tensor | None,
    sums: Tensor | None,
) -> Tensor:
    if extra is not None:
        grad = grad + extra
    if leak == SILU:
        weight, bias = _spread(table, grad, Vector.WEIGHT, Vector.BIAS)
        grad = torch.ops.aten.silu_backward(grad.float(), _normal(packed, table) * weight + bias).to(grad.dtype)
    elif leak != 1:
        if isinstance(gate, PackedBits):
            is_open = torch.empty_like(grad, dtype=torch.bool)
            unpack_mask(gate.words, 0, is_open)
        else:
            is_open = (_normal(packed, table, rectify=True) if gate is None else gate) != 0
        grad = _leaked(grad, is_open, leak)
    axes = _other_than_channels(grad)
    found = torch.stack([(grad.float() * _normal(packed, table)).sum(axes), grad.float().sum(axes)])
    if out is not None:
        out.copy_(grad)
    return found if sums is None else sums + found


def norm_correction(sums: Tensor, table: Tensor, share: float, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor]:
    table[Vector.SLOPE : Vector.OFFSET + 1] = _pooled(table[Vector.GAIN] * -share * sums, group) if share else 0
    return sums[0].to(dtype, copy=True), sums[1].to(dtype, copy=True)


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    gain, slope, offset = _spread(table, grad, Vector.GAIN, Vector.SLOPE, Vector.OFFSET)
    out.copy_(grad * gain + (_normal(packed, table) * slope + offset))


def _pooled(vectors: Tensor, group: int) -> Tensor:
    """For each channel, the mean over its group."""
    return vectors if group == 1 else vectors.unflatten(-1, (-1, group)).mean(-1).repeat_interleave(group, -1)


def _normal(packed: Packed, table: Tensor, rectify: bool = False) -> Tensor:
    out = packed.layout.empty(packed.shape, packed.dtype, packed.device)
    decode(packed, 0, out, table[Vector.INVERSE_STD], table[Vector.NORMAL_AT_ORIGIN], rectify, silu=False)
    return out


def _leaked(x: Tensor, is_open: Tensor, leak: float) -> Tensor:
    return torch.where(is_open, x, (x.float() * leak).to(x.dtype) if leak else 0)


def _spread(table: Tensor, like: Tensor, *vectors: Vector) -> list[Tensor]:
    return [table[vector].view(-1, *[1] * (like.dim() - 2)) for vector in vectors]


def _other_than_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]
