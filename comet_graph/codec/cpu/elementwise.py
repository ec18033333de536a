"""The kernels for masks, pooling offsets and statistics."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from comet_graph.codec.layout import BLOCK
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, stored_type, to_stored
from comet_graph.native.kernels import PART, Field, read_job, spans
from comet_graph.native.values import F64, I8, I32, I64, LANES, Value


class MaskJob(NamedTuple):
    length: Field
    words: Field
    start: Field  # the bit that belongs to the first element
    source: Field = 0
    output: Field = 0
    scale: Field = 0  # the bits of a float64
    leak: Field = 0  # likewise


class OffsetJob(NamedTuple):
    length: Field
    words: Field
    start: Field
    indices: Field
    planes: Field
    inner: Field
    corners: Field
    pixels: Field
    table: Field  # places to pack, distances to unpack
    largest: Field  # distance to pack, index to unpack


class StatisticsJob(NamedTuple):
    length: Field
    source: Field
    results: Field  # float64 [part][sum of squares, finite values, non-zero values, largest size]


@contextlib.contextmanager
def _vectors(code: Code, first: Value, last: Value) -> Iterator[tuple[Value, Value]]:
    with code.loop(first, last, LANES) as element:
        yield element, (last - element).min(LANES)


def pack_mask(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, MaskJob)
    source = code.array(job.source, I8 if dtype == torch.bool else stored_type(dtype))
    words = code.array(job.words, I32)
    with spans(code, fields, job.length) as (first, last):
        words[(last - 1) >> 5] = 0
        with _vectors(code, first, last) as (element, lanes):
            x = source.load_some(element, lanes)
            words.view(I8)[element >> 3] = (x != 0 if dtype == torch.bool else from_stored(x, dtype) > 0).ballot()


def _mask_bits(code: Code, job: MaskJob, element: Value, lanes: Value) -> Value:
    data, bit = code.array(job.words, I8), job.start + element
    return ((data[bit >> 3] | data[(bit + lanes - 1) >> 3] << 8) >> (bit & 7)).spread(LANES)


def unpack_mask(code: Code, fields: Array) -> None:
    job = read_job(fields, MaskJob)
    with spans(code, fields, job.length) as span, _vectors(code, *span) as (element, lanes):
        code.array(job.output, I8).store_some(element, _mask_bits(code, job, element, lanes), lanes)


def apply_mask(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, MaskJob)
    source, output = (code.array(address, stored_type(dtype)) for address in (job.source, job.output))
    with spans(code, fields, job.length) as span, _vectors(code, *span) as (element, lanes):
        x, leak = from_stored(source.load_some(element, lanes), dtype), job.leak.view(F64)
        y = _mask_bits(code, job, element, lanes).select(x * job.scale.view(F64), (leak == 0).select(0, x * leak))
        output.store_some(element, to_stored(y, dtype), lanes)


@contextlib.contextmanager
def _corners(code: Code, job: OffsetJob, first: Value, last: Value) -> Iterator[tuple[Value, Value]]:
    """Loops over elements and the corners of their windows, in runs: of one pixel, or of consecutive pixels."""
    corners, consecutive = code.array(job.corners, I64), job.inner == 1
    run_length, start = consecutive.select(job.pixels, job.inner), code.variable(first)
    with code.repeat_while(lambda: start.value < last):
        stop = (start.value - start.value % run_length + run_length).min(last)
        pixel = code.variable(start.value // job.inner % job.pixels)
        with code.loop(start.value, stop) as element:
            yield element, corners[pixel.value]
            pixel.value += consecutive
        start.value = stop


def pack_offsets(code: Code, fields: Array) -> None:
    job = read_job(fields, OffsetJob)
    indices, words, table = code.array(job.indices, I64), code.array(job.words, I32), code.array(job.table, I32)
    places = code.stack(I32, 33 * BLOCK)
    with spans(code, fields, job.length) as span, code.loop(*span, 32 * BLOCK) as first:
        last = (first + 32 * BLOCK).min(job.length)
        with _corners(code, job, first, last) as (element, corner):
            places[element - first] = table[(indices[element] - corner).max(0).min(job.largest)]
        places.store(last - first, code.zeros(I32, BLOCK))
        with code.loop(first, last, BLOCK) as group, code.loop(0, job.planes) as plane:
            words[(group >> 5) * job.planes + plane] = (places.load(group - first, BLOCK) << (-plane + 31) < 0).ballot()


def unpack_offsets(code: Code, fields: Array) -> None:
    job = read_job(fields, OffsetJob)
    indices, words, table = code.array(job.indices, I64), code.array(job.words, I32), code.array(job.table, I64)
    places = code.stack(I32, 33 * BLOCK)
    with spans(code, fields, job.length) as span, code.loop(*span, 32 * BLOCK) as done:
        first, last = job.start + done, job.start + (done + 32 * BLOCK).min(job.length)
        first_group = first & -BLOCK
        with code.loop(first_group, last, BLOCK) as group:
            found = code.variable(code.zeros(I32, BLOCK))
            with code.loop(0, job.planes) as plane:
                bits = words[(group >> 5) * job.planes + plane].spread(BLOCK)
                found.value |= bits.select(code.value(1, I32) << plane, 0)
            places.store(group - first_group, found.value)
        with _corners(code, job, first, last) as (element, corner):
            indices[element - job.start] = (corner + table[places[element - first_group]]).max(0).min(job.largest)


def statistics(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, StatisticsJob)
    source = code.array(job.source, stored_type(dtype))
    with spans(code, fields, job.length) as (first, last):
        squares, largest = code.variable(code.zeros(F64)), code.variable(from_stored(code.zeros(source.element), dtype))
        skipped, non_zero = code.variable(code.zeros(I32)), code.variable(code.zeros(I32))
        with _vectors(code, first, last) as (element, lanes):
            size = abs(from_stored(source.load_some(element, lanes), dtype))
            finite = size < math.inf
            size = finite.select(size, 0)
            squares.value += size.to(F64) * size.to(F64)
            skipped.value += ~finite
            non_zero.value += size > 0
            largest.value = largest.value.max(size)
        finite_count = last - first - skipped.value.reduce("add")
        totals = (
            squares.value.reduce("fadd"),
            finite_count,
            non_zero.value.reduce("add"),
            largest.value.reduce("fmax"),
        )
        for index, total in enumerate(totals):
            code.array(job.results, F64)[first // PART * 4 + index] = total
