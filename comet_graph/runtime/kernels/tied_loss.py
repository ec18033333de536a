"""The loss of a head whose weight is also the embedding's table, which may leave that weight's gradient for last."""

from collections.abc import Sequence

import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Shape, named
from comet_graph.runtime.kernels.vocabulary_loss import (
    _NARROW_DEVICES,
    _NARROW_TILES,
    LinearCrossEntropy,
    _Head,
    wide_type,
)


@named("tied_cross_entropy")
class TiedCrossEntropy(LinearCrossEntropy):
    """For a mean or a sum, with no bias, smoothing or weights for the classes.

    Its caller may pass the table detached, and ask for the gradient later. That makes the logits one more time.
    """

    def workspace_bytes(self, shapes: Sequence[Shape], needs: Sequence[bool], device: str) -> int:
        return super().workspace_bytes(shapes, [need and position != 1 for position, need in enumerate(needs)], device)

    def last_logits(self, table: Sequence[int], device: str) -> int:
        """In one tile, while the table's gradient is found. Little else is held by then."""
        return int(self._logits_per_tile(table, True, device) * self.fineness)

    def add_gradient(self, hidden: Tensor, labels: Tensor, grad: Tensor, table: Tensor, total: Tensor) -> None:
        x, counted = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1, 1) != self.ignore_index
        factor = (grad / counted.sum() if self.reduction == "mean" else grad).to(wide_type(x))
        targets, factors = torch.where(counted, labels.reshape(-1, 1), 0).long(), torch.where(counted, factor, 0)
        rounds = x.dtype == torch.bfloat16 and x.device.type in _NARROW_DEVICES  # as forward did
        dtype = x.dtype if rounds else wide_type(x)
        head = _Head(x, table.to(x.dtype), None, targets, factors, None, [False] * 3, dtype)
        head.needs, head.dw = [False, True, False], total
        head.take_all(self.last_logits(table.shape, x.device.type) * (_NARROW_TILES if rounds else 1))
