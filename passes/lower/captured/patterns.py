"""Layers that people write out as several calls, each as one kernel."""

import math
from typing import Any

import torch
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import CASTS, example, fixed, is_float, name_of, same
from comet_graph.passes.lower.captured.layer_rules import linear
from comet_graph.passes.lower.captured.layout_rules import per_axis
from comet_graph.passes.lower.captured.rules import Site, Use, before_widening, lowers, rank, shape, source_of

# A pattern is a call's name with patterns for its arguments, a number, or a name that captures what stands there.
Pattern = tuple[Any, ...] | float | str
Found = dict[str, Any]

_ROOT = math.sqrt(2 / math.pi)
_CUBIC = (
    ("mul", _ROOT, ("add", "x", ("mul", 0.044715, ("pow", "x", 3)))),
    ("mul", ("mul", "x", _ROOT), ("add", 1, ("mul", ("mul", 0.044715, "x"), "x"))),
)
_GATES: dict[str, list[Pattern]] = {
    "none": [("add", 1, ("erf", inner)) for inner in (("div", "x", math.sqrt(2)), ("mul", "x", math.sqrt(0.5)))],
    "tanh": [("add", 1, ("tanh", inner)) for inner in _CUBIC],
}
_KEYWORDS = {"mean": ("dim", "keepdim"), "cat": ("dim",)}
_LOW_RANK = 8  # times fewer features than its result has
_WIDE = (torch.float32, torch.float64)


def _match(site: Site, pattern: Pattern, value: Any, found: Found) -> Found | None:
    if isinstance(pattern, str):
        return found | {pattern: value} if source_of(found.get(pattern, value)) == source_of(value) else None
    if not isinstance(pattern, tuple):
        return found if isinstance(value, int | float) and math.isclose(value, pattern, rel_tol=1e-7) else None
    node = value if value is site.node else site.producer(value, pattern[0])
    if node is None or name_of(node).removesuffix("_") != pattern[0]:
        return None
    keywords = _KEYWORDS.get(pattern[0], ())[len(node.args) - 1 :]
    if set(node.kwargs) != set(keywords):
        return None
    given = [*node.args, *(node.kwargs[key] for key in keywords)]
    if len(given) != len(pattern) - 1:
        return None
    for order in (given, given[::-1]) if pattern[0] in ("add", "mul") else (given,):
        result: Found | None = found
        for part, argument in zip(pattern[1:], order, strict=True):
            result = None if result is None else _match(site, part, argument, result)
        if result is not None:
            return result
    return None


def _first(site: Site, *patterns: Pattern) -> Found | None:
    """The first match in which x is a tensor like the result."""
    for pattern in patterns:
        found = _match(site, pattern, site.node, {})
        if found and is_float(x := example(found["x"])) and same(x.shape, site.result.shape):
            return found
    return None


@lowers("mul", first=True)
def _gated(site: Site, a: Any, b: Any) -> Use | None:
    if found := _first(site, ("mul", "x", ("sigmoid", "x"))):
        return Use("silu", found["x"])
    for approximate, gates in _GATES.items():
        forms = [form for g in gates for form in (("mul", ("mul", 0.5, "x"), g), ("mul", "x", ("mul", 0.5, g)))]
        if found := _first(site, *forms):
            return Use("gelu", found["x"], approximate=approximate)
    return None


@lowers("mul", first=True)
def _weighted_rms_norm(site: Site, a: Any, b: Any) -> Use | None:
    for normalised, weight in ((a, b), (b, a)):
        fits = is_float(vector := example(weight)) and same(vector.shape, site.result.shape[-1:])
        if fits and vector.dtype == site.result.dtype and (use := _rms_norm(site, normalised, weight)):
            return use
    return None


@lowers("mul", *CASTS, first=True)
def _bare_rms_norm(site: Site, *args: Any, **kwargs: Any) -> Use | None:
    return _rms_norm(site, site.node, None)


def _rms_norm(site: Site, y: Any, weight: Node | None) -> Use | None:
    """A 16-bit value is normalised in float32, and rounded again."""
    if not is_float(example(y)) or example(y).dtype != site.result.dtype or not same(shape(y), site.result.shape):
        return None
    is_narrow = site.result.dtype not in _WIDE
    if is_narrow:
        rounding = y if y is site.node else site.producer(y, *CASTS)
        y = rounding.args[0] if rounding and name_of(rounding) in CASTS else None
    for square in (("pow", "wide", 2), ("square", "wide"), ("mul", "wide", "wide")):
        found = _match(site, ("mul", "x", ("rsqrt", ("add", ("mean", square, "dim", 1), "eps"))), y, {})
        if found and isinstance(found["eps"], float) and all(is_float(example(found[key])) for key in ("x", "wide")):
            x, other = (before_widening(site, found[key], site.result.dtype) for key in ("x", "wide"))
            is_wide = example(found["wide"]).dtype == torch.promote_types(site.result.dtype, torch.float32)
            is_along_features = found["dim"] in (-1, rank(x) - 1, [-1], (-1,)) and rank(x) > 1
            if x is other and is_wide and is_along_features and example(x).dtype == site.result.dtype:
                return Use("narrow_rms_norm" if is_narrow else "rms_norm", x, weight, dims=1, eps=found["eps"])
    return None


@lowers("mul", first=True)
def _scaled_adapter(site: Site, input: Node, factor: float) -> Use | None:
    """A low-rank adapter's scale goes on the few features before its second layer."""
    layer = site.producer(input, "linear")
    if layer is None or layer.kwargs or any(layer.args[2:]) or not math.isfinite(factor) or factor in (0, 1):
        return None
    x, weight = layer.args[:2]
    is_narrow = _LOW_RANK * (fixed(shape(x)[-1]) or math.inf) <= (fixed(site.result.shape[-1]) or 0)  # type: ignore[arg-type]
    if not is_narrow or rank(weight) != 2 or site.result.dtype == torch.float16:  # type: ignore[arg-type]
        return None  # in float16 that could overflow
    return Use("linear", Use("affine", x, scale=factor), weight, None, transposed=0)  # type: ignore[arg-type]


@lowers("add", first=True)
def _rotary(site: Site, a: Any, b: Any) -> Use | None:
    found = _match(site, ("add", ("mul", "a", "b"), ("mul", ("cat", "halves", "dim"), "sin")), site.node, {})
    if not found or not isinstance(found["halves"], list | tuple) or len(found["halves"]) != 2:
        return None
    halves = _match(site, ("neg", ("getitem", "x", "second")), found["halves"][0], {})
    halves = halves and _match(site, ("getitem", "x", "first"), found["halves"][1], halves)
    if not halves or (x := halves["x"]) not in (found["a"], found["b"]) or found["dim"] not in (-1, rank(x) - 1):
        return None
    cos, width = found["b" if x is found["a"] else "a"], fixed(shape(x)[-1]) or 1
    if width % 2 or not same(shape(x), site.result.shape) or not all(is_float(example(t)) for t in (cos, found["sin"])):
        return None
    before, half = [slice(None)] * (rank(x) - 1), width // 2
    wanted = {"first": [*before, slice(None, half)], "second": [*before, slice(half, None)]}
    is_turned = all(per_axis(halves[key], rank(x)) == index for key, index in wanted.items())
    return Use("rotary", x, cos, found["sin"]) if is_turned else None


@lowers("view", "reshape", first=True)
def _linear_on_flat_rows(site: Site, input: Node, *sizes: Any) -> Use | None:
    """GPT-2's Conv1D merges the batch with the tokens for its product."""
    found = _match(site, ("addmm", "bias", "flat", "weight"), input, {})
    merge = found and site.producer(found["flat"], "view", "reshape", "flatten")
    if not found or not merge or not isinstance(x := merge.args[0], Node) or example(x).dtype != example(merge).dtype:
        return None
    fits = same(shape(x)[-1:], shape(merge)[-1:]) and same((*shape(x)[:-1], shape(input)[-1]), site.result.shape)
    return linear(x, found["weight"], found["bias"], transposed=1) if fits else None
