"""Error-bounded compression: checks the arguments and hands the work to a back end."""

from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec import backends
from comet_graph.codec.grid import Grid, Symbols, channel_values
from comet_graph.codec.layout import Rows
from comet_graph.codec.packed import CODERS, FORMAT_VERSION, Buffer, Packed, check_addressable, dense_floats
from comet_graph.errors import CometError


def compress(tensor: Tensor, error_bound: float) -> Packed:
    """Compress a floating-point tensor so that no value moves by more than `error_bound`.

    Zeros, NaN and infinities come back exactly, and so does a dense layout such as channels-last.
    """
    if not float(error_bound) >= 0:
        raise CometError(f"The error bound must be 0 or more, not {error_bound}.")
    return encode(tensor, Grid(2 * min(float(error_bound), torch.finfo(torch.float32).max)))


def decompress(packed: Packed) -> Tensor:
    """The tensor that `compress` was given, within its error bound."""
    if not isinstance(packed, Packed):
        raise CometError(f"decompress() takes what compress() returned, not a {type(packed).__name__}.")
    return decode(packed)


def encode(x: Tensor, grid: Grid, coder: str = "blocks", site: Hashable = None) -> Packed:
    """Round x to `grid` and pack the symbols. The coder changes size and speed, never the decoded values.

    `site` names a value that is encoded on every step. A GPU then sizes its room from the step before, and never waits.
    """
    if coder not in CODERS:
        raise CometError(f"There is no coder {coder!r}. Choose from {', '.join(CODERS)}.")
    x = dense_floats(x)
    grid, layout = grid.fitted(x)
    check_addressable(layout, x.element_size())
    if layout.count:
        buffer = backends.backend_for(x).encode(x, layout, grid, coder, site)
    else:
        buffer = Buffer(x.new_empty(0, dtype=torch.uint8))
    return Packed(buffer, layout, x.dtype, grid, coder)


def decode(
    packed: Packed,
    rows: Rows = None,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    rectify: bool = False,
    silu: bool = False,
) -> Tensor:
    """The rounded tensor x̃, or the range `rows` of its first dimension.

    With `scale` (default 1) or `offset` (default 0), the result is scale * (x̃ - origin) + offset.
    With `rectify` it is 0 exactly where the original had t <= 0, and nowhere else. With `silu` it passes through that.
    """
    if packed.version != FORMAT_VERSION:
        raise CometError(f"This tensor was packed in format {packed.version}; this release reads {FORMAT_VERSION}.")
    if rectify and packed.grid.symbols is Symbols.PLAIN:
        raise CometError("PLAIN symbols don't keep the sign, so they can't be rectified. Use SIGNED or SPLIT.")
    span = (0, packed.layout.shape) if rows is None else packed.layout.span(rows)
    if span is None:
        assert rows is not None
        return decode(packed, scale=scale, offset=offset, rectify=rectify, silu=silu)[rows[0] : rows[1]].clone()
    (start, shape), data = span, packed.buffer.data
    out = torch.empty_strided(shape, packed.layout.strides, dtype=packed.dtype, device=data.device)
    if scale is not None or offset is not None:
        scale, offset = out.new_ones(()) if scale is None else scale, out.new_zeros(()) if offset is None else offset
        scale, offset = channel_values(shape, out.device, scale=scale, offset=offset)
    if out.numel():
        backends.backend_for(data).decode(packed, start, out, scale, offset, rectify, silu)
    return out


def statistics(x: Tensor) -> Tensor:
    """The RMS, the non-zero share and the largest size of x's finite values, as float32 on x's device."""
    x = dense_floats(x)
    if not x.numel():
        return x.new_zeros(3, dtype=torch.float32)
    return backends.backend_for(x).statistics(x)
