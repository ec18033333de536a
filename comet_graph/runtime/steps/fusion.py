"""Joins pointwise lines that follow each other in a list into one launch, which gives the same bits.

No other launch is passed, so no value lives longer. A result that only the chain reads never reaches memory, and the
others take the place of inputs that end there.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph import codec, native
from comet_graph.codec.chain import MOST_LINKS, MOST_TENSORS, Chain, Link, Program, walk_of
from comet_graph.codec.norms import KERNEL_TYPES
from comet_graph.runtime.steps.launches import SLOT, Launches, Line

_LEAST_ELEMENTS = 2**15  # a smaller chain gains too little to be worth compiling


class Place(NamedTuple):
    """The elements that a line reads or writes, broadcast to its result's shape."""

    memory: str  # as `Launches.memory_of` names it
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def may_overlap(self, other: "Place") -> bool:
        """Without being the same. Two stretches of each row, such as its halves, don't."""
        if self.memory != other.memory or self == other:
            return False
        axes = sorted((stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if size > 1)
        row, gap = axes[0][1], abs(self.offset - other.offset)
        return self[2:] != other[2:] or not row <= gap <= math.gcd(*(stride for stride, _ in axes[1:])) - row


class Work(NamedTuple):
    """What a pointwise line does. Its places are the inputs', then the result's."""

    operation: str
    number: float
    places: list[Place]
    expressions: list[str]
    owners: set[Place]  # those that fill their memory
    device: torch.device


def work_of(launches: Launches, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Work | None:
    if type(result) is not Tensor or result.numel() < _LEAST_ELEMENTS:
        return None
    operation: str
    match name.rstrip("_"), args:
        case (("add" | "sub" | "mul") as operation, [Tensor() as a, Tensor() as b]) if kwargs.keys() <= {"out"}:
            if result.itemsize > max(a.itemsize, b.itemsize):  # it would be rounded before it is widened
                return None
            inputs, number = [a, b], 0.0
        case "mul", [a, int() | float() as number] if not kwargs:
            operation, inputs = "scale", [a]
        case ("copy", [_, a, *_]) | ("_to_copy" | "clone", [a]):
            operation, inputs, number = "cast", [a], 0.0
        case "apply_mask", [bits, a] if not kwargs.get("leak"):
            operation, inputs, number = "mask", [a, bits], kwargs.get("scale", 1.0)
        case "activate" | "activation_gradient", [*inputs, kind] if not result.is_cpu or native.suits_kernel(*inputs):
            operation, number = kind + "_gradient" * (len(inputs) - 1), 0.0
        case _:
            return None
    if launches.varies(number):
        return None
    work = Work(operation, float(number), [], [], set(), result.device)
    for x in (*inputs, result):
        if isinstance(x, codec.PackedBits):
            x, form = x.words, (0, x.shape, x.layout.strides, torch.bool)
        elif type(x) is Tensor and x.dtype in KERNEL_TYPES and x.device == result.device and not x.is_neg():
            form = int(x.storage_offset()), x.shape, x.stride(), x.dtype
        else:
            return None
        offset, shape, strides, dtype = form
        strides = (0,) * (result.dim() - len(shape)) + tuple(s * (n > 1) for n, s in zip(shape, strides, strict=True))
        work.expressions.append(launches.expression(x))
        work.places.append(Place(launches.memory_of(work.expressions[-1]), offset, result.shape, strides, dtype))
        if x.untyped_storage().nbytes() == result.numel() * x.itemsize == x.nbytes and dtype is not torch.bool:
            work.owners.add(work.places[-1])
    return work


def fused(launches: Launches, returned: str) -> list[Line]:
    lines: list[Line] = []
    last_use: dict[str, int] = {}
    for index, text in enumerate([*(line.call for line in launches.lines), returned]):
        last_use |= {launches.memory_of(slot): index for slot in SLOT.findall(text)}
    for stop, run in _runs(launches.lines):
        lines += _as_one(launches, run, {name for name in _memories(run) if last_use.get(name, 0) < stop}) or run
    return lines


def _memories(run: Sequence[Line]) -> set[str]:
    """Those that the list made, and so may reuse or leave out."""
    return {place.memory for line in run if line.work for place in line.work.places if SLOT.fullmatch(place.memory)}


def _runs(lines: Sequence[Line]) -> Iterator[tuple[int, list[Line]]]:
    """Cuts the lines wherever a chain can't go on. Gives each stretch after the index of its end."""
    run: list[Line] = []
    for index, line in enumerate(lines):
        works = [each.work for each in run if each.work]
        made = {each.targets for each in run if each.work}
        is_aside = line.is_free and made.isdisjoint(SLOT.findall(line.call))  # it can come before the chain
        if run and not (works and (is_aside or (line.work and _can_join([*works, line.work])))):
            yield index, run
            run = []
        run.append(line)
    yield len(lines), run


def _can_join(works: Sequence[Work]) -> bool:
    places = list(dict.fromkeys(place for work in works for place in work.places))
    written = {work.places[-1] for work in works}
    if len(works) > MOST_LINKS or len({(work.device, work.places[-1].shape) for work in works}) > 1:
        return False
    if walk_of(places[0].shape, [place.strides for place in places]) is None:
        return False
    return not any(target.may_overlap(place) for target in written for place in places)


def _as_one(launches: Launches, run: Sequence[Line], ending: set[str]) -> list[Line] | None:
    """`ending` has the memories that no later line reads."""
    works: list[Work] = [line.work for line in run if line.work]
    if not works:
        return None
    program, loads, stores = _program(works, ending)
    tensors = [*loads, *stores]
    is_shorter = len(tensors) < sum(len(work.places) for work in works)
    if not (stores and is_shorter and len(tensors) <= MOST_TENSORS and codec.has_kernel(program, works[0].device)):
        return None
    named = {place: text for work in works for place, text in zip(work.places, work.expressions, strict=True)}
    owners, used = {place for work in works for place in work.owners}, [place.memory for place in tensors]
    spare = [place for place in loads if place in owners and place.memory in ending and used.count(place.memory) == 1]
    lines = [line for line in run if not line.work]
    for line in run:
        if line.work and SLOT.fullmatch(line.targets) and (place := line.work.places[-1]) in stores:
            form = launches.forms[line.targets]
            if old := next((x for x in spare if launches.forms[named[x]] == form), None):
                spare.remove(old)
            options = f"dtype={launches.expression(place.dtype)}, device={launches.expression(line.work.device)}"
            fresh = f"{launches.named(torch.empty_strided, 'empty_strided')}({form[0]}, {form[1]}, {options})"
            lines.append(Line(line.targets, named[old] if old else fresh, is_free=True))
    walk = walk_of(tensors[0].shape, [place.strides for place in tensors])
    assert walk is not None
    chain, expressions = Chain(program, walk, tuple(work.number for work in works)), [named[x] for x in tensors]
    launch = functools.partial(codec.run_chain, chain, [launches.forms[x][1] for x in expressions])
    name = launches.named(launch, "_".join(["fused", *(work.operation for work in works)]))
    return [*lines, Line("_", f"{name}({', '.join(expressions)})")]


def _program(works: Sequence[Work], ending: set[str]) -> tuple[Program, list[Place], list[Place]]:
    """With the places that it loads, and those that it stores."""
    loads: list[Place] = []
    written: dict[Place, None] = {}
    for work in works:
        loads += [place for place in dict.fromkeys(work.places[:-1]) if place not in (*loads, *written)]
        written[work.places[-1]] = None
    values, links = {place: number for number, place in enumerate(loads)}, []
    for work in works:
        links.append(Link(work.operation, tuple(values[place] for place in work.places[:-1]), work.places[-1].dtype))
        values[work.places[-1]] = len(loads) + len(links) - 1
    stores = [place for place in written if place.memory not in ending]
    return Program(tuple(x.dtype for x in loads), tuple(links), tuple(values[x] for x in stores)), loads, stores
