"""Rules for calls that move elements about. Dimension 0 must stay as it is."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import RESHAPES, example, fixed, is_dense, is_float, name_of, same
from comet_graph.passes.lower.captured.rules import Operand, Site, Use, cast, lowers, rank, shape


def reshaped(x: Operand, before: Sequence[Any], after: Sequence[Any]) -> Use | None:
    if same(tuple(before), tuple(after)):
        return Use("", x)
    if not after or not before or not same(before[0], after[0]):
        return None
    sizes: list[int | str] = ["0"]
    for size in after[1:]:
        known = (str(axis) for axis, old in enumerate(before) if same(old, size))
        sizes.append(fixed(size) or next(known, -1))
    return Use("reshape", x, shape=sizes) if sizes.count(-1) <= 1 else None


@lowers(*RESHAPES)
def _reshape(site: Site, input: Node, *args: Any, **kwargs: Any) -> Use | None:
    is_same_type = site.result.dtype == example(input).dtype  # `view` also reinterprets bits
    return reshaped(input, shape(input), site.result.shape) if is_same_type else None


@lowers("expand", "expand_as")
def _expand(site: Site, input: Node, *args: Any) -> Use | None:
    return Use("", input) if same(shape(input), site.result.shape) else None


def _transposed(x: Operand, perm: Sequence[int]) -> Use | None:
    perm = [axis % len(perm) for axis in perm]
    return None if not perm or perm[0] else Use("transpose", x, perm=perm)


@lowers("permute")
def _permute(site: Site, input: Node, *order: int, dims: Sequence[int] = ()) -> Use | None:
    return _transposed(input, dims or (order[0] if order and isinstance(order[0], Sequence) else order))


@lowers("transpose", "swapaxes", "swapdims")
def _transpose(site: Site, input: Node, dim0: int, dim1: int) -> Use | None:
    perm = list(range(rank(input)))
    if perm:
        perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return _transposed(input, perm)


@lowers("getattr")
def _attribute(site: Site, input: Node, name: str) -> Use | None:
    return _transpose(site, input, -1, -2) if name == "mT" else None


@lowers("movedim", "moveaxis")
def _movedim(site: Site, input: Node, source: int, destination: int) -> Use | None:
    if isinstance(source, Sequence) or not rank(input):
        return None
    perm = list(range(rank(input)))
    perm.insert(destination % rank(input), perm.pop(source))
    return _transposed(input, perm)


@lowers("pixel_shuffle")
def _pixel_shuffle(site: Site, input: Node, upscale_factor: int) -> Use | None:
    return Use("pixel_shuffle", input, factor=upscale_factor) if rank(input) == 4 else None


@lowers("cat", "concat", "concatenate")
def _cat(site: Site, tensors: Any, dim: int = 0) -> Use | None:
    if not isinstance(tensors, Sequence) or not all(is_float(example(x)) for x in tensors):
        return None
    # An empty tensor still gets a gradient, if it asks for one.
    filled = [x for x in tensors if is_dense(example(x)) or example(x).requires_grad or example(x).dim() != 1]
    dtype, axis = site.result.dtype, dim % site.result.dim()
    parts = [x if example(x).dtype == dtype else cast(x, dtype) for x in filled]
    if len(parts) == 1:
        return Use("", *parts)
    return Use("concat", *parts, axis=axis) if axis else None


@lowers("pad")
def _pad(site: Site, input: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Use | None:
    amounts = [*pad, *[0] * (2 * rank(input) - len(pad))]
    begins, ends = amounts[-2::-2], amounts[::-2]
    if not rank(input) or begins[0] or ends[0] or (mode != "constant" and len(pad) != 2 * rank(input) - 4):
        return None
    if not any(pad):
        return Use("", input)
    return Use("pad", input, padding=begins + ends, mode=mode, value=float(value or 0))


@lowers("narrow")
def _narrow(site: Site, input: Node, dim: int, start: int, length: int) -> Use | None:
    axis = dim % rank(input)
    return Use("slice", input, axis=axis, start=start, stop=start + length or None) if axis else None


@lowers("select")
def _select(site: Site, input: Node, dim: int, index: int) -> Use | None:
    return _index(site, input, (*[slice(None)] * (dim % rank(input)), index))


@lowers("getitem")
def _index(site: Site, input: Node, index: Any) -> Use | None:
    entries = per_axis(index, rank(input))
    if entries is None:
        return None
    x: Operand = input
    sizes = list(shape(input))
    kept = iter(
        n for n, entry in zip(site.result.shape, [e for e in entries if type(e) is not int], strict=True) if entry
    )
    for axis, entry in enumerate(entry for entry in entries if entry is not None):
        span = slice(entry, entry + 1 or None) if isinstance(entry, int) else entry
        size = 1 if isinstance(entry, int) else next(kept)
        if same(size, sizes[axis]):
            continue
        if not axis:
            return None
        x, sizes[axis] = Use("slice", x, axis=axis, start=span.start or 0, stop=span.stop), size
    return reshaped(x, sizes, site.result.shape)


def per_axis(index: Any, count: int, may_vary: bool = False) -> list[Any] | None:
    """A basic index with an entry for every axis: a number, a slice of step 1, or None for a new axis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        bounds = (entry.start, entry.stop) if isinstance(entry, slice) and entry.step in (None, 1) else (entry,)
        if may_vary and isinstance(entry, slice) and entry.step in (None, 1):
            bounds = tuple(bound for bound in bounds if not isinstance(example(bound), torch.SymInt))
        if entry is not ... and not all(bound is None or type(bound) is int for bound in bounds):
            return None
    if entries.count(...) > 1:
        return None
    place = entries.index(...) if ... in entries else len(entries)
    used = sum(entry is not None and entry is not ... for entry in entries)
    return [*entries[:place], *[slice(None)] * (count - used), *entries[place + 1 :]]


@lowers("getitem")
def _piece(site: Site, pieces: Any, index: int) -> Use | None:
    """One result of split, chunk or unbind."""
    effects = site.effects
    if not isinstance(pieces, Node) or name_of(pieces) not in ("split", "chunk", "unbind") or not pieces.args:
        return None
    x, place = pieces.args[0], 1 if name_of(pieces) == "unbind" else 2
    dim = pieces.args[place] if len(pieces.args) > place else pieces.kwargs.get("dim", 0)
    if effects.segment[pieces] != effects.segment[site.node] or not isinstance(x, Node) or not is_float(example(x)):
        return None
    if type(dim) is not int or type(index) is not int or not (axis := dim % rank(x)):
        return None
    index %= len(example(pieces))
    if name_of(pieces) == "unbind":
        return _select(site, x, axis, index)
    lengths = [fixed(piece.shape[axis]) or 0 for piece in example(pieces)]
    return _narrow(site, x, axis, sum(lengths[:index]), lengths[index]) if all(lengths) else None
