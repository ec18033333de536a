"""A mixture's experts: one linear layer for each run of rows."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, Shape, named
from comet_graph.runtime.tiles import Part, has_data


@named("grouped_linear")
@dataclass
class GroupedLinear(Kernel):
    """Inputs: rows sorted by expert, the experts' weights, and where each expert's rows end.

    The routing is exact and fixed, so a replay from a code sends every row to the same expert.
    """

    transposed: int  # the weights are [experts, in, out]
    fused: int  # PyTorch's own grouped product takes these types

    weights = (1, 2)
    exact_inputs = (2,)
    cheap = False

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0, 1, 2) if needs[1] else (1, 2)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return shapes[0][0], shapes[1][2 if self.transposed else 1]

    def compute(self, inputs: Inputs) -> Tensor:
        x, weights, ends = inputs
        weights = weights if self.transposed else weights.mT
        products = [x[rows] @ weight for rows, weight in zip(_runs(ends), weights, strict=False)]
        return torch.cat([*products, x.new_zeros(len(x) - sum(map(len, products)), weights.shape[2])])

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x, weights, ends = inputs
        return self._product(x, weights if self.transposed else weights.mT, _within(ends, part))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, weights, ends = inputs
        grad, ends, dw = grad.contiguous(), _within(ends, part), None
        dx = self._product(grad, weights.mT if self.transposed else weights, ends) if needs[0] else None
        if needs[1]:
            left, right = (x.contiguous(), grad) if self.transposed else (grad, x.contiguous())
            if self.fused and not grad.is_cpu:
                return dx, torch._grouped_mm(left.t(), right, ends), None
            dw = grad.new_zeros(weights.shape)
            for rows, own in zip(_runs(ends), dw, strict=False):
                torch.mm(left[rows].t(), right[rows], out=own)
        return dx, dw, None

    def _product(self, x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        if self.fused and not x.is_cpu:
            return torch._grouped_mm(x.contiguous(), weights, ends)
        y, done = x.new_empty(len(x), weights.shape[2]), 0
        for rows, weight in zip(_runs(ends), weights, strict=False):
            torch.mm(x[rows], weight, out=y[rows])
            done = rows.stop
        y[done:].zero_()  # rows that no expert here takes
        return y


def _within(ends: Tensor, part: Part) -> Tensor:
    return ends if part.rows is None else (ends - part.rows[0]).clamp_(0, part.rows[1] - part.rows[0])


def _runs(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))) if has_data(ends) else []
