"""The loss of a head whose weight is also the embedding's table, which leaves that weight's gradient for last."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, named, padded
from comet_graph.runtime.kernels.vocabulary_loss import (
    _NARROW_DEVICES,
    _NARROW_TILES,
    LinearCrossEntropy,
    _Head,
    wide_type,
)
from comet_graph.runtime.tiles import Part

Term = Callable[[Tensor, Tensor], Any]  # given the table and a sum, adds its share of the table's gradient to the sum


@dataclass
class Postponed:
    """What a table's readers have left to add to its gradient. The table's own node in autograd has one."""

    is_worthwhile: bool  # a sum that a head made in forward wouldn't simply become the `.grad`
    terms: list[tuple[int, Term]] = field(default_factory=list)

    def add(self, term: Term) -> None:
        self.terms.append((torch._C._current_graph_task_id(), term))

    def take(self) -> list[Term]:
        """An earlier backward may have run the readers but not the table."""
        terms, self.terms = self.terms, []
        return [term for task, term in terms if task == torch._C._current_graph_task_id()]


@named("tied_cross_entropy")
class TiedCrossEntropy(LinearCrossEntropy):
    """For a mean or a sum, with no bias, smoothing or weights for the classes. It makes the logits one more time."""

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        found = getattr(getattr(inputs[1], "grad_fn", None), "postponed", None)
        self.postponed: Postponed | None = found if found is not None and found.is_worthwhile else None
        if self.postponed is not None:
            self.needs = _but_the_table(self.needs)

    def workspace_bytes(self, shapes: Sequence[Any], needs: Sequence[bool], device: str) -> int:
        return super().workspace_bytes(shapes, _but_the_table(needs), device)

    def last_logits(self, table: Sequence[int], device: str) -> int:
        """In one tile, while the table's gradient is found. Little else is held by then."""
        return int(self._logits_per_tile(table, True, device) * self.fineness)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        if self.postponed is not None and needs[1]:
            self.postponed.add(functools.partial(self._add_gradient, inputs[0], padded(inputs, 4)[3], grad))
            needs = _but_the_table(needs)
        return super().backward(part, grad, inputs, output, needs)

    def _add_gradient(self, hidden: Tensor, labels: Tensor, grad: Tensor, table: Tensor, total: Tensor) -> None:
        x, counted = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1, 1) != self.ignore_index
        factor = (grad / counted.sum() if self.reduction == "mean" else grad).to(wide_type(x))
        targets, factors = torch.where(counted, labels.reshape(-1, 1), 0).long(), torch.where(counted, factor, 0)
        rounds = x.dtype == torch.bfloat16 and x.device.type in _NARROW_DEVICES  # as forward did
        head = _Head(
            x, table.to(x.dtype), None, targets, factors, None, [False] * 3, x.dtype if rounds else wide_type(x)
        )
        head.needs, head.dw = [False, True, False], total
        head.take_all(self.last_logits(table.shape, x.device.type) * (_NARROW_TILES if rounds else 1))


def _but_the_table(needs: Sequence[bool]) -> list[bool]:
    return [need and position != 1 for position, need in enumerate(needs)]
