"""Kernels whose backward needs only one exact bit per element."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.codec.layout import Layout, layout_of
from comet_graph.runtime import operators
from comet_graph.runtime.kernels.base import (
    Gradients,
    Inputs,
    Pointwise,
    named,
)
from comet_graph.runtime.tiles import Chunks, Part, Span, overlap, shifted, take, unpacked


class Gate(Pointwise):
    def __post_init__(self) -> None:
        self.masks: Chunks[codec.PackedBits] = Chunks()

    def mask_bits(self) -> int:
        return 1

    def mask_bytes(self) -> int:
        return sum(bits.nbytes for bits in self.masks.items.values())

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        if self.has_backward:
            self.masks.items[part] = codec.pack_mask(self.passes(inputs[0]))
        return self.compute(inputs)

    def passes(self, x: Tensor) -> Tensor:
        """Where the gate is open: a bool tensor, or a float one that is positive there."""
        return x

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def mask(self, part: Part) -> Tensor:
        return self.masks.gather(part, lambda bits, _, wanted: unpacked(bits, wanted, codec.unpack_mask))

    def gated(self, part: Part, tensor: Tensor, scale: float = 1.0, leak: float = 0.0) -> Tensor:
        bits = self.masks.items.get(part)
        if bits is None and len(tensor) == 1 and (pieces := self._pieces_of(part)):
            return _gated_by_pieces(pieces, part, tensor, scale, leak)
        return codec.apply_mask(bits or codec.pack_mask(self.mask(part)), tensor, scale=scale, leak=leak)

    def _pieces_of(self, part: Part) -> list[tuple[Span, Span, codec.PackedBits]]:
        """What each of the masks that make up a tile with its halo holds, and shares with it. Empty if none do."""
        pieces = [
            (held.span, shared, bits)
            for held, bits in self.masks.items.items()
            if (held.rows, held.axis) == (part.rows, part.axis) and (shared := overlap(held.span, part.span))
        ]
        is_covered = sum([shared[1] - shared[0] for _, shared, _ in pieces]) == part.span[1] - part.span[0]
        return pieces if is_covered and part.axis != 1 else []

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.gated(part, grad),)


def _gated_by_pieces(
    pieces: Sequence[tuple[Span, Span, codec.PackedBits]], part: Part, tensor: Tensor, scale: float, leak: float
) -> Tensor:
    """Each mask is applied where it lies, so none is unpacked. The codec takes ranges along dimension 0."""
    assert part.axis is not None
    out = torch.empty_like(tensor)
    sources, targets = tensor.transpose(0, part.axis), out.transpose(0, part.axis)
    for held, shared, bits in pieces:
        turned = codec.PackedBits(bits.words, _turned(bits.layout, part.axis))
        own = slice(*shifted(shared, part.span[0]))
        codec.apply_mask(turned, sources[own], shifted(shared, held[0]), scale=scale, leak=leak, out=targets[own])
    return out


@functools.lru_cache(maxsize=1024)
def _turned(layout: Layout, axis: int) -> Layout:
    shape, strides = list(layout.shape), list(layout.strides)
    shape[0], shape[axis], strides[0], strides[axis] = shape[axis], shape[0], strides[axis], strides[0]
    return layout_of(torch.Size(shape), tuple(strides))


@named("relu")
@dataclass
class Relu(Gate):
    plain_keeps = "output"

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.relu(inputs[0])

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        # Clipping a lossy input would bias it; the exact mask doesn't.
        return self.gated(part, inputs[0])


class SignedRelu(Pointwise):
    """A ReLU that needs no mask, because its output comes back with exactly the same zeros."""

    reads_output = True

    def compute(self, inputs: Inputs) -> Tensor:
        return torch.relu(inputs[0])

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        # Dither can take a small output below zero, so the test is "not zero".
        return (torch.ops.aten.hardshrink_backward.default(grad, output, 0.0),)


@named("leaky_relu")
@dataclass
class LeakyRelu(Gate):
    alpha: float

    plain_keeps = "input"

    def compute(self, inputs: Inputs) -> Tensor:
        return F.leaky_relu(inputs[0], self.alpha)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self.gated(part, inputs[0], leak=self.alpha)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(part, [grad]),)


@named("prelu")
@dataclass
class PRelu(Gate):
    plain_keeps = "input"

    def plain(self, inputs: Inputs) -> Tensor:
        x, slope = inputs
        per_channel = slope.dim() >= x.dim() - 1 and slope.numel() == x.shape[1] == slope.shape[1 - x.dim()]
        return F.prelu(x, slope.flatten()) if per_channel or slope.numel() == 1 else torch.where(x > 0, x, x * slope)

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return (0, 1) if needs[1] else (1,)

    def compute(self, inputs: Inputs) -> Tensor:
        x, slope = inputs
        return torch.where(x > 0, x, x * slope.to(x.dtype))

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x, slope = inputs
        passed = self.gated(part, x)
        return passed.addcmul_(x - passed, slope.to(x.dtype))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, slope = inputs
        return self.replay(part, [grad, slope]), (grad - self.gated(part, grad)) * x if needs[1] else None


@named("clip")
@dataclass
class Clip(Gate):
    low: float
    high: float

    plain_keeps = "input"

    def plain(self, inputs: Inputs) -> Tensor:
        return F.hardtanh(inputs[0], self.low, self.high)

    def passes(self, x: Tensor) -> Tensor:
        return (x > self.low) & (x < self.high)

    def compute(self, inputs: Inputs) -> Tensor:
        return inputs[0].clamp(self.low, self.high)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        x = inputs[0]
        limit = torch.where(x - self.low <= self.high - x, x.new_full((), self.low), x.new_full((), self.high))
        return torch.where(self.mask(part), x, limit)


@named("dropout")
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

    def plain(self, inputs: Inputs) -> Tensor:
        return F.dropout(inputs[0], self.ratio, self.training)

    def plain_mask_bytes(self, device: str) -> int:
        return 4 if device == "cpu" else 1

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        if not self.active:
            return
        x = inputs[0]
        self.scale = 1 / (1 - self.ratio) if self.ratio < 1 else 0.0
        if x.is_cuda:
            mask = torch.native_dropout(x.contiguous(), self.ratio, True)[1]
        else:
            mask = torch.empty(x.shape, dtype=torch.bool, device=x.device).bernoulli_(1 - self.ratio)
        self.masks.items = {part: codec.pack_mask(take(mask, part)) for part in parts}

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        return self.replay(part, inputs)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self.gated(part, inputs[0], self.scale) if self.active else inputs[0]

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return inputs[0] * self.mask(part) * self.scale if self.active else inputs[0]

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(part, [grad]),)


@named("drop_path")
@dataclass
class DropPath(Pointwise):
    """Stochastic depth: one draw per sample."""

    ratio: float
    rescale: int

    def plain(self, inputs: Inputs) -> Tensor:
        return operators.DropPath(inputs[0], ratio=self.ratio, rescale=self.rescale, training=self.training)

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        self.factors: Tensor | None = None

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        x = inputs[0]
        if self.training and self.ratio > 0 and self.factors is None:
            self.factors = x.new_empty((self.shapes[0][0], *[1] * (x.dim() - 1))).bernoulli_(1 - self.ratio)
            if self.rescale and self.ratio < 1:
                self.factors /= 1 - self.ratio
        return self.replay(part, inputs)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return inputs[0] if self.factors is None else inputs[0] * take(self.factors, Part(part.rows))

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        return (self.replay(part, [grad]),)
