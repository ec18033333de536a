"""Residuals to bit planes and back, a register of blocks and eight planes at a time."""

from collections.abc import Iterator

from comet_graph.codec.cpu.tiles import side_by_side, transposed
from comet_graph.codec.layout import BLOCK
from comet_graph.native.code import Array, Code
from comet_graph.native.target import register_lanes
from comet_graph.native.values import Operand, Value


class Planes:
    """The planes of one chunk, which lie in `words` block after block.

    They hold a tile less each block's base, if there are `bases`. A `flat` tile is turned on the way, while
    four values share a word. The first eight planes are usually all, so they get a copy of the code without shifts.
    """

    def __init__(self, code: Code, words: Array, counts: Value, bases: Value | None = None, flat: bool = False) -> None:
        self._code, self._words, self._flat = code, words, flat
        self._lanes = 8 if flat else register_lanes()
        self._bases = None if bases is None else code.spill(bases)
        self.counts = code.spill(counts)
        ends = counts
        for distance in (1, 2, 4, 8, 16):
            ends += counts.like(0).shuffle(range(BLOCK - distance, 2 * BLOCK - distance), ends)
        self._starts = code.spill(ends - counts)
        self._most = counts.reduce("umax")
        self.end = words.at(counts.reduce("add"))

    def write(self, tile: Array) -> None:
        """Stores overshoot into the next block's first planes, so those are written last."""
        code = self._code
        with code.loop(8, self._most, 8) as done, code.loop(0, BLOCK, self._lanes) as block:
            self._write_round(tile, block, ((self._most + 7) & -8) - done)
        with code.when(self._most > 0), code.loop(0, BLOCK, self._lanes) as block:
            self._write_round(tile, block, code.value(0))

    def read(self, tile: Array) -> None:
        code = self._code
        with code.loop(0, BLOCK, self._lanes) as block:
            for place, bits, base in self._read_round(block, code.value(0)):
                tile.store(place, bits + base)
        with code.loop(8, self._most, 8) as low_bit, code.loop(0, BLOCK, self._lanes) as block:
            for place, bits, _ in self._read_round(block, low_bit):
                tile.store(place, tile.load(place, self._lanes) + (bits << low_bit))

    def _write_round(self, tile: Array, block: Value, low_bit: Value) -> None:
        packed = []
        for row in range(8):
            base = self._base(block, row)
            symbols = (tile.load(self._place(block, row, byte), self._lanes) for byte in range(4))
            a, b, c, d = ((each - base) >> low_bit & 255 for each in symbols)
            packed.append(a | b << 8 | c << 16 | d << 24)
        starts = self._round_starts(block, low_bit)
        planes = transposed(_transposed_bits(transposed(packed) if self._flat else packed))
        for lane in range(self._lanes):
            self._words.store(starts[lane], planes[lane % 8].shuffle(range(lane & -8, (lane & -8) + 8)))

    def _read_round(self, block: Value, low_bit: Value) -> Iterator[tuple[Value, Value, Operand]]:
        """Each vector's place in the tile, eight bits of its residuals, and its base."""
        starts, left = self._round_starts(block, low_bit), self.counts.load(block, self._lanes) - low_bit
        loaded = [self._words.load(starts[lane]) for lane in range(self._lanes)]
        planes = transposed([side_by_side(*loaded[lane::8]) for lane in range(8)])
        packed = _transposed_bits([(left > number).select(plane, 0) for number, plane in enumerate(planes)])
        for row, word in enumerate(transposed(packed) if self._flat else packed):
            base = self._base(block, row)
            for byte in range(4):
                yield self._place(block, row, byte), word >> 8 * byte & 255, base

    def _place(self, block: Value, row: int, byte: int) -> Value:
        """A row is a block if the tile is flat, and otherwise a slot. Its bytes are eight slots apart."""
        return (block + row) * BLOCK + 8 * byte if self._flat else block + (row + 8 * byte) * BLOCK

    def _base(self, block: Value, row: int) -> Operand:
        if self._bases is None:
            return 0
        return self._bases[block + row] if self._flat else self._bases.load(block, self._lanes)

    def _round_starts(self, block: Value, low_bit: Value) -> Array:
        starts, counts = (each.load(block, self._lanes) for each in (self._starts, self.counts))
        return self._code.spill(starts + counts.min(low_bit))


def _transposed_bits(words: list[Value]) -> list[Value]:
    """Within each byte position, bit p of word i becomes bit i of word p."""
    words = list(words)
    for distance, mask in ((4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        for i in (i for i in range(8) if not i & distance):
            swapped = (words[i] >> distance ^ words[i + distance]) & mask
            words[i] ^= swapped << distance
            words[i + distance] ^= swapped
    return words
