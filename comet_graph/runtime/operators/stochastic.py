"""Operators that draw from torch's generator. They ignore a seed in the file, so that every step differs."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Outputs
from comet_graph.runtime.operators.registry import Keeps, operator

_SEED = ("seed",)


@operator(Keeps.MASK, host=(1, 2), ignores=_SEED)
def Dropout(
    x: Tensor, ratio: Tensor | None = None, mode: Tensor | None = None, *, training: bool = False, outputs: int = 1
) -> Outputs:
    """Follows `training`, unless the graph has its own `mode` input."""
    active = training if mode is None else bool(mode)
    share = (0.5 if ratio is None else float(ratio)) if active else 0.0
    if outputs == 1:
        return F.dropout(x, share, active)
    factors = F.dropout(torch.ones_like(x), share, active)
    return x * factors, factors != 0


@operator(Keeps.MASK, domain="comet")
def DropPath(x: Tensor, *, ratio: float, rescale: int = 1, training: bool = False) -> Tensor:
    if not training or ratio == 0:
        return x
    kept = x.new_empty([len(x)] + [1] * (x.ndim - 1)).bernoulli_(1 - ratio)
    return x * (kept / (1 - ratio) if rescale and ratio < 1 else kept)


@operator(ignores=_SEED)
def RandomUniform(
    *, shape: Sequence[int], dtype: torch.dtype = torch.float32, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return torch.empty(list(shape), dtype=dtype).uniform_(low, high)


@operator(ignores=_SEED)
def RandomUniformLike(x: Tensor, *, dtype: torch.dtype | None = None, low: float = 0.0, high: float = 1.0) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).uniform_(low, high)


@operator(ignores=_SEED)
def RandomNormal(
    *, shape: Sequence[int], dtype: torch.dtype = torch.float32, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return torch.empty(list(shape), dtype=dtype).normal_(mean, scale)


@operator(ignores=_SEED)
def RandomNormalLike(x: Tensor, *, dtype: torch.dtype | None = None, mean: float = 0.0, scale: float = 1.0) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).normal_(mean, scale)


@operator(ignores=_SEED)
def Bernoulli(probabilities: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    return torch.bernoulli(probabilities.detach()).to(dtype or probabilities.dtype)


@operator(ignores=_SEED)
def Multinomial(logits: Tensor, *, dtype: torch.dtype = torch.int32, sample_size: int = 1) -> Tensor:
    return torch.multinomial(logits.softmax(-1), sample_size, replacement=True).to(dtype)
