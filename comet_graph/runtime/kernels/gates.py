"""Kernels whose backward needs only one exact bit per element."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.kernels.base import Gradients, Inputs, Kernel
from comet_graph.runtime.regions.slices import Chunks, Rows, take


class Gate(Kernel):
    def __post_init__(self) -> None:
        self.masks: Chunks[codec.PackedBits] = Chunks()

    def mask_bits(self) -> int:
        return 1

    def mask_bytes(self) -> int:
        return sum(bits.nbytes for bits in self.masks.items.values())

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        if self.has_backward:
            self.masks.items[rows] = codec.pack_mask(self.passes(inputs[0]))
        return self.compute(inputs)

    def passes(self, x: Tensor) -> Tensor:
        """Where the gate is open: a bool tensor, or a float one that is positive there."""
        return x

    def trace(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def mask(self, rows: Rows) -> Tensor:
        return self.masks.gather(rows, codec.unpack_mask)

    def gated(self, rows: Rows, tensor: Tensor, scale: float = 1.0) -> Tensor:
        if rows in self.masks.items:
            return codec.apply_mask(self.masks.items[rows], tensor, scale=scale)
        return torch.where(self.mask(rows), tensor if scale == 1 else tensor * scale, 0)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.gated(rows, grad),)


@dataclass
class Relu(Gate):
    def compute(self, inputs: Inputs) -> Tensor:
        return torch.relu(inputs[0])

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        # Clipping a lossy input would bias it; the exact mask doesn't.
        return self.gated(rows, inputs[0])


class SignedRelu(Kernel):
    """A ReLU that needs no mask, because its output comes back with exactly the same zeros."""

    reads_output = True

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.relu(inputs[0])

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        # Dither can take a small output below zero, so the test is "not zero".
        return (torch.ops.aten.hardshrink_backward(grad, output, 0.0),)


@dataclass
class LeakyRelu(Gate):
    alpha: float

    def compute(self, inputs: Inputs) -> Tensor:
        return F.leaky_relu(inputs[0], self.alpha)

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.gated(rows, inputs[0], 1 - self.alpha).add_(inputs[0], alpha=self.alpha)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(rows, [grad]),)


@dataclass
class PRelu(Gate):
    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0, 1) if needs[1] else (1,)

    def compute(self, inputs: Inputs) -> Tensor:
        x, slope = inputs
        return torch.where(x > 0, x, x * slope.to(x.dtype))

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        x, slope = inputs
        passed = self.gated(rows, x)
        return passed.addcmul_(x - passed, slope.to(x.dtype))

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, slope = inputs
        return self.replay(rows, [grad, slope]), (grad - self.gated(rows, grad)) * x if needs[1] else None


@dataclass
class Clip(Gate):
    low: float
    high: float

    def passes(self, x: Tensor) -> Tensor:
        return (x > self.low) & (x < self.high)

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].clamp(self.low, self.high)

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        x = inputs[0]
        limit = torch.where(x - self.low <= self.high - x, x.new_full((), self.low), x.new_full((), self.high))
        return torch.where(self.mask(rows), x, limit)


@dataclass
class Dropout(Gate):
    ratio: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.needs_whole_batch = self.ratio > 0  # one draw for the batch gives the mask that plain PyTorch would

    @property
    def active(self) -> bool:
        return self.training and self.ratio > 0

    def mask_bits(self) -> int:
        return int(self.ratio > 0)

    def begin(self, inputs: Inputs, slices: Sequence[Rows]) -> None:
        if not self.active:
            return
        x = inputs[0]
        self.scale = 1 / (1 - self.ratio) if self.ratio < 1 else 0.0
        if x.is_cuda:
            mask = torch.native_dropout(x, self.ratio, True)[1]
        else:
            mask = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - self.ratio)
        self.masks.items = {rows: codec.pack_mask(take(mask, rows)) for rows in slices}

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.replay(rows, inputs)

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.gated(rows, inputs[0], self.scale) if self.active else inputs[0]

    def trace(self, rows: Rows, inputs: Inputs) -> Tensor:
        return inputs[0] * self.mask(rows) * self.scale if self.active else inputs[0]

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(rows, [grad]),)


@dataclass
class DropPath(Kernel):
    """Stochastic depth: one draw per sample."""

    ratio: float
    rescale: int

    def begin(self, inputs: Inputs, slices: Sequence[Rows]) -> None:
        self.rows = slices[-1][1]
        self.factors: Tensor | None = None

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        x = inputs[0]
        if self.training and self.ratio > 0 and self.factors is None:
            self.factors = x.new_empty((self.rows, *[1] * (x.dim() - 1))).bernoulli_(1 - self.ratio)
            if self.rescale and self.ratio < 1:
                self.factors /= 1 - self.ratio
        return self.replay(rows, inputs)

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        return inputs[0] if self.factors is None else inputs[0] * take(self.factors, rows)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(rows, [grad]),)
