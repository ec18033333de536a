"""Turns a norm's tensors into jobs for the fused kernels."""

import array
import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from comet_graph.codec.cpu import norm_vectors, norms
from comet_graph.codec.cpu.launch import bits_of, decoding_job, run_encoder
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer, Packed, PackedBits
from comet_graph.codec.vectors import Moments, NormSettings, Vector
from comet_graph.native.kernels import compiled
from comet_graph.native.threads import run, run_alone, thread_count

_PARTS_PER_THREAD = 4  # so that a thread that falls behind can be helped
_VECTORS = len(Vector)
_SCALE_AT, _OFFSET_AT = 4 * Vector.INVERSE_STD, 4 * Vector.NORMAL_AT_ORIGIN  # in a table, in bytes per channel


def _parts(threads: int) -> int:
    return 1 if threads == 1 else _PARTS_PER_THREAD * threads


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def moments(x: Tensor) -> Moments:
    mean, variance = x.new_empty((2, x.shape[1]), dtype=torch.float32)
    _sums, job = _moment_sums(x, len(mean))
    run_alone(compiled(norm_vectors.finish_moments, x.dtype), (*job, mean.data_ptr(), variance.data_ptr()))
    return Moments(mean, variance)


def _moment_sums(x: Tensor, channels: int) -> tuple[array.array, tuple[int, ...]]:
    """The sums, and the start of a MomentsJob that points at them."""
    count, source = x.numel(), x.data_ptr()
    rows, threads = count // channels, thread_count(count)
    parts = _parts(threads)
    sums = array.array("d", bytes(16 * parts * channels))
    at = sums.buffer_info()[0]
    run(compiled(norms.moment_sums, x.dtype), (rows, channels, parts, source, at), threads)
    return sums, (channels, at, parts, rows, source)


@functools.lru_cache(maxsize=4096)
def _numbers(settings: NormSettings) -> array.array:
    return array.array("f", settings.numbers())


def norm_table(
    found: Moments, used: Moments, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
) -> Tensor:
    channels, numbers = weight.numel(), _numbers(settings)
    table = found.mean.new_empty((_VECTORS, channels))
    vectors = map(_address, (*found, *used, weight, bias, *(running or (None, None))))
    run_alone(compiled(norm_vectors.norm_table), (channels, table.data_ptr(), numbers.buffer_info()[0], *vectors))
    return table


def measured_table(x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings) -> Tensor:
    """The moments go straight to their rows."""
    channels, numbers = weight.numel(), _numbers(settings)
    table = weight.new_empty(_VECTORS, channels)
    (_sums, job), start = _moment_sums(x, channels), table.data_ptr()
    rows = (start, start + 4 * channels)
    averages = (running[0].data_ptr(), running[1].data_ptr()) if running else (0, 0)
    rest = (channels, start, numbers.buffer_info()[0], *rows, *rows, weight.data_ptr(), bias.data_ptr(), *averages)
    run_alone(compiled(norm_vectors.measured_table, x.dtype), job + rows + rest)
    return table


def _normalise_fields(x: Tensor, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), table.data_ptr(), _address(addend), bits_of(leak), out.data_ptr()


def normalise(x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor) -> None:
    threads = thread_count(layout.count)
    matrix = (layout.count // layout.columns, layout.columns, _parts(threads))
    run(compiled(norms.normalise, x.dtype), matrix + _normalise_fields(x, table, addend, leak, out), threads)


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
    kernel = compiled(norms.normalise_and_encode, x.dtype, grid.symbols)
    return run_encoder(kernel, x, layout, grid, coder, _normalise_fields(x, table, addend, leak, out))


def _normal_job(packed: Packed, table: int) -> tuple[int, ...]:
    """The decoder's job for x̂."""
    channels = packed.layout.columns
    affine = (table + _SCALE_AT * channels, channels, table + _OFFSET_AT * channels, channels)
    return decoding_job(packed, 0, packed.layout.count, 0, affine, False)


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
    threads, fresh = thread_count(packed.layout.count), sums is None
    if sums is None:
        sums = table.new_empty((_parts(threads), 2, packed.layout.columns), dtype=torch.float64)
    gates = (0, gate.words.data_ptr()) if isinstance(gate, PackedBits) else (_address(gate), 0)
    tensors = (grad.data_ptr(), _address(extra), *gates, _address(out))
    job = (*_normal_job(packed, table.data_ptr()), *tensors, bits_of(leak), sums.data_ptr(), sums.shape[0], fresh)
    run(compiled(norms.norm_sums, packed.dtype, packed.grid.symbols), job, threads)
    return sums


def norm_correction(sums: Tensor, table: Tensor, share: float) -> tuple[Tensor, Tensor]:
    parts, _, channels = sums.shape
    weight_grad, bias_grad = table.new_empty(channels), table.new_empty(channels)
    results = (weight_grad.data_ptr(), bias_grad.data_ptr())
    job = (channels, sums.data_ptr(), parts, table.data_ptr(), bits_of(share), *results)
    run_alone(compiled(norm_vectors.norm_correction), job)
    return weight_grad, bias_grad


def norm_gradient(packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None:
    address = table.data_ptr()
    job = (*_normal_job(packed, address), address, grad.data_ptr(), out.data_ptr())
    run(compiled(norms.norm_gradient, packed.dtype, packed.grid.symbols), job, thread_count(packed.layout.count))
