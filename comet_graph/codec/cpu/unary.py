"""The entropy coder's unary stream: the part of each residual that lies above its block's planes."""

from comet_graph.codec.cpu.tiles import side_by_side, transposed
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.codec.packed import SPARSE_TAIL
from comet_graph.native.code import Array, Code
from comet_graph.native.target import has_feature, register_lanes
from comet_graph.native.values import I8, I16, I32, I64, Value

_STREAM_ROOM = 32 * 96 // 8 + 64  # the longest stream, and what vector stores overshoot


def write_unary(code: Code, tile: Array, plane_counts: Array, blocks: Value, out: Array) -> Value:
    """`blocks` has a bit for each block that takes part. Returns the number of bytes written."""
    stream = code.stack(I8, _STREAM_ROOM)
    length = _join(code, *_block_codes(code, tile, plane_counts, blocks), stream)
    stream.store(length, code.zeros(I8, 32))

    byte_map, kept = code.stack(I32, _STREAM_ROOM // 32), code.variable(0)
    with code.loop(0, length, 32) as first:
        byte_map[first >> 5] = (stream.load(first, 32) != 0).ballot()
        kept.value += byte_map[first >> 5].popcount()
    map_length = (length + 7) >> 3
    sparse = map_length + kept.value < length
    out.view(I16)[0] = length | sparse.select(SPARSE_TAIL, 0)
    with code.branches(sparse) as (without_zeros, whole):
        with without_zeros:
            out.at(2).copy_from(byte_map, map_length)
            cursor = code.variable(map_length + 2)
            with code.loop(0, length) as index:
                out[cursor.value] = byte = stream[index]
                cursor.value += byte != 0
        with whole:
            out.at(2).copy_from(stream, length)
    return length.min(map_length + kept.value) + 2


def _block_codes(code: Code, tile: Array, plane_counts: Array, blocks: Value) -> tuple[Array, Array]:
    """Each block's codes in two pieces of up to 48 bits, and the pieces' lengths. Both are [piece][block]."""
    pieces, lengths = code.stack(I64, 2 * BLOCK), code.stack(I32, 2 * BLOCK)
    with code.loop(0, BLOCK, lanes := register_lanes()) as block:
        shift, one = plane_counts.load(block, lanes), code.zeros(I32, lanes) + 1
        end, stops = code.variable(-one), [code.variable(one.like(0)) for _ in range(3)]
        with code.loop(0, CHUNK, BLOCK) as row:
            end.value += (tile.load(row + block, lanes) >> shift) + 1
            for number, word in enumerate(stops):
                bit = end.value - 32 * number
                word.value |= bit.unsigned_below(32).select(one << bit, 0)
        low, middle, high = (word.value.to(I64) for word in stops)
        total = (blocks >> block).spread(lanes).select(end.value + 1, 0)
        halves = ((low | middle << 32, total.min(48)), (middle >> 16 | high << 16, (total - 48).max(0)))
        for number, (piece, length) in enumerate(halves):
            pieces.store(block + number * BLOCK, ~piece & ((piece.like(1) << length) - 1))
            lengths.store(block + number * BLOCK, length)
    return pieces, lengths


def _join(code: Code, pieces: Array, lengths: Array, stream: Array) -> Value:
    """Returns the stream's length in bytes."""
    pending, bits = code.variable(0), code.variable(0)
    with code.loop(0, BLOCK) as block:
        for piece in (block, block + BLOCK):
            held = bits.value & 7
            word = pending.value | pieces[piece] << held
            stream.at(bits.value >> 3).view(I64)[0] = word
            pending.value = word >> ((held + lengths[piece]) & -8)
            bits.value += lengths[piece]
    return (bits.value + 7) >> 3


def read_unary(code: Code, source: Array, plane_counts: Array, blocks: Value, tile: Array) -> None:
    """Adds the high bits to the residuals in the tile."""
    ends = _code_ends(code, source)
    highs, cursor = code.stack(I8, CHUNK), code.variable(0)
    with code.loop(0, BLOCK) as block:
        coded = blocks >> block & 1
        # Positions wrap at 256, which no code's length reaches.
        numbers = ends.load(cursor.value + 1, BLOCK) - ends.load(cursor.value, BLOCK) - 1
        highs.store(block * BLOCK, numbers & -coded)
        cursor.value += coded * BLOCK
    with code.loop(0, BLOCK, lanes := register_lanes()) as block:
        shift = plane_counts.load(block, lanes)
        loaded = [highs.view(I32).load((block + lane) * 8) for lane in range(lanes)]
        for number, packed in enumerate(transposed([side_by_side(*loaded[lane::8]) for lane in range(8)])):
            for byte in range(4):
                place = block + (4 * number + byte) * BLOCK
                tile.store(place, tile.load(place, lanes) | (packed >> 8 * byte & 255) << shift)


def _code_ends(code: Code, source: Array) -> Array:
    """-1, then the position of each zero bit in the stream, modulo 256."""
    tag = source.view(I16)[0]
    length = tag & (SPARSE_TAIL - 1)
    address = code.choose(
        tag >= SPARSE_TAIL, lambda: _with_zeros(code, source.at(2), length), lambda: source.address + 2
    )
    stream, ends, found = code.array(address, I8), code.stack(I8, CHUNK + 192), code.variable(1)
    ends[0] = -1
    if has_feature("avx512vbmi2"):
        with code.loop(0, length, 8) as first:
            bits = ~stream.at(first).view(I64)[0]
            ends.store(found.value, (code.lane_numbers(64).to(I8) + first * 8).gathered_bytes(bits))
            found.value += bits.popcount()
        return ends

    zeros_in = [bytes(bit for bit in range(8) if not byte >> bit & 1) for byte in range(256)]
    positions = code.table("zero_positions", I64, [int.from_bytes(zeros, "little") for zeros in zeros_in])
    counts = code.table("zero_counts", I64, [len(zeros) for zeros in zeros_in])
    next_byte = 0x0808080808080808  # eight bits on, in each of a word's bytes
    with code.loop(0, length, 4) as first:
        base = (first & 31) * next_byte
        # Loads come first, because some processors hold a load back until earlier stores know their addresses.
        four = [stream[first + index] for index in range(4)]
        for index, (zeros, count) in enumerate([(positions[byte], counts[byte]) for byte in four]):
            ends.at(found.value).view(I64)[0] = zeros + (base + index * next_byte)
            found.value += count
    return ends


def _with_zeros(code: Code, source: Array, length: Value) -> Value:
    """The address of a sparse stream with its zero bytes put back."""
    stream, cursor = code.stack(I8, _STREAM_ROOM), code.variable((length + 7) >> 3)
    with code.loop(0, length) as index:
        present = source[index >> 3] >> (index & 7) & 1
        stream[index] = source[cursor.value] & -present
        cursor.value += present
    stream.at(length).view(I32)[0] = 0
    return stream.address
