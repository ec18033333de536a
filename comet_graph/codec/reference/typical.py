"""The typical size, as `codec/typical.py` defines it."""

import math

import torch
from torch import Tensor

from comet_graph.codec.grid import COUNTER_FACTOR, LARGEST_STEP, LEAST_RMS, MIX_FACTORS, REACH, SAMPLE
from comet_graph.codec.layout import in_memory_order


def typical_step(x: Tensor, factor: float, scales: Tensor | None, most: Tensor | float, most_by_size: float) -> Tensor:
    elements = _sampled_elements(x.numel(), x.device)
    sizes = in_memory_order(x)[elements].float()
    if scales is not None:
        inner = x.stride(1) if scales.numel() > 1 else 1
        sizes = sizes / scales.flatten()[elements // inner % scales.numel()]
    sizes = sizes.abs()
    ranked = sizes.isfinite() & (sizes > 0)
    quartile = (
        sizes.where(ranked, math.inf).sort().values.gather(0, (ranked.sum(0, keepdim=True) - 1).clamp(min=0) // 4)
    )
    counted = sizes.isfinite() & (sizes <= REACH * quartile)
    unit = quartile.clamp(max=LARGEST_STEP)  # dividing by this keeps the squares in range
    mean_square = (sizes.where(counted, 0) / unit).square().sum() / counted.sum().clamp(min=1)
    size = (mean_square.sqrt() * unit).clamp(min=LEAST_RMS)
    size = (size if scales is None else size * scales.flatten().abs()).clamp(max=LARGEST_STEP)
    step = (size * factor).fmin(torch.full_like(size, most_by_size) / size).clamp(max=LARGEST_STEP)
    return step.fmin(most.flatten() if isinstance(most, Tensor) else torch.full_like(step, most))


def _sampled_elements(count: int, device: torch.device) -> Tensor:
    numbers, span = torch.arange(min(count, SAMPLE), device=device), max(count, SAMPLE)
    first, stop = numbers * span // SAMPLE, (numbers + 1) * span // SAMPLE
    mixed = numbers * COUNTER_FACTOR & 0xFFFFFFFF
    for factor in MIX_FACTORS:
        mixed = (mixed ^ mixed >> 16) * (factor - 2**32) & 0xFFFFFFFF  # the same low bits, without overflow
    return first + ((mixed >> 1) * (stop - first) >> 31)
