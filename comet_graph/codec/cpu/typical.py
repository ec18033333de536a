"""The kernel for the typical size, as `codec/typical.py` defines it."""

import array
import math
from typing import NamedTuple

import torch
from torch import Tensor

from comet_graph.codec.grid import COUNTER_FACTOR, LARGEST_STEP, LEAST_RMS, MIX_FACTORS, REACH, SAMPLE
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, stored_type
from comet_graph.native.kernels import Field, compiled, read_job
from comet_graph.native.values import F32, F64, I32, LANES, Value


class TypicalJob(NamedTuple):
    length: Field
    source: Field
    scales: Field  # or 0
    channels: Field
    inner: Field
    limits: Field  # float32: factor, most, most_by_size
    output: Field


def typical_step(
    x: Tensor, factor: float, scales: Tensor | None, most: Tensor | float, most_by_size: float
) -> Tensor | float:
    limits = array.array("f", (factor, float(most), most_by_size, 0.0))
    address = limits.buffer_info()[0]
    if scales is None:
        out, fields = None, (0, 1, 1, address, address + 12)
    else:
        out, channels = scales.new_empty(scales.numel()), scales.numel()
        fields = (scales.data_ptr(), channels, x.stride(1) if channels > 1 else 1, address, out.data_ptr())
    job = array.array("q", (x.numel(), x.data_ptr(), *fields))
    compiled(find_typical_step, x.dtype).call(job.buffer_info()[0])
    return limits[3] if out is None else out


def find_typical_step(code: Code, fields: Array, dtype: torch.dtype) -> None:
    job = read_job(fields, TypicalJob)
    scales, limits = code.array(job.scales, F32), code.array(job.limits, F32)
    sizes = _sample(code, job, dtype)
    reach = _lower_quartile(code, sizes) * REACH
    squares, count = code.variable(code.zeros(F64)), code.variable(code.zeros(I32))
    with code.loop(0, SAMPLE, LANES) as first:
        size = sizes.load(first)
        counted = (size < math.inf) & (size <= reach)
        size = counted.select(size, 0).to(F64)
        squares.value += size * size
        count.value += counted
    typical = (squares.value.reduce("fadd") / count.value.reduce("add").max(1)).sqrt().to(F32).max(LEAST_RMS)
    with code.loop(0, job.channels) as channel:
        size = code.choose(job.scales != 0, lambda: typical * abs(scales[channel]), lambda: typical).min(LARGEST_STEP)
        step = (limits[2] / size).min((size * limits[0]).min(LARGEST_STEP))  # `min` passes over a NaN on its left
        code.array(job.output, F32)[channel] = limits[1].min(step)


def _sample(code: Code, job: TypicalJob, dtype: torch.dtype) -> Array:
    """Magnitudes, with infinities beyond the end of a small tensor."""
    source, scales = code.array(job.source, stored_type(dtype)), code.array(job.scales, F32)
    sizes, span = code.stack(F32, SAMPLE), job.length.max(SAMPLE)
    sizes.fill(SAMPLE, math.inf)
    with code.loop(0, job.length.min(SAMPLE)) as number:
        first, stop = number * span // SAMPLE, (number + 1) * span // SAMPLE
        mixed = number * COUNTER_FACTOR & 0xFFFFFFFF
        for factor in MIX_FACTORS:
            mixed = (mixed ^ mixed >> 16) * factor & 0xFFFFFFFF
        element = first + ((mixed >> 1) * (stop - first) >> 31)
        x = from_stored(source[element].to(source.element), dtype).to(F32)
        sizes[number] = abs(
            code.choose(job.scales != 0, lambda: x / scales[element // job.inner % job.channels], lambda: x)
        )
    return sizes


def _lower_quartile(code: Code, sizes: Array) -> Value:
    """Found bit by bit, since positive floats are ordered as their bits are."""

    def count_below(limit: Value) -> Value:
        count = code.variable(code.zeros(I32))
        with code.loop(0, SAMPLE, LANES) as first:
            count.value += (sizes.load(first) > 0) & (sizes.load(first) < limit)
        return count.value.reduce("add")

    rank = (count_below(code.value(math.inf, F32)) - 1).max(0) >> 2
    found = code.variable(code.value(0, I32))
    with code.loop(0, 31) as place:
        trial = found.value | code.value(2**30, I32) >> place
        found.value = (count_below(trial.view(F32)) <= rank).select(trial.min(0x7F7FFFFF), found.value)
    return found.value.view(F32)
