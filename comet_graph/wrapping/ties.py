"""A table that is both an embedding's and the output layer's weight gets one gradient, made in place.

Where that is safe, the place is the `.grad` that the table has already.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from comet_graph.runtime.kernels.tied_loss import TiedCrossEntropy
from comet_graph.wrapping.program import Program
from comet_graph.wrapping.replays import SAVED

_SIGNATURE = inspect.signature(F.embedding)

Term = Callable[[Tensor, Tensor], None]  # given the table and a sum, adds its share of the table's gradient to the sum


@dataclass
class Postponed:
    """What a table's readers have left to add to its gradient."""

    is_worthwhile: bool  # a sum that a head made in forward wouldn't simply become the `.grad`
    terms: list[tuple[int, Term]] = field(default_factory=list)

    def add(self, term: Term) -> None:
        self.terms.append((torch._C._current_graph_task_id(), term))

    def take(self) -> list[Term]:
        """An earlier backward may have run the readers but not the table."""
        terms, self.terms = self.terms, []
        return [term for task, term in terms if task == torch._C._current_graph_task_id()]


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


def postpone_heads(program: Program) -> Program:
    """Where the plan says so, a head takes its table as frozen, and a node after it answers for that gradient."""
    lines = []
    for line in program.lines:
        if line.region is None or not isinstance(kernel := (step := line.region.steps[0]).prototype, TiedCrossEntropy):
            lines.append(line)
            continue
        hidden, table, _, labels = map(str, step.inputs)
        frozen, loss = f"{step.output}/table", f"{step.output}/without_table"
        after = functools.partial(_with_table, kernel)
        lines += [
            line._replace(region=None, function=_for_head, inputs=[table], outputs=[frozen], dead=[]),
            line._replace(inputs=[frozen if x == table else x for x in line.inputs], outputs=[loss], dead=[frozen]),
            line._replace(region=None, function=after, inputs=[loss, hidden, labels, table], dead=[loss, *line.dead]),
        ]
    program.lines = lines
    return program


def _postpones(table: Tensor) -> bool:
    return isinstance(table.grad_fn, _Table._backward_cls) and table.grad_fn.postponed.is_worthwhile


def _for_head(table: Tensor) -> Tensor:
    return table.detach() if _postpones(table) else table


def _with_table(kernel: TiedCrossEntropy, loss: Tensor, hidden: Tensor, labels: Tensor, table: Tensor) -> Tensor:
    if not _postpones(table):
        return loss
    device = hidden.device.type
    is_cast = not hidden.is_meta and torch.is_autocast_enabled(device) and hidden.dtype != torch.float64
    hidden = hidden.detach().to(torch.get_autocast_dtype(device)) if is_cast else hidden.detach()
    return _Loss.apply(loss, table, functools.partial(kernel.add_gradient, hidden, labels.clone()))


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, table: Tensor, add_gradient: Callable[..., None]) -> Tensor:
        ctx.later, ctx.add_gradient = table.grad_fn.postponed, add_gradient  # type: ignore[union-attr]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if ctx.add_gradient is not None:  # else the head is about to refuse a second backward
            ctx.later.add(functools.partial(ctx.add_gradient, grad))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.add_gradient = None  # or a loss that is kept for a log would keep the hidden values
        return grad, None, None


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
