"""Cross-entropy on logits that exist anyway. It keeps the projection's input, and backward makes them again."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.tiles import split

_TILES, _LEAST_TOKENS, _MOST_TOKENS = 12, 32, 256  # with that many, reading the weight again costs little


def tokens_per_tile(tokens: int) -> int:
    return min(max(tokens // _TILES, _LEAST_TOKENS), _MOST_TOKENS)


def workspace_bytes(logits: Sequence[int]) -> tuple[int, int]:
    """Forward has a tile's log-softmax. Backward has its logits too, and the gradients of both."""
    tile = 4 * min(tokens_per_tile(logits[0]), logits[0]) * logits[1]
    return tile, 4 * tile


def replayed_cross_entropy(
    logits: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, classes: Tensor | None,
    transposed: int, dtype: torch.dtype, options: dict[str, Any],
) -> Tensor:  # fmt: skip
    """`dtype` is the type that the projection ran in."""
    return _Loss.apply(logits, hidden, weight.t() if transposed else weight, bias, labels, classes, dtype, options)  # type: ignore[no-any-return]


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, *rest: Any) -> Tensor:
        *tensors, ctx.dtype, options = rest
        ctx.save_for_backward(*tensors)
        labels, classes = tensors[3:]
        ctx.tiles = [slice(*span) for span in split(len(logits), tokens_per_tile(len(logits)))]
        ctx.options, ctx.shape, ctx.given = options | {"reduction": "none"}, logits.shape, logits.dtype
        losses = torch.cat([_per_token(logits[rows], labels[rows], classes, ctx.options) for rows in ctx.tiles])
        ctx.divisor = 1
        if options["reduction"] == "mean":
            counted = labels != options["ignore_index"]
            ctx.divisor = (counted if classes is None else classes[labels * counted] * counted).sum()
        return losses if options["reduction"] == "none" else losses.sum() / ctx.divisor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *layer, labels, classes = ctx.saved_tensors
        is_traced = torch.is_grad_enabled()
        hidden, weight, *bias = (x.to(ctx.dtype) for x in layer if x is not None)
        shares = torch.where(labels != ctx.options["ignore_index"], grad / ctx.divisor, 0)
        result = hidden.new_empty(ctx.shape, dtype=ctx.given)
        for rows in ctx.tiles:
            with torch.autocast(grad.device.type, enabled=False):
                logits = F.linear(hidden[rows], weight, *bias).requires_grad_()
                with torch.enable_grad():
                    losses = _per_token(logits, labels[rows], classes, ctx.options)
            result[rows] = torch.autograd.grad(losses, logits, shares[rows], create_graph=is_traced)[0]
        return result, *[None] * 7


def _per_token(logits: Tensor, labels: Tensor, classes: Tensor | None, options: dict[str, Any]) -> Tensor:
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, classes, **options)
