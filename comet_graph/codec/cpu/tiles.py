"""Where a chunk's elements lie in memory, and in the 32 × 32 tile that holds its symbols.

A tile keeps memory's order: it is [slot][block] if the layout has columns, and [block][slot] if it is flat.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from comet_graph.codec.grid import COUNTER_FACTOR, MIX_FACTORS
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.native.code import Array, Code
from comet_graph.native.kernels import Field
from comet_graph.native.values import F32, I64, Operand, Value

STRIP = 16  # lanes. Two AVX2 registers at a time hide the latency of the rounding's long chain


class Geometry(NamedTuple):
    """The first fields of a job that encodes or decodes."""

    length: Field
    columns: Field
    channels: Field  # 1 if nothing depends on the channel
    inner: Field
    start: Field  # the elements to work on
    stop: Field
    first_chunk: Field
    last_chunk: Field


class Strip(NamedTuple):
    """Up to STRIP elements side by side, in one or more rows whose lanes keep their channels."""

    element: Value
    place: Value  # in the tile
    rows: Value
    lanes: Value
    channel: Value  # of the first lane
    end: Value  # places from here on belong to later strips, which overwrite what this one leaves there


class Strips:
    """A chunk cut into strips. Listing them first lets one copy of the arithmetic serve every layout."""

    def __init__(self, code: Code, geometry: Geometry, chunk: Value) -> None:
        self._code, self._geometry = code, geometry
        self._fields = code.stack(I64, len(Strip._fields) * CHUNK)
        self._used = code.variable(0)
        self.elements = code.variable(0)
        self.to_next_chunk = first_element(geometry, chunk * BLOCK + BLOCK) - first_element(geometry, chunk * BLOCK)
        with code.branches(geometry.columns == 1) as (flat, columns):
            with flat:
                self._cut_flat(chunk)
            with columns:
                self._cut_columns(chunk)

    @contextlib.contextmanager
    def each(self) -> Iterator[Strip]:
        with self._code.loop(0, self._used.value, len(Strip._fields)) as first:
            yield Strip(*(self._fields[first + index] for index in range(len(Strip._fields))))

    @contextlib.contextmanager
    def rows(self, strip: Strip) -> Iterator[tuple[Value, Value]]:
        """Loops over the element and the place at which each row starts."""
        flat = self._geometry.columns == 1
        element_step, place_step = flat.select(STRIP, self._geometry.columns), flat.select(STRIP, BLOCK)
        with self._code.loop(0, strip.rows) as row:
            yield strip.element + row * element_step, strip.place + row * place_step

    def _add(self, strip: Strip) -> None:
        for index, field in enumerate(strip):
            self._fields[self._used.value + index] = field
        self._used.value += len(strip)
        self.elements.value += (strip.rows * strip.lanes).min(strip.end - strip.place)

    def _cut_flat(self, chunk: Value) -> None:
        """A run is one channel's elements or, if every element has another channel, one round of the channels."""
        code, geometry = self._code, self._geometry
        first, stop = (chunk * CHUNK).max(geometry.start), (chunk * CHUNK + CHUNK).min(geometry.stop)
        across = geometry.inner == 1
        run_length = across.select(geometry.channels, geometry.inner)
        element, run_end = code.variable(first), code.variable(first - first % run_length + run_length)
        channel = code.variable(first // geometry.inner % geometry.channels)
        with code.repeat_while(lambda: element.value < stop):
            left = run_end.value.min(stop) - element.value
            # Whole vectors are cheaper than a masked one, even if the last runs into the next channel.
            covered = ((left + STRIP - 1) & -STRIP).min((stop - element.value) & -STRIP)
            whole = ~across & (covered > 0)
            rows, lanes = whole.select(covered // STRIP, 1), whole.select(STRIP, left.min(STRIP))
            place, taken = element.value - chunk * CHUNK, left.min(rows * lanes)
            self._add(Strip(element.value, place, rows, lanes, channel.value, place + taken))
            element.value += taken
            ended = element.value == run_end.value
            run_end.value += ended.select(run_length, 0)
            following = channel.value + across.select(lanes, ended.to(I64))
            channel.value = (following == geometry.channels).select(0, following)

    def _cut_columns(self, chunk: Value) -> None:
        code, geometry, columns = self._code, self._geometry, self._geometry.columns
        block = code.variable(0)
        top, column = code.variable(chunk * BLOCK // columns * BLOCK), code.variable(chunk * BLOCK % columns)
        first_wanted, last_wanted = geometry.start // columns, geometry.stop // columns
        with code.repeat_while(lambda: block.value < BLOCK):
            lanes = (columns - column.value).min(-block.value + BLOCK).min(STRIP)
            first, last = top.value.max(first_wanted), (top.value + BLOCK).min(last_wanted)

            def strip_from(row: Value, rows: Operand, channel: Value) -> Strip:
                place = (row - top.value) * BLOCK + block.value
                return Strip(row * columns + column.value, place, code.value(rows), lanes, channel, code.value(CHUNK))

            with code.branches((geometry.inner == 1) | (geometry.channels == 1)) as (by_column, by_row):
                with by_column, code.when(first < last):
                    self._add(strip_from(first, last - first, column.value))
                with by_row, code.loop(first, last) as row:
                    self._add(strip_from(row, 1, row * columns // geometry.inner % geometry.channels))

            block.value += lanes
            wraps = column.value + lanes == columns
            column.value = wraps.select(0, column.value + lanes)
            top.value += wraps.select(BLOCK, 0)


def first_element(geometry: Geometry, block: Value) -> Value:
    return block // geometry.columns * BLOCK * geometry.columns + block % geometry.columns


@contextlib.contextmanager
def marked_slots(code: Code, geometry: Geometry, chunk: Value, marks: Array) -> Iterator[tuple[Value, Value]]:
    """Loops over the slots whose bit is set in their block's word, without padding: (32 * block + slot, element)."""
    with code.set_bits((marks.load(0, BLOCK) != 0).ballot()) as block:
        first, columns = first_element(geometry, chunk * BLOCK + block), geometry.columns
        with code.set_bits(marks[block]) as slot, code.when(first + slot * columns < geometry.length):
            yield block * BLOCK + slot, first + slot * columns


def fill_dither(code: Code, tile: Array, geometry: Geometry, chunk: Value, keys: tuple[Value, Value]) -> None:
    """One vector of hashes serves four whole blocks if the tile is flat, and otherwise four slots of every block."""
    flat, first_counter = geometry.columns == 1, chunk * (8 * BLOCK)
    counters = code.variable((code.lane_numbers(BLOCK) * flat.select(1, 8) + first_counter) * COUNTER_FACTOR + keys[0])
    with code.loop(0, 8) as row:
        state = counters.value
        counters.value += flat.select(BLOCK, 1) * COUNTER_FACTOR
        state = (state ^ state >> 16) * MIX_FACTORS[0]
        state = ((state ^ state >> 13) + keys[1]) * MIX_FACTORS[1]
        state ^= state >> 16
        for byte, moved in enumerate((state << 15, state << 7, state >> 1, state >> 9)):
            # With the byte as the top of its fraction, this float is 1 + (byte + 0.5) / 256.
            dither = (moved & 0x7F8000 | 0x3F804000).view(F32) - 1
            with code.branches(flat) as (by_block, by_slot):
                with by_block:
                    for part in range(4):
                        tile.store((row * 4 + part) * BLOCK + 8 * byte, dither.shuffle(range(8 * part, 8 * part + 8)))
                with by_slot:
                    tile.store((row + 8 * byte) * BLOCK, dither)


def transposed(rows: list[Value]) -> list[Value]:
    """8 × 8 matrices, side by side. The first two rounds stay within 128-bit parts, where shuffles are cheapest."""
    rounds = {
        1: ([0, 8, 2, 10, 4, 12, 6, 14], [1, 9, 3, 11, 5, 13, 7, 15]),
        2: ([0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        4: ([0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    }
    rows, lanes = list(rows), rows[0].lanes
    for distance, picks in rounds.items():
        low, high = ([first + x % 8 + x // 8 * lanes for first in range(0, lanes, 8) for x in each] for each in picks)
        for i in (i for i in range(8) if not i & distance):
            a, b = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = a.shuffle(low, b), a.shuffle(high, b)
    return rows


def side_by_side(first: Value, second: Value | None = None) -> Value:
    return first if second is None else first.shuffle(range(2 * first.lanes), second)


def transpose_tile(code: Code, source: Array, target: Array) -> Array:
    with code.loop(0, 16) as square:
        top, left = (square >> 2) * 8, (square & 3) * 8
        for i, row in enumerate(transposed([source.load((top + i) * BLOCK + left) for i in range(8)])):
            target.store((left + i) * BLOCK + top, row)
    return target
