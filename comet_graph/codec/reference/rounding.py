"""From values to symbols and back. Every operation here rounds once, and other back ends repeat them in order."""

from dataclasses import dataclass

import torch
from torch import Tensor

from comet_graph.codec.grid import COUNTER_FACTOR, MIX_FACTORS, Grid, Symbols
from comet_graph.codec.packed import SYMBOL_LIMIT, TINY
from comet_graph.codec.reference.integers import counting
from comet_graph.codec.seeds import dither_keys

_WORD = 2**32 - 1


@dataclass
class Rounding:
    """A grid spelled out for each slot of some blocks, in the type that arithmetic uses."""

    symbols: Symbols
    dtype: torch.dtype  # the tensor's own
    step: Tensor
    wide_step: Tensor  # for SPLIT's t <= 0
    origin: Tensor
    dither: Tensor

    @classmethod
    def of(cls, grid: Grid, dtype: torch.dtype, blocks: Tensor, channels: Tensor) -> "Rounding":
        step = per_slot(grid.step, channels, dtype)
        origin = per_slot(0.0 if grid.origin is None else grid.origin, channels, dtype)
        if grid.seed is None:
            dither = step.new_tensor(0.5 if grid.symbols is Symbols.PLAIN else 0.0)
        else:
            dither = (_random_bytes(grid.seed, blocks).to(step.dtype) + 0.5) / 256
        return cls(grid.symbols, dtype, step, step * per_slot(grid.below, channels, dtype), origin, dither)

    def quantise(self, x: Tensor) -> Tensor:
        x = x.to(self.step.dtype)
        if self.symbols is Symbols.PLAIN:
            return self._floor((x - self.origin) * (1 / self.step))
        side = self._side(x)
        size = self._floor(side.abs() * (1 / self._step_where(side > 0).abs()))
        if self.symbols is Symbols.SPLIT:
            return torch.where(side > 0, size + 1, -size)
        return (size + 1) * ((side > 0).long() - (side < 0).long())

    def exceptions(self, x: Tensor, symbols: Tensor) -> Tensor:
        """Where the symbol would break a promise, so that the value must be stored as it is."""
        x = x.to(self.step.dtype)
        decoded = self.restore(symbols, None, None, rectify=False).to(x.dtype)
        bound = self._step_where(symbols > 0).abs() * 0.5
        error = x - decoded
        # The subtraction may have rounded down to the bound, so a tie counts only if it was exact.
        exact = (decoded + error == x) & (x - error == decoded)
        good = (error.abs() < bound) | ((error.abs() == bound) & exact)
        if self.symbols is Symbols.SIGNED:
            good &= (symbols == 0) | (decoded != 0)
        return ~good

    def restore(self, symbols: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool) -> Tensor:
        centre = 0.5 - self.dither
        if self.symbols is Symbols.PLAIN:
            position = symbols.to(centre.dtype) + centre
        else:
            below = -symbols if self.symbols is Symbols.SPLIT else -symbols - 1
            size = torch.where(symbols > 0, symbols - 1, below).to(centre.dtype) + centre
            position = torch.where(symbols > 0, size, -size)
            if self.symbols is Symbols.SIGNED:
                position = torch.where(symbols == 0, 0, position)
        step = self._step_where(symbols > 0)
        if scale is None or offset is None:
            values = (position * step + self.origin).to(self.dtype)
        else:
            values = (position * (step * scale) + offset).to(self.dtype)
        return self._rectify(values, symbols <= 0) if rectify else values

    def restore_exceptions(self, x: Tensor, scale: Tensor | None, offset: Tensor | None, rectify: bool) -> Tensor:
        values, x = x, x.to(self.step.dtype)
        if scale is not None and offset is not None:
            values = ((x - self.origin) * scale + offset).to(self.dtype)
        return self._rectify(values, self._side(x) <= 0) if rectify else values

    def _side(self, x: Tensor) -> Tensor:
        """Has the sign of t, which a product could lose by underflow."""
        return torch.where(self.step < 0, -(x - self.origin), x - self.origin)

    def _step_where(self, positive: Tensor) -> Tensor:
        return torch.where(positive, self.step, self.wide_step) if self.symbols is Symbols.SPLIT else self.step

    def _floor(self, position: Tensor) -> Tensor:
        position = torch.where(position.abs() < SYMBOL_LIMIT, position, 0)
        return (position + self.dither).floor().long()

    def _rectify(self, values: Tensor, off: Tensor) -> Tensor:
        return values.masked_fill(values == 0, TINY[self.dtype]).masked_fill(off, 0)


def per_slot(values: float | Tensor, channels: Tensor, dtype: torch.dtype) -> Tensor:
    """One float32 number, or one per channel, looked up for arithmetic on a tensor of type `dtype`."""
    table = torch.as_tensor(values, dtype=torch.float32, device=channels.device).flatten()
    table = table.to(torch.promote_types(dtype, torch.float32))
    return table[channels] if len(table) > 1 else table


def _random_bytes(seed: int, blocks: Tensor) -> Tensor:
    """One byte for each slot of `blocks`. Slots j, j + 8, j + 16 and j + 24 share a hash."""
    first_key, second_key = dither_keys(seed)
    state = ((8 * blocks[..., None] + counting(8, blocks)) * COUNTER_FACTOR + first_key) & _WORD
    state = ((state ^ (state >> 16)) * MIX_FACTORS[0]) & _WORD
    state = (((state ^ (state >> 13)) + second_key) * MIX_FACTORS[1]) & _WORD
    state ^= state >> 16
    return torch.cat([(state >> shift) & 255 for shift in (0, 8, 16, 24)], -1)
