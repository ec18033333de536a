"""An embedding whose table is also the output layer's weight adds its rows to that layer's gradient, in place."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from comet_graph.wrapping.replays import SAVED

_SIGNATURE = inspect.signature(F.embedding)


def mark_tied_tables(module: fx.GraphModule) -> list[int]:
    """Edits their lookups, and returns their positions among the arguments. Each must go through `shared`."""
    positions = []
    for position, table in enumerate(module.graph.find_nodes(op="placeholder", sort=False)):
        lookups = [node for node in table.users if _is_plain_lookup(node, table)]
        others = [node for node in table.users if node not in lookups]
        if lookups and others and all(node.target is F.linear for node in others):
            positions.append(position)
            for node in lookups:
                given = _SIGNATURE.bind(*node.args, **node.kwargs).arguments
                node.target, node.args, node.kwargs = embedding, (given["input"], table, given.get("padding_idx")), {}
    return positions


def _is_plain_lookup(node: fx.Node, table: fx.Node) -> bool:
    if node.target is not F.embedding:
        return False
    given = _SIGNATURE.bind(*node.args, **node.kwargs).arguments
    return given["weight"] is table and not any(given.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))


def shared(table: Tensor) -> Tensor:
    saved = SAVED.get()
    is_wanted = saved is not None and not saved.current.exact and table.requires_grad
    return _Table.apply(table) if is_wanted else table


def embedding(ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    is_shared = isinstance(table.grad_fn, _Table._backward_cls)
    return _Lookup.apply(ids, table, padding_idx) if is_shared else F.embedding(ids, table, padding_idx)


class _Table(torch.autograd.Function):
    """Its backward runs after that of every use, with the layers' gradient, which nothing else holds."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.lookups = []
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        while ctx.lookups:
            ids, rows = ctx.lookups.pop()
            # Each is the reproducible one on its device.
            grad = grad.index_add_(0, ids, rows) if grad.is_cpu else grad.index_put_((ids,), rows, accumulate=True)
        return grad


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.lookups = table.grad_fn.lookups  # type: ignore[union-attr]
        ctx.padding = None if padding_idx is None else padding_idx % len(table)
        return F.embedding(ids, table, padding_idx).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), grad.reshape(-1, grad.shape[-1])
        ctx.lookups.append((ids, rows if ctx.padding is None else rows.masked_fill(ids[:, None] == ctx.padding, 0)))
        return None, None, None
