"""Attention and rotary embeddings, on [batch, heads, tokens, features]."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from comet_graph.runtime.kernels.base import (
    Axes,
    Gradients,
    Inputs,
    Kernel,
    Pointwise,
    Shape,
    broadcast_axis,
    named,
    padded,
)
from comet_graph.runtime.tiles import Part

_IS_ENABLED = {
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}


@named("attention")
@dataclass
class Attention(Kernel):
    """Keeps no scores: backward runs the fused forward again. A tile of queries sees the whole keys and values."""

    scale: float
    causal: int
    dropout: float

    exact_inputs = (3,)
    cheap = False
    smooth = True
    precision = "low"
    plain_keeps = "both"

    def __post_init__(self) -> None:
        self.indivisible = self.dropout > 0  # only one call for everything draws what plain PyTorch would
        self.random_state: Tensor | None = None
        self.backend: SDPBackend | None = None  # each draws another mask from the same state

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        query, _, value = shapes[:3]
        if len(query) == len(value) == 4:
            return (max(query[0], value[0]), max(query[1], value[1]), query[2], value[3])
        return (*torch.broadcast_shapes(query[:-2], value[:-2]), query[-2], value[-1])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        if axis != len(output) - 2 or (self.causal and shapes[0][-2] > shapes[1][-2]):
            return None
        return [len(shapes[0]) - 2, None, None, *(broadcast_axis(axis, mask, output) for mask in shapes[3:])]

    def arrange(self, position: int, tensor: Tensor) -> Tensor:
        return _in_rows(tensor)

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        if self.has_backward and self.training and self.dropout and not inputs[0].is_meta:
            self.random_state = _random_state(inputs[0].device)
        return self._on_tile(part, inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        query, key, value, mask = padded(inputs, 4)
        return self._attend(query, key, value, mask, bool(self.causal))

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        if self.random_state is None:
            return self._on_tile(part, inputs)
        with _drawing_from(self.random_state, inputs[0].device):
            return self.compute(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        if self.random_state is not None:
            return self.replay(part, inputs)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            return self.compute(inputs)

    def _on_tile(self, part: Part, inputs: Inputs) -> Tensor:
        if part.axis is None or not self.causal:
            return self.compute(inputs)
        (start, stop), (query, key, value, mask) = part.span, padded(inputs, 4)
        key, value = key[..., :stop, :], value[..., :stop, :]
        if mask is None and query.is_cuda:
            return self._attend(query, key, value, _lower_right(stop - start, stop), False)
        seen = query.new_ones((stop - start, stop), dtype=torch.bool).tril_(start)
        if mask is not None:
            mask = mask[..., :stop]
            seen = seen & mask if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)
        return self._attend(query, key, value, seen, False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        grouped = query.dim() == key.dim() == 4 and key.shape[1] < query.shape[1]
        if grouped and not query.is_cpu:  # only some of CUDA's fused kernels share heads
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        tensors: Inputs = [x if x is None else _in_rows(x) for x in (query, key, value, mask)]
        options: dict[str, Any] = {
            "dropout_p": self.dropout if self.training else 0.0,
            "is_causal": causal,
            "scale": self.scale,
            "enable_gqa": grouped and query.is_cpu,
        }
        if self.random_state is None or query.device.type not in ("cpu", "cuda"):
            return F.scaled_dot_product_attention(*tensors, **options)
        with self._same_backend(tensors, options):
            return F.scaled_dot_product_attention(*tensors, **options)

    def _same_backend(self, tensors: Inputs, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """Holds forward and every replay to the back end that plain PyTorch's forward would pick."""
        if self.backend is None:
            with torch.enable_grad():
                needs = map(bool, padded(self.needs, 4))
                leaves = [
                    x if x is None else x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)
                ]
                self.backend = SDPBackend(torch._fused_sdp_choice(*leaves, **options))
        is_enabled = self.backend in _IS_ENABLED and _IS_ENABLED[self.backend]()
        if is_enabled and torch._fused_sdp_choice(*tensors, **options) == int(self.backend):
            return contextlib.nullcontext()  # the switches are shared by all threads, so leave them if we can
        return sdpa_kernel(self.backend)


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

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, cos, sin = inputs
        dx = (grad * cos).sub_(self._turned(grad * sin))
        return dx, grad * x if needs[1] else None, grad * self._turned(x) if needs[2] else None

    def _turned(self, x: Tensor) -> Tensor:
        if self.interleaved:
            return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)


def _in_rows(x: Tensor) -> Tensor:
    """The fused kernels take nothing whose last dimension has gaps."""
    return x.contiguous() if x.dim() and x.stride(-1) > 1 else x


def _lower_right(queries: int, keys: int) -> Tensor:
    """PyTorch's `causal_lower_right` would allocate 8 unused bytes on the host for each score."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow to import

    bias = torch.empty(0, device="cpu").as_subclass(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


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
