"""A projection onto many classes and its cross-entropy, a few tokens at a time, so that the logits never exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, Shape, named, padded
from comet_graph.runtime.tiles import Part, least_tile_bytes, split, tensor_bytes

_TILES_OF_LOGITS = 2  # in a device's smallest tiles
_SHARE_OF_GRADIENT = 1 / 4  # a tile may be this large beside the weight's gradient, which it is added to
_NARROW_TILES = 3  # times as many bfloat16 logits fit where float32 ones and their narrow copy would
_NARROW_DEVICES = ("cuda", "meta")  # where time goes by bytes; the meta device stands for a GPU
LEAST_TOKENS = 16
ENOUGH_TOKENS = 256  # with that many in a tile, reading the weight again costs little


@named("linear_cross_entropy")
@dataclass
class LinearCrossEntropy(Kernel):
    """Inputs: hidden [..., features], weight, bias, labels [...] and the classes' weights.

    The gradients of a summed loss are found along with it, while each tile's logits are at hand.
    """

    transposed: int = 0  # the weight is [features, classes]
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0
    fineness: float = 1.0  # how many times smaller than usual its tiles are
    early: int = 1  # whether forward may find the gradients

    weights = (1, 2, 4)
    exact_inputs = (0, 3)
    uncast_inputs = (4,)
    cheap = False
    indivisible = True
    precision = "low"

    def __post_init__(self) -> None:
        self.found: list[Tensor | None] = []

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))

    def mask_bytes(self) -> int:
        return sum(tensor_bytes(grad) for grad in self.found if grad is not None)

    def workspace_bytes(self, shapes: Sequence[Shape], needs: Sequence[bool], device: str) -> int:
        classes, is_trained = shapes[1][self.transposed], any(needs[1:3])
        room = self._logits_per_tile(shapes[1], needs[1], device)
        tile = _tokens_per_tile(room, classes) * classes if is_trained else room
        return 4 * (min(tile, math.prod(shapes[0][:-1]) * classes) + needs[1] * math.prod(shapes[1]))

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][:-1] if self.reduction == "none" else ()

    def compute(self, inputs: Inputs) -> Tensor:
        hidden, weight, bias, labels, class_weights = padded(inputs, 5)
        logits = F.linear(hidden.reshape(-1, hidden.shape[-1]), weight.t() if self.transposed else weight, bias)
        options = {
            "ignore_index": self.ignore_index,
            "reduction": self.reduction,
            "label_smoothing": self.label_smoothing,
        }
        loss = F.cross_entropy(logits.to(wide_type(logits)), labels.reshape(-1), class_weights, **options)  # type: ignore[arg-type]
        return loss.view(labels.shape) if self.reduction == "none" else loss

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        # float16's gradients would underflow before the loss's scale arrives.
        early = self.early and self.has_backward and self.reduction != "none" and inputs[0].dtype != torch.float16
        loss, *found = self._sweep(inputs, None, self.needs if early else ())
        self.found = found if early else []
        assert loss is not None
        return loss

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        found, self.found = self.found, []
        if found:
            return [None if each is None else each.mul_(grad) for each in found]
        return self._sweep(inputs, grad, needs)[1:]

    def _logits_per_tile(self, weight: Sequence[int], is_trained: bool, device: str) -> int:
        room = max(_TILES_OF_LOGITS * least_tile_bytes(device) / 4, is_trained * _SHARE_OF_GRADIENT * math.prod(weight))
        return max(int(room / self.fineness), LEAST_TOKENS)

    def _sweep(self, inputs: Inputs, grad: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
        """The loss, and the gradients of hidden, weight and bias that `needs` asks for."""
        hidden, stored, bias, labels, class_weights = padded(inputs, 5)
        needs, wide = [bool(need) for need in padded(needs, 3)[:3]], wide_type(hidden)
        x, weight = hidden.reshape(-1, hidden.shape[-1]), stored.t() if self.transposed else stored
        counted = labels.reshape(-1, 1) != self.ignore_index
        targets = torch.where(counted, labels.reshape(-1, 1), 0).long()
        by_class = x.new_ones(len(weight), dtype=wide) if class_weights is None else class_weights.to(wide)
        own = counted * by_class.gather(0, targets[:, 0])[:, None]  # this also checks the labels' range
        divisor = own.sum() if self.reduction == "mean" else own.new_ones(())
        factors = torch.where(counted, (1 if grad is None else grad.reshape(-1, 1)) / divisor, 0)
        spread = by_class * (self.label_smoothing / len(weight)) if self.label_smoothing else None
        shares = own if spread is None else own * (1 - self.label_smoothing) + spread.sum()
        # Rounding the softmax moves a token's loss by at most 2**-8, which is less than rounding its logits does.
        may_round = x.device.type in _NARROW_DEVICES and self.reduction != "none" and spread is None
        dtype = x.dtype if may_round and x.dtype == torch.bfloat16 else wide
        room = self._logits_per_tile(stored.shape, needs[1], x.device.type) * (1 if dtype == wide else _NARROW_TILES)
        head = _Head(x, weight, bias, targets, shares * factors, spread, needs, dtype)
        head.take_all(room)
        losses = -shares * F.logsigmoid(head.odds)
        if spread is not None:
            losses += head.smoothing(factors)
        losses = torch.where(counted, losses, 0)
        loss = losses.view(labels.shape) if self.reduction == "none" else losses.sum() / divisor
        dx = None if head.dx is None else head.dx.view(hidden.shape)
        return [loss, dx, head.dw.t() if head.dw is not None and self.transposed else head.dw, head.db]


@dataclass
class _Head:
    """A token's loss is -log sigmoid(odds), where `odds` is its target's logit less the logsumexp of the others.

    Its gradient is sigmoid(-odds) times the others' softmax, with -1 at the target. So no narrow type rounds away
    1 - p where p is nearly 1, and the factor can go on a token's features rather than on all its logits.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    factors: Tensor  # the gradient of each token's loss
    spread: Tensor | None  # label smoothing's share for each class
    needs: Sequence[bool]
    dtype: torch.dtype  # of a tile's softmax

    def __post_init__(self) -> None:
        self.wide = self.factors.dtype
        # For each token: its target's logit, the largest other one, and the largest of the others' softmax.
        self.picked, self.top, self.peak = self.factors.new_empty((3, *self.factors.shape), dtype=self.dtype)
        self.smoothed = None if self.spread is None else self.factors.new_zeros(len(self.x))
        self.dx = self.x.new_empty(self.x.shape) if self.needs[0] else None
        self.dw = torch.zeros_like(self.weight, dtype=self.wide) if self.needs[1] else None
        self.db = self.factors.new_zeros(len(self.weight)) if self.needs[2] else None

    def take_all(self, room: int) -> None:
        """`room` is how many logits may exist."""
        count, tokens = len(self.x), _tokens_per_tile(room, len(self.weight))
        if any(self.needs[1:]) or tokens >= min(count, ENOUGH_TOKENS):
            for span in split(count, tokens):
                self._take_whole_rows(slice(*span))
        else:
            tokens = min(count, math.isqrt(room))
            for span in split(count, tokens):
                self._take_rows_in_blocks(slice(*span), room // tokens)
        self.odds = self._odds(slice(None))
        if self.dx is not None:
            self.dx.mul_(self.factors * torch.sigmoid(-self.odds))

    def smoothing(self, factors: Tensor) -> Tensor:
        """The rest of a smoothed loss, Σ spread · (the target's logit - each logit). It is linear in the logits."""
        assert self.spread is not None and self.smoothed is not None
        spread, total, targets = self.spread, self.spread.sum(), self.targets[:, 0]
        if self.dx is not None:
            scale = spread.max().clamp(min=1e-30)  # float16 couldn't hold the shares themselves
            mean = scale * ((spread / scale).to(self.x.dtype) @ self.weight).to(self.wide)
            self.dx.addcmul_(self.weight[targets], factors * total).addcmul_(factors, mean, value=-1)
        for grad, pulls in ((self.dw, self.x), (self.db, 1)):
            if grad is not None:
                grad, pulls = grad if grad.dim() == 2 else grad[:, None], factors * pulls
                grad.addr_(spread, pulls.sum(0), alpha=-1).index_put_((targets,), pulls.mul_(total), accumulate=True)
        return total * self.picked - self.smoothed[:, None]

    def _odds(self, rows: slice) -> Tensor:
        return self.peak[rows].to(self.wide).log().sub_(self.top[rows]).add_(self.picked[rows])

    def _scores(self, rows: slice, classes: slice, bias: Tensor | None) -> Tensor:
        scores = F.linear(self.x[rows], self.weight[classes], None if bias is None else bias[classes]).to(self.dtype)
        if self.spread is not None and self.smoothed is not None:
            self.smoothed[rows].addmv_(scores, self.spread[classes])
        return scores

    def _take_whole_rows(self, rows: slice) -> None:
        targets, scores = self.targets[rows], self._scores(rows, slice(None), self.bias)
        torch.gather(scores, 1, targets, out=self.picked[rows])
        _softmax(scores.scatter_(1, targets, torch.finfo(self.dtype).min), self.top[rows], self.peak[rows])
        if not any(self.needs):
            return
        scores = scores.scatter_(1, targets, -1).to(self.x.dtype)
        if self.dx is not None:
            torch.mm(scores, self.weight, out=self.dx[rows])
        if any(self.needs[1:]):
            factors = self._odds(rows).neg_().sigmoid_().mul_(self.factors[rows])
            if self.dw is not None:
                add_product(self.dw, scores.t(), torch.mul(self.x[rows], factors, out=torch.empty_like(self.x[rows])))
            if self.db is not None:
                add_product(self.db[None], factors.t().to(scores.dtype), scores)

    def _take_rows_in_blocks(self, rows: slice, width: int) -> None:
        """With a running total, as fused attention has. Many tokens then share each read of a frozen weight."""
        targets, picked, top, peak = self.targets[rows], self.picked[rows], self.top[rows], self.peak[rows]
        least, mixed = torch.finfo(self.dtype).min, torch.zeros_like(self.x[rows], dtype=self.wide)
        bias = None if self.bias is None else self.bias.clamp(min=torch.finfo(self.bias.dtype).min)
        highest, total = torch.full_like(top, least, dtype=self.wide), torch.zeros_like(top, dtype=self.wide)
        for start, stop in split(len(self.weight), width):
            scores, places = self._scores(rows, slice(start, stop), bias), (targets - start).clamp_(0, stop - start - 1)
            is_here, found = places + start == targets, scores.gather(1, places)
            torch.where(is_here, found, picked, out=picked)
            _softmax(scores.scatter_(1, places, found.masked_fill_(is_here, least)), top, peak)
            earlier, highest = highest, torch.maximum(highest, top)
            share = (top - highest).exp_().div_(peak)
            total = torch.addcmul(share, total, (earlier - highest).exp_())
            if self.dx is not None:
                mixed.lerp_((scores.to(self.x.dtype) @ self.weight[start:stop]).to(self.wide), share / total)
            del scores
        top.copy_(highest)
        peak.copy_(total.reciprocal_())
        if self.dx is not None:
            self.dx[rows] = mixed.sub_(self.weight[targets[:, 0]])


def _softmax(scores: Tensor, top: Tensor, peak: Tensor) -> None:
    """In place. The largest of each row before and after give its logsumexp, for which PyTorch has no fused kernel."""
    torch.amax(scores, 1, keepdim=True, out=top)
    torch.amax(torch.softmax(scores, 1, out=scores), 1, keepdim=True, out=peak)


def _tokens_per_tile(room: int, classes: int) -> int:
    return max(room // classes // LEAST_TOKENS, 1) * LEAST_TOKENS


def wide_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, with no second copy of the total. Only a GPU adds a narrow product to a wide total itself."""
    if total.dtype == a.dtype:
        total.addmm_(a, b)
    elif (total.is_cuda or total.is_meta) and total.dtype == torch.float32:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        count = -(-total.numel() * a.element_size() // least_tile_bytes(a.device.type))
        for band, rows in zip(total.chunk(count), a.chunk(count), strict=True):
            band += rows @ b
