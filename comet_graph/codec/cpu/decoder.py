"""The kernel that decodes a range of elements: a coder reads each chunk into a tile, which is then restored."""

from typing import NamedTuple

import torch

from comet_graph.codec.cpu.chunks import ReadJob
from comet_graph.codec.cpu.rounding import Rounding
from comet_graph.codec.cpu.tensor_kernel import TensorKernel
from comet_graph.codec.cpu.tiles import STRIP, Strips, marked_slots
from comet_graph.codec.grid import Symbols
from comet_graph.codec.layout import BLOCK
from comet_graph.codec.packed import RAW
from comet_graph.native.activation_kernels import activated
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, rounded, stored_type, to_stored
from comet_graph.native.kernels import Field, read_job, shared_parts
from comet_graph.native.values import I16, I32, I64, Value


class DecodeFields(NamedTuple):
    """The fields of the job that follow the geometry and the grid."""

    data: Field
    read_chunk: Field  # the coder's kernel
    output: Field
    scale: Field
    scale_entries: Field
    offset: Field
    offset_entries: Field
    rescaled: Field  # if not, scale is 1 and offset is the origin
    rectify: Field


def decode(code: Code, job: Array, dtype: torch.dtype, symbols: Symbols, is_silu: bool) -> None:
    decoder = (_SiluDecoder if is_silu else Decoder)(code, job, dtype, symbols)
    with shared_parts(code, job, decoder.parts) as part, code.loop(*decoder.chunks_of(part)) as chunk:
        decoder.read(chunk)


class Decoder(TensorKernel):
    def __init__(self, code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
        super().__init__(code, job, dtype, symbols)
        self._fields = read_job(self.own_fields, DecodeFields)
        self._output = code.array(self._fields.output, stored_type(dtype)).at(-self.geometry.start)
        self.later_fields = self.own_fields.at(len(DecodeFields._fields))

    def read(self, chunk: Value) -> Strips:
        """Hands the chunk's values to `put`, and then those that were stored as they are to `put_exception`."""
        strips = self.begin(chunk)
        code, words = self.code, self.code.array(self._fields.data, I32)
        source = words.at(words[chunk])
        count, stored = source[0] & 255, code.stack(I64, 1)
        with code.branches(count == RAW) as (raw, coded):
            with raw:
                stored[0] = source.at(1).address
            with coded:
                gap = count * (self.dtype.itemsize + 2)
                code.call(self._fields.read_chunk, ReadJob(source.address, gap, self.tile.address, stored.address))
                self._restore(strips)
        with code.when(count > 0):
            self._restore_exceptions(chunk, code.array(stored[0], self._output.element), count)
        return strips

    def put(self, strips: Strips, element: Value, place: Value, values: Value, lanes: Value) -> None:
        self._output.prefetch(element + strips.to_next_chunk)
        self._output.store_some(element, to_stored(values, self.dtype), lanes)

    def put_exception(self, element: Value, slot: Value, stored: Array) -> None:
        self._output[element] = stored[0]
        with self.code.when((self._fields.rescaled | self._fields.rectify) != 0):
            self._output.store(element, to_stored(self.transformed(element, stored)[0], self.dtype).shuffle([0]))

    def transformed(self, element: Value, stored: Array) -> tuple[Value, Value]:
        """What a value that was stored as it is decodes to, and its side of the origin, in every lane."""
        rounding = self._rounding(element // self.geometry.inner % self.geometry.channels, self.code.value(1))
        x = from_stored(stored.load(0, 1).shuffle([0] * STRIP), self.dtype)
        values = (self._fields.rescaled != 0).select((x - rounding.origin) * rounding.scale + rounding.offset, x)
        side = rounding.side(x)
        return self._rectified(rounding, values, side <= 0), side

    def _rounding(self, channel: Value, count: Value) -> Rounding:
        lanes, fields = self.lanes(channel, count), self._fields
        rounding = Rounding(lanes, self.grid, self.symbols)
        scale = lanes.look_up(fields.scale, fields.scale_entries)
        rounding.set_output(scale, lanes.look_up(fields.offset, fields.offset_entries))
        return rounding

    def _rectified(self, rounding: Rounding, values: Value, off: Value) -> Value:
        if self.symbols is Symbols.PLAIN:
            return values
        return self.code.choose(self._fields.rectify != 0, lambda: rounding.rectify(values, off), lambda: values)

    def _restore(self, strips: Strips) -> None:
        with strips.each() as strip:
            rounding = self._rounding(strip.channel, strip.lanes)
            with strips.rows(strip) as (element, place):
                symbols = self.tile.load(place, STRIP)
                values = self._rectified(rounding, rounding.restore(symbols, self.dither(place)), symbols <= 0)
                self.put(strips, element, place, values, strip.lanes)

    def _restore_exceptions(self, chunk: Value, stored: Array, count: Value) -> None:
        code, geometry = self.code, self.geometry
        self.marks.fill(BLOCK, (count == RAW).select(-1, 0))
        with code.loop(0, (count == RAW).select(0, count)) as listed:
            self.mark(stored.at(count).view(I16)[listed])
        index = code.variable(0)
        with marked_slots(code, geometry, chunk, self.marks) as (slot, element):
            with code.when((element >= geometry.start) & (element < geometry.stop)):
                self.put_exception(element, slot, stored.at(index.value))
            index.value += 1


class _SiluDecoder(Decoder):
    def put(self, strips: Strips, element: Value, place: Value, values: Value, lanes: Value) -> None:
        super().put(strips, element, place, activated("silu", rounded(values, self.dtype)), lanes)

    def put_exception(self, element: Value, slot: Value, stored: Array) -> None:
        values = activated("silu", rounded(self.transformed(element, stored)[0], self.dtype))
        self._output.store(element, to_stored(values, self.dtype).shuffle([0]))
