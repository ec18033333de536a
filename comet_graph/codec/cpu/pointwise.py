"""The kernel of a pointwise chain. Its job is the chain's walk, its tensors, and its numbers."""

import math
import operator

import torch
from torch import Tensor

from comet_graph.codec.chain import AXES, Chain, Program
from comet_graph.codec.cpu.launch import bits_of
from comet_graph.native.activation_kernels import activated
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, rounded, stored_type, to_stored
from comet_graph.native.kernels import compiled, spans
from comet_graph.native.threads import run
from comet_graph.native.values import F32, F64, I32, Value

_LANES = 32  # a word of a mask


def run_chain(chain: Chain, *tensors: Tensor) -> None:
    job = (*chain.walk, *map(Tensor.data_ptr, tensors), *map(bits_of, chain.numbers))
    run(compiled(pointwise, chain.program), job, math.prod(chain.walk[:AXES]))


def pointwise(code: Code, job: Array, program: Program) -> None:
    types = [*program.loads, *(program.types[x] for x in program.stores)]
    fields = map(job.__getitem__, range(AXES * (len(types) + 1) + len(program.links)))
    blocks, planes, rows, columns = (next(fields) for _ in range(AXES))
    strides = [[next(fields) for _ in range(AXES - 1)] for _ in types]
    arrays = [code.array(next(fields), I32 if dtype is torch.bool else stored_type(dtype)) for dtype in types]
    numbers = [field.view(F64).to(F32) for field in fields]
    with (
        spans(code, job, blocks * planes * rows * columns) as (first, last),
        code.loop(first // columns, (last + columns - 1) // columns) as row,
    ):
        starts = [row // rows // planes * a + row // rows % planes * b + row % rows * c for a, b, c in strides]
        stop = (last - row * columns).min(columns)
        with code.loop((first - row * columns).max(0), stop, _LANES) as column:
            lanes = (stop - column).min(_LANES)
            places = [(array, start + column) for array, start in zip(arrays, starts, strict=True)]
            values = [_load(*place, lanes, dtype) for place, dtype in zip(places, program.loads, strict=False)]
            for link, number in zip(program.links, numbers, strict=True):
                values.append(rounded(_apply(link.operation, number, *(values[x] for x in link.inputs)), link.dtype))
            for (array, element), x in zip(places[len(program.loads) :], program.stores, strict=True):
                array.store_some(element, to_stored(values[x], program.types[x]), lanes)


def _load(array: Array, element: Value, lanes: Value, dtype: torch.dtype) -> Value:
    if dtype is torch.bool:
        return ((array[element >> 5] | array[(element + lanes - 1) >> 5] << 32) >> (element & 31)).spread(_LANES)
    return from_stored(array.load_some(element, lanes, _LANES), dtype)


def _apply(operation: str, number: Value, a: Value, *rest: Value) -> Value:
    match operation:
        case "add" | "sub" | "mul":
            return getattr(operator, operation)(a, *rest)
        case "cast":
            return a
        case "scale":
            return a * number
        case "mask":
            return rest[0].select(a * number, 0)
    return activated(operation.removesuffix("_gradient"), rest[0], a) if rest else activated(operation, a)
