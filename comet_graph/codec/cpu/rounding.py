"""From values to symbols and back, with the arithmetic of `reference/rounding.py` on vectors."""

from typing import NamedTuple

import torch

from comet_graph.codec.cpu.tiles import STRIP, Geometry
from comet_graph.codec.grid import Symbols
from comet_graph.codec.packed import SYMBOL_LIMIT, TINY
from comet_graph.native.code import Code
from comet_graph.native.floats import arithmetic_type, rounded
from comet_graph.native.kernels import Field
from comet_graph.native.values import F32, F64, I32, I64, Value, bits_in


class GridFields(NamedTuple):
    """The fields of a job that follow its geometry.

    Each table is the address of float32 values and their number, or the bits of one float64 and 0.
    """

    step: Field
    step_entries: Field
    origin: Field
    origin_entries: Field
    below: Field  # the bits of a float64
    dithered: Field
    first_key: Field
    second_key: Field


class Lanes(NamedTuple):
    """The channels of one vector: `width` lanes from `channel` on, or that channel in every lane."""

    code: Code
    geometry: Geometry
    dtype: torch.dtype
    channel: Value
    width: Value

    def look_up(self, address: Value, entries: Value) -> Value:
        table, varies = self.code.array(address, F32), entries > 1

        def single() -> Value:
            return self.code.choose(
                entries == 0, lambda: address.view(F64).to(F32), lambda: table[varies.select(self.channel, 0)]
            )

        return self.code.choose(
            varies & (self.geometry.inner == 1),
            lambda: table.load_some(self.channel, self.width, STRIP),
            lambda: single().splat(STRIP),
        ).to(arithmetic_type(self.dtype))


class Rounding:
    """The grid for one vector's channels. Make it outside the loop over rows."""

    def __init__(self, lanes: Lanes, grid: GridFields, symbols: Symbols) -> None:
        self.dtype, self.symbols = lanes.dtype, symbols
        self.origin = lanes.look_up(grid.origin, grid.origin_entries)
        step = lanes.look_up(grid.step, grid.step_entries)
        self._steps = (step, step * grid.below.view(F64).to(F32))
        self._reciprocals = tuple(step.like(1) / s for s in self._steps)
        self._integer = I32 if step.element == F32 else I64
        self._flip = (step < 0).to(self._integer) << bits_in(step.element) - 1
        self.set_output(step.like(1), self.origin)

    def set_output(self, scale: Value, offset: Value) -> None:
        """SPLIT's gain below the origin is negated here, to spare a step for each value."""
        self.scale, self.offset = scale, offset
        self._gains = (self._steps[0] * scale, -(self._steps[1] * scale))

    def side(self, x: Value) -> Value:
        return ((x - self.origin).view(self._integer) ^ self._flip).view(x.element)

    def quantise(self, x: Value, dither: Value) -> tuple[Value, Value, Value]:
        """The symbols, what they decode to, and the bound on the error."""
        if self.symbols is Symbols.PLAIN:
            position = (x - self.origin) * self._reciprocals[0]
            whole = ((abs(position) < SYMBOL_LIMIT).select(position, 0) + dither).floor()
            return whole.to(I32), rounded(self._decode(whole, dither), self.dtype), abs(self._steps[0]) * 0.5
        side = self.side(x)
        positive = side > 0
        position = abs(side) * self._by_side(positive, *map(abs, self._reciprocals))
        size = ((position < SYMBOL_LIMIT).select(position, 0) + dither).to(I32)
        if self.symbols is Symbols.SPLIT:
            symbols, zero = (size ^ (~positive).to(I32, signed=True)) + 1, None
        else:
            zero = ~(abs(side) > 0)
            symbols = zero.select(0, positive.select(size + 1, ~size))
        decoded = rounded(self._decode(size, dither, positive, zero), self.dtype)
        return symbols, decoded, self._by_side(positive, *(abs(step) * 0.5 for step in self._steps))

    def restore(self, symbols: Value, dither: Value) -> Value:
        if self.symbols is Symbols.PLAIN:
            return self._decode(symbols, dither)
        if self.symbols is Symbols.SPLIT:
            return self._decode((symbols - 1).max(-symbols), dither, symbols > 0)
        return self._decode(abs(symbols) - 1, dither, symbols > 0, symbols == 0)

    def rectify(self, values: Value, off: Value) -> Value:
        return off.select(0, (rounded(values, self.dtype) == 0).select(TINY[self.dtype], values))

    def _decode(self, size: Value, dither: Value, positive: Value | None = None, zero: Value | None = None) -> Value:
        position = size.to(dither.element) + (dither.like(0.5) - dither)
        if positive is None:
            return position * self._gains[0] + self.offset
        if zero is None:
            return position * positive.select(*self._gains) + self.offset
        return zero.select(0, position) * positive.select(self._gains[0], -self._gains[0]) + self.offset

    def _by_side(self, positive: Value, above: Value, below: Value) -> Value:
        return positive.select(above, below) if self.symbols is Symbols.SPLIT else above
