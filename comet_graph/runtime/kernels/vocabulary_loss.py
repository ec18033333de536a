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
_LEAST_TOKENS = 16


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
        loss = F.cross_entropy(logits.to(_wide(logits)), labels.reshape(-1), class_weights, **options)  # type: ignore[arg-type]
        return loss.view(labels.shape) if self.reduction == "none" else loss

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        # float16's gradients would underflow before the loss's scale arrives.
        early = self.has_backward and self.reduction != "none" and inputs[0].dtype != torch.float16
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
        return max(int(room / self.fineness), _LEAST_TOKENS)

    def _sweep(self, inputs: Inputs, grad: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
        """The loss, and the gradients of hidden, weight and bias that `needs` asks for."""
        hidden, stored, bias, labels, class_weights = padded(inputs, 5)
        needs, wide = [bool(need) for need in padded(needs, 3)[:3]], _wide(hidden)
        x, weight = hidden.reshape(-1, hidden.shape[-1]), stored.t() if self.transposed else stored
        counted = labels.reshape(-1, 1) != self.ignore_index
        targets = torch.where(counted, labels.reshape(-1, 1), 0).long()
        by_class = x.new_ones(len(weight), dtype=wide) if class_weights is None else class_weights.to(wide)
        own = counted * by_class.gather(0, targets[:, 0])[:, None]  # this also checks the labels' range
        divisor = own.sum() if self.reduction == "mean" else own.new_ones(())
        factors = torch.where(counted, (1 if grad is None else grad.reshape(-1, 1)) / divisor, 0)
        spread = by_class * (self.label_smoothing / len(weight)) if self.label_smoothing else None
        head = _Head(x, weight, bias, targets, own * (1 - self.label_smoothing), spread, factors, needs)
        room = self._logits_per_tile(stored.shape, needs[1], x.device.type)
        if needs[1] or needs[2]:
            for span in split(len(x), _tokens_per_tile(room, len(weight))):
                head.take_whole_rows(slice(*span))
        else:
            tokens = max(min(len(x), math.isqrt(room)), 1)
            for span in split(len(x), tokens):
                head.take_rows_in_blocks(slice(*span), room // tokens)
        losses = torch.where(counted, head.losses, 0)
        loss = losses.view(labels.shape) if self.reduction == "none" else losses.sum() / divisor
        dx = None if head.dx is None else head.dx.view(hidden.shape)
        return [loss, dx, head.dw.t() if head.dw is not None and self.transposed else head.dw, head.db]


@dataclass
class _Head:
    """A token's loss is -Σ share·log p, with its `own` share on its target, and `spread` on every class."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    own: Tensor
    spread: Tensor | None
    factors: Tensor  # the gradient of each token's loss
    needs: Sequence[bool]

    def __post_init__(self) -> None:
        self.wide = self.own.dtype
        self.shares = self.own if self.spread is None else self.own + self.spread.sum()
        self.totals, self.pulls = self.shares * self.factors, -self.own * self.factors
        self.losses = torch.empty_like(self.own)
        self.dx = torch.empty_like(self.x) if self.needs[0] else None
        self.dw = torch.zeros_like(self.weight, dtype=self.wide) if self.needs[1] else None
        self.db = self.own.new_zeros(len(self.weight)) if self.needs[2] else None

    def take_whole_rows(self, rows: slice) -> None:
        """The gradients of the weight and the bias need each token's final probabilities."""
        x, targets = self.x[rows], self.targets[rows]
        scores = F.linear(x, self.weight, self.bias).to(self.wide)
        torch.log_softmax(scores, 1, out=scores)
        self.losses[rows] = -self.own[rows] * scores.gather(1, targets)
        if self.spread is not None:
            self.losses[rows, 0] -= scores @ self.spread
        scores.exp_().mul_(self.totals[rows])
        if self.spread is not None:
            scores.addr_(self.factors[rows, 0], self.spread, alpha=-1)
        scores = scores.scatter_add_(1, targets, self.pulls[rows]).to(x.dtype)
        if self.dx is not None:
            torch.mm(scores, self.weight, out=self.dx[rows])
        if self.dw is not None:
            _add_product(self.dw, scores.t(), x)
        if self.db is not None:
            self.db += scores.sum(0, dtype=self.wide)

    def take_rows_in_blocks(self, rows: slice, width: int) -> None:
        """With a running maximum, as fused attention has. Many tokens then share each read of the weight.

        The target stays out of the sums, so that a narrow type doesn't round away 1 - p where p is nearly 1.
        """
        x, targets, own = self.x[rows], self.targets[rows], self.own[rows]
        picked, others, smoothed = own.new_zeros((3, *own.shape))
        top, mixed = torch.full_like(own, torch.finfo(self.wide).min), torch.zeros_like(x, dtype=self.wide)
        for start, stop in split(len(self.weight), width):
            block, places = self.weight[start:stop], (targets - start).clamp_(0, stop - start - 1)
            scores = F.linear(x, block, None if self.bias is None else self.bias[start:stop]).to(self.wide)
            is_here, found = places + start == targets, scores.gather(1, places)
            picked = torch.where(is_here, found, picked)
            if self.spread is not None:
                smoothed[:, 0] += scores @ self.spread[start:stop]
            earlier, top = top, torch.maximum(top, scores.amax(1, keepdim=True))
            scores.scatter_(1, places, found.masked_fill_(is_here, -torch.inf)).sub_(top).exp_()
            fading = (earlier - top).exp_()
            others = torch.addcmul(scores.sum(1, keepdim=True), others, fading)
            if self.dx is not None:
                _add_product(mixed.mul_(fading), scores.to(x.dtype), block)
            del scores
        total = others + (picked - top).exp()
        self.losses[rows] = own * (top - picked + total.log())
        if self.spread is not None:
            self.losses[rows] += (top + total.log()) * self.spread.sum() - smoothed
        if self.dx is not None:
            on_target = self.totals[rows] + self.pulls[rows] - self.totals[rows] * others / total
            mixed.mul_(self.totals[rows] / total).addcmul_(self.weight[targets[:, 0]], on_target)
            if self.spread is not None:
                scale = self.spread.max().clamp(min=1e-30)  # float16 couldn't hold the shares themselves
                mixed.addcmul_(self.factors[rows] * scale, (self.spread / scale).to(x.dtype) @ self.weight, value=-1)
            self.dx[rows] = mixed


def _tokens_per_tile(room: int, classes: int) -> int:
    return max(room // classes // _LEAST_TOKENS, 1) * _LEAST_TOKENS


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """A narrow product is added in bands, so that no second copy of the sum exists."""
    if total.dtype == a.dtype:
        total.addmm_(a, b)
        return
    count = -(-total.numel() * a.element_size() // least_tile_bytes(a.device.type))
    for band, rows in zip(total.chunk(count), a.chunk(count), strict=True):
        band += rows @ b
