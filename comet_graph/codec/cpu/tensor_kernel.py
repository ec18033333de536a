"""The state and steps that the encoding and decoding kernels share."""

import torch

from comet_graph.codec.cpu.rounding import GridFields, Lanes
from comet_graph.codec.cpu.tiles import STRIP, Geometry, Strips, fill_dither
from comet_graph.codec.grid import Symbols
from comet_graph.codec.layout import BLOCK, CHUNK
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import arithmetic_type
from comet_graph.native.kernels import read_job
from comet_graph.native.values import F32, I32, Value

PART_CHUNKS = 16  # what a thread takes at a time


class TensorKernel:
    """Its job is a Geometry, then GridFields, then the fields of its own direction."""

    def __init__(self, code: Code, job: Array, dtype: torch.dtype, symbols: Symbols) -> None:
        self.code, self.job, self.dtype, self.symbols = code, job, dtype, symbols
        self.geometry = read_job(job, Geometry)
        self.grid = read_job(job.at(len(Geometry._fields)), GridFields)
        self.own_fields = job.at(len(Geometry._fields) + len(GridFields._fields))
        self.parts = (self.geometry.last_chunk - self.geometry.first_chunk + PART_CHUNKS - 1) // PART_CHUNKS
        self.tile = code.stack(I32, CHUNK + BLOCK)
        self.marks = code.stack(I32, BLOCK)  # per block, the slots whose values are stored as they are
        self._dither = code.stack(F32, CHUNK + BLOCK)
        self._dither.fill(CHUNK + BLOCK, 0.5 if symbols is Symbols.PLAIN else 0.0)

    def chunks_of(self, part: Value) -> tuple[Value, Value]:
        first = self.geometry.first_chunk + part * PART_CHUNKS
        return first, (first + PART_CHUNKS).min(self.geometry.last_chunk)

    def begin(self, chunk: Value) -> Strips:
        with self.code.when(self.grid.dithered != 0):
            fill_dither(self.code, self._dither, self.geometry, chunk, (self.grid.first_key, self.grid.second_key))
        return Strips(self.code, self.geometry, chunk)

    def lanes(self, channel: Value, count: Value) -> Lanes:
        return Lanes(self.code, self.geometry, self.dtype, channel, count)

    def dither(self, place: Value) -> Value:
        return self._dither.load(place, STRIP).to(arithmetic_type(self.dtype))

    def mark(self, slot: Value) -> None:
        self.marks[slot >> 5] |= self.code.value(1) << (slot & 31)
