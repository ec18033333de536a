"""Scores and their mask, where attention is written out. The mask is made for each tile, from its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Pointwise, named
from comet_graph.runtime.kernels.mask_formula import MOST_TERMS, Formula, value_of
from comet_graph.runtime.tiles import WHOLE, Part


@named("masked")
@dataclass
class Masked(Pointwise):
    """Inputs: the scores and the formula's terms. The mask is added to the scores, or says which of them to fill."""

    formula: Formula
    fill: float | None = None

    exact_inputs = tuple(range(1, 1 + MOST_TERMS))

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return () if self.fill is None else range(1, len(needs))

    def coupled(self, rank: int) -> Sequence[int]:
        return (rank - 1,)

    def compute(self, inputs: Inputs) -> Tensor:
        return self.replay(WHOLE, inputs)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x, mask = inputs[0], self._mask(part, inputs[0], inputs[1:])
        return x + mask if self.fill is None else x.masked_fill(mask, self.fill)  # type: ignore[no-any-return]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad if self.fill is None else grad.masked_fill(self._mask(part, grad, inputs[1:]), 0),)

    def _mask(self, part: Part, like: Tensor, terms: Inputs) -> Tensor:
        queries = part.span if part.axis == like.dim() - 2 else (0, like.shape[-2])
        return value_of(self.formula.expression, terms, queries, (0, like.shape[-1]), like.device)  # type: ignore[no-any-return]
