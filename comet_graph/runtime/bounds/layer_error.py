"""The error that a convolution's or a linear layer's input puts into its weight's gradient."""

import math

import numpy as np
import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import energy
from comet_graph.runtime.kernels.weighted import Conv, Linear, Weighted
from comet_graph.runtime.tiles import Part

_MOST_OUTPUTS = 32
_FEWEST_WEIGHTS = 16  # per input channel; with fewer, chance alone makes channels differ
_CHANNEL_ALLOWANCE = 4  # times the tensor's share, for all channels but one in twenty
_MOST_EMPHASIS = 16


class LayerTile:
    """A few of the output channels stand for all, which spares time and a second gradient of the weight's size."""

    def __init__(self, kernel: Weighted, part: Part, grad: Tensor, weight: Tensor) -> None:
        assert isinstance(kernel, Conv | Linear)
        self.kernel, self.part = kernel, part
        self.is_grouped = isinstance(kernel, Conv) and kernel.groups > 1
        self.output_axis = int(bool(kernel.transposed))
        self.every = 1 if self.is_grouped else math.ceil(weight.shape[self.output_axis] / _MOST_OUTPUTS)
        self.weight = kernel.arrange(1, self._thinned(weight, self.output_axis))
        self.grad = self._thinned(grad, 1 if isinstance(kernel, Conv) else -1)
        self.to_all = (energy(grad) / energy(self.grad)).nan_to_num(0.0, 0.0) if self.every > 1 else 1.0

    def error(self, input_error: Tensor) -> Tensor:
        """Squared, by input channel. It is the real product, because a replay makes neighbouring errors alike."""
        found = self.kernel.backward(self.part, self.grad, [input_error, self.weight], None, [False, True])[1]
        assert found is not None
        return self._by_channel(found) * self.to_all

    def signal(self, weight_grad: Tensor) -> Tensor | None:
        """The gradient's own square by input channel, if those can be told apart."""
        if self.is_grouped or self.weight.numel() < _FEWEST_WEIGHTS * self.weight.shape[1 - self.output_axis]:
            return None
        return self._by_channel(self._thinned(weight_grad, self.output_axis))

    def _thinned(self, tensor: Tensor, axis: int) -> Tensor:
        if self.every == 1:
            return tensor
        return tensor.movedim(axis, -1)[..., :: self.every].movedim(-1, axis).clone(memory_format=torch.preserve_format)

    def _by_channel(self, weight_grad: Tensor) -> Tensor:
        return energy(weight_grad, [self.output_axis, *range(2, weight_grad.dim())])


def emphasis(errors: np.ndarray, signals: np.ndarray) -> float:
    """How many times a weight's error must count, so that its noisier input channels keep within their allowance."""
    live = signals > 0
    if not (live.any() and 0 < errors.sum() < math.inf and signals.sum() < math.inf):
        return 1.0
    relative = (errors[live] / errors.sum()) / (signals[live] / signals.sum())
    most = _MOST_EMPHASIS * max(signals[live].mean() / np.median(signals[live]), 1)  # a huge channel hides the others
    return float(np.clip(np.quantile(relative, 0.95, method="higher") / _CHANNEL_ALLOWANCE, 1, most))
