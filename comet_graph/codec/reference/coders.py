"""Each coder turns a block of 32 symbols into a mode, an anchor and 32 residuals that are not negative."""

from typing import NamedTuple

import torch
from torch import Tensor

from comet_graph.codec.packed import FROM_BLEND, FROM_LOWEST, FROM_PREVIOUS, PLANES_ONLY
from comet_graph.codec.reference.integers import bit_length, unzigzag, zigzag


class Blocks(NamedTuple):
    modes: Tensor  # [chunks, 32]
    anchors: Tensor  # [chunks, 32]
    residuals: Tensor  # [chunks, 32, 32]


def read_modes(modes: Tensor, coder: str) -> tuple[Tensor, Tensor, Tensor]:
    """Each block's number of bit planes, its predictor, and whether higher bits follow in the unary stream."""
    never = torch.zeros_like(modes, dtype=torch.bool)
    if coder == "blocks":
        return modes, torch.full_like(modes, FROM_LOWEST), never
    if coder == "lorenzo":
        return modes >> 1, torch.where(modes & 1 == 1, FROM_PREVIOUS, FROM_LOWEST), never
    return modes >> 2, (modes & 3).clamp(min=FROM_LOWEST), modes & 3 != PLANES_ONLY


def to_blocks(symbols: Tensor, coder: str) -> Blocks:
    lowest = symbols.amin(-1)
    above = symbols - lowest[..., None]
    width = bit_length(above.amax(-1))
    if coder == "blocks":
        return Blocks(width, lowest, above)

    first = symbols[..., 0]
    steps = zigzag(symbols - _previous(symbols, first))
    if coder == "lorenzo":
        step_width = bit_length(steps.amax(-1))
        return _choose(step_width < width, Blocks(2 * step_width + 1, first, steps), Blocks(2 * width, lowest, above))

    mean = (symbols.sum(-1) + 16) >> 5
    blended = zigzag(symbols - ((_previous(symbols, mean) + mean[..., None] + 1) >> 1))
    best = Blocks(torch.full_like(width, FROM_LOWEST), lowest, above)
    for kind, anchors, residuals in ((FROM_BLEND, mean, blended), (FROM_PREVIOUS, first, steps)):
        smaller = residuals.sum(-1) < best.residuals.sum(-1)
        best = _choose(smaller, Blocks(torch.full_like(width, kind), anchors, residuals), best)
    # Rice's parameter from the sum alone. It also keeps a block's unary codes under 96 bits.
    total = best.residuals.sum(-1) + 13
    planes = bit_length(total >> 6)
    expected_bits = 32 * (planes + 1) + (total >> planes) - 13
    rice = best._replace(modes=4 * planes + best.modes)
    return _choose(expected_bits < 32 * width, rice, Blocks(4 * width + PLANES_ONLY, lowest, above))


def to_symbols(blocks: Blocks, coder: str) -> Tensor:
    modes, anchors, residuals = blocks
    symbols = anchors[..., None] + residuals
    if coder == "blocks":
        return symbols
    _, predictor, _ = read_modes(modes, coder)
    previous = anchors
    for slot in range(32):
        prediction = torch.where(predictor == FROM_BLEND, (previous + anchors + 1) >> 1, previous)
        previous = prediction + unzigzag(residuals[..., slot])
        symbols[..., slot] = torch.where(predictor == FROM_LOWEST, symbols[..., slot], previous)
    return symbols


def _previous(symbols: Tensor, anchors: Tensor) -> Tensor:
    return torch.cat([anchors[..., None], symbols[..., :-1]], -1)


def _choose(condition: Tensor, these: Blocks, others: Blocks) -> Blocks:
    return Blocks(
        torch.where(condition, these.modes, others.modes),
        torch.where(condition, these.anchors, others.anchors),
        torch.where(condition[..., None], these.residuals, others.residuals),
    )
