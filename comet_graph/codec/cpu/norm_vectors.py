"""The kernels that work out a norm's per-channel vectors, as `reference/norms.py` does. Each runs on one thread."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from comet_graph.codec.vectors import Vector
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, stored_type, to_stored
from comet_graph.native.kernels import Field, read_job
from comet_graph.native.values import F32, F64, I32, LANES, Value


class MomentsJob(NamedTuple):
    channels: Field
    sums: Field
    parts: Field
    rows: Field
    source: Field
    mean: Field
    variance: Field


class TableJob(NamedTuple):
    channels: Field
    table: Field
    numbers: Field  # float32, as `NormSettings.numbers` gives them
    found_mean: Field
    found_variance: Field
    mean: Field
    variance: Field
    weight: Field
    bias: Field
    running_mean: Field  # or 0
    running_variance: Field
    group: Field


class CorrectionJob(NamedTuple):
    channels: Field
    sums: Field
    parts: Field
    table: Field
    share: Field  # the bits of a float64
    group: Field
    weight_grad: Field
    bias_grad: Field


class _Channels(NamedTuple):
    """Up to LANES neighbouring channels, out of `total`."""

    code: Code
    total: Value
    first: Value
    lanes: Value

    def load(self, address: Value, row: int = 0, dtype: torch.dtype = torch.float32) -> Value:
        vectors = self.code.array(address, stored_type(dtype))
        return from_stored(vectors.load_some(self.total * int(row) + self.first, self.lanes), dtype)

    def store(self, address: Value, values: Value, row: int = 0, dtype: torch.dtype = torch.float32) -> None:
        vectors = self.code.array(address, stored_type(dtype))
        vectors.store_some(self.total * int(row) + self.first, to_stored(values.to(F32), dtype), self.lanes)

    def add_parts(self, address: Value, parts: Value) -> list[Value]:
        sums, totals = self.code.array(address, F64), [self.code.variable(self.code.zeros(F64)) for _ in range(2)]
        with self.code.loop(0, parts) as part:
            for row, total in enumerate(totals):
                total.value += sums.load_some((part * 2 + row) * self.total + self.first, self.lanes)
        return [total.value for total in totals]


@contextlib.contextmanager
def _channels(code: Code, total: Value) -> Iterator[_Channels]:
    with code.loop(0, total, LANES) as first:
        yield _Channels(code, total, first, (total - first).min(LANES))


def _pool(code: Code, vector: Array, channels: Value, group: Value) -> None:
    """Gives each channel the mean over its group."""
    with code.when(group > 1), code.loop(0, channels // group) as number:
        members, total = vector.at(number * group), code.variable(code.value(0, F64))
        with code.loop(0, group) as member:
            total.value += members[member]
        with code.loop(0, group) as member:
            members[member] = total.value / group


def _row(code: Code, table: Value, channels: Value, vector: Vector) -> Array:
    return code.array(table, F32).at(channels * int(vector))


def finish_moments(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, MomentsJob)
    with _channels(code, job.channels) as some:
        distance, square = (total / job.rows for total in some.add_parts(job.sums, job.parts))
        first_row = from_stored(code.array(job.source, stored_type(dtype)).load_some(some.first, some.lanes), dtype)
        variance = square - distance * distance
        some.store(job.mean, distance + first_row)
        some.store(job.variance, (variance < 0).select(0, variance))


def norm_table(
    code: Code, fields: Array, found: torch.dtype, used: torch.dtype, affine: torch.dtype, running: torch.dtype | None
) -> None:
    job = read_job(fields, TableJob)
    eps, momentum, bessel, step, largest_unit, reach = (code.array(job.numbers, F32)[index] for index in range(6))
    # The given moments may lie in the table's first two rows, so the pooled ones are made in its last two.
    means, variances = (_row(code, job.table, job.channels, row) for row in (Vector.SLOPE, Vector.OFFSET))
    with _channels(code, job.channels) as some:
        some.store(means.address, some.load(job.mean, dtype=used))
    _pool(code, means, job.channels, job.group)
    with _channels(code, job.channels) as some:
        distance = (job.group > 1).select(some.load(job.mean, dtype=used) - some.load(means.address), 0)
        some.store(variances.address, some.load(job.variance, dtype=used) + distance * distance)
    _pool(code, variances, job.channels, job.group)
    with _channels(code, job.channels) as some:
        found_mean, found_variance = some.load(job.found_mean, dtype=found), some.load(job.found_variance, dtype=found)
        mean, variance = some.load(means.address), some.load(variances.address)
        weight, bias = some.load(job.weight, dtype=affine), some.load(job.bias, dtype=affine)
        one = mean.like(1)
        inverse_std = one / (variance + eps).sqrt()
        gain, spread = weight * inverse_std, (found_variance + eps).sqrt()
        sign = (reach > 0).select((gain.view(I32) < 0).select(-one, one), one)
        distance = (sign * (mean - bias / gain - found_mean) / spread).min(reach).max(-reach)  # NaN becomes `reach`
        origin = (reach > 0).select(found_mean + sign * distance * spread, found_mean)
        own = (variance + eps).sqrt()
        units = (spread > own).select(own, spread)
        units = (units > largest_unit).select(largest_unit, units) * sign
        grid = (units, units * step, origin, (origin - mean) * gain + bias, (origin - mean) * inverse_std)
        rows = (mean, variance, inverse_std, weight, bias, gain, *grid, one.like(0), one.like(0))
        for vector, values in zip(Vector, rows, strict=True):
            some.store(job.table, values, vector)
        if running is not None:
            for address, new in ((job.running_mean, found_mean), (job.running_variance, found_variance * bessel)):
                old = some.load(address, dtype=running)
                some.store(address, old + (new - old) * momentum, dtype=running)


def measured_table(
    code: Code, fields: Array, dtype: torch.dtype, affine: torch.dtype, running: torch.dtype | None
) -> None:
    """Its job is a MomentsJob and a TableJob."""
    finish_moments(code, fields, dtype)
    norm_table(code, fields.at(len(MomentsJob._fields)), torch.float32, torch.float32, affine, running)


def norm_correction(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, CorrectionJob)
    share = job.share.view(F64).to(F32)
    with _channels(code, job.channels) as some:
        factor, totals = some.load(job.table, Vector.GAIN) * -share, some.add_parts(job.sums, job.parts)
        for total, grad, vector in zip(totals, job[-2:], (Vector.SLOPE, Vector.OFFSET), strict=True):
            some.store(grad, total, dtype=dtype)
            some.store(job.table, (share == 0).select(0, factor * total), vector)
    for vector in (Vector.SLOPE, Vector.OFFSET):
        _pool(code, _row(code, job.table, job.channels, vector), job.channels, job.group)
