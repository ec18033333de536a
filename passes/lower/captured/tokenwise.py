"""Finds the calls that follow a projection onto many classes and treat each token alone.

Each gets a `Step`: the same call on a tile, in which every value is [tokens, classes] or [tokens, a few].
"""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from comet_graph.passes.lower.captured import head_tiles
from comet_graph.passes.lower.captured.calls import (
    CASTS,
    ELEMENTWISE,
    RESHAPES,
    example,
    fixed,
    is_contiguous,
    is_dense,
    is_float,
    name_of,
    same,
)
from comet_graph.passes.lower.captured.effects import Effects
from comet_graph.passes.lower.captured.layer_rules import linear
from comet_graph.passes.lower.captured.layout_rules import per_axis
from comet_graph.passes.lower.captured.rules import rank, shape

Move = tuple[Literal["index", "reshape", "permute"], tuple[Any, ...]]  # on the axes of the tokens

_PAIRS = ("max", "min", "topk")  # of values and indices
_LONGEST = 64  # calls in a row; a longer chain is a network's residual stream


@dataclasses.dataclass
class Rows:
    """An argument that is cut into tokens. It is broadcast to `like`, whose classes lie along `axis`."""

    node: fx.Node
    like: Sequence[Any]
    axis: int | None

    @property
    def own(self) -> tuple[Any, ...]:
        return (1,) * (len(self.like) - rank(self.node)) + shape(self.node)

    @property
    def width(self) -> Any:
        return 1 if self.axis is None else self.own[self.axis]

    @property
    def is_shared(self) -> bool:
        return not self.is_complete and all(same(size, 1) for size in tokens_of(self.own, self.axis))

    @property
    def is_complete(self) -> bool:
        return same(tokens_of(self.own, self.axis), tokens_of(self.like, self.axis))


@dataclasses.dataclass
class Step:
    function: Callable[..., Any] | str | None  # a string is a method, and None is a projection
    args: tuple[Any, ...]  # with `Rows` for what is cut, and nodes for what isn't
    axis: int | None  # of the result's classes, if it has an axis for them
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    move: Move | None = None  # what becomes of the first argument's tokens
    reduces: bool = False  # it leaves a few numbers for each token
    total: tuple[Any, ...] | None = None  # if it also sums over tokens: a function of that sum, and more arguments
    is_wide: bool = True
    depth: int = 0

    @property
    def rows(self) -> list[Rows]:
        return [x for x in (*self.args, *self.kwargs.values()) if isinstance(x, Rows)]


def tokens_of(sizes: Sequence[Any], axis: int | None) -> tuple[Any, ...]:
    return tuple(size for own, size in enumerate(sizes) if own != axis)


def find_steps(graph: fx.Graph, effects: Effects) -> dict[fx.Node, Step]:
    """In the graph's order."""
    steps: dict[fx.Node, Step] = {}
    for node in graph.nodes:
        name = name_of(node).removesuffix("_") if node in effects.private else name_of(node)
        follows = any(x in steps for x in node.all_input_nodes)
        if name in _RULES and (follows or _RULES[name] is _projection) and _can_move(node, effects):
            call = _Call(node, name, steps, effects)
            if (step := call.step()) and call.accepts(step):
                steps[node] = step
    return steps


def _can_move(node: fx.Node, effects: Effects) -> bool:
    read = node.all_input_nodes
    is_usual = all(is_dense(x) or not isinstance(x, Tensor) for x in example((node, *read)))
    is_settled = all(effects.is_reliable(x) and not effects.shares_statistics(x) for x in (node, *read))
    writes = node in effects.writers_of(node) or (node in effects.private and not name_of(node).endswith("_"))
    return is_usual and is_settled and not writes and "out" not in node.kwargs


@dataclasses.dataclass
class _Call:
    node: fx.Node
    name: str
    steps: dict[fx.Node, Step]
    effects: Effects

    @property
    def result(self) -> Any:
        return example(self.node)

    def step(self) -> Step | None:
        rule = _RULES[self.name]
        try:
            inspect.signature(rule).bind(self, *self.node.args, **self.node.kwargs)
        except TypeError:
            return None
        return rule(self, *self.node.args, **self.node.kwargs)

    def known(self, x: Any) -> Step | None:
        return self.steps.get(x) if isinstance(x, fx.Node) and not self.effects.is_written(x) else None

    def source(self, x: Any) -> Rows | None:
        """An argument that is made a tile at a time."""
        step = self.known(x)
        return Rows(x, shape(x), step.axis) if step and step.total is None and is_dense(example(x)) else None

    def classes(self, x: Any, dim: Any) -> Rows | None:
        """The same, if it has all the classes and they lie along `dim`."""
        dim = dim[0] if isinstance(dim, Sequence) and len(dim) == 1 else dim
        source = self.source(x)
        fits = source and self.steps[x].is_wide and type(dim) is int and dim % rank(x) == source.axis
        return source if fits else None

    def accepts(self, step: Step) -> bool:
        """Completes the step, too."""
        inner = [] if step.function is None else [x for x in step.rows if self.known(x.node)]
        earlier = [self.steps[x.node] for x in inner]
        step.depth = 1 + max((each.depth for each in earlier), default=0)
        step.is_wide = step.function is None or (not step.reduces and any(each.is_wide for each in earlier))
        for x, made in zip(inner, earlier, strict=True):
            if made.total or made.axis != x.axis or rank(x.node) != len(x.like) or not x.is_complete:
                return False
        results = [self.result] if is_dense(self.result) else list(self.result)
        if any(example(x.node).device != results[0].device for x in step.rows):
            return False
        if any(not (x.is_complete or x.is_shared or same(x.width, 1)) for x in step.rows):
            return False  # cutting it into tokens would take as much memory as the logits
        if step.reduces:
            return is_contiguous(self.result)
        return step.depth < _LONGEST and not self.effects.is_written(self.node) and results[0].dim() > 0


_RULES: dict[str, Callable[..., Step | None]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Step | None]], Callable[..., Step | None]]:
    def register(rule: Callable[..., Step | None]) -> Callable[..., Step | None]:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("linear", "matmul", "mm", "addmm")
def _projection(call: _Call, *args: Any, bias: Any = None) -> Step | None:
    args = (*args[1:], args[0]) if call.name == "addmm" else (*args, bias)[:3]
    if len(args) != 3 or not all(x is None or is_float(example(x)) for x in args) or rank(args[0]) < 2:
        return None
    (x, weight, bias), transposed = args, int(call.name != "linear")
    if linear(x, weight, bias, transposed) is None:
        return None
    if not (fixed(call.result.shape[-1]) or 0) > (fixed(shape(x)[-1]) or math.inf):
        return None  # the logits are no larger than what they are made from
    return Step(None, (Rows(x, shape(x), rank(x) - 1), weight, bias, transposed), rank(x) - 1)


@_rule(*ELEMENTWISE)
def _elementwise(call: _Call, *args: Any, **kwargs: Any) -> Step | None:
    sources = list(filter(None, map(call.source, (*args, *kwargs.values()))))
    if not sources or not is_dense(call.result):
        return None
    node, axis = call.node, sources[0].axis

    def cut(x: Any) -> Any:
        is_tensor = isinstance(x, fx.Node) and isinstance(example(x), Tensor)
        return Rows(x, call.result.shape, axis) if is_tensor and rank(x) else x

    function = call.name if node in call.effects.private else node.target
    if node in call.effects.private and not hasattr(Tensor, call.name):
        return None
    return Step(function, tuple(map(cut, args)), axis, {key: cut(x) for key, x in kwargs.items()})


@_rule(*CASTS, "detach")
def _cast(call: _Call, input: Any, *args: Any, **kwargs: Any) -> Step | None:
    x = call.source(input)
    return Step("to", (x, call.result.dtype), x.axis) if x else None


def _moved(x: Rows, axis: int | None, move: Move | None) -> Step:
    return Step("to", (x, example(x.node).dtype), axis, move=move)


@_rule(*RESHAPES)
def _reshape(call: _Call, input: Any, *args: Any, **kwargs: Any) -> Step | None:
    x, after = call.source(input), tuple(call.result.shape)
    if not x or x.axis not in (None, rank(input) - 1) or call.result.dtype != example(input).dtype:
        return None
    axis = len(after) - 1 if len(after) > 1 and same(after[-1], x.width) else None
    if axis is None and not same(x.width, 1):
        return None
    tokens = tokens_of(after, axis)
    return _moved(x, axis, None if same(tokens, tokens_of(x.like, x.axis)) else ("reshape", tokens))


@_rule("permute", "transpose", "swapaxes", "movedim", "t")
def _transpose(call: _Call, input: Any, *dims: Any) -> Step | None:
    x = call.source(input)
    if not x or len(call.node.all_input_nodes) > 1:
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        probe = torch.empty([*range(2, 2 + rank(input))], device="meta")  # its lengths name the axes
        order = [size - 2 for size in getattr(probe, call.name)(*dims).shape]
    tokens = [axis for axis in order if axis != x.axis]
    move = None if tokens == sorted(tokens) else ("permute", tuple(map(sorted(tokens).index, tokens)))
    return _moved(x, None if x.axis is None else order.index(x.axis), move)  # type: ignore[arg-type]


@_rule("getitem")
def _index(call: _Call, input: Any, index: Any) -> Step | None:
    if name_of(input) in _PAIRS and (pair := call.known(input)) and type(index) is int:
        return _reduced(call, _one_of, pair.args[0], name_of(input), index, **pair.kwargs)
    if not (x := call.source(input)):
        return None
    if (entries := per_axis(index, rank(input), may_vary=True)) is None:
        return _pick(call, x, index)
    if all(entry in (None, slice(None), slice(0, None)) for entry in entries):
        return _reshape(call, input)
    if x.axis is None:
        return _moved(x, None, ("index", tuple(entries)))
    *tokens, classes = entries
    if x.axis != rank(input) - 1 or classes is None:
        return None
    is_all = all(entry in (slice(None), slice(0, None)) for entry in tokens)
    step = Step(_columns, (x, classes), call.result.dim() - 1, move=None if is_all else ("index", tuple(tokens)))
    # The other tokens, or a few of the classes, would be a view, which others could write through.
    return step if isinstance(classes, slice) and call.result.dim() > 1 else None


def _pick(call: _Call, x: Rows, index: Any) -> Step | None:
    """`x[arange(tokens), labels]`."""
    if x.axis != 1 or rank(x.node) != 2 or not isinstance(index, tuple) or len(index) != 2:
        return None
    if not all(isinstance(each, fx.Node) and is_dense(example(each)) and rank(each) == 1 for each in index):
        return None
    places, labels = index
    counts = name_of(places) == "arange" and len(places.args) == 1 and not call.effects.is_written(places)
    if not counts or not same(shape(places), x.like[:1]) or example(labels).dtype != torch.int64:
        return None
    return Step(_picked, (x, Rows(labels, x.like[:1], None)), None, reduces=True)


def _columns(x: Tensor, classes: slice) -> Tensor:
    return x[:, classes]


def _picked(x: Tensor, labels: Tensor) -> Tensor:
    return x.gather(1, torch.where(labels < 0, labels + x.shape[1], labels))


def _one_of(x: Tensor, name: str, index: int, dim: int, keepdim: bool, **options: Any) -> Tensor:
    return getattr(x, name)(dim=dim, **options or {"keepdim": keepdim})[index]  # type: ignore[no-any-return]


@_rule("max", "min")
def _pair(call: _Call, input: Any, dim: Any, keepdim: bool = False) -> Step | None:
    """Stands between the logits and the values or indices that are taken from it."""
    x = call.classes(input, dim)
    return _moved(x, x.axis, None) if x else None


@_rule("topk")
def _largest(call: _Call, input: Any, k: Any, dim: Any = -1, largest: bool = True) -> Step | None:
    step = _pair(call, input, dim)
    return dataclasses.replace(step, kwargs={"k": k, "largest": largest}) if step and type(k) is int else None


@_rule("softmax", "log_softmax")
def _softmax(call: _Call, input: Any, dim: Any, dtype: Any = None, _stacklevel: int = 3) -> Step | None:
    x = call.classes(input, dim)
    return Step(call.name, (x, 1, call.result.dtype), x.axis) if x else None


def _reduced(call: _Call, function: Any, x: Rows, *args: Any, **kwargs: Any) -> Step:
    axis = x.axis if call.result.dim() == rank(x.node) else None
    return Step(function, (x, *args), axis, {"dim": 1, "keepdim": True} | kwargs, reduces=True)


@_rule("sum", "mean", "logsumexp", "amax", "amin", "argmax", "argmin", "any", "all")
def _reduction(call: _Call, input: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Step | None:
    if x := call.classes(input, dim):
        return _reduced(call, call.name, x, **({} if dtype is None else {"dtype": dtype}))
    x = call.source(input)
    if not x or not call.steps[input].is_wide or call.result.dim() or call.name not in ("sum", "mean"):
        return None
    total = head_tiles.divided, example(input).numel() if call.name == "mean" else 1, call.result.dtype
    return Step(_summed, (x,), None, reduces=True, total=total) if is_float(call.result) else None


def _summed(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True, dtype=head_tiles.wide_type(x))


@_rule("gather", "take_along_dim")
def _gather(call: _Call, input: Any, *args: Any, **kwargs: Any) -> Step | None:
    keys = ("dim", "index") if call.name == "gather" else ("indices", "dim")
    given = dict(zip(keys, args, strict=False)) | kwargs
    x, index = call.classes(input, given.get("dim")), given.get("index", given.get("indices"))
    if not x or set(given) != set(keys) or not isinstance(index, fx.Node):
        return None
    step = Step(
        torch.take_along_dim if "indices" in given else _gathered, (x, Rows(index, shape(call.node), x.axis), 1), x.axis
    )
    step.reduces, tokens = True, tokens_of(shape(call.node), x.axis)
    if not same(tokens, tokens_of(x.like, x.axis)):  # `gather` takes the first tokens, if the index has fewer
        step.move = "index", tuple(slice(None, size) for size in tokens)
    return None if step.move and "indices" in given else step


def _gathered(x: Tensor, index: Tensor, dim: int) -> Tensor:
    return x.gather(dim, index)


@_rule("cross_entropy", "nll_loss")
def _class_loss(
    call: _Call, input: Any, target: Any, weight: Any = None, size_average: Any = None, ignore_index: Any = -100,
    reduce: Any = None, reduction: str = "mean", label_smoothing: Any = 0.0,
) -> Step | None:  # fmt: skip
    x = call.classes(input, 1)
    if not x or size_average is not None or reduce is not None or (weight and example(weight).requires_grad):
        return None
    if any(isinstance(setting, fx.Node) for setting in (ignore_index, label_smoothing)):
        return None
    is_soft, dtype = is_float(example(target)), call.result.dtype
    options = {"ignore_index": ignore_index} | ({"label_smoothing": label_smoothing} if label_smoothing else {})
    args = (x, Rows(target, shape(target), 1 if is_soft else None), weight, call.name, dtype, options)
    step = Step(class_loss, args, None, reduces=True)
    if reduction == "mean" and not is_soft:
        step.total = head_tiles.per_label, target, weight, ignore_index, dtype
    elif reduction != "none":
        step.total = head_tiles.divided, math.prod(tokens_of(x.like, 1)) if reduction == "mean" else 1, dtype
    return step


def class_loss(x: Tensor, target: Tensor, weight: Any, name: str, dtype: torch.dtype, options: Any) -> Tensor:
    target = target.to(dtype) if target.is_floating_point() else target[:, 0]
    weight = None if weight is None else weight.to(dtype)
    return getattr(F, name)(x.to(dtype), target, weight, reduction="none", **options)[:, None]  # type: ignore[no-any-return]


@_rule("kl_div", "binary_cross_entropy_with_logits", "mse_loss")
def _elementwise_loss(call: _Call, *args: Any, **kwargs: Any) -> Step | None:
    if call.node.target is not getattr(F, call.name):
        return None
    given = dict(inspect.signature(call.node.target).bind(*args, **kwargs).arguments)
    x, target, reduction = given.pop("input"), given.pop("target"), given.pop("reduction", "mean")
    source, dtype = call.source(x) or call.source(target), call.result.dtype
    if not source or not same(shape(x), shape(target)):
        return None
    if any(given.get(key) is not None for key in ("size_average", "reduce", "weight")):
        return None

    def cut(each: Any) -> Any:
        return Rows(each, source.like, source.axis) if isinstance(each, fx.Node) else each

    step = Step(_losses, (cut(x), cut(target), call.name, dtype, reduction != "none"), source.axis)
    step.kwargs = {key: cut(each) for key, each in given.items()}
    if reduction != "none":
        count = {"sum": 1, "batchmean": source.like[0]}.get(reduction, math.prod(source.like))
        step.axis, step.reduces, step.total = None, True, (head_tiles.divided, count, dtype)
    return step


def _losses(x: Tensor, target: Tensor, name: str, dtype: torch.dtype, sums: bool, **options: Any) -> Tensor:
    losses = getattr(F, name)(x.to(dtype), target.to(dtype), reduction="none", **options)
    return _summed(losses) if sums else losses
