"""Caffe's fillers. Random numbers come from torch's generator, so `torch.manual_seed` decides them."""

import math

import numpy as np
import torch

from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.schema import Message
from comet_graph.ir.builder import Shape

TYPES = ("constant", "gaussian", "uniform", "xavier", "msra", "positive_unitball", "bilinear")


def constant(value: float) -> Message:
    return schema.new("filler", value=value)


def he(fan_in: float) -> Message:
    return schema.new("filler", type="gaussian", std=math.sqrt(2 / fan_in))


def fill(layer: Layer, filler: Message, shape: Shape) -> np.ndarray:
    if filler.type not in TYPES:
        raise layer.error(f"there is no filler of type {filler.type!r}. Use one of {', '.join(TYPES)}.")
    if filler.type == "bilinear":
        if len(shape) < 3:
            raise layer.error(f"a bilinear filler is for kernels, not weights of shape {list(shape)}. Choose another.")
        return np.broadcast_to(bilinear(shape[2:]), shape).copy()
    try:
        return _draw(filler, torch.empty(shape, dtype=torch.float32, device="cpu")).numpy()
    except RuntimeError as error:
        raise layer.error(f"its {filler.type} filler has impossible settings ({error}). Correct them.") from None


def bilinear(kernel: Shape) -> np.ndarray:
    """The kernel with which a Deconvolution interpolates when its stride is half the kernel, rounded up."""
    weights = np.ones(())
    for size in kernel:
        weights = np.multiply.outer(weights, 1 - np.abs(np.arange(size) - (size - 1) / 2) / math.ceil(size / 2))
    return weights.astype(np.float32)


def _draw(filler: Message, blob: torch.Tensor) -> torch.Tensor:
    rows = blob.shape[0] if blob.ndim else 1
    match filler.type:
        case "gaussian":
            blob.normal_(filler.mean, filler.std)
            if filler.sparse >= 0:
                blob *= torch.rand_like(blob) < filler.sparse / rows
        case "uniform":
            blob.uniform_(filler.min, filler.max)
        case "xavier":
            limit = math.sqrt(3 / _fan(filler, blob))
            blob.uniform_(-limit, limit)
        case "msra":
            blob.normal_(0, math.sqrt(2 / _fan(filler, blob)))
        case "positive_unitball":
            matrix = blob.uniform_().view(rows, -1)
            matrix /= matrix.sum(1, keepdim=True)
        case _:
            blob.fill_(filler.value)
    return blob


def _fan(filler: Message, blob: torch.Tensor) -> float:
    outputs, inputs = (*blob.shape, 1, 1)[:2]
    fan_in, fan_out = blob.numel() / outputs, blob.numel() / inputs
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    return fans[schema.choice(filler, "variance_norm")]
