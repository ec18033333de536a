"""Runs a norm's chain through the codec's fused kernels: one launch a tile in forward, and two in backward.

The chain's own steps remain. They run where a layout or a type doesn't suit the kernels, and in probes and replays.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.runtime.kernels.base import Inputs
from comet_graph.runtime.kernels.gates import Gate
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.runner import StepRunner
from comet_graph.runtime.steps.chains import Chain
from comet_graph.runtime.storage.sources import Normalised, NormOutput, Reader, Source
from comet_graph.runtime.tiles import WHOLE, Part, take

Term = tuple[Tensor, bool]  # a share of a gradient, and whether nothing else sees its memory


class FusedNorm:
    """A chain in one run of a region."""

    def __init__(self, chain: Chain, calls: Sequence[StepRunner], code: Normalised | None) -> None:
        """`code` is where the chain stores its input, if that falls to it."""
        self.chain, self.code = chain, code
        self.calls = [calls[index] for index in chain.steps]
        norm, last = self.calls[0].kernel, self.calls[-1].kernel
        assert isinstance(norm, LiveNorm)
        self.norm = norm
        self.gate = last if isinstance(last, Gate) and last.has_backward else None
        self.reads_code = code is not None  # whether backward can be fused too
        self._inputs: Inputs = ()
        self._addend: Tensor | None = None

    def hold(self, index: int, read: Callable[[Any, Part], Tensor], parts: Sequence[Part]) -> None:
        """Takes what one of the steps reads, until the last has its turn."""
        if index == self.chain.norm:
            self._inputs = list(map(read, self.calls[0].step.inputs, parts))
        elif index == self.chain.add:
            self._addend = read(self.chain.addend, parts[self.chain.addend_position])

    def forward(self, part: Part, encode: Callable[..., None], room: Callable[[Chain, Part, Tensor], Tensor]) -> Tensor:
        """`encode` is the storage's, and `room` gives the memory for the output."""
        inputs, addend, self._inputs, self._addend = self._inputs, self._addend, (), None
        x, code, leak = inputs[0], self.code, self.chain.leak
        statistics = self.norm.sets[self.norm.place(part)]
        if not statistics.fuses(x, addend) or self.calls[0].dtype not in (None, x.dtype):
            self.reads_code = False
            if code is not None:
                encode(code, part, x)
            return self._step_by_step(part, inputs, addend)
        if not self.calls[0].dtypes:
            self.norm.dtype = x.dtype
            self.calls[0].dtypes = [None if each is None else each.dtype for each in inputs]
            for call in self.calls[1:]:
                call.dtypes = [x.dtype] * len(call.step.inputs)
        out = room(self.chain, part, x)
        if code is None:
            codec.normalise(x, statistics.table, addend, leak, out)
        else:
            encode(code, part, x, lambda *how: codec.normalise_and_encode(x, statistics.table, addend, leak, out, *how))
        if self.gate is not None:
            self.gate.masks.items[part] = codec.pack_mask(out)
        return out

    def _step_by_step(self, part: Part, inputs: Inputs, addend: Tensor | None) -> Tensor:
        value = self.calls[0].forward(part, inputs)
        if addend is not None:
            value = self.calls[1].forward(part, [value, addend] if self.chain.addend_position else [addend, value])
        return value if self.chain.activation is None else self.calls[-1].forward(part, [value])


class FusedGradient:
    """A chain in one backward pass. Its gated gradient is that of the addend, and of the norm's output."""

    def __init__(self, fused: FusedNorm, output: Source | None) -> None:
        assert fused.code is not None
        self.chain, self.norm, self.gate, self.call = fused.chain, fused.norm, fused.gate, fused.calls[0]
        self.codes = fused.code.chunks.items
        by_code = self.chain.leak in (1, codec.SILU) or self.gate or (isinstance(output, NormOutput) and output.rectify)
        self.signs = None if by_code else output  # where the gate is read from, unless a mask or the code has it
        self.terms: list[Term] = []  # of the output's gradient, for the tile at hand
        self.sums: dict[int, Tensor] = {}  # by set of statistics

    def add_term(self, grad: Tensor, is_fresh: bool) -> None:
        """The kernel adds the last two itself."""
        if len(self.terms) == 2:
            self.terms = [(self.terms[0][0] + self.terms[1][0], True)]
        self.terms.append((grad, is_fresh))

    def gated(self, part: Part, reader: Reader, out: Tensor | None, is_wanted: bool = True) -> Any:
        """Adds the tile to the sums. Its gated gradient goes to `out`, or else to memory that nothing else sees."""
        packed, place = self.codes[part], self.norm.place(part)
        terms, self.terms = self.terms, []
        grads = [_laid_out_as(packed, grad) for grad, _ in terms]
        if out is None and is_wanted:
            free = [grad for grad, (term, is_fresh) in zip(grads, terms, strict=True) if is_fresh or grad is not term]
            out = free[0] if free else torch.empty_like(grads[0])
        gate: Any = self.gate and self.gate.masks.items[part]
        if self.signs is not None:
            gate = _laid_out_as(packed, reader.get(self.signs, part))
        extra, table = grads[1] if len(grads) > 1 else None, self.norm.sets[place].table
        self.sums[place] = codec.norm_sums(
            packed, table, grads[0], extra, gate, self.chain.leak, out, self.sums.get(place)
        )
        return out

    def laid_out(self, part: Part) -> Tensor:
        """The first term, in the code's type and layout."""
        term, is_fresh = self.terms[0]
        grad = _laid_out_as(self.codes[part], term)
        self.terms[0] = grad, is_fresh or grad is not term
        return grad

    def finish_sums(self) -> list[tuple[int, Tensor]]:
        """Completes the norm's tables, and returns the gradients of its weight and bias, by input."""
        totals: Any = None
        for place, sums in self.sums.items():
            grads = self.norm.correct_from(place, sums)
            totals = grads if totals is None else [total.add_(grad) for total, grad in zip(totals, grads, strict=True)]
        found = []
        for position, grad, need in zip((1, 2), totals or (), self.norm.needs[1:], strict=False):
            if need:
                is_fit = grad.dtype is self.call.dtypes[position] and len(self.norm.shapes[position]) == 1
                found.append((position, grad if is_fit else self.call.fitted(position, WHOLE, grad)))
        return found

    def input_gradient(self, part: Part, gated: Tensor, out: Tensor) -> Tensor:
        """Needs complete tables."""
        packed = self.codes[part]
        table, target = self.norm.sets[self.norm.place(part)].table, _laid_out_as(packed, out)
        codec.norm_gradient(packed, table, target if gated is out else _laid_out_as(packed, gated), target)
        return out if target is out else out.copy_(target)

    def whole_input_gradient(self, gated: Tensor, out: Tensor) -> None:
        for part in self.codes:
            target = take(out, part)
            self.input_gradient(part, target if gated is out else take(gated, part), target)


def _laid_out_as(packed: codec.Packed, x: Tensor) -> Tensor:
    if x.dtype == packed.dtype and packed.layout.matches(x) and not x.is_neg():
        return x
    return packed.layout.empty(packed.shape, packed.dtype, x.device).copy_(x)
