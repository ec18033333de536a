"""The kernel that encodes a tensor: it quantises each chunk into a tile, and has a coder write that out."""

import functools
from typing import NamedTuple

import torch

from comet_graph.codec.cpu.chunks import WriteJob
from comet_graph.codec.cpu.rounding import Rounding
from comet_graph.codec.cpu.tensor_kernel import PART_CHUNKS, TensorKernel
from comet_graph.codec.cpu.tiles import STRIP, Strip, Strips, marked_slots
from comet_graph.codec.grid import Symbols
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.codec.packed import RAW
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, stored_type
from comet_graph.native.kernels import Field, read_job, shared_parts
from comet_graph.native.values import I8, I16, I32, I64, Value

_SPARE_BYTES = 8192  # a chunk is coded before it is found to be longer than raw, and vector stores overshoot


class EncodeFields(NamedTuple):
    """The fields of the job that follow the geometry and the grid."""

    source: Field
    write_chunk: Field  # the coder's kernel
    directory: Field
    output: Field  # where byte 0 of the finished buffer would lie, were this piece of it preceded by the others
    size: Field  # the address of the number of bytes so far, which threads add to
    size_limit: Field  # no part is started beyond this


@functools.cache
def largest_part(item_size: int) -> int:
    return PART_CHUNKS * (CHUNK * item_size + 4)


def encode(code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
    Encoder(code, job, dtype, symbols).run()


class Encoder(TensorKernel):
    def __init__(self, code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
        super().__init__(code, job, dtype, symbols)
        self.fields = read_job(self.own_fields, EncodeFields)
        self._source = code.array(self.fields.source, stored_type(dtype))
        self._exceptions = code.variable(0)

    def run(self) -> None:
        """A thread writes a part to its stack, then reserves that many bytes of the output and copies it there."""
        code, fields = self.code, self.fields
        directory, size = code.array(fields.directory, I32), code.array(fields.size, I64)
        staging = code.stack(I8, largest_part(self.dtype.itemsize) + _SPARE_BYTES)
        with shared_parts(code, self.job, self.parts, lambda: size.load_atomically(0) < fields.size_limit) as part:
            first, last = self.chunks_of(part)
            used = code.variable(0)
            with code.loop(first, last) as chunk:
                directory[chunk] = used.value >> 2
                used.value += self.write(chunk, self.begin(chunk), staging.at(used.value))
            reserved = size.add_atomically(0, used.value)
            code.array(fields.output + reserved, I8).copy_from(staging, used.value)
            with code.loop(first, last) as chunk:
                directory[chunk] += reserved >> 2

    def write(self, chunk: Value, strips: Strips, out: Array) -> Value:
        """Returns the chunk's size in bytes."""
        code, item_size = self.code, self.dtype.itemsize
        with code.when(strips.elements.value < CHUNK):
            self.tile.fill(CHUNK, 0)
        self.marks.fill(BLOCK, 0)
        self._exceptions.value = 0
        with strips.each() as strip:
            self._quantise(strips, strip)

        count = self._exceptions.value.min(RAW)
        results = code.stack(I64, 2)
        gap = count * (item_size + 2)
        code.call(self.fields.write_chunk, WriteJob(self.tile.address, count, gap, out.address, results.address))
        raw_size = (strips.elements.value * item_size + 7) & -4
        raw = (count == RAW) | (results[1] > raw_size)
        with code.when(raw, likely=False):
            self.marks.fill(BLOCK, -1)
            out.at(raw_size - 4).view(I32)[0] = 0
            out.view(I32)[0] = RAW
        with code.when(raw | (count > 0)):
            self._write_marked(chunk, out.at(raw.select(4, results[0])), raw, count)
        return raw.select(raw_size, results[1])

    def _quantise(self, strips: Strips, strip: Strip) -> None:
        code = self.code
        rounding = Rounding(self.lanes(strip.channel, strip.lanes), self.grid, self.symbols)
        with code.branches(strip.lanes == STRIP) as sides:  # so that the usual loop has no masks in it
            for side, lanes in zip(sides, (code.value(STRIP), strip.lanes), strict=True):
                with side, strips.rows(strip) as (element, place):
                    self._source.prefetch(element + strips.to_next_chunk)
                    self._quantise_row(rounding, element, place, lanes, strip.end)

    def _quantise_row(self, rounding: Rounding, element: Value, place: Value, lanes: Value, end: Value) -> None:
        x = from_stored(self._source.load_some(element, lanes, STRIP), self.dtype)
        symbols, decoded, bound = rounding.quantise(x, self.dither(place))
        error = x - decoded
        if self.symbols is Symbols.SIGNED:  # no error is small enough if only rounding made the value 0
            bound = ((symbols != 0) & (decoded == 0)).select(-1, bound)
        doubtful = (~(abs(error) < bound)).ballot() & (self.code.value(1) << lanes) - 1
        self.tile.store_some(place, symbols, lanes)
        with self.code.when(doubtful != 0, likely=False):
            exact_tie = (abs(error) == bound) & (decoded + error == x) & (x - error == decoded)
            ours = self.code.lane_numbers(STRIP) < end - place
            self._note_exceptions(place, doubtful & (ours & ~exact_tie).ballot())

    def _note_exceptions(self, place: Value, lanes: Value) -> None:
        self._exceptions.value += lanes.popcount()
        with self.code.set_bits(lanes) as lane:
            here = place + lane
            self.mark((self.geometry.columns == 1).select(here, (here & 31) * BLOCK + (here >> 5)))

    def _write_marked(self, chunk: Value, out: Array, raw: Value, count: Value) -> None:
        values = out.view(self._source.element)
        slots, index = values.at(count).view(I16), self.code.variable(0)
        with marked_slots(self.code, self.geometry, chunk, self.marks) as (slot, element):
            values[index.value] = self._source[element]
            with self.code.when(~raw):
                slots[index.value] = slot
            index.value += 1
