"""A mask as a formula in terms such as positions, padding or segments, so that any piece of it can be made alone.

The formula can also be run on intervals, which tells what a mask shuts out without making it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from comet_graph.runtime.tiles import Span, cut

Terms = Sequence[Any]  # tensors that broadcast to [..., queries, keys]; None for one that isn't known
Interval = tuple[Tensor, Tensor]

MOST_TERMS = 12
OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "floordiv": operator.floordiv, "mod": operator.mod, "neg": operator.neg, "abs": operator.abs,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert,
    "maximum": torch.maximum, "minimum": torch.minimum, "where": torch.where, "cast": lambda x: x,
}  # fmt: skip
# By argument, whether the result rises with it, or falls.
_SLOPES = {
    "add": (1, 1), "sub": (1, -1), "neg": (-1,), "lt": (-1, 1), "le": (-1, 1), "gt": (1, -1), "ge": (1, -1),
    "maximum": (1, 1), "minimum": (1, 1), "cast": (1,),
}  # fmt: skip
_LOGICAL_SLOPES = {"and": (1, 1), "or": (1, 1), "not": (-1,)}
_MOST_CACHED = 64


class Expression(NamedTuple):
    """One of OPERATIONS on expressions and numbers; "term" with its index; "constant" with its value; or a position."""

    name: str
    dtype: torch.dtype
    args: tuple[Any, ...] = ()


QUERY, KEY = Expression("query", torch.int64), Expression("key", torch.int64)


def value_of(expression: Any, terms: Terms, queries: Span, keys: Span, device: torch.device) -> Any:
    """`terms` are cut to these queries and keys already."""
    if not isinstance(expression, Expression):
        return expression
    name, dtype, args = expression
    if name == "term":
        return terms[args[0]]
    if name == "constant":
        return torch.full((), args[0], dtype=dtype, device=device)
    if name in ("query", "key"):
        return torch.arange(*queries, device=device)[:, None] if name == "query" else torch.arange(*keys, device=device)
    return OPERATIONS[name](*[value_of(x, terms, queries, keys, device) for x in args]).to(dtype)


def leaves_of(expression: Any) -> list[Expression]:
    if not isinstance(expression, Expression) or expression.name == "constant":
        return []
    return [leaf for x in expression.args for leaf in leaves_of(x)] if expression.name in OPERATIONS else [expression]


def piece_of(x: Tensor | None, axis: int, span: Span) -> Any:
    """Of a term, along the queries (-2) or the keys (-1), unless it is broadcast there."""
    return x if x is None or x.dim() < -axis or x.shape[axis] == 1 else cut(x, axis, span)


def _interval(expression: Any, known: Callable[[Expression], Interval | None]) -> Interval | None:
    """The least and the most that an expression can be."""
    if not isinstance(expression, Expression):
        return (torch.tensor(expression, dtype=torch.float64 if isinstance(expression, float) else None),) * 2
    name, dtype, args = expression
    if name == "constant":
        return (torch.tensor(args[0], dtype=dtype),) * 2
    if name in ("term", "query", "key"):
        found = None if dtype.is_floating_point else known(expression)  # a NaN is in no interval
    else:
        given = [_interval(x, known) for x in args]
        found = None if None in given else _combined(name, dtype, given)  # type: ignore[arg-type]
    if found is None:
        return (torch.tensor(False), torch.tensor(True)) if dtype == torch.bool else None
    return found[0].to(dtype), found[1].to(dtype)


def _combined(name: str, dtype: torch.dtype, given: Sequence[Interval]) -> Interval | None:
    (low, high), others = given[0], given[1:]
    if name == "cast" and dtype == torch.bool:
        name, others = "ne", [(torch.tensor(0),) * 2]
    if slopes := _SLOPES.get(name) or (_LOGICAL_SLOPES.get(name) if dtype == torch.bool else None):
        ends = [pair[::slope] for pair, slope in zip(given, slopes, strict=True)]
        may_wrap = name in ("add", "sub", "neg", "cast") and dtype in (torch.uint8, torch.int8, torch.int16)
        return None if may_wrap else tuple(OPERATIONS[name](*side) for side in zip(*ends, strict=True))
    if name in ("eq", "ne"):
        ((least, most),) = others
        always, maybe = (low >= most) & (high <= least), (low <= most) & (high >= least)
        return (always, maybe) if name == "eq" else (~maybe, ~always)
    if name == "abs":
        return torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
    if name == "floordiv" and not others[0][0].dim() and 0 < others[0][0] == others[0][1]:
        return low // others[0][0], high // others[0][0]
    if name == "where":
        taken = [torch.where(side, a, b) for side in (low, high) for a, b in zip(*others, strict=True)]
        return torch.minimum(taken[0], taken[2]), torch.maximum(taken[1], taken[3])
    return None


class Outline(NamedTuple):
    """What is left to do for some queries."""

    conditions: tuple[Expression, ...]  # that a key must meet; or else one mask that is added to the scores
    is_causal: bool = False  # then there are no conditions


@dataclass(eq=False)
class Formula:
    expression: Expression = field(repr=False)
    conditions: tuple[Expression, ...] = field(repr=False)  # the same to attention, and simpler
    # From the batch size and the lengths: the terms that follow from those alone, on the CPU.
    on_host: Callable[[int, int, int], Terms] = field(repr=False)

    def __post_init__(self) -> None:
        # A GPU's terms can't be read without waiting for it, so what the host knows is worked out once for each size.
        self.known = functools.lru_cache(4)(_quietly(self.on_host))
        self.outline_at = functools.lru_cache(_MOST_CACHED)(_quietly(self._outline_at))
        self.keys_at = functools.lru_cache(_MOST_CACHED**2)(_quietly(self._keys_at))

    def _outline_at(self, sizes: tuple[int, int, int]) -> Outline:
        return self.outline(self.known(*sizes), (0, sizes[1]), sizes[2])

    def _keys_at(self, sizes: tuple[int, int, int], queries: Span) -> Span:
        return self.keys([piece_of(x, -2, queries) for x in self.known(*sizes)], queries, sizes[2])

    def outline(self, terms: Terms, queries: Span, length: int) -> Outline:
        """Each query is taken as it is, with an interval for the keys up to its place, and one for those beyond."""
        if self.conditions[0].dtype != torch.bool or queries[1] > length:
            return Outline(self.conditions)

        def side(is_past: bool) -> list[Interval]:
            def known(leaf: Expression) -> Interval | None:
                x = value_of(leaf, terms, queries, (0, length), torch.device("cpu"))
                if x is None or x.shape[-1:] in ((), (1,)):
                    return x if x is None else (x, x)
                if x.dim() > 1 and x.shape[-2] > 1:
                    return None
                x = torch.atleast_2d(x if is_past else x.flip(-1))
                ends = [running(x, -1)[0] for running in (torch.cummin, torch.cummax)]
                ends = ends if is_past else [end.flip(-1).roll(-1, -1) for end in ends]
                return tuple(cut(end, -1, queries).mT for end in ends)  # type: ignore[return-value]

            return [_interval(each, functools.cache(known)) for each in self.conditions]  # type: ignore[misc]

        past, future = side(True), side(False)
        has_none = torch.arange(*queries)[:, None] == length - 1  # the last query has no keys beyond it
        passes = [bool(low.all()) for low, _ in past]
        if all(passes) and any((~high | has_none).all() for _, high in future):
            return Outline((), is_causal=True)
        idle = [first and bool((low | has_none).all()) for first, (low, _) in zip(passes, future, strict=True)]
        return Outline(tuple(each for each, is_idle in zip(self.conditions, idle, strict=True) if not is_idle))

    def keys(self, terms: Terms, queries: Span, length: int) -> Span:
        """The stretch of keys outside which these queries see nothing. It is never empty."""
        if self.conditions[0].dtype != torch.bool:
            return 0, length

        def known(leaf: Expression) -> Interval | None:
            x = value_of(leaf, terms, queries, (0, length), torch.device("cpu"))
            return x if x is None else (x, x) if x.dim() < 2 else (x.amin(-2, keepdim=True), x.amax(-2, keepdim=True))

        seen = functools.reduce(operator.and_, [_interval(each, known)[1] for each in self.conditions])  # type: ignore[index]
        places = torch.atleast_2d(seen).flatten(0, -2).any(0).expand(length).nonzero()
        return (int(places[0]), int(places[-1]) + 1) if len(places) else (0, 1)


def _quietly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Real tensors on the CPU, whatever the step runs on."""

    def run(*args: Any) -> Any:
        with _disable_current_modes(), torch.device("cpu"):
            return function(*args)

    return run
