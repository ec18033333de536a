"""Calls back with the gradients of a graph's results, before any of its own nodes has run."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.tiles import address

# Gradients go by a result's position, and by whether they belong to the tensor which that result is a view of.
Callback = Callable[[Mapping[tuple[int, bool], Tensor]], None]


def on_arrival(
    results: tuple[Any, ...], arguments: Sequence[Any], first_node: int, callback: Callback
) -> tuple[Any, ...]:
    """The results to hand out instead. The callback may come several times, and the first has all that can be known.

    One node gathers the gradients of the results that nothing else in the graph depends on. The others stay as they
    are, since the caller may ask for their whole gradient, or rely on their sharing memory.
    """
    made = {i: y for i, y in enumerate(results) if _is_strided(y) and _is_new(y.grad_fn, first_node)}
    inner = _inner_edges([y.grad_fn for y in made.values()], first_node) if len(made) > 1 else set()
    holders = Counter(address(x) for x in (*arguments, *results) if _is_strided(x))
    ends = [i for i, y in made.items() if holders[address(y)] == 1 and (y.grad_fn, y.output_nr) not in inner]
    found = list(results)
    if len(ends) > 1:
        for position, y in zip(ends, _Gathered.apply(callback, ends, *map(made.pop, ends)), strict=True):
            found[position] = y
    by_node: dict[Any, dict[int, tuple[int, bool]]] = {}
    for position, y in made.items():  # changing a view in place takes its own node out of the graph
        source = y._base if y._base is not None and _is_new(y._base.grad_fn, first_node) else y
        by_node.setdefault(source.grad_fn, {})[source.output_nr] = position, source is not y
    for node, keys in by_node.items():
        node.register_prehook(functools.partial(_arrived, callback, keys))
    return tuple(found)


def _arrived(callback: Callback, keys: Mapping[int, tuple[int, bool]], grads: Sequence[Tensor | None]) -> None:
    callback({key: grad for index, key in keys.items() if (grad := grads[index]) is not None})


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, callback: Callback, positions: Sequence[int], *results: Tensor) -> tuple[Tensor, ...]:
        ctx.callback, ctx.keys = callback, {index: (position, False) for index, position in enumerate(positions)}
        ctx.set_materialize_grads(False)
        return tuple(y.detach() for y in results)  # views couldn't be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _arrived(ctx.callback, ctx.keys, grads)
        return None, None, *grads


def _is_strided(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and torch._C._has_storage(x)


def _is_new(node: Any, first_node: int) -> bool:
    return node is not None and not hasattr(node, "variable") and node._sequence_nr() >= first_node


def _inner_edges(ends: Sequence[Any], first_node: int) -> set[tuple[Any, int]]:
    edges, seen, pending = set(), set(ends), list(ends)
    while pending:
        for edge in pending.pop().next_functions:
            edges.add(edge)
            if edge[0] not in seen and _is_new(edge[0], first_node):
                seen.add(edge[0])
                pending.append(edge[0])
    return edges
