"""The fused operations of a norm. Each queues one kernel and returns."""

import functools
import math
from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec import reference
from comet_graph.codec.cuda import jobs
from comet_graph.codec.cuda.backend import collectors, launch_decoder
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import BLOCK, Layout
from comet_graph.codec.packed import CODERS, Buffer, Packed, PackedBits
from comet_graph.codec.vectors import Moments, NormSettings, Vector

_SUMS_WARPS = 4096  # about what a large GPU runs at once. It is the same on every GPU, so that the sums are too.
_VECTORS = len(Vector)

moments = reference.moments  # PyTorch's kernel already takes them in one pass


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    channels, dtype = weight.numel(), torch.float32
    table = found.mean.new_empty((_VECTORS, channels), dtype=dtype)
    pairs: list[int] = []
    for pair in (found, used, (weight, bias), running):
        is_narrow = pair is not None and pair[0].dtype is not torch.float32
        pairs += (0, 0, False) if pair is None else (pair[0].data_ptr(), pair[1].data_ptr(), is_narrow)
        if pair is not None and is_narrow:
            dtype = pair[0].dtype
    job = (table.data_ptr(), channels, *pairs, settings.group, *settings.numbers())
    collectors[table.device].device.launch(jobs.NORM_TABLE, dtype, -(-channels // 32), *job)
    return table


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    found = moments(x)
    return norm_table(found, found, weight, bias, running, settings)


@functools.lru_cache(maxsize=4096)
def _fields_without_code(layout: Layout) -> jobs.Fields:
    """An EncodeJob after its x."""
    return 0, 0, 0, 0, 0, *jobs.code_fields(layout, Grid(1.0), True), layout.chunks, 0


def normalise(x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    rest = (table.data_ptr(), layout.columns, 0 if addend is None else addend.data_ptr(), out.data_ptr(), leak)
    job = (x.data_ptr(), *_fields_without_code(layout), *rest)
    collectors[x.device].device.launch(jobs.NORMALISE, x.dtype, layout.chunks, *job)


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
    code = (*jobs.code_fields(layout, grid), layout.chunks, CODERS.index(coder))
    rest = (table.data_ptr(), layout.columns, 0 if addend is None else addend.data_ptr(), out.data_ptr(), leak)
    return collectors[x.device].fill(jobs.NORMALISE_AND_ENCODE, x, layout, site, code + rest)


@functools.lru_cache(maxsize=4096)
def _normal_fields(table: int, channels: int) -> jobs.Fields:
    """The decoder's scale and offset for x̂, given a table's address."""
    row = 4 * channels
    return table + row * Vector.INVERSE_STD, 1, 0.0, table + row * Vector.NORMAL_AT_ORIGIN, 1, 0.0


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
    gates = (0, gate.words.data_ptr()) if isinstance(gate, PackedBits) else (0 if gate is None else gate.data_ptr(), 0)
    grads, target = (grad.data_ptr(), 0 if extra is None else extra.data_ptr()), 0 if out is None else out.data_ptr()
    rest = (table.data_ptr(), channels, *grads, *gates, target, sums.data_ptr(), warps, fresh, leak)
    launch_decoder(jobs.NORM_SUMS, packed, 0, None, _normal_fields(table.data_ptr(), channels), False, rest, warps)
    return sums


def norm_correction(sums: Tensor, table: Tensor, share: float, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor]:
    _, rows, channels = sums.shape
    weight_grad, bias_grad = table.new_empty(channels, dtype=dtype), table.new_empty(channels, dtype=dtype)
    job = (table.data_ptr(), channels, sums.data_ptr(), rows, weight_grad.data_ptr(), bias_grad.data_ptr())
    collectors[table.device].device.launch(jobs.NORM_CORRECTION, dtype, channels // group, *job, group, share)
    return weight_grad, bias_grad


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    place = (table.data_ptr(), packed.layout.columns)
    rest = (*place, grad.data_ptr(), out.data_ptr())
    launch_decoder(jobs.NORM_GRADIENT, packed, 0, None, _normal_fields(*place), False, rest)
