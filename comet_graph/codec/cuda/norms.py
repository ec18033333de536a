"""The fused operations of a norm. Each queues one kernel and returns."""

import math
from collections.abc import Hashable

from torch import Tensor

from comet_graph.codec import reference
from comet_graph.codec.cuda import jobs
from comet_graph.codec.cuda.backend import collector_for, launch_decoder, launch_encoder
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import BLOCK, Layout
from comet_graph.codec.packed import Buffer, Packed, PackedBits
from comet_graph.codec.vectors import Moments, NormSettings, Vector

_SUMS_WARPS = 4096  # about what a large GPU runs at once. It is the same on every GPU, so that the sums are too.
_NO_GRID = Grid(1.0)

moments = reference.moments  # PyTorch's kernel already takes them in one pass


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    channels = weight.numel()
    table = found.mean.new_empty((len(Vector), channels))
    vectors = map(_address, (*found, *used, weight, bias, *(running or (None, None))))
    job = (table.data_ptr(), channels, *vectors, *settings.numbers())
    collector_for(table.device).device.launch(jobs.NORM_TABLE, table.dtype, -(-channels // 32), *job)
    return table


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    found = moments(x)
    return norm_table(found, found, weight, bias, running, settings)


def normalise(x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    code = (
        x.data_ptr(),
        0,
        0,
        0,
        0,
        0,
        *jobs.shape_fields(layout, True),
        *jobs.grid_fields(_NO_GRID),
        layout.chunks,
        0,
    )
    rest = (table.data_ptr(), layout.columns, _address(addend), out.data_ptr(), leak)
    collector_for(x.device).device.launch(jobs.NORMALISE, x.dtype, layout.chunks, *code, *rest)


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
    rest = (table.data_ptr(), layout.columns, _address(addend), out.data_ptr(), leak)
    return launch_encoder(jobs.NORMALISE_AND_ENCODE, x, layout, grid, coder, site, rest)


def _normal_fields(packed: Packed, table: Tensor) -> jobs.Fields:
    """The decoder's scale and offset for x̂."""
    first, row = table.data_ptr(), 4 * packed.layout.columns
    return first + row * Vector.INVERSE_STD, 1, 0.0, first + row * Vector.NORMAL_AT_ORIGIN, 1, 0.0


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
    channels, fresh = packed.layout.columns, sums is None
    if sums is None:
        period = channels // math.gcd(channels, BLOCK)  # chunks after which the lanes have the same channels again
        warps = -(-min(packed.layout.chunks, _SUMS_WARPS) // period) * period
        sums = table.new_empty((2, warps * BLOCK // channels, channels))
    warps = sums.numel() // (2 * BLOCK)
    gates = (0, gate.words.data_ptr()) if isinstance(gate, PackedBits) else (_address(gate), 0)
    rest = (grad.data_ptr(), _address(extra), *gates, _address(out), sums.data_ptr(), warps, fresh, leak)
    launch_decoder(jobs.NORM_SUMS, packed, 0, None, _normal_fields(packed, table), False, rest, warps)
    return sums


def norm_correction(sums: Tensor, table: Tensor, share: float) -> tuple[Tensor, Tensor]:
    _, rows, channels = sums.shape
    weight_grad, bias_grad = table.new_empty(channels), table.new_empty(channels)
    job = (table.data_ptr(), channels, sums.data_ptr(), rows, weight_grad.data_ptr(), bias_grad.data_ptr(), share)
    collector_for(table.device).device.launch(jobs.NORM_CORRECTION, table.dtype, channels, *job)
    return weight_grad, bias_grad


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    rest = (table.data_ptr(), packed.layout.columns, grad.data_ptr(), out.data_ptr())
    launch_decoder(jobs.NORM_GRADIENT, packed, 0, None, _normal_fields(packed, table), False, rest)
