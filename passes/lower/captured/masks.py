"""Turns the calls that spell out a mask into a formula, whose terms are whatever isn't as large as the mask."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from comet_graph.passes.lower.captured.calls import (
    CASTS,
    RESHAPES,
    example,
    invoke,
    is_dense,
    name_of,
    same,
    tensors_of,
)
from comet_graph.passes.lower.captured.effects import Effects
from comet_graph.passes.lower.captured.layout_rules import per_axis
from comet_graph.passes.lower.captured.rules import Helper, Operand, Site, Use, lowers, rank, shape
from comet_graph.runtime.kernels.mask_formula import KEY, MOST_TERMS, OPERATIONS, QUERY, Expression, Formula, Terms

Axes = tuple[int, ...]  # for each axis of a value, the mask's axis, counted from the last

_MOST_CALLS = 200
_LOGICAL = {"logical_and": "and", "logical_or": "or", "logical_xor": "xor", "logical_not": "not"}
_NAMES = {"bitwise_and": "and", "bitwise_or": "or", "invert": "not", "bitwise_not": "not"} | _LOGICAL
_FILLED = {"ones": 1, "zeros": 0, "new_ones": 1, "new_zeros": 0, "ones_like": 1, "zeros_like": 0}
_FILL_POSITION = {"full": 1, "full_like": 1, "new_full": 2, "tensor": 0}


def as_formula(mask: fx.Node, sizes: Sequence[Any], effects: Effects) -> tuple[Formula, list[Operand]] | None:
    """`sizes` are the batch size, and the numbers of queries and of keys."""
    found = mask.meta.setdefault("formulas", {})  # layers share a mask, and what is worked out about it
    if (key := repr(sizes)) not in found:
        reader = _Reader(mask, effects)
        expression = reader.read(mask, tuple(range(-rank(mask), 0)), mask)
        formula = Formula(expression, _conditions(expression), _Host(reader.terms, sizes, effects))
        is_sound = reader.is_sound and not example(mask).requires_grad and len(reader.terms) <= MOST_TERMS
        found[key] = (formula, [_operand(*term) for term in reader.terms]) if is_sound else None
    return found[key]  # type: ignore[no-any-return]


@lowers("masked_fill")
def _filled(site: Site, input: fx.Node, mask: Any, value: float) -> Use | None:
    return _masked(site, input, mask, float(value))


@lowers("add", first=True)
def _added(site: Site, input: fx.Node, other: fx.Node) -> Use | None:
    readers = [*site.node.users, *(later for user in site.node.users for later in user.users)]
    is_mask = "softmax" in map(name_of, readers) and rank(other) > 1 and same(shape(other)[-2:], shape(input)[-2:])
    use = _masked(site, input, other, None) if is_mask else None
    return use if use and use.inputs[1:] != (other,) else None


def _masked(site: Site, scores: fx.Node, mask: fx.Node, fill: float | None) -> Use | None:
    sizes = shape(scores)
    if len(sizes) < 3 or not same(sizes, site.result.shape):
        return None
    found = as_formula(mask, (sizes[0], *sizes[-2:]), site.effects)
    return None if found is None else Use("masked", scores, *found[1], formula=found[0], fill=fill)


def _is_square(node: fx.Node, axes: Axes) -> bool:
    return {axis for axis, size in zip(axes, shape(node), strict=True) if not same(size, 1)} >= {-2, -1}


class _Reader:
    def __init__(self, mask: fx.Node, effects: Effects) -> None:
        self.mask, self.effects = mask, effects
        self.terms: list[tuple[fx.Node, Axes]] = []
        self.calls = 0
        self.is_sound = True

    def read(self, node: fx.Node, axes: Axes, reader: fx.Node) -> Expression:
        self.calls += 1
        is_plain = self.calls < _MOST_CALLS and not self.effects.is_written(node)
        if is_plain and (found := _constant(node)):
            return found
        if is_plain and _is_square(node, axes) and not any(x.requires_grad for x in _tensors_read(node)):
            known, was_sound = len(self.terms), self.is_sound
            if (found := self._call(node, axes)) and sum(map(self._cost, self.terms[known:])) <= example(node).itemsize:
                return found
            self.terms, self.is_sound = self.terms[:known], was_sound
        self.is_sound &= reader is node or not self.effects.is_written(node, after=reader)
        # A kernel's inputs are on one device, and its narrowest float sets the type that it runs in.
        x, mask = example(node), example(self.mask)
        self.is_sound &= is_dense(x) and x.device == mask.device and self.effects.is_reliable(node)
        self.is_sound &= not x.is_floating_point() or x.dtype == mask.dtype or x.itemsize >= 4
        if (node, axes) not in self.terms:
            self.terms.append((node, axes))
        return Expression("term", example(node).dtype, (self.terms.index((node, axes)),))

    def _cost(self, term: tuple[fx.Node, Axes]) -> int:
        """The bytes that holding a term takes, for each element of the mask."""
        holders = (holder for memory in self.effects.memory[term[0]] for holder in self.effects.holders[memory])
        exists_anyway = any(holder.op == "placeholder" for holder in holders)
        return 0 if exists_anyway or not _is_square(*term) else int(example(term[0]).itemsize)

    def _call(self, node: fx.Node, axes: Axes) -> Expression | None:
        name = name_of(node).removesuffix("_") if node in self.effects.private else name_of(node)
        args, dtype = node.args, example(node).dtype
        if not args or "out" in node.kwargs:
            return None

        def read(x: Any) -> Any:
            return self.read(x, axes[len(axes) - rank(x) :], node) if isinstance(x, fx.Node) else x

        is_moved = name in (*CASTS, *RESHAPES, "detach", "expand", "expand_as", "broadcast_to", "getitem")
        if is_moved and is_dense(example(args[0])) and example(args[0]).device == example(node).device:
            if name in (*CASTS, "detach", "expand", "expand_as", "broadcast_to"):
                return _cast(read(args[0]), dtype)
            own = _axes_before(node, axes)
            return None if own is None else self.read(args[0], own, node)  # type: ignore[arg-type]
        if name in ("tril", "triu") and type(diagonal := (*args, node.kwargs.get("diagonal", 0))[1]) is int:
            edge = Expression("add", torch.int64, (QUERY, diagonal)) if diagonal else QUERY
            inside = Expression("le" if name == "tril" else "ge", torch.bool, (KEY, edge))
            return _where(inside, read(args[0]), 0, dtype)
        is_operation = name == "masked_fill" or _NAMES.get(name, name) in OPERATIONS
        if (
            not is_operation
            or node.kwargs
            or not all(type(x) in (bool, int, float) or is_dense(example(x)) for x in args)
        ):
            return None
        given = list(map(read, args))
        if name in ("where", "masked_fill"):
            return _where(*(given if name == "where" and node.op == "call_function" else _in_order(name, given)), dtype)  # type: ignore[call-arg]
        has_constant = any(isinstance(x, Expression) and x.name == "constant" for x in given)
        if name in _LOGICAL or (has_constant and dtype.is_floating_point):  # with no axes, it wouldn't widen the other
            given = [_cast(x, dtype) if isinstance(x, Expression) else x for x in given]
        return Expression(_NAMES.get(name, name), dtype, tuple(given))


def _tensors_read(node: fx.Node) -> list[Tensor]:
    return [x for source in node.all_input_nodes for x in tensors_of(source)]


def _in_order(name: str, given: list[Any]) -> tuple[Any, Any, Any]:
    x, condition, other = given
    return (condition, x, other) if name == "where" else (condition, other, x)


def _axes_before(node: fx.Node, axes: Axes) -> Axes | None:
    """For a view that only adds or drops axes of length 1."""
    source: Any = node.args[0]
    if name_of(node) == "getitem" and per_axis(node.args[1], rank(source), may_vary=True) is None:
        return None
    after = [(axis, size) for axis, size in zip(axes, shape(node), strict=True) if not same(size, 1)]
    before = [size for size in shape(source) if not same(size, 1)]
    if not same(before, [size for _, size in after]) or example(source).dtype != example(node).dtype:
        return None
    if name_of(node) == "getitem" and not same(example(source).numel(), example(node).numel()):
        return None
    places = iter(after)
    return tuple(0 if same(size, 1) else next(places)[0] for size in shape(source))


def _constant(node: fx.Node) -> Expression | None:
    name = name_of(node)
    place = _FILL_POSITION.get(name, len(node.args))
    value = _FILLED.get(name, node.args[place] if place < len(node.args) else node.kwargs.get("fill_value"))
    is_constant = (name in _FILLED or name in _FILL_POSITION) and type(value) in (bool, int, float)
    return Expression("constant", example(node).dtype, (value,)) if is_constant else None


def _number(x: Any) -> Any:
    return x if not isinstance(x, Expression) else x.args[0] if x.name == "constant" else None


def _cast(x: Expression, dtype: torch.dtype) -> Expression:
    if _number(x) in (0, 1) or (_number(x) == -math.inf and dtype.is_floating_point):
        return x._replace(dtype=dtype)
    return x if x.dtype == dtype else Expression("cast", dtype, (x,))


def _where(condition: Expression, a: Any, b: Any, dtype: torch.dtype) -> Expression:
    a, b = (_cast(x, dtype) if isinstance(x, Expression) else Expression("constant", dtype, (x,)) for x in (a, b))
    return Expression("where", dtype, (condition, a, b))


def _conditions(expression: Expression) -> tuple[Expression, ...]:
    """Attention adds 0 or minus infinity for a mask of truth values, so those are the same thing."""
    found = _parts(expression)
    return (expression,) if found is None else tuple(found) or (Expression("constant", torch.bool, (True,)),)


def _parts(x: Expression) -> list[Expression] | None:
    """Conditions that all hold just where a mask lets a key through. None if it adds anything to such a key's score."""
    is_logical = x.dtype == torch.bool
    if x.name == "constant" and _number(x) == is_logical:
        return []
    if x.name == "where":
        condition, a, b = x.args
        shut = False if is_logical else -math.inf
        for own, other, needed in ((a, b, condition), (b, a, Expression("not", torch.bool, (condition,)))):
            if _number(other) == shut and (rest := _parts(own)) is not None:
                return [*(_parts(needed) or ()), *rest]
    are_alike = all(isinstance(each, Expression) and (each.dtype == torch.bool) == is_logical for each in x.args)
    if are_alike and x.name in (("and", "mul") if is_logical else ("add", "cast")):
        parts = list(map(_parts, x.args))
        return None if None in parts else [each for part in parts for each in part or ()]
    return [x] if is_logical else None


def _operand(node: fx.Node, axes: Axes) -> Operand:
    if not (index := _index(node, axes)):
        return node
    sizes = dict(zip(axes, shape(node), strict=True))
    return Helper(
        placed, (node, index), example(node), [sizes.get(axis, 1) for axis in range(min(axes), 0)], is_view=True
    )


def _index(node: fx.Node, axes: Axes) -> tuple[Any, ...]:
    """What lines a term up with the mask, if broadcasting doesn't."""
    if all(
        own == usual or same(size, 1) for own, usual, size in zip(axes, range(-len(axes), 0), shape(node), strict=True)
    ):
        return ()
    index: list[Any] = []
    place = min(axes)
    for axis in axes:
        index += [*[None] * (axis - place), slice(None)] if axis else [0]
        place = axis + 1 if axis else place
    return (*index, *[None] * -place)


def placed(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    return x[index]


class _Host:
    """Makes the terms that follow from sizes alone, on the CPU."""

    def __init__(self, terms: Sequence[tuple[fx.Node, Axes]], sizes: Sequence[Any], effects: Effects) -> None:
        self.symbols: dict[Any, tuple[int, int]] = {}  # each is one of the sizes, less a number
        for place, size in enumerate(sizes):
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                if (excess := size.node.expr - symbol).is_number:
                    self.symbols[symbol] = place, int(excess)
        steps: dict[fx.Node, None] = {}  # in an order in which they can run

        @functools.cache
        def is_known(node: fx.Node) -> bool:
            value = example(node)
            if isinstance(value, torch.SymInt | int):
                found = isinstance(value, int) or value.node.expr.free_symbols <= self.symbols.keys()
            else:  # floats could round in another way than on a GPU
                found = is_dense(value) and not value.is_floating_point() and name_of(node) not in ("", "empty")
                found = found and effects.is_pure(node) and not effects.is_written(node)
                found = found and all(map(is_known, node.all_input_nodes))
            steps.update({node: None} if found else {})
            return found

        self.terms = [
            (node, _index(node, axes)) if not _is_square(node, axes) and is_known(node) else None
            for node, axes in terms
        ]
        self.steps = list(steps)

    def __call__(self, *sizes: int) -> Terms:
        values = {symbol: sizes[place] - excess for symbol, (place, excess) in self.symbols.items()}
        known: dict[fx.Node, Any] = {}
        for node in self.steps:
            value = example(node)
            if isinstance(value, torch.SymInt | int):
                known[node] = value if isinstance(value, int) else int(value.node.expr.xreplace(values))
            elif name_of(node) in CASTS:
                known[node] = known[node.all_input_nodes[0]].to(value.dtype)
            else:
                known[node] = invoke(node, functools.partial(_on_cpu, node.target), known)
        return [term and known[term[0]][term[1]] for term in self.terms]


def _on_cpu(function: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
    return getattr(args[0], function)(*args[1:], **kwargs) if isinstance(function, str) else function(*args, **kwargs)
