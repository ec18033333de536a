"""Fixed pseudo-random places and noise for probes and audits, which leave torch's generator alone."""

import functools

import numpy as np
import torch
from torch import Tensor

_SAMPLED_ELEMENTS = 8192
_NOISE_PERIOD = 65537  # prime, so that the pattern lines up with no dimension
_SKETCH_LENGTH = 4093  # also prime
_ROWS_AT_ONCE = 256


def sample(tensor: Tensor) -> Tensor:
    """The same few thousand elements of any tensor of this shape, whatever its layout."""
    if tensor.numel() <= _SAMPLED_ELEMENTS:
        return tensor.detach().flatten().to(torch.float32, copy=True)
    return torch.take(tensor.detach(), _places(tensor.numel(), tensor.device)).float()


def sketch(tensor: Tensor) -> Tensor:
    """All the elements, folded with random signs into a few thousand that have about the same norm."""
    x = tensor.detach()
    x = x if x.layout is torch.strided else x.coalesce().values() if x.is_sparse else x.values()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    flat = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).reshape(-1)
    wide, rest = torch.promote_types(flat.dtype, torch.float32), len(flat) % _SKETCH_LENGTH
    total = flat.new_zeros(min(len(flat), _SKETCH_LENGTH), dtype=wide)
    total[:rest] = flat[:rest]
    for index, rows in enumerate(flat[rest:].view(-1, _SKETCH_LENGTH).split(_ROWS_AT_ONCE) if len(flat) > rest else ()):
        signs = _noise_table(flat.device)[index % _ROWS_AT_ONCE * _ROWS_AT_ONCE :][: len(rows)].sign()
        total.addmv_(rows.to(wide).t(), signs.to(wide))
    return total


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
