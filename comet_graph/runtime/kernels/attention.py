"""Attention, on [batch, heads, tokens, features]."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from comet_graph.runtime.kernels.base import (
    Axes,
    Gradients,
    Inputs,
    Kernel,
    Shape,
    broadcast_axis,
    named,
    padded,
)
from comet_graph.runtime.kernels.mask_formula import (
    MOST_TERMS,
    QUERY,
    Expression,
    Formula,
    Outline,
    leaves_of,
    piece_of,
    value_of,
)
from comet_graph.runtime.kernels.score_dropout import ScoreDropout
from comet_graph.runtime.tiles import WHOLE, Part, Span, cut, has_data, joined, least_tile_bytes, shifted, split

_IS_ENABLED = {
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}
_LEAST_QUERIES = {"cpu": 128}  # in a piece, by device type
_LEAST_QUERIES_ELSEWHERE = 512
_LEAST_WITH_SCORES = 64


class _Piece(NamedTuple):
    """One fused call, for which a mask is made."""

    rows: Span | None
    queries: Span
    keys: Span
    conditions: Sequence[Expression]
    is_causal: bool


class _Replayed(NamedTuple):
    """A replay that autograd has recorded."""

    part: Part
    inputs: Sequence["weakref.ref[Tensor]"]
    leaves: Sequence[Tensor]
    result: Tensor


@named("attention")
@dataclass
class Attention(Kernel):
    """Keeps no scores: backward runs the fused forward again. A tile of queries sees the whole keys and values.

    The query, key and value are followed by a mask, or by the terms of `formula`.
    """

    scale: float
    causal: int
    dropout: float
    formula: Formula | None = None
    dropout_bits: int = 0  # if dropout is drawn beforehand: its bits for each element of the output

    exact_inputs = tuple(range(3, 3 + MOST_TERMS))
    cheap = False
    smooth = True
    precision = "low"
    plain_keeps = "both"

    def __post_init__(self) -> None:
        # Only one fused call for everything draws what plain PyTorch would.
        self.indivisible = self.dropout > 0 and not self.dropout_bits
        self.drawn: ScoreDropout | None = None
        self.random_state: Tensor | None = None
        self.backend: SDPBackend | None = None  # each draws another mask from the same state
        self.replayed: _Replayed | None = None  # the last, for as long as backward holds its inputs

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        return range(len(needs))

    def mask_bits(self) -> int:
        return self.dropout_bits

    def mask_bytes(self) -> int:
        return 0 if self.drawn is None else self.drawn.bits.numel()

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        if self.dropout_bits and self.training:
            self.drawn = ScoreDropout((*self.shapes[0][:-1], self.shapes[1][-2]), self.dropout)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        query, _, value = shapes[:3]
        if len(query) == len(value) == 4:
            return (max(query[0], value[0]), max(query[1], value[1]), query[2], value[3])
        return (*torch.broadcast_shapes(query[:-2], value[:-2]), query[-2], value[-1])

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        if axis != len(output) - 2 or (self.causal and shapes[0][-2] > shapes[1][-2]):
            return None
        return [len(shapes[0]) - 2, None, None, *(broadcast_axis(axis, mask, output) for mask in shapes[3:])]

    def cast(self, position: int, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor if self.formula and position > 2 else tensor.to(dtype)

    def arrange(self, position: int, tensor: Tensor) -> Tensor:
        return _in_rows(tensor)

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        if self.has_backward and self.training and self.indivisible and not inputs[0].is_meta:
            self.random_state = _random_state(inputs[0].device)
        return self._on_tile(part, inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        return self._on_tile(WHOLE, inputs)

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        """Where a block is replayed, its attention's backward soon follows, and needn't run forward once more."""
        holds_scores = any(self.needs[3:]) or (inputs[0].is_cpu and self.dropout > 0)
        if holds_scores or not any(self.needs) or len(self._pieces(part, inputs)) > 1:
            return self._again(part, inputs)
        leaves, result = self._recorded(part, inputs, self.needs)
        forget = weakref.WeakMethod(self._forget)  # a cycle would wait for the collector
        given = [weakref.ref(x, lambda _: (method := forget()) and method()) for x in inputs[:3]]
        self.replayed = _Replayed(part, given, leaves, result)
        return result.detach()

    def _forget(self) -> None:
        self.replayed = None

    def _recorded(self, part: Part, inputs: Inputs, needs: Sequence[bool]) -> tuple[Sequence[Tensor], Tensor]:
        leaves = [x.detach().requires_grad_(need) for x, need in zip(inputs, needs, strict=True)]
        with torch.enable_grad():
            return leaves, self._again(part, leaves)

    def _again(self, part: Part, inputs: Inputs) -> Tensor:
        if self.random_state is None:
            return self._on_tile(part, inputs)
        with _drawing_from(self.random_state, inputs[0].device):
            return self._on_tile(part, inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        if self.random_state is not None:
            return self._again(part, inputs)
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            return self.compute(inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        last, self.replayed = self.replayed, None
        is_same = last and last.part == part and all(seen() is x for seen, x in zip(last.inputs, inputs, strict=False))
        if last and is_same and not last.result._version:
            leaves, result = last[2:]
        elif len(pieces := self._pieces(part, inputs)) > 1:
            return self._backward_in_pieces(pieces, grad, inputs, needs)
        else:
            leaves, result = self._recorded(part, inputs, needs)
        start = torch.autograd.graph.get_gradient_edge(result)
        del result, last
        found = iter(torch.autograd.grad([start], [x for x, need in zip(leaves, needs, strict=True) if need], [grad]))
        return [next(found) if need else None for need in needs]

    def _backward_in_pieces(
        self, pieces: Sequence[_Piece], grad: Tensor, inputs: Inputs, needs: Sequence[bool]
    ) -> Gradients:
        start, wanted = pieces[0].queries[0], [position for position, need in enumerate(needs) if need]
        sums = {i: torch.zeros_like(inputs[i], dtype=torch.promote_types(grad.dtype, torch.float32)) for i in wanted}
        for piece in pieces:
            leaves = [_cut_to(piece, start, i, x) for i, x in enumerate(inputs)]
            leaves = [x.detach().requires_grad_() if need else x for x, need in zip(leaves, needs, strict=True)]
            with torch.enable_grad():
                result = self._on_piece(piece, leaves)
            found = torch.autograd.grad(result, [leaves[i] for i in wanted], _cut_to(piece, start, 0, grad))
            for i, each in zip(wanted, found, strict=True):
                _cut_to(piece, start, i, sums[i]).add_(each)
        return [sums.get(position) for position in range(len(needs))]

    def _on_tile(self, part: Part, inputs: Inputs) -> Tensor:
        pieces = self._pieces(part, inputs)
        start = pieces[0].queries[0]
        results = [self._on_piece(each, [_cut_to(each, start, i, x) for i, x in enumerate(inputs)]) for each in pieces]
        if len(results) > 1 and results[0].requires_grad:
            return torch.cat(results, -2)
        return joined(results, results[0].dim() - 2)

    def _pieces(self, part: Part, inputs: Inputs) -> list[_Piece]:
        """As few as keep each mask small, and each with only the keys that it may see."""
        query, length, terms, formula = inputs[0], inputs[1].shape[-2], inputs[3:], self.formula
        start, stop = (0, query.shape[-2]) if part.axis is None else part.span
        is_readable = query.is_cpu and has_data(query)
        if formula is None:
            conditions, is_causal = Outline((), bool(self.causal))
        elif is_readable:
            conditions, is_causal = formula.outline(terms, (start, stop), length)
        else:
            conditions, is_causal = formula.outline_at(self._sizes)
        if self.training and self.indivisible:
            return [_Piece(part.rows, (start, stop), (0, length), conditions, is_causal)]
        pieces = []
        for own in split(stop - start, self._queries_per_piece(inputs, conditions, is_causal, start)):
            queries, keys = shifted(own, -start), (0, min(own[1] + start, length) if is_causal else length)
            if formula and conditions and is_readable:
                keys = formula.keys([piece_of(x, -2, own) for x in terms], queries, length)
            elif formula and conditions:
                keys = formula.keys_at(self._sizes, queries)
            pieces.append(_Piece(part.rows, queries, keys, conditions, is_causal))
        return pieces

    def _queries_per_piece(self, inputs: Inputs, conditions: Sequence[Expression], is_causal: bool, start: int) -> int:
        (query, key, _, *terms), device = inputs, inputs[0].device.type
        leaves = [leaf for each in conditions for leaf in leaves_of(each)]
        used = [terms[leaf.args[0]] for leaf in leaves if leaf.name == "term"] if self.formula else terms
        if conditions:
            is_square = QUERY in leaves or any(x.shape[-2:-1] not in ((), (1,)) for x in used)
        else:  # only a GPU has a causal kernel for queries that don't start at the first
            is_square = is_causal and bool(used or (start and device not in ("cuda", "meta")))
        if self.drawn is not None:  # the scores exist
            return max(least_tile_bytes(device) // (4 * query.shape[:-2].numel() * key.shape[-2]), _LEAST_WITH_SCORES)  # type: ignore[no-any-return]
        if not is_square:
            return max(query.shape[-2], 1)  # type: ignore[no-any-return]
        rows, heads = (max([1, *(x.shape[axis] for x in used if x.dim() >= -axis)]) for axis in (-4, -3))
        fitting = least_tile_bytes(device) // (query.itemsize * rows * heads * key.shape[-2])
        least = _LEAST_QUERIES.get(device, _LEAST_QUERIES_ELSEWHERE)
        return max(fitting // least, 1) * least  # type: ignore[no-any-return]

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.shapes[0][0], self.shapes[0][-2], self.shapes[1][-2]

    def _on_piece(self, piece: _Piece, inputs: Inputs) -> Tensor:
        (query, key, value, *terms), start = inputs, piece.queries[0]
        mask = terms[0] if terms and self.formula is None else None
        if piece.conditions:
            found = (value_of(each, terms, piece.queries, piece.keys, query.device) for each in piece.conditions)
            mask = torch.atleast_2d(functools.reduce(operator.and_, found))
            mask = mask.expand(*mask.shape[:-1], key.shape[-2])
            mask = mask if mask.dtype == torch.bool else mask.to(query.dtype)
        if piece.is_causal and (mask is not None or self.drawn or (start and not query.is_cuda)):
            seen = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool).tril_(start)
            if mask is not None:
                seen = seen & mask if mask.dtype == torch.bool else torch.where(seen, mask, -torch.inf)
            mask = seen
        elif piece.is_causal and start:
            mask = _lower_right(query.shape[-2], key.shape[-2])
        if self.drawn is not None:
            return self.drawn.attend(query, key, value, mask, self.scale, piece[:3])
        return self._attend(query, key, value, mask, piece.is_causal and mask is None)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        grouped = query.dim() == key.dim() == 4 and key.shape[1] < query.shape[1]
        shares = grouped and (query.is_cpu or self._suits_flash(query, key, value, mask))
        if grouped and not shares:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        tensors: Inputs = [x if x is None else _in_rows(x) for x in (query, key, value, mask)]
        options: dict[str, Any] = {
            "dropout_p": self.dropout if self.training else 0.0,
            "is_causal": causal,
            "scale": self.scale,
            "enable_gqa": shares,
        }
        if self.random_state is None or query.device.type not in ("cpu", "cuda"):
            return F.scaled_dot_product_attention(*tensors, **options)
        with self._same_backend(tensors, options):
            return F.scaled_dot_product_attention(*tensors, **options)

    def _suits_flash(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
        """Of a GPU's fused kernels, that one can share a key between heads. The meta device stands for a GPU."""
        if type(mask) is Tensor or self.dropout or query.itemsize != 2 or not query.is_cuda:
            return query.is_meta and mask is None and query.itemsize == 2
        call = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, True)
        return torch.backends.cuda.can_use_flash_attention(call)

    def _same_backend(self, tensors: Inputs, options: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
        """Holds forward and every replay to the back end that plain PyTorch's forward would pick."""
        if self.backend is None:
            with torch.enable_grad():
                needs = map(bool, padded(self.needs, 4)[:4])
                leaves: Inputs = [
                    x if x is None else x.detach().requires_grad_(need) for x, need in zip(tensors, needs, strict=True)
                ]
                self.backend = SDPBackend(torch._fused_sdp_choice(*leaves, **options))
        is_enabled = self.backend in _IS_ENABLED and _IS_ENABLED[self.backend]()
        if is_enabled and torch._fused_sdp_choice(*tensors, **options) == self.backend.value:
            return contextlib.nullcontext()  # the switches are shared by all threads, so leave them if we can
        return sdpa_kernel(self.backend)


def _cut_to(piece: _Piece, start: int, position: int, x: Tensor) -> Tensor:
    """An input of a tile whose queries begin at `start`."""
    if position in (1, 2):
        return cut(x, -2, piece.keys)
    x = piece_of(x, -2, shifted(piece.queries, start))
    return piece_of(x, -1, piece.keys) if position else x  # type: ignore[no-any-return]


def _in_rows(x: Tensor) -> Tensor:
    """The fused kernels take nothing whose last dimension has gaps."""
    return x.contiguous() if x.dim() and x.stride(-1) > 1 else x


def _lower_right(queries: int, keys: int) -> Tensor:
    """PyTorch's `causal_lower_right` would allocate 8 unused bytes on the host for each score."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # slow to import

    bias = torch.empty(0, device="cpu").as_subclass(CausalBias)
    CausalBias.__init__(bias, CausalVariant.LOWER_RIGHT, queries, keys)
    return bias


def _random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def _drawing_from(state: Tensor, device: torch.device) -> Iterator[None]:
    def restore(saved: Tensor) -> None:
        if device.type == "cpu":
            torch.set_rng_state(saved)
        else:
            torch.get_device_module(device).set_rng_state(saved, device)

    current = _random_state(device)
    restore(state)
    try:
        yield
    finally:
        restore(current)
