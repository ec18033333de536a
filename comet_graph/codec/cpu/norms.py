"""The kernels that fuse a norm's arithmetic with the encoder and the decoder. Channels are the layout's columns."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from comet_graph.codec.cpu.decoder import Decoder
from comet_graph.codec.cpu.encoder import EncodeFields, Encoder
from comet_graph.codec.cpu.tiles import STRIP, Strip, Strips
from comet_graph.codec.grid import Symbols
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.codec.vectors import Vector
from comet_graph.native.activation_kernels import activated
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, rounded, stored_type, to_stored
from comet_graph.native.kernels import Field, read_job, shared_parts
from comet_graph.native.values import F32, F64, I8, I32, Operand, Value

_BAND = 8  # rows that share one load of their channels' vectors; more would outrun the hardware's prefetcher


class Matrix(NamedTuple):
    rows: Field
    channels: Field
    parts: Field  # fixed shares of the work, each with sums of its own, so that no result depends on timing


class NormaliseFields(NamedTuple):
    source: Field
    table: Field
    addend: Field  # or 0
    leak: Field  # the bits of a float64
    output: Field


class SumsFields(NamedTuple):
    table: Field
    grad: Field
    extra: Field  # or 0, as are the next three
    gate_values: Field
    gate_bits: Field
    output: Field
    leak: Field
    sums: Field  # float64 [part][Σ g·x̂, Σ g][channel]
    parts: Field
    fresh: Field  # the sums hold junk


class GradientFields(NamedTuple):
    table: Field
    grad: Field
    output: Field


class _Elements:
    """A tensor's memory, read and written as float32."""

    def __init__(self, code: Code, address: Value, dtype: torch.dtype) -> None:
        self.stored, self.dtype, self.given = code.array(address, stored_type(dtype)), dtype, address != 0

    def load(self, element: Value, lanes: Value) -> Value:
        return from_stored(self.stored.load_some(element, lanes, STRIP), self.dtype)

    def store(self, element: Value, values: Value, lanes: Value) -> None:
        self.stored.store_some(element, to_stored(values, self.dtype), lanes)

    def added_to(self, code: Code, values: Value, element: Value, lanes: Value, ahead: Value) -> Value:
        def added() -> Value:
            self.stored.prefetch(element + ahead)
            return rounded(values + self.load(element, lanes), self.dtype)

        return code.choose(self.given, added, lambda: values)


def _vectors(code: Code, table: Value, channels: Value, first: Value, lanes: Value, *wanted: Vector) -> list[Value]:
    return [code.array(table, F32).load_some(channels * int(vector) + first, lanes, STRIP) for vector in wanted]


def _leaked(values: Value, is_open: Value, leak: Value, dtype: torch.dtype) -> Value:
    """Even an infinity is 0 behind a ReLU."""
    return is_open.select(values, (leak == 0).select(0, rounded(values * leak, dtype)))


@contextlib.contextmanager
def _bands(code: Code, matrix: Matrix, part: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loops over a part's pieces of _BAND rows by STRIP channels: first row, last row, first channel, lanes."""
    stop = matrix.rows * (part + 1) // matrix.parts
    with (
        code.loop(matrix.rows * part // matrix.parts, stop, _BAND) as top,
        code.loop(0, matrix.channels, STRIP) as channel,
    ):
        yield top, (top + _BAND).min(stop), channel, (matrix.channels - channel).min(STRIP)


def _add_to(sums: Array, index: Value, amounts: Value, lanes: Value) -> None:
    sums.store_some(index, sums.load_some(index, lanes, STRIP) + amounts, lanes)


def _clear(code: Code, sums: Array, count: Operand) -> None:
    with code.loop(0, count, STRIP) as index:
        sums.store_some(index, code.zeros(F64, STRIP), (code.value(count) - index).min(STRIP))


def moment_sums(code: Code, job: Array, dtype: torch.dtype) -> None:
    """Sums of the distances from the first row, and of their squares, in float64. The job ends with x and the sums."""
    matrix, after = read_job(job, Matrix), job.at(len(Matrix._fields))
    x, channels = _Elements(code, after[0], dtype), matrix.channels
    with shared_parts(code, job, matrix.parts) as part:
        sums = code.array(after[1], F64).at(part * channels * 2)
        _clear(code, sums, channels * 2)
        with _bands(code, matrix, part) as (top, bottom, channel, lanes):
            first = x.load(channel, lanes).to(F64)
            total, squares = (code.variable(code.zeros(F64, STRIP)) for _ in range(2))
            with code.loop(top, bottom) as row:
                x.stored.prefetch((row + 2 * _BAND) * channels + channel)
                distance = x.load(row * channels + channel, lanes).to(F64) - first
                total.value += distance
                squares.value += distance * distance
            _add_to(sums, channel, total.value, lanes)
            _add_to(sums, channels + channel, squares.value, lanes)


class _Normaliser:
    def __init__(self, code: Code, fields: NormaliseFields, channels: Value, dtype: torch.dtype, is_silu: bool) -> None:
        self.is_silu = is_silu
        self.code, self.table, self.channels, self.dtype = code, fields.table, channels, dtype
        self.x, self.addend, self.out = (
            _Elements(code, at, dtype) for at in (fields.source, fields.addend, fields.output)
        )
        self.leak = fields.leak.view(F64).to(F32)

    def write(self, top: Value, rows: Value, channel: Value, lanes: Value, ahead: Value) -> None:
        """`top` is an element, and `ahead` the distance to what will be needed next."""
        code = self.code
        mean, gain, bias = _vectors(
            code, self.table, self.channels, channel, lanes, Vector.MEAN, Vector.GAIN, Vector.BIAS
        )
        with code.loop(0, rows) as row:
            element = top + row * self.channels
            self.out.stored.prefetch(element + ahead)
            y = rounded((self.x.load(element, lanes) - mean) * gain + bias, self.dtype)
            y = self.addend.added_to(code, y, element, lanes, ahead)
            self.out.store(
                element, activated("silu", y) if self.is_silu else _leaked(y, ~(y < 0), self.leak, self.dtype), lanes
            )


def normalise(code: Code, job: Array, dtype: torch.dtype, is_silu: bool) -> None:
    matrix = read_job(job, Matrix)
    fields = read_job(job.at(len(Matrix._fields)), NormaliseFields)
    normaliser = _Normaliser(code, fields, matrix.channels, dtype, is_silu)
    with shared_parts(code, job, matrix.parts) as part, _bands(code, matrix, part) as (top, bottom, channel, lanes):
        normaliser.write(top * matrix.channels + channel, bottom - top, channel, lanes, matrix.channels * _BAND)


class _NormalisingEncoder(Encoder):
    is_silu = False

    def write(self, chunk: Value, strips: Strips, out: Array) -> Value:
        """The output comes last, since it may replace the values that a chunk stores as they are."""
        size = super().write(chunk, strips, out)
        fields = read_job(self.own_fields.at(len(EncodeFields._fields)), NormaliseFields)
        normaliser = _Normaliser(self.code, fields, self.geometry.columns, self.dtype, self.is_silu)
        with strips.each() as strip:
            normaliser.write(strip.element, strip.rows, strip.channel, strip.lanes, strips.to_next_chunk)
        return size


def normalise_and_encode(code: Code, job: Array, dtype: torch.dtype, symbols: Symbols, is_silu: bool) -> None:
    encoder = _NormalisingEncoder(code, job, dtype, symbols)
    encoder.is_silu = is_silu
    encoder.run()


class _NormalDecoder(Decoder):
    """Decodes a chunk into a tile of x̂ that stays in the cache. `tile` is positive where x lay above the origin."""

    def __init__(self, code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
        super().__init__(code, job, dtype, symbols)
        self.normal = code.stack(F32, CHUNK + BLOCK)

    def put(self, strips: Strips, element: Value, place: Value, values: Value, lanes: Value) -> None:
        self.normal.store_some(place, rounded(values, self.dtype), lanes)

    def put_exception(self, element: Value, slot: Value, stored: Array) -> None:
        place = (slot & 31) * BLOCK + (slot >> 5)
        values, side = self.transformed(element, stored)
        self.normal.store(place, rounded(values, self.dtype).shuffle([0]))
        self.tile.store(place, (~(side <= 0)).to(I32).shuffle([0]))

    def vectors(self, table: Value, strip: Strip, *wanted: Vector) -> list[Value]:
        return _vectors(self.code, table, self.geometry.columns, strip.channel, strip.lanes, *wanted)


def norm_sums(code: Code, job: Array, dtype: torch.dtype, symbols: Symbols, is_silu: bool) -> None:
    decoder = _NormalDecoder(code, job, dtype, symbols)
    fields, channels, chunks = (
        read_job(decoder.later_fields, SumsFields),
        decoder.geometry.columns,
        decoder.geometry.last_chunk,
    )
    grad, extra, gate, out = (
        _Elements(code, address, dtype) for address in (fields.grad, fields.extra, fields.gate_values, fields.output)
    )
    leak, bits = fields.leak.view(F64).to(F32), code.array(fields.gate_bits, I8)

    def is_open(element: Value, place: Value, lanes: Value, ahead: Value) -> Value:
        def by_values() -> Value:
            gate.stored.prefetch(element + ahead)
            return gate.load(element, lanes) != 0

        def by_bits() -> Value:
            first, last = element >> 3, (element + lanes - 1) >> 3
            return ((bits[first] | bits[(first + 1).min(last)] << 8 | bits[last] << 16) >> (element & 7)).spread(STRIP)

        def by_code() -> Value:
            return decoder.tile.load(place, STRIP) > 0

        return code.choose(gate.given, by_values, lambda: code.choose(fields.gate_bits != 0, by_bits, by_code))

    with shared_parts(code, job, fields.parts) as part:
        sums = code.array(fields.sums, F64).at(part * channels * 2)
        with code.when(fields.fresh != 0):
            _clear(code, sums, channels * 2)
        with code.loop(chunks * part // fields.parts, chunks * (part + 1) // fields.parts) as chunk:
            strips = decoder.read(chunk)
            with strips.each() as strip:
                products, total = (code.variable(code.zeros(F32, STRIP)) for _ in range(2))
                lanes, ahead = strip.lanes, strips.to_next_chunk
                weight, bias = decoder.vectors(fields.table, strip, Vector.WEIGHT, Vector.BIAS)
                with strips.rows(strip) as (element, place):
                    grad.stored.prefetch(element + ahead)
                    g = extra.added_to(code, grad.load(element, lanes), element, lanes, ahead)
                    normal = decoder.normal.load(place, STRIP)
                    if is_silu:
                        g = rounded(activated("silu", normal * weight + bias, g), dtype)
                    else:
                        g = _leaked(g, is_open(element, place, lanes, ahead), leak, dtype)
                    products.value += g * normal
                    total.value += g
                    with code.when(out.given):
                        out.stored.prefetch(element + ahead)
                        out.store(element, g, lanes)
                _add_to(sums, strip.channel, products.value, lanes)
                _add_to(sums, channels + strip.channel, total.value, lanes)


def norm_gradient(code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
    decoder = _NormalDecoder(code, job, dtype, symbols)
    fields = read_job(decoder.later_fields, GradientFields)
    grad, out = _Elements(code, fields.grad, dtype), _Elements(code, fields.output, dtype)
    with shared_parts(code, job, decoder.parts) as part, code.loop(*decoder.chunks_of(part)) as chunk:
        strips = decoder.read(chunk)
        with strips.each() as strip:
            gain, slope, offset = decoder.vectors(fields.table, strip, Vector.GAIN, Vector.SLOPE, Vector.OFFSET)
            with strips.rows(strip) as (element, place):
                for tensor in (grad, out):
                    tensor.stored.prefetch(element + strips.to_next_chunk)
                through_statistics = decoder.normal.load(place, STRIP) * slope + offset
                out.store(element, grad.load(element, strip.lanes) * gain + through_statistics, strip.lanes)
