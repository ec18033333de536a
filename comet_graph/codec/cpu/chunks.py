"""The kernels that turn a tile of symbols into a chunk's bytes and back. They serve every type and grid."""

from typing import NamedTuple

from comet_graph.codec import packed as fmt
from comet_graph.codec.cpu import coders
from comet_graph.codec.cpu.coders import Headers
from comet_graph.codec.cpu.planes import Planes
from comet_graph.codec.cpu.tiles import transpose_tile
from comet_graph.codec.cpu.unary import read_unary, write_unary
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.native.code import Array, Code
from comet_graph.native.kernels import Field, read_job
from comet_graph.native.values import I8, I32, I64, Value


class WriteJob(NamedTuple):
    tile: Field  # is overwritten
    exceptions: Field
    gap: Field  # the bytes to leave for them
    output: Field
    results: Field  # receives where the gap starts and the chunk's size, in bytes


class ReadJob(NamedTuple):
    source: Field
    gap: Field
    tile: Field
    result: Field  # receives the gap's address


def write_chunk(code: Code, fields: Array, coder: str, flat: bool) -> None:
    job = read_job(fields, WriteJob)
    tile, out = code.array(job.tile, I32), code.array(job.output, I8)
    if coder == "blocks":  # a constant prediction needs no pass of its own
        headers = coders.plain_headers(code, tile, flat)
        planes = Planes(code, _write_headers(code, headers, job.exceptions, out), headers.modes, headers.anchors, flat)
    else:
        tile = transpose_tile(code, tile, code.stack(I32, CHUNK)) if flat else tile
        headers = coders.predicting_headers(code, tile, coder)
        coders.to_residuals(code, tile, headers, coder)
        counts = coders.plane_counts(headers.modes, coder)
        planes = Planes(code, _write_headers(code, headers, job.exceptions, out), counts)
    planes.write(tile)

    gap_start = planes.end.address - job.output
    size = code.variable(gap_start + job.gap)
    if coder == "entropy":
        blocks = coders.uses_unary(headers.modes).ballot()
        with code.when(blocks != 0):
            size.value += write_unary(code, tile, planes.counts, blocks, out.at(size.value))
    out.at(size.value).view(I32)[0] = 0
    results = code.array(job.results, I64)
    results[0], results[1] = gap_start, (size.value + 3) & -4


def read_chunk(code: Code, fields: Array, coder: str, flat: bool) -> None:
    job = read_job(fields, ReadJob)
    tile = code.array(job.tile, I32)
    headers, after_headers = _read_headers(code, code.array(job.source, I32))
    if coder == "blocks":
        planes = Planes(code, after_headers, headers.modes, headers.anchors, flat)
        planes.read(tile)
    else:
        by_slot = code.stack(I32, CHUNK) if flat else tile
        planes = Planes(code, after_headers, coders.plane_counts(headers.modes, coder))
        planes.read(by_slot)
        if coder == "entropy":
            blocks = coders.uses_unary(headers.modes).ballot()
            with code.when(blocks != 0):
                read_unary(code, planes.end.view(I8).at(job.gap), planes.counts, blocks, by_slot)
        coders.to_symbols(code, by_slot, headers, coder)
        if flat:
            transpose_tile(code, by_slot, tile)
    code.array(job.result, I64)[0] = planes.end.address


def _write_headers(code: Code, headers: Headers, exceptions: Value, out: Array) -> Array:
    """Returns the words that follow."""
    out = out.view(I32)
    mode_base = headers.modes.reduce("umin")
    modes = headers.modes - mode_base
    mode_planes = modes.reduce("or").bit_length()

    near = (headers.anchors + 128).unsigned_below(256)
    lowest, highest = (
        near.select(headers.anchors, 127).reduce("smin"),
        near.select(headers.anchors, -128).reduce("smax"),
    )
    centre = (lowest + highest + 1).signed_shift(1)
    anchors = coders.zigzag(headers.anchors - centre)
    anchor_planes = _cheapest_anchor_planes(code, anchors)
    far = (anchors >> anchor_planes != 0).ballot()
    any_far = (far != 0).to(I64)

    header = exceptions | (centre & 255) << fmt.CENTRE_AT | any_far << fmt.FAR_AT | mode_base << fmt.MODE_BASE_AT
    out[0] = header | mode_planes << fmt.MODE_PLANES_AT | anchor_planes << fmt.ANCHOR_PLANES_AT
    out[1] = far
    cursor = code.variable(any_far + 1)
    for values, count in ((modes, mode_planes), (anchors, anchor_planes)):
        with code.loop(0, count) as plane:
            out[cursor.value] = (values << (-plane + 31) < 0).ballot()
            cursor.value += 1
    spilled = code.spill(anchors)
    with code.set_bits(far) as block:
        out[cursor.value] = spilled[block]
        cursor.value += 1
    return out.at(cursor.value)


def _cheapest_anchor_planes(code: Code, anchors: Value) -> Value:
    most = anchors.reduce("or").bit_length().to(I64)
    best, least_words = code.variable(most), code.variable(most)
    planes, far_words = code.variable(most), code.variable(2)
    # Fewer planes never mean fewer far anchors, so the search can stop once those alone cost too much.
    with code.repeat_while(lambda: (planes.value > 0) & (far_words.value < least_words.value)):
        planes.value -= 1
        far_words.value = (anchors >> planes.value != 0).ballot().popcount() + 1
        words = planes.value + far_words.value
        best.value = (words < least_words.value).select(planes.value, best.value)
        least_words.value = least_words.value.min(words)
    return best.value


def _read_headers(code: Code, source: Array) -> tuple[Headers, Array]:
    header = source[0]
    any_far = header >> fmt.FAR_AT
    cursor = code.variable(any_far + 1)

    def read_planes(count: Value) -> Value:
        values = code.variable(code.zeros(I32, BLOCK))
        with code.loop(0, count) as plane:
            values.value |= source[cursor.value].spread(BLOCK).select(code.value(1, I32) << plane, 0)
            cursor.value += 1
        return values.value

    modes = read_planes(header >> fmt.MODE_PLANES_AT & 7) + (header >> fmt.MODE_BASE_AT & 127)
    spilled = code.spill(read_planes(header >> fmt.ANCHOR_PLANES_AT & 31))
    with code.set_bits(source[1] & -any_far) as block:
        spilled[block] = source[cursor.value]
        cursor.value += 1
    anchors, centre = spilled.load(0, BLOCK), (header >> fmt.CENTRE_AT).to(I8).to(I32, signed=True)
    return Headers(modes, ((anchors >> 1) ^ -(anchors & 1)) + centre), source.at(cursor.value)
