"""Makes the runtime lose exact zeros, as a general-purpose lossy codec would. Only for networks without BatchNorm."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from comet_graph.runtime.kernels.gates import SignedRelu
from comet_graph.runtime.storage.sources import Coded, Reader
from comet_graph.runtime.tiles import Part


@contextlib.contextmanager
def lost_zeros(seed: int, *, in_masks: bool) -> Iterator[None]:
    """Each decoded zero gets uniform error within the edge's bound, which reaches the next layer's weight gradient.

    With `in_masks`, a ReLU that takes its mask from the code also opens wherever that error is positive.
    """
    generator = torch.Generator().manual_seed(seed)
    decode = Coded.read

    def read(code: Coded, reader: Reader, part: Part) -> Tensor:
        value = decode(code, reader, part)
        error = torch.empty_like(value).uniform_(-1, 1, generator=generator) * (
            code.bound.value * code.unit(part, value)
        )
        blurred: Any = torch.where(value == 0, error, value)
        blurred.with_zeros = value
        return blurred

    def backward(kernel: SignedRelu, part: Part, grad: Tensor, inputs: Any, output: Any, needs: Any) -> tuple[Tensor]:
        return (grad * ((output if in_masks else output.with_zeros) > 0),)

    with mock.patch.object(Coded, "read", read), mock.patch.object(SignedRelu, "backward", backward):
        yield
