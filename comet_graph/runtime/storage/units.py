"""The step of a tile's grid, from the tile's own typical size and from what its readers can bear."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.spec import Edge

_OF_QUIETEST_ROW = 0.7  # the largest step, in that row's standard deviations


def step_for(edge: Edge, value: Tensor, turned: Tensor, factor: float, scales: Tensor | None) -> Tensor | float:
    """`turned` is the value with the axis of `scales` as dimension 1."""
    most: Tensor | float = 2 * edge.cap or math.inf
    if edge.norm_axes and value.numel() and value.dim() > max(edge.norm_axes):
        most = _quietest_row(edge, value.detach()).mul_(_OF_QUIETEST_ROW)
        most = most.clamp_(max=2 * edge.cap) if edge.cap else most
    return codec.typical_step(turned, factor, scales, most, 2 * edge.cap_by_size or math.inf)


def _quietest_row(edge: Edge, x: Tensor) -> Tensor:
    """A norm brings every row to one size, and its error with it. Rows of zeros, such as padding, are left out."""
    axes = list(edge.norm_axes)
    if edge.norm_groups > 1 and x.shape[1] % edge.norm_groups == 0:
        x, axes = x.unflatten(1, (edge.norm_groups, -1)), [axis + 1 for axis in axes]
    if x.is_cpu:  # its `std` is several times slower
        count = math.prod(x.shape[axis] for axis in axes)
        squares = torch.linalg.vector_norm(x, dim=axes, dtype=torch.promote_types(x.dtype, torch.float32)).square_()
        means = x.mean(axes, dtype=squares.dtype)
        spread = (squares / count - means.square_()).clamp_(min=squares * (1e-9 / count)).sqrt_().nan_to_num_(0.0)
    else:
        spread = x.std(axes, correction=0)
    return F.threshold(spread, 0.0, math.inf).amin().float()
