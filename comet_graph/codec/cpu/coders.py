"""The coders of `reference/coders.py`, on a [slot][block] tile. A vector here has one lane per block."""

from functools import reduce
from typing import NamedTuple

from comet_graph.codec.cpu.tiles import transposed
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.codec.packed import FROM_BLEND, FROM_LOWEST, FROM_PREVIOUS, PLANES_ONLY
from comet_graph.native.code import Array, Code
from comet_graph.native.values import I32, Value


class Headers(NamedTuple):
    modes: Value
    anchors: Value


def zigzag(values: Value) -> Value:
    return (values << 1) ^ values.signed_shift(31)


def plane_counts(modes: Value, coder: str) -> Value:
    return modes >> {"lorenzo": 1, "entropy": 2}[coder]


def uses_unary(modes: Value) -> Value:
    return modes & 3 != PLANES_ONLY


def plain_headers(code: Code, tile: Array, flat: bool = False) -> Headers:
    """Each block's width and least symbol. Only this also takes a flat tile."""
    lowest, highest = _flat_ranges(code, tile) if flat else _ranges(code, tile)
    return Headers((highest - lowest).bit_length(), lowest)


def _ranges(code: Code, tile: Array) -> tuple[Value, Value]:
    lowest, highest = code.variable(tile.load(0, BLOCK)), code.variable(tile.load(0, BLOCK))
    with code.loop(BLOCK, CHUNK, BLOCK) as row:
        symbols = tile.load(row, BLOCK)
        lowest.value, highest.value = lowest.value.min(symbols), highest.value.max(symbols)
    return lowest.value, highest.value


def _flat_ranges(code: Code, tile: Array) -> tuple[Value, Value]:
    lowest, highest = code.stack(I32, BLOCK), code.stack(I32, BLOCK)
    for results, extreme in ((lowest, Value.min), (highest, Value.max)):
        with code.loop(0, BLOCK, 8) as first:
            blocks = [[tile.load((first + block) * BLOCK + slot) for slot in range(0, BLOCK, 8)] for block in range(8)]
            results.store(first, reduce(extreme, transposed([reduce(extreme, quarters) for quarters in blocks])))
    return lowest.load(0, BLOCK), highest.load(0, BLOCK)


def predicting_headers(code: Code, tile: Array, coder: str) -> Headers:
    width, lowest = plain_headers(code, tile)
    if coder == "entropy":
        return _choose_rice(code, tile, lowest, width)

    first = tile.load(0, BLOCK)
    any_bits = code.variable(first.like(0))
    with code.loop(BLOCK, CHUNK, BLOCK) as row:
        any_bits.value |= zigzag(tile.load(row, BLOCK) - tile.load(row - BLOCK, BLOCK))
    step_width = any_bits.value.bit_length()
    narrower = step_width < width
    return Headers(narrower.select(step_width * 2 + 1, width * 2), narrower.select(first, lowest))


def _choose_rice(code: Code, tile: Array, lowest: Value, width: Value) -> Headers:
    # Two loops, because all three sums at once would not fit in AVX2's registers.
    first = tile.load(0, BLOCK)
    total, steps = code.variable(first), code.variable(first.like(0))
    with code.loop(BLOCK, CHUNK, BLOCK) as row:
        total.value += tile.load(row, BLOCK)
        steps.value += zigzag(tile.load(row, BLOCK) - tile.load(row - BLOCK, BLOCK))
    mean = (total.value + 16).signed_shift(5)
    blended = code.variable(zigzag(first - mean))
    with code.loop(BLOCK, CHUNK, BLOCK) as row:
        symbols, previous = tile.load(row, BLOCK), tile.load(row - BLOCK, BLOCK)
        blended.value += zigzag(symbols - (previous + (mean + 1)).signed_shift(1))

    kind, anchors, least = first.like(FROM_LOWEST), lowest, total.value - lowest * BLOCK
    for other_kind, other_anchors, other in ((FROM_BLEND, mean, blended.value), (FROM_PREVIOUS, first, steps.value)):
        smaller = other < least
        kind, anchors, least = (
            smaller.select(other_kind, kind),
            smaller.select(other_anchors, anchors),
            least.min(other),
        )
    planes = ((least + 13) >> 6).bit_length()
    shorter = (planes + 1) * 32 + ((least + 13) >> planes) - 13 < width * 32
    return Headers(shorter.select(planes * 4 + kind, width * 4 + PLANES_ONLY), shorter.select(anchors, lowest))


class _Predictor:
    """All three predictors as ((previous & mask) + base) >> halving, so that each lane can have its own."""

    def __init__(self, headers: Headers, coder: str) -> None:
        modes, anchors = headers
        kinds = modes & 3 if coder == "entropy" else (modes & 1) * FROM_PREVIOUS
        blends, follows = kinds == FROM_BLEND, kinds >= FROM_BLEND
        self.signed = follows.to(I32)  # 1 where residuals are zigzagged
        self._mask, self._halving = -self.signed, blends.to(I32)
        self._base = blends.select(anchors + 1, follows.select(0, anchors))

    def after(self, previous: Value) -> Value:
        return ((previous & self._mask) + self._base).signed_shift(self._halving)


def to_residuals(code: Code, tile: Array, headers: Headers, coder: str) -> None:
    predictor, previous = _Predictor(headers, coder), code.variable(headers.anchors)
    with code.loop(0, CHUNK, BLOCK) as row:
        symbols = tile.load(row, BLOCK)
        miss = symbols - predictor.after(previous.value)
        tile.store(row, (miss << predictor.signed) ^ miss.signed_shift(31))
        previous.value = symbols


def to_symbols(code: Code, tile: Array, headers: Headers, coder: str) -> None:
    predictor, previous = _Predictor(headers, coder), code.variable(headers.anchors)
    with code.loop(0, CHUNK, BLOCK) as row:
        residuals = tile.load(row, BLOCK)
        miss = (residuals >> predictor.signed) ^ -(residuals & predictor.signed)
        previous.value = predictor.after(previous.value) + miss
        tile.store(row, previous.value)
