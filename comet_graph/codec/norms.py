"""A norm with its addition and activation, fused with the codec. Each function is one launch.

These run for every tile, so they check nothing but what `fuses` does. An activation is given by its `leak`, the slope
below zero: 0 for ReLU, 1 for none. `SILU` stands for that activation, which takes no addend and no gate.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec import backends, reference
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import layout_by_channel
from comet_graph.codec.packed import Packed, PackedBits, check_addressable
from comet_graph.codec.vectors import Moments, NormSettings

KERNEL_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def fuses(x: Tensor, *alike: Tensor | None) -> bool:
    """Whether x is dense with its channels innermost, and the others have its shape, type and order in memory."""
    if type(x) is not Tensor or x.dtype not in KERNEL_TYPES or x.is_neg():
        return False
    layout = layout_by_channel(x.shape, x.stride())
    if layout is None:
        return False
    for other in alike:
        if other is None:
            continue
        if type(other) is not Tensor or other.dtype != x.dtype or other.device != x.device or other.is_neg():
            return False
        if other.shape != layout.shape or (other.stride() != layout.strides and not layout.matches(other)):
            return False
    return True


def moments(x: Tensor) -> Moments:
    """Per channel, in at least float32. Takes any x."""
    return (backends.backend_for(x) if fuses(x) else reference).moments(x)


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    """A row for each `Vector`. The grid follows the `found` moments, the layer normalises by the `used` ones, and the
    `running` ones move towards those that were found, with no change of version. Takes vectors of any type."""
    is_plain = _are_plain(weight.shape, found, used, (weight, bias), running)
    backend = backends.backend_for(found.mean) if is_plain else reference
    return backend.norm_table(found, used, weight, bias, running, settings)


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    """`norm_table` for x's own moments. Takes any x."""
    if fuses(x) and _are_plain(x.shape[1:2], (weight, bias), running):
        return backends.backend_for(x).measured_table(x, weight, bias, running, settings)
    found = moments(x)
    return norm_table(found, found, weight, bias, running, settings)


def _are_plain(shape: torch.Size, *pairs: tuple[Tensor, Tensor] | None) -> bool:
    narrow = torch.float32
    for a, b in filter(None, pairs):
        if not (a.dtype is b.dtype and a.shape == b.shape == shape and a.is_contiguous() and b.is_contiguous()):
            return False
        if a.dtype is not torch.float32:
            if a.dtype not in KERNEL_TYPES or narrow not in (torch.float32, a.dtype):
                return False
            narrow = a.dtype
    return True


def normalise(x: Tensor, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    """Writes activation(norm(x) + addend) to `out`, which may be x or the addend."""
    layout = layout_by_channel(x.shape, x.stride())
    assert layout is not None
    backends.backend_for(x).normalise(x, layout, table, addend, leak, out)


def normalise_and_encode(
    x: Tensor,
    table: Tensor,
    addend: Tensor | None,
    leak: float,
    out: Tensor,
    grid: Grid,
    coder: str,
    site: Hashable = None,
) -> Packed:
    """`normalise`, and x's code on a grid of the table's step and origin. `site` is as for `encode`."""
    layout = layout_by_channel(x.shape, x.stride())
    assert layout is not None
    check_addressable(layout, x.element_size())
    buffer = backends.backend_for(x).normalise_and_encode(x, layout, table, addend, leak, out, grid, coder, site)
    return Packed(buffer, layout, x.dtype, grid, coder)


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
    """Takes `grad + extra` back through the activation, writes that g to `out`, and adds Σ g·x̂ and Σ g to `sums`.

    The gate is open where a tensor isn't 0, where a mask is set, or with None where the split code is above its origin.
    `out` may be any of the other tensors. `sums` is None or an earlier result, for `norm_correction` alone to read.
    """
    return backends.backend_for(grad).norm_sums(packed, table, grad, extra, gate, leak, out, sums)


def norm_correction(
    sums: Tensor, table: Tensor, count: int, dtype: torch.dtype = torch.float32, group: int = 1
) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's gradients, in `dtype`. Sets the table's slope and offset for statistics taken over
    `count` values of each channel and `group` channels, or to 0 if `count` is."""
    return backends.backend_for(table).norm_correction(sums, table, 1 / count if count else 0.0, dtype, group)


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    """Writes the input's gradient, gain * grad + slope * x̂ + offset, to `out`, which may be `grad`."""
    backends.backend_for(grad).norm_gradient(packed, table, grad, out)
