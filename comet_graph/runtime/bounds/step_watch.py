"""Tells where one training step ends and the next begins, from the weights alone."""

import enum
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from comet_graph.runtime.bounds.sampling import sample

_MOST_WATCHED = 16
_LONGEST_SEARCH = 16  # autograd nodes


class Ending(enum.Enum):
    APPLIED = enum.auto()  # the weights have changed
    CLEARED = enum.auto()  # they haven't, but their gradients are gone
    UNKNOWN = enum.auto()  # nothing gathers in `grad`, so each backward pass stands alone


class _Mark(NamedTuple):
    weight: weakref.ref[Tensor]
    values: Tensor
    had_grad: bool


class StepWatch:
    """Compares values, because fused optimizers and updates through `data` leave a tensor's version alone."""

    def __init__(self) -> None:
        self.seen: dict[int, weakref.ref[Tensor]] = {}
        self.marks: list[_Mark] = []

    def see(self, weights: Iterable[Tensor]) -> None:
        for tensor in weights:
            self.seen.update({id(x): weakref.ref(x) for x in _leaves(tensor) if isinstance(x, nn.Parameter)})

    def mark(self) -> None:
        """Call when a backward pass has ended."""
        weights = [x for reference in self.seen.values() if (x := reference()) is not None and _is_readable(x)]
        chosen = weights[:: len(weights) // _MOST_WATCHED + 1]
        self.marks = [_Mark(weakref.ref(x), sample(x), _has_grad(x)) for x in chosen]

    def ending(self) -> Ending | None:
        """How the step of the marked pass has ended, or None while its gradients are still gathering."""
        marks = [(x, mark) for mark in self.marks if (x := mark.weight()) is not None and _is_readable(x)]
        if not all(torch.equal(sample(x).to(mark.values.device), mark.values) for x, mark in marks):
            return Ending.APPLIED
        if not any(mark.had_grad for _, mark in marks):
            return Ending.UNKNOWN
        return Ending.CLEARED if any(mark.had_grad and not _has_grad(x) for x, mark in marks) else None


def _leaves(tensor: Tensor) -> list[Tensor]:
    """What a weight is computed from, as under a spectral norm, or else the weight itself."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    nodes: list[Any] = [tensor.grad_fn]
    for node in itertools.islice(nodes, _LONGEST_SEARCH):
        nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _has_grad(weight: Tensor) -> bool:
    return weight.grad is not None and _is_readable(weight.grad) and bool(sample(weight.grad).any())


def _is_readable(tensor: Tensor) -> bool:
    """Sharded training frees a weight's memory between its uses."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta
    return plain and tensor.is_floating_point() and tensor.untyped_storage().size() > 0
