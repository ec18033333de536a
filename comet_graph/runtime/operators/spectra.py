"""Fourier transforms and their windows. ONNX holds a complex number as a last dimension of size 2."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import widened
from comet_graph.runtime.operators.registry import operator


def _numbers(x: Tensor) -> Tensor:
    x = widened(x)
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@operator(host=(1, 2))
def DFT(
    x: Tensor, length: Tensor | None = None, axis: Tensor | int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    transforms = (torch.fft.rfft, torch.fft.irfft) if onesided else (torch.fft.fft, torch.fft.ifft)
    y = transforms[bool(inverse)](_numbers(x), None if length is None else int(length), int(axis) % x.ndim)
    return (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]).to(x.dtype)


@operator(host=(1, 3))
def STFT(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    size = int(length) if length is not None else x.shape[1] if window is None else len(window)
    frames = (x[..., None] if x.ndim == 2 else x).unfold(1, size, int(step)).mT
    return DFT(frames if window is None else frames * window[:, None], onesided=onesided)


def _cosine_sum(size: Tensor, coefficients: Sequence[float], periodic: int, dtype: torch.dtype) -> Tensor:
    count = int(size)
    angles = torch.arange(count, dtype=torch.float64) * (2 * math.pi / max(count if periodic else count - 1, 1))
    return torch.stack([weight * torch.cos(k * angles) for k, weight in enumerate(coefficients)]).sum(0).to(dtype)


@operator(host=(0,))
def HannWindow(size: Tensor, *, output_datatype: torch.dtype = torch.float32, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator(host=(0,))
def BlackmanWindow(size: Tensor, *, output_datatype: torch.dtype = torch.float32, periodic: int = 1) -> Tensor:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator(host=(0,))
def HammingWindow(
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: torch.dtype = torch.float32,
    periodic: int = 1,
) -> Tensor:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)
