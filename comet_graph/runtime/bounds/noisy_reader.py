"""Reads as if one code had been rounded once more, and derives everything that follows from it again."""

import torch
from torch import Tensor

from comet_graph.runtime.bounds.sampling import noise_like
from comet_graph.runtime.kernels.base import per_channel
from comet_graph.runtime.storage.sources import Coded, Normalised, NormOutput, Reader, Source
from comet_graph.runtime.tiles import Part


class NoisyReader(Reader):
    def __init__(self, base: Reader, code: Coded) -> None:
        super().__init__()
        self.base = base
        self.code = code

    def change(self, part: Part, like: Tensor) -> Tensor:
        """What is added to a part of the code's own value."""
        code = self.code
        unit = code.unit(part, like)
        if isinstance(unit, Tensor) and unit.numel() > 1 and not code.is_turned:
            unit = per_channel(unit, like)
        return noise_like(like).mul_(unit * code.bound.value)

    def load(self, source: Source, part: Part) -> Tensor:
        code = self.code
        if code not in source.leaves:
            return self.base.get(source, part)
        if isinstance(source, NormOutput) and source.silu:
            return torch.nn.functional.silu(self.load(NormOutput(source.code, rectify=False), part))
        if source is not code and not isinstance(source, NormOutput):
            return source.read(self, part)
        value = self.base.get(source, part)
        change = self.change(part, value)
        if isinstance(source, NormOutput):
            norm = source.code.norm
            change.mul_(per_channel(norm.sets[norm.place(part)].gain, value))
        if source.rectify if isinstance(source, NormOutput) else not isinstance(code, Normalised):
            change = torch.ops.aten.hardshrink_backward(change, value, 0.0)  # zeros stay exact
        return change.add_(value)
