"""Turns a norm's tensors into jobs for the fused kernels."""

import array
import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec.cpu import norm_vectors, norms
from comet_graph.codec.cpu.launch import bits_of, run_decoder, run_encoder
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer, Packed, PackedBits
from comet_graph.codec.vectors import SILU, Moments, NormSettings, Vector
from comet_graph.native.kernels import compiled
from comet_graph.native.threads import run, run_alone, thread_count

_PARTS_PER_THREAD = 4  # so that a thread that falls behind can be helped
_VECTORS = len(Vector)
_SCALE_AT, _OFFSET_AT = 4 * Vector.INVERSE_STD, 4 * Vector.NORMAL_AT_ORIGIN  # in a table, in bytes per channel


def _parts(elements: int) -> int:
    threads = thread_count(elements)
    return 1 if threads == 1 else _PARTS_PER_THREAD * threads


def moments(x: Tensor) -> Moments:
    mean, variance = x.new_empty((2, x.shape[1]), dtype=torch.float32)
    _sums, job = _moment_sums(x, len(mean))
    run_alone(compiled(norm_vectors.finish_moments, x.dtype), (*job, mean.data_ptr(), variance.data_ptr()))
    return Moments(mean, variance)


def _moment_sums(x: Tensor, channels: int) -> tuple[array.array, tuple[int, ...]]:
    """The sums, and the start of a MomentsJob that points at them."""
    count, source = x.numel(), x.data_ptr()
    rows, parts = count // channels, _parts(count)
    sums = array.array("d", bytes(16 * parts * channels))
    at = sums.buffer_info()[0]
    run(compiled(norms.moment_sums, x.dtype), (rows, channels, parts, source, at), count)
    return sums, (channels, at, parts, rows, source)


@functools.lru_cache(maxsize=4096)
def _numbers(settings: NormSettings) -> array.array:
    return array.array("f", settings.numbers())


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    channels, numbers = weight.numel(), _numbers(settings)
    table = found.mean.new_empty((_VECTORS, channels), dtype=torch.float32)
    vectors = map(Tensor.data_ptr, (*found, *used, weight, bias, *(running or ())))
    types = (found.mean.dtype, used.mean.dtype, weight.dtype, running and running.mean.dtype)
    job = (channels, table.data_ptr(), numbers.buffer_info()[0], *vectors, *(() if running else (0, 0)))
    run_alone(compiled(norm_vectors.norm_table, *types), (*job, settings.group))
    return table


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    """The moments go straight to their rows."""
    channels, numbers = weight.numel(), _numbers(settings)
    table = weight.new_empty((_VECTORS, channels), dtype=torch.float32)
    (_sums, job), start = _moment_sums(x, channels), table.data_ptr()
    rows = (start, start + 4 * channels)
    averages = (running[0].data_ptr(), running[1].data_ptr()) if running else (0, 0)
    rest = (channels, start, numbers.buffer_info()[0], *rows, *rows, weight.data_ptr(), bias.data_ptr(), *averages)
    run_alone(
        compiled(norm_vectors.measured_table, x.dtype, weight.dtype, running and running.mean.dtype),
        (*job, *rows, *rest, settings.group),
    )
    return table


def _normalise_fields(x: Tensor, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), table.data_ptr(), 0 if addend is None else addend.data_ptr(), bits_of(leak), out.data_ptr()


def normalise(x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    matrix = (layout.count // layout.columns, layout.columns, _parts(layout.count))
    kernel = compiled(norms.normalise, x.dtype, leak == SILU)
    run(kernel, matrix + _normalise_fields(x, table, addend, leak, out), layout.count)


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
    kernel = compiled(norms.normalise_and_encode, x.dtype, grid.symbols, leak == SILU)
    return run_encoder(kernel, x, layout, grid, coder, _normalise_fields(x, table, addend, leak, out))


@functools.lru_cache(maxsize=4096)
def _normal_fields(table: int, channels: int) -> tuple[int, ...]:
    """The decoder's scale and offset for x̂, given a table's address."""
    return table + _SCALE_AT * channels, channels, table + _OFFSET_AT * channels, channels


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
    count, channels, fresh = packed.layout.count, packed.layout.columns, sums is None
    if sums is None:
        sums = table.new_empty((_parts(count), 2, channels), dtype=torch.float64)
    gates = (0, gate.words.data_ptr()) if isinstance(gate, PackedBits) else (0 if gate is None else gate.data_ptr(), 0)
    tensors = (grad.data_ptr(), 0 if extra is None else extra.data_ptr(), *gates, 0 if out is None else out.data_ptr())
    rest = (table.data_ptr(), *tensors, bits_of(leak), sums.data_ptr(), sums.shape[0], fresh)
    run_decoder(
        norms.norm_sums, packed, 0, count, 0, _normal_fields(table.data_ptr(), channels), False, rest, leak == SILU
    )
    return sums


def norm_correction(sums: Tensor, table: Tensor, share: float, dtype: torch.dtype, group: int) -> tuple[Tensor, Tensor]:
    parts, _, channels = sums.shape
    weight_grad, bias_grad = table.new_empty(channels, dtype=dtype), table.new_empty(channels, dtype=dtype)
    results = (weight_grad.data_ptr(), bias_grad.data_ptr())
    job = (channels, sums.data_ptr(), parts, table.data_ptr(), bits_of(share), group, *results)
    run_alone(compiled(norm_vectors.norm_correction, dtype), job)
    return weight_grad, bias_grad


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    address, layout = table.data_ptr(), packed.layout
    rest = (address, grad.data_ptr(), out.data_ptr())
    run_decoder(norms.norm_gradient, packed, 0, layout.count, 0, _normal_fields(address, layout.columns), False, rest)
