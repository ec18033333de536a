"""Kernels that combine or rearrange activations."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel, padded
from comet_graph.runtime.regions.slices import Rows, take


class Add(Kernel):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] + inputs[1]

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad, grad


class Sub(Kernel):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] - inputs[1]

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad, -grad if needs[1] else None


class Product(Kernel):
    smooth = True

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return [1 - position for position in (0, 1) if needs[position]]


class Mul(Product):
    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] * inputs[1]

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad * inputs[1] if needs[0] else None, grad * inputs[0] if needs[1] else None


class MatMul(Product):
    cheap = False
    precision = "low"

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0] @ inputs[1]

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad @ inputs[1].mT if needs[0] else None, inputs[0].mT @ grad if needs[1] else None


@dataclass
class Concat(Kernel):
    axis: int

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.cat(list(inputs), self.axis)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return grad.split([x.shape[self.axis] for x in inputs], self.axis)


@dataclass
class Transpose(Kernel):
    perm: Sequence[int]

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].permute(*self.perm)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (grad.permute(*(self.perm.index(axis) for axis in range(len(self.perm)))),)


@dataclass
class Attention(Kernel):
    """Keeps no scores: backward runs the fused forward again, with the same dropout draws."""

    scale: float
    causal: int
    dropout: float

    exact_inputs = (3,)
    cheap = False
    smooth = True
    precision = "low"

    def __post_init__(self) -> None:
        self.random_states: dict[Rows, Tensor] = {}

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        if self.has_backward and self.training and self.dropout and not inputs[0].is_meta:
            self.random_states[rows] = _random_state(inputs[0].device)
        return self.compute(inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        query, key, value, mask = padded(inputs, 4)
        ratio = self.dropout if self.training else 0.0
        return F.scaled_dot_product_attention(query, key, value, mask, ratio, bool(self.causal), scale=self.scale)

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        if not self.random_states:
            return self.compute(inputs)
        with _drawing_from(self.random_states[rows], inputs[0].device):
            return self.compute(inputs)

    def trace(self, rows: Rows, inputs: Inputs) -> Tensor:
        if not self.random_states:
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
                return self.compute(inputs)
        sliced = [x is not None and x.dim() == 4 and x.shape[0] == rows[1] for x in inputs]
        parts = [
            self.replay(part, [take(x, part) if cut else x for x, cut in zip(inputs, sliced, strict=True)])
            for part in self.random_states
        ]
        return torch.cat(parts)


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def _drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    def restore(saved: Tensor) -> None:
        if device.type == "cpu":
            torch.set_rng_state(saved)
        else:
            torch.get_device_module(device).set_rng_state(saved, device)

    current = _random_state(device)
    restore(state)
    try:
        yield
    finally:
        restore(current)
