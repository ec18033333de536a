"""Residuals to bit planes and back, eight blocks and eight planes at a time."""

from comet_graph.codec.cpu.code import Array, Code
from comet_graph.codec.cpu.tiles import transposed
from comet_graph.codec.cpu.values import I32, Value
from comet_graph.codec.layout import BLOCK, CHUNK


class Planes:
    """The planes of one chunk, which lie in `words` block after block."""

    def __init__(self, code: Code, words: Array, counts: Value) -> None:
        self._code, self._words = code, words
        self.counts = code.stack(I32, BLOCK)
        self.counts.store(0, counts)
        ends = counts
        for distance in (1, 2, 4, 8, 16):
            ends += counts.like(0).shuffle(range(BLOCK - distance, 2 * BLOCK - distance), ends)
        self._starts = code.stack(I32, BLOCK)
        self._starts.store(0, ends - counts)
        self.end = words.at(counts.reduce("add"))

    def write(self, tile: Array) -> None:
        """Stores overshoot into the next block's first planes, so those are written last."""
        code = self._code
        with code.loop(0, BLOCK, 8) as block:
            rounds = (self.counts.load(block).reduce("umax") + 7) >> 3
            with code.loop(0, rounds) as done:
                low_bit = (rounds - done - 1) * 8
                packed = []
                for slot in range(8):
                    quarters = [tile.load(block + (slot + 8 * byte) * BLOCK) >> low_bit for byte in range(4)]
                    a, b, c, d = (quarter & 255 for quarter in quarters)
                    packed.append(a | b << 8 | c << 16 | d << 24)
                starts = self._round_starts(block, low_bit)
                for lane, planes in enumerate(transposed(_transposed_bits(packed))):
                    self._words.store(starts[lane], planes)

    def read(self, tile: Array) -> None:
        code = self._code
        tile.fill(CHUNK, 0)
        with code.loop(0, BLOCK, 8) as block, code.loop(0, self.counts.load(block).reduce("umax"), 8) as low_bit:
            starts, left = self._round_starts(block, low_bit), self.counts.load(block) - low_bit
            planes = transposed([self._words.load(starts[lane]) for lane in range(8)])
            planes = [(left > number).select(plane, 0) for number, plane in enumerate(planes)]
            for slot, packed in enumerate(_transposed_bits(planes)):
                for byte in range(4):
                    place = block + (slot + 8 * byte) * BLOCK
                    tile.store(place, tile.load(place) | (packed >> 8 * byte & 255) << low_bit)

    def _round_starts(self, block: Value, low_bit: Value) -> Array:
        starts = self._code.stack(I32, 8)
        starts.store(0, self._starts.load(block) + self.counts.load(block).min(low_bit))
        return starts


def _transposed_bits(words: list[Value]) -> list[Value]:
    """Within each byte position, bit p of word i becomes bit i of word p."""
    words = list(words)
    for distance, mask in ((4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        for i in (i for i in range(8) if not i & distance):
            swapped = (words[i] >> distance ^ words[i + distance]) & mask
            words[i] ^= swapped << distance
            words[i + distance] ^= swapped
    return words
