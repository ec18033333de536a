"""The one kernel for all pointwise chains. It reads the program as it goes, on a stretch that stays in the cache.

Compiling each program would gain little beside a step's products, and would keep a megabyte apiece.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar, get_args

import torch
from torch import Tensor

from comet_graph.codec.chain import AXES, MOST_LINKS, MOST_TENSORS, Chain
from comet_graph.codec.cpu.launch import bits_of
from comet_graph.native import Activation
from comet_graph.native.activation_kernels import activated
from comet_graph.native.code import Array, Code
from comet_graph.native.floats import from_stored, rounded, stored_type, to_stored
from comet_graph.native.kernels import Field, compiled, read_job, spans
from comet_graph.native.threads import run
from comet_graph.native.values import F32, F64, I32, Value

Choice = TypeVar("Choice")

_LANES, _STRETCH = 16, 256
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
_ACTIVATIONS = [kind + end for kind in get_args(Activation) for end in ("", "_gradient")]
_OPERATIONS = ("add", "sub", "mul", "cast", "scale", "mask", *_ACTIVATIONS)


class ChainJob(NamedTuple):
    """Then come a TensorFields for each tensor, a LinkFields for each link, and the tensors' addresses."""

    blocks: Field
    planes: Field
    rows: Field
    columns: Field
    loads: Field
    tensors: Field
    links: Field


class TensorFields(NamedTuple):
    type: Field
    value: Field
    block_stride: Field
    plane_stride: Field
    row_stride: Field


class LinkFields(NamedTuple):
    type: Field
    operation: Field
    first: Field
    second: Field
    number: Field  # the bits of a float64


def run_chain(chain: Chain, *tensors: Tensor) -> None:
    run(compiled(pointwise), (*_fields(chain), *map(Tensor.data_ptr, tensors)), math.prod(chain.walk[:AXES]))


@functools.lru_cache(maxsize=4096)
def _fields(chain: Chain) -> list[int]:
    program, walk, numbers = chain
    values = [*range(len(program.loads)), *program.stores]
    fields = [*ChainJob(*walk[:AXES], len(program.loads), len(values), len(numbers))]  # type: ignore[call-arg]
    for first, value in zip(range(AXES, len(walk), AXES - 1), values, strict=True):
        fields += TensorFields(_TYPES.index(program.types[value]), value, *walk[first : first + AXES - 1])
    for (operation, inputs, dtype), number in zip(program.links, numbers, strict=True):
        fields += LinkFields(_TYPES.index(dtype), _OPERATIONS.index(operation), inputs[0], inputs[-1], bits_of(number))
    return fields


def pointwise(code: Code, fields: Array) -> None:
    job, tensors = read_job(fields, ChainJob), fields.at(len(ChainJob._fields))
    links = tensors.at(job.tensors * len(TensorFields._fields))
    addresses = links.at(job.links * len(LinkFields._fields))
    values = code.stack(F32, (MOST_TENSORS + MOST_LINKS) * _STRETCH)
    with (
        spans(code, fields, job.blocks * job.planes * job.rows * job.columns) as (first, last),
        code.loop(first // job.columns, (last + job.columns - 1) // job.columns) as row,
    ):
        place = row // job.rows // job.planes, row // job.rows % job.planes, row % job.rows
        stop = (last - row * job.columns).min(job.columns)
        with code.loop((first - row * job.columns).max(0), stop, _STRETCH) as column:
            count = (stop - column).min(_STRETCH)

            def move(start: Value | int, end: Value, is_store: bool) -> None:
                with code.loop(start, end) as number:
                    x = read_job(tensors.at(number * len(TensorFields._fields)), TensorFields)
                    element = place[0] * x.block_stride + place[1] * x.plane_stride + place[2] * x.row_stride + column
                    for dtype in _cases(code, x.type, _TYPES[:-1] if is_store else _TYPES):
                        _move(code, addresses[number], element, values.at(x.value * _STRETCH), count, dtype, is_store)

            move(0, job.loads, is_store=False)
            with code.loop(0, job.links) as number:
                link = read_job(links.at(number * len(LinkFields._fields)), LinkFields)
                _follow(code, link, values, values.at((job.loads + number) * _STRETCH), count)
            move(job.loads, job.tensors, is_store=True)


def _cases(code: Code, chosen: Value, choices: Sequence[Choice]) -> Iterator[Choice]:
    """The body of a `for` over these is written once for each, and runs for the one with that index."""
    for index, choice in enumerate(choices):
        with code.when(chosen == index):
            yield choice


def _move(
    code: Code, address: Value, first: Value, own: Array, count: Value, dtype: torch.dtype, is_store: bool
) -> None:
    array = code.array(address, I32 if dtype is torch.bool else stored_type(dtype))
    with code.loop(0, count, _LANES) as at:
        element, lanes = first + at, (count - at).min(_LANES)
        if is_store:
            array.store_some(element, to_stored(own.load(at, _LANES), dtype), lanes)
        elif dtype is torch.bool:
            bits = (array[element >> 5] | array[(element + lanes - 1) >> 5] << 32) >> (element & 31)
            own.store(at, bits.spread(_LANES).to(I32).to(F32))
        else:
            array.prefetch(element + _STRETCH)
            own.store(at, from_stored(array.load_some(element, lanes, _LANES), dtype))


def _follow(code: Code, link: LinkFields, values: Array, result: Array, count: Value) -> None:
    for operation in _cases(code, link.operation, _OPERATIONS):
        with code.loop(0, count, _LANES) as at:
            a, b = (values.load(x * _STRETCH + at, _LANES) for x in (link.first, link.second))
            result.store(at, _apply(operation, a, b, link.number.view(F64).to(F32)))
    for dtype in _cases(code, link.type - 1, _TYPES[1:-1]):
        with code.loop(0, count, _LANES) as at:
            result.store(at, rounded(result.load(at, _LANES), dtype))


def _apply(operation: str, a: Value, b: Value, number: Value) -> Value:
    match operation:
        case "add" | "sub" | "mul":
            return getattr(operator, operation)(a, b)
        case "cast":
            return a
        case "scale":
            return a * number
        case "mask":
            return (b != 0).select(a * number, 0)
    kind = operation.removesuffix("_gradient")
    return activated(kind, a) if kind == operation else activated(kind, b, a)
