"""A table that is both an embedding's and the output layer's weight gets one gradient, made in place.

Where that is safe, the place is the `.grad` that the table has already.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from comet_graph.runtime.kernels.tied_loss import Postponed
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
                node.meta["is_tied"] = True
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
    """Its backward runs after that of every use. Any gradient that it gets is the layers', which nothing else holds."""

    @staticmethod
    def forward(ctx: Any, table: Tensor) -> Tensor:
        ctx.table, ctx.postponed = table, Postponed(table.itemsize < 4 or (table.is_leaf and table.grad is not None))
        ctx.set_materialize_grads(False)
        return table.view_as(table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        table, terms = ctx.table, ctx.postponed.take()
        if not terms:
            return grad
        wide = torch.promote_types(table.dtype, torch.float32)
        is_straight = grad is None and table.dtype == wide and _may_add_to_grad(table, ctx.next_functions[0][0])
        total = table.grad if is_straight else torch.zeros_like(table, dtype=wide) if grad is None else grad
        with torch.autocast(table.device.type, enabled=False) if not table.is_meta else contextlib.nullcontext():
            for term in terms:
                term(table, total)
        # Zeros that take no memory, so that the hooks on the accumulation fire as usual, DDP's among them.
        return table.new_zeros(()).expand(table.shape) if is_straight else total


def _may_add_to_grad(table: Tensor, accumulator: Any) -> bool:
    """Whether autograd would do just that with the gradient, and show it to nobody on the way."""
    if type(table) is not nn.Parameter or table._backward_hooks or torch.is_grad_enabled():
        return False
    if type(table.grad) is not Tensor or table.grad.layout is not torch.strided or table.grad.requires_grad:
        return False
    try:
        return table.grad.dtype == table.dtype and torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # which is how PyTorch answers under autograd.grad
        return False


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.later = table.grad_fn.postponed  # type: ignore[union-attr]
        ctx.padding = None if padding_idx is None else padding_idx % len(table)
        return F.embedding(ids, table, padding_idx).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ids, rows = ctx.saved_tensors[0].flatten(), grad.reshape(-1, grad.shape[-1])
        rows = rows if ctx.padding is None else rows.masked_fill(ids[:, None] == ctx.padding, 0)
        ctx.later.add(functools.partial(_add_rows, ids, rows))
        return None, None, None


def _add_rows(ids: Tensor, rows: Tensor, table: Tensor, total: Tensor) -> None:
    """Each way is the reproducible one on its device."""
    if total.is_cpu:
        total.index_add_(0, ids, rows.to(total.dtype))
    else:
        total.index_put_((ids,), rows.to(total.dtype), accumulate=True)
