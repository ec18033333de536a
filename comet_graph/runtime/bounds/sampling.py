"""Fixed pseudo-random places and noise for probes, which leave torch's generator alone."""

import functools

import numpy as np
import torch
from torch import Tensor

_SAMPLED_ELEMENTS = 8192
_NOISE_PERIOD = 65537  # prime, so that the pattern lines up with no dimension


def sample(tensor: Tensor) -> Tensor:
    """The same few thousand elements of any tensor of this shape, whatever its layout."""
    if tensor.numel() <= _SAMPLED_ELEMENTS:
        return tensor.detach().flatten().to(torch.float32, copy=True)
    return torch.take(tensor.detach(), _places(tensor.numel(), tensor.device)).float()


def noise_like(value: Tensor) -> Tensor:
    """Uniform in ±1."""
    noise = torch.empty_like(value)
    table = _noise_table(value.device).to(value.dtype)
    flat = noise.as_strided((noise.numel(),), (1,))
    whole = len(flat) - len(flat) % len(table)
    flat[:whole].view(-1, len(table)).copy_(table)
    flat[whole:] = table[: len(flat) - whole]
    return noise


@functools.lru_cache(maxsize=256)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(count, size=_SAMPLED_ELEMENTS)).to(device)


@functools.cache
def _noise_table(device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).uniform(-1, 1, _NOISE_PERIOD).astype(np.float32)).to(device)
