"""Lets PyTorch's tools for BatchNorm layers, such as `swa_utils.update_bn`, steer a network that has no layers."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar

from torch.nn.modules.batchnorm import _BatchNorm

_override: ContextVar[float | None] = ContextVar("momentum", default=None)


def momentum_now(own: float) -> float:
    """The weight that this forward pass's batch gets in the running statistics of a layer with momentum `own`."""
    override = _override.get()
    return own if override is None else override


class AllBatchNorms(_BatchNorm):
    """Stands for every BatchNorm of a network. It holds no tensors, and a momentum of NaN leaves each its own."""

    def __init__(self) -> None:
        super().__init__(0, momentum=math.nan, affine=False, track_running_stats=False)
        self.batches: int | None = None  # since the last reset

    def reset_running_stats(self) -> None:
        """The next batch replaces the statistics."""
        self.batches = 0

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Around one forward pass in train()."""
        batches, momentum = self.batches or 0, self.momentum
        if momentum is None or self.batches == 0:
            momentum = 1 / (batches + 1)
        token = _override.set(None if math.isnan(momentum) else momentum)
        try:
            yield
        finally:
            _override.reset(token)
        self.batches = batches + 1
