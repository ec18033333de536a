"""RMSNorm as language models write it for 16-bit values: widen, normalise, round, and scale by a 16-bit weight."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.kernels.base import Gradients, Inputs, named, padded
from comet_graph.runtime.kernels.smooth import RmsNorm
from comet_graph.runtime.tiles import Part


@named("narrow_rms_norm")
class NarrowRmsNorm(RmsNorm):
    """One launch on a GPU, for which the meta device stands. That rounds once where the written form rounds twice."""

    precision = "same"  # type: ignore[assignment]

    def compute(self, inputs: Inputs) -> Tensor:
        x, weight = padded(inputs, 2)
        y = F.rms_norm(x.float(), x.shape[-self.dims :], None, self.eps).to(x.dtype)
        return y if weight is None else y * weight

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self._fused(inputs)[0] if inputs[0].is_cuda or inputs[0].is_meta else self.compute(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        x, weight = padded(inputs, 2)
        if not (x.is_cuda or x.is_meta):
            return super().backward(part, grad, inputs, output, needs)
        scales, wanted = self._fused(inputs)[1], [bool(need) for need in padded(needs, 2)]
        return torch.ops.aten._fused_rms_norm_backward(grad, x, x.shape[-self.dims :], scales, weight, wanted)  # type: ignore[no-any-return]

    def _fused(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        x, weight = padded(inputs, 2)
        with torch._C._AutoDispatchBelowAutograd():  # which would take the call apart on the meta device
            return torch.ops.aten._fused_rms_norm(x, x.shape[-self.dims :], weight, self.eps)  # type: ignore[no-any-return]
