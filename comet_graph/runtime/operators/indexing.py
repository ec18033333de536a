"""Gathering, scattering, sorting and selecting."""

import math
from typing import Literal

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import Outputs, along, first, from_start, full_under_autocast
from comet_graph.runtime.operators.registry import Keeps, operator

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator(Keeps.INDICES)
def Gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    picked = x.index_select(axis, from_start(indices, x.shape[axis]).reshape(-1))
    axis %= x.ndim
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@operator(Keeps.INPUTS)
def GatherElements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, from_start(indices, x.shape[axis]))


@operator(Keeps.INDICES)
def GatherND(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [along(torch.arange(x.shape[i], device=x.device), i, indices.ndim - 1) for i in range(batch_dims)]
    return x[(*batches, *indices.long().unbind(-1))]


@operator(Keeps.INDICES)
def ScatterElements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    if reduction == "add" and updates.dtype == torch.float32:  # autocast takes the wider of the two
        x = full_under_autocast(x)
    indices, updates = from_start(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    if reduction == "add":
        return x.scatter_add(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _TORCH_REDUCTIONS[reduction])


@operator(Keeps.INDICES)
def Scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0) -> Tensor:
    return ScatterElements(x, indices, updates, axis=axis)


@operator(Keeps.INDICES)
def ScatterND(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for axis in range(depth):
        rows = rows * x.shape[axis] + from_start(indices[..., axis], x.shape[axis])
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.shape[1])
    return ScatterElements(table, rows.reshape(-1, 1).expand_as(updates), updates, reduction=reduction).reshape(x.shape)


@operator(Keeps.INDICES)
def TensorScatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    positions = along(torch.arange(update.shape[axis], device=cache.device), axis, cache.ndim)
    if starts is not None:
        positions = positions + along(starts, 0, cache.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand_as(update), update.to(cache.dtype))


@operator(Keeps.INDICES)
def Compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    chosen = condition.nonzero().reshape(-1)
    return x.reshape(-1)[chosen] if axis is None else x.index_select(axis, chosen)


@operator()
def NonZero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator(Keeps.INDICES, host=(1,), ignores=("sorted",))
def TopK(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, outputs: int = 1) -> Outputs:
    # ONNX gives ties to the lower index, which torch.topk does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    return first(outputs, values.narrow(axis, 0, int(k)), indices.narrow(axis, 0, int(k)))


@operator(Keeps.INDICES)
def Unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, outputs: int = 1) -> Outputs:
    if axis is None:
        x, axis = x.reshape(-1), 0
    # Going by slices cannot order NaNs, and is slow for plain vectors.
    dim = axis if x.ndim > 1 else None
    _, inverse, counts = torch.unique(x.detach(), dim=dim, return_inverse=True, return_counts=True)
    positions = torch.arange(len(inverse), device=x.device)
    indices = torch.zeros_like(counts).scatter_reduce(0, inverse, positions, "amin", include_self=False)
    if not sorted:
        indices, order = indices.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return first(outputs, x.index_select(axis, indices), indices, inverse, counts)
