"""Steps in units of a tensor's typical size, which a few huge elements can't move.

Memory is cut into `SAMPLE` equal stretches, and a hash picks one element of each, so no channel or column is favoured.
The typical size is the RMS of those that are finite and at most `REACH` times the lower quartile of the non-zero ones.
"""

import math

import torch
from torch import Tensor

from comet_graph.codec import backends
from comet_graph.codec.grid import channel_values
from comet_graph.codec.packed import dense_floats
from comet_graph.errors import CometError


def typical_step(
    x: Tensor,
    factor: float,
    scales: Tensor | None = None,
    most: Tensor | float = math.inf,
    most_by_size: float = math.inf,
) -> Tensor | float:
    """min(factor * u, most, most_by_size / u) for x's typical size u, in one launch and with no wait.

    With `scales`, one per channel, u is that of x / scales times each channel's scale, and so is one per channel.
    Without, the result is a float on the CPU and has one element elsewhere.
    """
    x = dense_floats(x)
    if scales is not None:
        (scales,) = channel_values(x.shape, x.device, scales=scales)
    if isinstance(most, Tensor) and (most.numel() != 1 or most.dtype != torch.float32 or most.device != x.device):
        raise CometError(f"`most` must be a number, or one float32 on {x.device}.")
    if not x.numel():
        return factor if scales is None else torch.full_like(scales, factor)
    return backends.backend_for(x).typical_step(x, factor, scales, most, most_by_size)
