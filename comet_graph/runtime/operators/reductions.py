"""Reductions and running totals. `axes` is an input from opset 18 on and an attribute before; both are accepted."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import Ints, full_under_autocast, ints, widened
from comet_graph.runtime.operators.registry import Keeps, operator


def _reduce(
    function: Callable[[Tensor, list[int]], Tensor], x: Tensor, axes: Ints | None, keepdims: int, noop: int
) -> Tensor:
    chosen = ints(axes) or ([] if noop else list(range(x.ndim)))
    if not chosen or x.ndim == 0:  # torch reads no axes as all axes
        x, chosen, keepdims = x.unsqueeze(0), [0], 0
    y = function(x, chosen)
    if not x.is_floating_point():
        y = y.to(x.dtype)
    if keepdims:
        for axis in sorted(axis % x.ndim for axis in chosen):
            y = y.unsqueeze(axis)
    return y


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else widened(x)


def _extreme(x: Tensor, axes: list[int], largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes) if largest else x.amin(axes)
    if x.is_floating_point():
        low, high = -math.inf, math.inf
    else:
        low, high = (0, 1) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return x.new_full(x.sum(axes).shape, low if largest else high)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True):
        x = x.prod(axis)
    return x


@operator(host=(1,))
def ReduceSum(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(torch.sum, x, axes, keepdims, noop_with_empty_axes)


@operator(host=(1,))
def ReduceMean(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(lambda x, axes: _real(x).mean(axes), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.BOTH, host=(1,))
def ReduceMax(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(lambda x, axes: _extreme(x, axes, largest=True), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.BOTH, host=(1,))
def ReduceMin(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(lambda x, axes: _extreme(x, axes, largest=False), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.BOTH, host=(1,))
def ReduceProd(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(_product, x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.INPUTS, host=(1,))
def ReduceL1(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(lambda x, axes: x.abs().sum(axes), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.BOTH, host=(1,))
def ReduceL2(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(
        lambda x, axes: torch.linalg.vector_norm(_real(x), dim=axes), x, axes, keepdims, noop_with_empty_axes
    )


@operator(Keeps.INPUTS, host=(1,))
def ReduceSumSquare(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    return _reduce(lambda x, axes: x.square().sum(axes), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.OUTPUT, host=(1,))
def ReduceLogSum(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    x = full_under_autocast(x)
    return _reduce(lambda x, axes: widened(x).sum(axes).log().to(x.dtype), x, axes, keepdims, noop_with_empty_axes)


@operator(Keeps.BOTH, host=(1,))
def ReduceLogSumExp(x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
    x = full_under_autocast(x)
    return _reduce(lambda x, axes: widened(x).logsumexp(axes).to(x.dtype), x, axes, keepdims, noop_with_empty_axes)


def _position(function: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int) -> Tensor:
    if last:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


@operator()
def ArgMax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@operator()
def ArgMin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


def _running(
    function: Callable[..., Tensor], neutral: int, x: Tensor, axis: int, exclusive: int, reverse: int
) -> Tensor:
    if reverse:
        return _running(function, neutral, x.flip(axis), axis, exclusive, 0).flip(axis)
    if exclusive and x.shape[axis]:
        start = torch.full_like(x.narrow(axis, 0, 1), neutral)
        x = torch.cat([start, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    x = full_under_autocast(x)
    return function(x, axis, dtype=x.dtype)


@operator(host=(1,))
def CumSum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumsum, 0, x, int(axis), exclusive, reverse)


@operator(Keeps.BOTH, host=(1,))
def CumProd(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumprod, 1, x, int(axis), exclusive, reverse)


@operator(Keeps.BOTH)
def LogCumSumExp(x: Tensor, *, axis: int = 0) -> Tensor:
    return torch.logcumsumexp(x, axis)
