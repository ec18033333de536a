"""Rotary embeddings, on [batch, heads, tokens, features]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, Pointwise, named
from comet_graph.runtime.tiles import Part


@named("rotary")
@dataclass
class Rotary(Pointwise):
    """`x * cos + turned(x) * sin`. Features pair up with their neighbours, or else across the two halves."""

    interleaved: int = 0

    exact_inputs = (1, 2)

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0, 1, 2) if any(needs[1:]) else (1, 2)

    def coupled(self, rank: int) -> Sequence[int]:
        return (rank - 1,)

    def compute(self, inputs: Inputs) -> Tensor:
        x, cos, sin = inputs
        return x * cos + self._turned(x) * sin

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x, cos, sin = inputs
        return self._rotated(x, cos, sin, False) if self._is_fusable(x, cos, sin) else self.compute(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, cos, sin = inputs
        if self._is_fusable(grad, cos, sin):
            dx = self._rotated(grad, cos, sin, True)
        else:
            dx = (grad * cos).sub_(self._turned(grad * sin))
        return dx, grad * x if needs[1] else None, grad * self._turned(x) if needs[2] else None

    @staticmethod
    def _is_fusable(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        is_alike = cos.dtype == sin.dtype and cos.shape == sin.shape and sin.shape[-1:] == x.shape[-1:]
        return is_alike and torch.broadcast_shapes(x.shape, cos.shape) == x.shape

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor, is_back: bool) -> Tensor:
        """On halves, so that nothing is joined. A list of launches makes one of it."""
        result = torch.empty_like(x, dtype=torch.promote_types(x.dtype, cos.dtype))
        (first, second), cosines, sines, (low, high) = map(self._halves, (x, cos, sin, result))
        (torch.add if is_back else torch.sub)(first * cosines[0], second * sines[is_back], out=low)
        (torch.sub if is_back else torch.add)(second * cosines[1], first * sines[not is_back], out=high)
        return result

    def _halves(self, x: Tensor) -> Sequence[Tensor]:
        return (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)

    def _turned(self, x: Tensor) -> Tensor:
        first, second = self._halves(x)
        return torch.stack([-second, first], -1).flatten(-2) if self.interleaved else torch.cat([-second, first], -1)
