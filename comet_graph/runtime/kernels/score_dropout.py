"""Attention's dropout on a CPU, where PyTorch writes the scores out and draws for them in order.

Drawn beforehand and held as bits, the same mask lets attention run in tiles.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from comet_graph.runtime.kernels.base import Shape
from comet_graph.runtime.tiles import Span, has_data, least_tile_bytes, split


class ScoreDropout:
    def __init__(self, scores: Shape, ratio: float) -> None:
        self.ratio, self.length = ratio, scores[-1]
        self.bits = torch.empty((*scores[:-1], -(-self.length // 8)), dtype=torch.uint8, device="cpu")
        rows = self.bits.flatten(0, -2)
        if not has_data(rows) or not rows.numel():
            return
        count = max(least_tile_bytes("cpu") // self.length, 1) if _draws_in_pieces() else len(rows)
        for start, stop in split(len(rows), count):
            kept = rows.new_empty((stop - start, self.length), dtype=torch.bool).bernoulli_(1 - ratio)
            rows[start:stop] = torch.from_numpy(np.packbits(kept.numpy(), -1))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float,
        place: tuple[Span | None, Span, Span],
    ) -> Tensor:  # fmt: skip
        """`place` has the rows, the queries and the keys that these are."""
        dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
        if query.dim() == 4 and key.shape[1] < query.shape[1]:
            key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = (query.to(wide) * scale) @ key.to(wide).mT
        softmax = torch.softmax
        if mask is not None:
            mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
            scores.add_(mask)
            if has_data(mask) and mask.amax(-1).isneginf().any():  # some query sees nothing
                softmax = torch._safe_softmax  # type: ignore[assignment]
        weights = softmax(scores, -1) * self._kept(*place, wide)
        return (weights @ value.to(wide)).div_(1 - self.ratio).to(dtype)

    def _kept(self, rows: Span | None, queries: Span, keys: Span, dtype: torch.dtype) -> Tensor:
        bits = self.bits[slice(*rows or (None,))][..., slice(*queries), :]
        if not has_data(bits):
            return bits.new_empty((*bits.shape[:-1], keys[1] - keys[0]), dtype=dtype)
        return torch.from_numpy(np.unpackbits(bits.numpy(), -1, keys[1])[..., keys[0] :]).to(dtype)


@functools.cache
def _draws_in_pieces() -> bool:
    """Whether two draws give what one of twice the size does. With MKL's generator they don't."""
    whole, halves = torch.empty(2, 2, 256, dtype=torch.bool, device="cpu")
    for pieces in ([whole], halves):
        generator = torch.Generator().manual_seed(0)
        for piece in pieces:
            piece.bernoulli_(0.5, generator=generator)
    return whole.equal(halves)
