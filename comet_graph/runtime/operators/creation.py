"""Operators that make a tensor from a description. Without a tensor to follow, they make it on the CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import Ints, along, from_start, ints
from comet_graph.runtime.operators.registry import operator


@operator()
def Constant(*, value: Sequence[float], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype).reshape(list(shape))


@operator(host=(0,))
def ConstantOfShape(shape: Ints, *, value: float = 0.0, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.full(ints(shape), value, dtype=dtype)


@operator(host=(0, 1, 2), ignores=("stash_type",))
def Range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    begin, end, step = start.item(), limit.item(), delta.item()
    if not start.is_floating_point():
        return torch.arange(max(-((begin - end) // step), 0), dtype=start.dtype) * step + begin
    count = max(math.ceil((end - begin) / step), 0)
    return (torch.arange(count, dtype=torch.float64) * step + begin).to(start.dtype)


@operator()
def EyeLike(x: Tensor, *, dtype: torch.dtype | None = None, k: int = 0) -> Tensor:
    return torch.ones_like(x, dtype=dtype).triu(k).tril(k)


@operator(host=(1,))
def OneHot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = int(depth)
    classes = along(torch.arange(count, device=indices.device), axis, indices.ndim + 1)
    return torch.where(from_start(indices, count).unsqueeze(axis) == classes, values[1], values[0])
