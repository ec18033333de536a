"""What a lowering rule is, and how a call finds its rules.

A rule has the signature of the call that it lowers, so an argument that it doesn't name leaves the call opaque. So does
a tensor or a symbolic number for a parameter that isn't annotated as one. A rule returns None to decline.
"""

import dataclasses
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, fx

from comet_graph.passes.lower.captured.calls import CASTS, example, fixed, is_float, name_of
from comet_graph.passes.lower.captured.effects import Effects


class Use:
    """A kernel, applied to calls' results or to other kernels. With no name, it is its first input."""

    def __init__(self, kernel: str, /, *inputs: "Operand | None", **attributes: Any) -> None:
        self.kernel, self.inputs, self.attributes = kernel, inputs, attributes
        self.replaces: fx.Node | None = None  # an earlier call whose draws it makes instead


@dataclasses.dataclass
class Helper:
    """An opaque call that a rule adds. It must be pure, unless it makes the draw of the call that it is part of."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    like: Tensor  # has its result's type
    shape: Sequence[int | torch.SymInt]
    draws: bool = False
    # For estimates:
    is_view: bool = False
    saves: Sequence[int] = ()  # positions in `args`
    workspace: Callable[[Sequence[int]], tuple[int, int]] | None = None  # from the first argument's shape


Operand = fx.Node | Use | Helper
Rule = TypeVar("Rule", bound=Callable[..., Use | None])

_RULES: dict[str, list[tuple[Callable[..., Use | None], inspect.Signature]]] = defaultdict(list)
_IDENTITIES = ("to", "float", "type", "type_as", "contiguous")


@dataclasses.dataclass
class Site:
    """The call that a rule is asked about."""

    node: fx.Node
    effects: Effects
    shares: bool = False  # whether a pattern may look behind values that others read too

    @property
    def name(self) -> str:
        return name_of(self.node).removesuffix("_")

    @property
    def result(self) -> Any:
        return example(self.node)

    def producer(self, node: Any, *names: str) -> fx.Node | None:
        """The call behind a value, if it has one of these names and a pattern may swallow it."""
        while self._is_inner(node):
            if source_of(node) is not node:
                node = node.args[0]
            else:
                return node if name_of(node).removesuffix("_") in names else None
        return None

    def _is_inner(self, node: Any) -> bool:
        effects = self.effects
        if not isinstance(node, fx.Node) or (len(node.users) > 1 and not self.shares) or not node.args:
            return False
        is_untouched = not effects.is_written(node) and not effects.meets_writes(node)
        return is_untouched and effects.segment[node] == effects.segment[self.node]


def source_of(value: Any) -> Any:
    """What lies behind any calls that return their argument itself, such as a cast to its own type."""
    while (
        isinstance(value, fx.Node)
        and name_of(value) in _IDENTITIES
        and value.args
        and example(value.args[0]) is example(value)
    ):
        value = value.args[0]
    return value


def before_widening(site: Site, x: fx.Node, dtype: torch.dtype) -> fx.Node:
    """The value of this type that `x` is a wider copy of, or else `x`."""
    cast = dataclasses.replace(site, shares=True).producer(x, *CASTS)
    if cast and is_float(source := example(cast.args[0])) and source.device == example(x).device:
        is_exact = source.dtype == dtype and dtype.itemsize < example(x).itemsize
        if is_exact and cast not in site.effects.returned and source.requires_grad == example(x).requires_grad:
            x = cast.args[0]  # type: ignore[assignment]
    return source_of(x)  # type: ignore[no-any-return]


def lowers(*names: str, first: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in names:
            _RULES[name].insert(0 if first else len(_RULES[name]), (rule, inspect.signature(rule)))
        return rule

    return register


def proposals(site: Site) -> Iterator[Use]:
    args, kwargs = fx.node.map_arg((site.node.args, site.node.kwargs), _number_if_fixed)
    for rule, signature in _RULES.get(site.name, ()):
        try:
            bound = signature.bind(site, *args, **kwargs)
        except TypeError:
            continue
        given = list(bound.arguments.items())[1:]
        suits = all(_suits(value, signature.parameters[key].annotation) for key, value in given)
        if suits and (use := rule(site, *args, **kwargs)):
            yield use


def _number_if_fixed(node: fx.Node) -> Any:
    value = example(node)
    return node if not isinstance(value, torch.SymInt) or fixed(value) is None else fixed(value)


def _suits(value: Any, annotation: Any) -> bool:
    if annotation is Any:
        return True
    if annotation in (fx.Node, fx.Node | None):
        return is_float(example(value)) or (value is None and annotation is not fx.Node)
    nodes: list[fx.Node] = []
    fx.node.map_arg(value, nodes.append)
    return not nodes


def rank(node: fx.Node) -> int:
    return example(node).dim()


def shape(node: fx.Node) -> tuple[Any, ...]:
    return tuple(example(node).shape)


def cast(x: Operand, dtype: torch.dtype) -> Use:
    return Use("cast", x, dtype=str(dtype).removeprefix("torch."))


def each_axis(value: int | Sequence[int], count: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * count if len(values) == 1 else values
