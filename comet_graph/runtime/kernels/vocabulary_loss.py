"""A projection onto many classes and its cross-entropy, a few tokens at a time, so that the logits never exist."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, Shape, named, padded
from comet_graph.runtime.regions.slices import Part, least_tile_bytes, split, tensor_bytes

_TILES_OF_LOGITS = 2  # in a device's smallest tiles; the whole weight is read for each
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
        tokens = min(self._tokens_per_tile(shapes[1], needs[1], device), math.prod(shapes[0][:-1]))
        return 4 * (tokens * shapes[1][self.transposed] + needs[1] * math.prod(shapes[1]))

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

    def _tokens_per_tile(self, weight: Sequence[int], is_trained: bool, device: str) -> int:
        room = max(_TILES_OF_LOGITS * least_tile_bytes(device), is_trained * _SHARE_OF_GRADIENT * 4 * math.prod(weight))
        return max(int(room / self.fineness / (4 * weight[self.transposed])) // _LEAST_TOKENS, 1) * _LEAST_TOKENS

    def _sweep(self, inputs: Inputs, grad: Tensor | None, needs: Sequence[bool]) -> list[Tensor | None]:
        """The loss, and the gradients of hidden, weight and bias that `needs` asks for."""
        hidden, stored, bias, labels, class_weights = padded(inputs, 5)
        needs, wide = [bool(need) for need in padded(needs, 3)[:3]], _wide(hidden)
        x, weight = hidden.reshape(-1, hidden.shape[-1]), stored.t() if self.transposed else stored
        classes, smoothing = weight.shape[0], self.label_smoothing
        counted = labels.reshape(-1, 1) != self.ignore_index
        targets = torch.where(counted, labels.reshape(-1, 1), 0).long()
        # A token's loss is -Σ share·log p, with a share on its own class and a smoothed one on every class.
        own = counted.to(wide) if class_weights is None else counted * class_weights[targets].to(wide)
        spread = (x.new_ones(classes, dtype=wide) if class_weights is None else class_weights.to(wide)) * (
            smoothing / classes
        )
        divisor = own.sum() if self.reduction == "mean" else own.new_ones(())
        own = own * (1 - smoothing)
        factors = torch.where(counted, (1 if grad is None else grad.reshape(-1, 1)) / divisor, 0)
        totals, pulls = (own + spread.sum()) * factors, -own * factors
        picked, smoothed = torch.empty_like(own), torch.zeros_like(own)
        dx = torch.empty_like(x) if needs[0] else None
        dw = torch.zeros_like(weight, dtype=wide) if needs[1] else None
        db = torch.zeros_like(bias, dtype=wide) if needs[2] else None
        for span in split(len(x), self._tokens_per_tile(stored.shape, needs[1], x.device.type)):
            rows = slice(*span)
            scores = F.linear(x[rows], weight, bias).to(wide)
            torch.log_softmax(scores, 1, out=scores)
            torch.gather(scores, 1, targets[rows], out=picked[rows])
            if smoothing:
                smoothed[rows, 0] = scores @ spread
            if not any(needs):
                continue
            scores.exp_().mul_(totals[rows])
            if smoothing:
                scores.addr_(factors[rows, 0], spread, alpha=-1)
            scores = scores.scatter_add_(1, targets[rows], pulls[rows]).to(x.dtype)
            if dx is not None:
                torch.mm(scores, weight, out=dx[rows])
            if dw is not None:
                _add_product(dw, scores.t(), x[rows])
            if db is not None:
                db += scores.sum(0, dtype=wide)
            del scores
        losses = torch.where(counted, -own * picked - smoothed, 0)
        loss = losses.view(labels.shape) if self.reduction == "none" else losses.sum() / divisor
        return [
            loss,
            None if dx is None else dx.view(hidden.shape),
            dw.t() if dw is not None and self.transposed else dw,
            db,
        ]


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
