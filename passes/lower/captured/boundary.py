"""What runs where a value passes between regions and the module's own calls."""

import torch
from torch import Tensor


def as_plain(x: Tensor, order: tuple[int, ...], copy: bool) -> Tensor:
    """A region's output in the layout that plain PyTorch gives it. `order` lists the axes, outermost first."""
    if not copy and x.permute(*order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def current(x: Tensor, *writes: object) -> Tensor:
    """The same tensor under a new name, which comes after these writes."""
    return x
