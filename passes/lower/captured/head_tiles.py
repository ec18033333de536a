"""What runs in place of a head: its own calls, on a few tokens at a time. Backward makes each tile's logits again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.vocabulary_loss import ENOUGH_TOKENS, LEAST_TOKENS, add_product, wide_type
from comet_graph.runtime.tiles import least_tile_bytes, split

Program = Callable[[Sequence[Any], Sequence[Any]], Sequence[Tensor]]  # of a tile's inputs, and of the projections
Gradients = list[Tensor | None]

_LEAST_TILES = 12


class Projection(NamedTuple):
    """The weight and the bias go by their places among a head's inputs."""

    weight: int
    bias: int | None
    transposed: bool
    dtype: torch.dtype  # that it ran in
    flows: bool  # whether gradients pass through it


@dataclass(eq=False)
class Head:
    program: Program
    projections: Sequence[Projection]
    by_token: Sequence[int]  # the inputs that are [tokens, any]
    totals: Sequence[bool]  # by output, whether it is summed over the tokens
    flows: Sequence[bool]  # by output, whether it has a gradient
    classes: int
    features: int
    remakes: dict[int, Program] = field(default_factory=dict)  # for logits that exist anyway, but needn't be held
    may_be_early: bool = True

    def tokens_per_tile(self, tokens: int, device: str) -> int:
        worth_the_weight = min(ENOUGH_TOKENS, self.features // 2, tokens // _LEAST_TILES)
        return max(least_tile_bytes(device) // (4 * self.classes), worth_the_weight, LEAST_TOKENS)

    @property
    def finds_gradients_early(self) -> bool:
        """Those of one total differ from backward's by a factor. In float16 they would underflow before it arrives."""
        is_one_total = [total for total, flows in zip(self.totals, self.flows, strict=True) if flows] == [True]
        has_range = all(each.dtype != torch.float16 for each in self.projections)
        return self.may_be_early and is_one_total and has_range and not self.remakes


def head(plan: Head, *inputs: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled() and any(plan.flows):
        return _Head.apply(plan, *inputs)  # type: ignore[no-any-return]
    with torch.no_grad():
        return _sweep(plan, inputs, None, [False] * len(inputs))[0]


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Head, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.plan, ctx.numbers = plan, [None if isinstance(x, Tensor) else x for x in inputs]
        ctx.save_for_backward(
            *[x if isinstance(x, Tensor) and i not in plan.remakes else None for i, x in enumerate(inputs)]
        )
        ctx.set_materialize_grads(False)
        if plan.finds_gradients_early:
            ones = [inputs[plan.by_token[0]].new_ones((), dtype=torch.float32) if f else None for f in plan.flows]
            outputs, ctx.found = _sweep(plan, inputs, ones, ctx.needs_input_grad[1:])
        else:
            outputs, ctx.found = _sweep(plan, inputs, None, [False] * len(inputs))[0], None
        ctx.mark_non_differentiable(*[y for y, flows in zip(outputs, plan.flows, strict=True) if not flows])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, found, needs = ctx.plan, ctx.found, ctx.needs_input_grad[1:]
        inputs = [number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        ctx.found, given = None, [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (1 + len(inputs))
        if torch.is_grad_enabled():
            return None, *_traced(plan, inputs, grads, needs)
        if found is not None:
            return None, *[None if each is None else each.mul_(given[0]) for each in found]
        return None, *_sweep(plan, inputs, grads, needs, has_outputs=False)[1]


def _sweep(
    plan: Head, inputs: Sequence[Any], grads: Sequence[Tensor | None] | None, needs: Sequence[bool],
    has_outputs: bool = True,
) -> tuple[tuple[Tensor, ...], Gradients]:  # fmt: skip
    """The outputs and, given theirs, the gradients of the inputs. The program states its own casts."""
    like = next(inputs[i] for i in plan.by_token if inputs[i] is not None)
    found: Gradients = [None] * len(inputs)
    pieces = []
    # A checkpoint around the call would take over what a tile saves, and run the whole call again to get it back.
    with torch._C._DisableAutocast(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        anchor = like.new_empty(0, dtype=torch.float32, requires_grad=True)
        layers = [_Layer(each, inputs, needs, found, anchor) for each in plan.projections]
        for span in split(len(like), plan.tokens_per_tile(len(like), like.device.type)):
            rows = slice(*span)
            tile = [x[rows] if i in plan.by_token and x is not None else x for i, x in enumerate(inputs)]
            for i, remake in plan.remakes.items() if not has_outputs else ():
                tile[i] = remake(tile, layers)[0]
            tile = [x.detach().requires_grad_() if need else x for x, need in zip(tile, needs, strict=True)]
            with torch.set_grad_enabled(grads is not None):
                outputs = plan.program(tile, layers)
            pieces.append([y.detach() for y in outputs])
            wanted = [i for i, need in enumerate(needs) if need]
            results = _gradients(plan, outputs, grads or (), rows, [*(tile[i] for i in wanted), anchor])
            for i, result in zip(wanted, results, strict=False):
                if result is not None and i in plan.by_token:
                    if found[i] is None:
                        found[i] = result.new_empty((len(like), result.shape[1]))
                    found[i][rows] = result  # type: ignore[index]
                elif result is not None:
                    _total(found, i, result).add_(result)
            del outputs, results, tile
    columns = map(torch.cat, zip(*pieces, strict=True)) if has_outputs else ()
    return tuple(
        y.sum(dtype=wide_type(y)) if total else y for y, total in zip(columns, plan.totals, strict=False)
    ), found


def _gradients(
    plan: Head, outputs: Sequence[Tensor], grads: Sequence[Tensor | None], rows: slice, leaves: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    pairs = [
        (y, grad.to(y.dtype).expand_as(y) if total else grad[rows])
        for y, grad, total in zip(outputs, grads, plan.totals, strict=False)
        if grad is not None and y.requires_grad
    ]
    if not pairs:
        return [None] * len(leaves)
    ends, slopes = zip(*pairs, strict=True)
    return torch.autograd.grad(ends, leaves, slopes, create_graph=torch.is_grad_enabled(), allow_unused=True)


def _traced(plan: Head, inputs: list[Any], grads: Sequence[Tensor | None], needs: Sequence[bool]) -> Gradients:
    """Gradients that autograd can differentiate again, from all tokens at once."""

    def layers(given: Sequence[Any]) -> list[Callable[[Tensor], Tensor]]:
        def project(each: Projection, x: Tensor) -> Tensor:
            with torch.set_grad_enabled(each.flows):
                return F.linear(x.to(each.dtype), *_weights(each, given))

        return [functools.partial(project, each) for each in plan.projections]

    with torch._C._DisableAutocast():
        for i, remake in plan.remakes.items():
            inputs[i] = remake(inputs, layers(inputs))[0]
        # Views keep one input's gradient from also following its path through another.
        inputs = [x.view_as(x) if need else x for x, need in zip(inputs, needs, strict=True)]
        leaves = [x for x, need in zip(inputs, needs, strict=True) if need]
        found = iter(_gradients(plan, plan.program(inputs, layers(inputs)), grads, slice(None), leaves))
    return [next(found) if need else None for need in needs]


def _weights(projection: Projection, inputs: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    weight = inputs[projection.weight].to(projection.dtype)
    bias = None if projection.bias is None else inputs[projection.bias].to(projection.dtype)
    return weight.t() if projection.transposed else weight, bias


def _total(found: Gradients, position: int, like: Tensor) -> Tensor:
    if (total := found[position]) is None:
        total = found[position] = torch.zeros_like(like, dtype=wide_type(like))
    return total


class _Layer:
    """A projection that adds each tile's part to one gradient of its weight, where autograd would make another."""

    def __init__(
        self, projection: Projection, inputs: Sequence[Any], needs: Sequence[bool], found: Gradients, anchor: Tensor
    ) -> None:
        self.projection, self.inputs, self.needs, self.found = projection, inputs, needs, found
        self.anchor = anchor  # brings backward here even if only the weight needs a gradient

    @functools.cached_property
    def weights(self) -> tuple[Tensor, Tensor | None]:
        with torch.no_grad():
            return _weights(self.projection, self.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.projection.dtype)
        if self.projection.flows and torch.is_grad_enabled():
            return _Project.apply(x, self.anchor, self)  # type: ignore[no-any-return]
        with torch.no_grad():
            return F.linear(x, *self.weights)

    def add_gradients(self, x: Tensor, grad: Tensor) -> None:
        weight, bias = self.projection[:2]
        if self.needs[weight]:
            factors = (x.t(), grad) if self.projection.transposed else (grad.t(), x)
            add_product(_total(self.found, weight, self.inputs[weight]), *factors)
        if bias is not None and self.needs[bias]:
            _total(self.found, bias, self.inputs[bias]).add_(grad.sum(0, dtype=wide_type(grad)))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, layer: _Layer) -> Tensor:
        ctx.x, ctx.layer = x.detach(), layer
        return F.linear(x, *layer.weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        ctx.layer.add_gradients(ctx.x, grad)
        return grad @ ctx.layer.weights[0] if ctx.needs_input_grad[0] else None, None, None


def token_rows(x: Tensor, rank: int, axis: int | None, tokens: Sequence[int] | None, moves: Sequence[Any]) -> Tensor:
    """[tokens, any], of a value that is broadcast to `rank` axes, with any classes along `axis`, and to `tokens`."""
    x = x[(None,) * (rank - x.dim())]
    x = x.unsqueeze(-1) if axis is None else x.movedim(axis, -1)
    x = x if tokens is None else x.expand(*tokens, -1)
    for kind, given in moves:
        if kind == "index":
            x = x[tuple(given)]
        else:
            x = x.reshape(*given, x.shape[-1]) if kind == "reshape" else x.permute(*given, -1)
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def by_token(column: Tensor, tokens: Sequence[int], axis: int | None) -> Tensor:
    return column.view(tokens) if axis is None else column.view(*tokens, -1).movedim(-1, axis).contiguous()


def divided(total: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return (total / count).to(dtype)


def per_label(total: Tensor, labels: Tensor, weight: Tensor | None, ignore_index: int, dtype: torch.dtype) -> Tensor:
    """If every label is ignored, the mean is NaN but its gradient is 0."""
    counted = labels != ignore_index
    count = (counted if weight is None else weight[labels * counted] * counted).sum(dtype=total.dtype)
    return torch.where(count == 0, torch.nan, total / count.masked_fill(count == 0, 1)).to(dtype)


def vocabulary_loss(
    hidden: Tensor, matrix: Tensor, bias: Tensor | None, labels: Tensor, classes: Tensor | None, transposed: int,
    options: dict[str, Any], is_early: bool,
) -> Tensor:  # fmt: skip
    """The usual head, for which there is a kernel."""
    logits = F.linear(hidden, matrix.t() if transposed else matrix, bias)
    return F.cross_entropy(logits.to(wide_type(logits)), labels, classes, **options)
