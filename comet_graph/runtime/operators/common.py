"""Small helpers that several families of operators share."""

from collections.abc import Sequence

import torch
from torch import Tensor

Ints = Tensor | Sequence[int]  # an input in one opset is often an attribute in another
Outputs = Tensor | tuple[Tensor, ...]


def ints(values: Ints | None) -> list[int]:
    if isinstance(values, Tensor):
        values = values.reshape(-1).tolist()
    return [int(value) for value in values or ()]


def first(count: int, *results: Tensor) -> Outputs:
    """The outputs that a node asks for: a tuple only if there are several."""
    return results[0] if count == 1 else results[:count]


def matching(x: Tensor, weight: Tensor) -> Tensor:
    """A graph's own casts still give float32 after `net.half()`, which torch's products would refuse."""
    if x.dtype == weight.dtype or (not x.is_meta and torch.is_autocast_enabled(x.device.type)):
        return x
    return x.to(weight.dtype)


def widened(x: Tensor) -> Tensor:
    """At least float32, for steps that integers or half precision cannot carry."""
    if x.is_floating_point():
        return x if x.element_size() >= 4 else x.float()
    return x.double()


def full_under_autocast(x: Tensor) -> Tensor:
    """For operators that CUDA's autocast runs in float32, since their results can pass float16's range."""
    return widened(x) if x.is_cuda and x.is_floating_point() and torch.is_autocast_enabled("cuda") else x


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along one axis."""
    shape = [1] * rank
    shape[axis] = vector.numel()
    return vector.reshape(shape)


def from_start(indices: Tensor, size: int) -> Tensor:
    """ONNX counts negative indices from the end."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)
