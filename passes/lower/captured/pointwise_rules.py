"""Rules for activations, arithmetic, casts and dropout."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, fixed, is_contiguous, is_float, same
from comet_graph.passes.lower.captured.rules import Helper, Site, Use, cast, lowers, rank, shape


@lowers("relu", "silu", "mish", "hardswish", "sigmoid", "tanh")
def _activation(site: Site, input: Node, inplace: bool = False) -> Use:
    return Use(site.name, input)


@lowers("selu", "hardsigmoid", "log_sigmoid", "logsigmoid", "softsign", "tanhshrink", "erf", "square")
def _function(site: Site, input: Node, inplace: bool = False) -> Use:
    return Use("function", input, name=site.name.replace("_", ""), settings=[])


@lowers("pow")
def _power(site: Site, input: Node, exponent: float) -> Use | None:
    return Use("function", input, name="square", settings=[]) if exponent == 2 else None


@lowers("celu")
def _celu(site: Site, input: Node, alpha: float = 1.0, inplace: bool = False) -> Use:
    return Use("function", input, name="celu", settings=[alpha])


@lowers("softplus")
def _softplus(site: Site, input: Node, beta: float = 1.0, threshold: float = 20.0) -> Use:
    return Use("function", input, name="softplus", settings=[beta, threshold])


@lowers("elu")
def _elu(site: Site, input: Node, alpha: float = 1.0, inplace: bool = False) -> Use:
    return Use("elu", input, alpha=alpha)


@lowers("gelu")
def _gelu(site: Site, input: Node, approximate: str = "none") -> Use:
    return Use("gelu", input, approximate=approximate)


@lowers("leaky_relu")
def _leaky_relu(site: Site, input: Node, negative_slope: float = 0.01, inplace: bool = False) -> Use | None:
    return Use("leaky_relu", input, alpha=negative_slope) if abs(negative_slope) <= 1 else None


@lowers("prelu")
def _prelu(site: Site, input: Node, weight: Node) -> Use | None:
    if rank(input) < 2 or example(input).dtype != site.result.dtype:
        return None
    spread = (fixed(example(weight).numel()) or -1, *[1] * (rank(input) - 2))
    return Use("prelu", input, Helper(torch.reshape, (weight, spread), example(weight), spread))


@lowers("hardtanh")
def _hardtanh(site: Site, input: Node, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Use | None:
    return Use("clip", input, low=float(min_val), high=float(max_val)) if min_val < max_val else None


@lowers("relu6")
def _relu6(site: Site, input: Node, inplace: bool = False) -> Use | None:
    return _hardtanh(site, input, 0, 6)


@lowers("softmax")
def _softmax(site: Site, input: Node, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Use | None:
    if dim is None or not rank(input) or not dim % rank(input):
        return None
    is_cast = isinstance(dtype, torch.dtype) and dtype != example(input).dtype
    return Use("softmax", cast(input, dtype) if is_cast else input, axis=dim % rank(input))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _scaled(x: Node, factor: float) -> Node | Use:
    return x if factor == 1 else Use("affine", x, scale=factor)


def _by_rows(site: Site, a: Any, b: Any) -> list[Node]:
    """Both tensors, with one first that has the result's rows, and if possible its whole shape."""
    if not is_float(example(a)) or not is_float(example(b)):
        return []
    result = tuple(site.result.shape)
    fitting = [x for x in (a, b) if rank(x) == len(result) and same(shape(x)[:1], result[:1])]
    fitting.sort(key=lambda x: (not same(shape(x), result), x.op == "placeholder"))
    return [fitting[0], b if fitting[0] is a else a] if fitting else []


@lowers("add", "sub")
def _sum(site: Site, input: Any, other: Any, *, alpha: float = 1) -> Use | None:
    factor = alpha if site.name == "add" else -alpha
    if _is_number(other) and _is_number(factor) and is_float(example(input)):
        return Use("affine", input, shift=factor * other)
    if _is_number(input) and alpha == 1 and is_float(example(other)):
        return Use("affine", other, scale=factor, shift=input)
    if not (pair := _by_rows(site, input, other)) or not _is_number(factor):
        return None
    if pair[0] is not input:
        return Use("add", _scaled(other, factor), input)
    if factor in (1, -1):
        return Use("add" if factor == 1 else "sub", input, other)
    return Use("add", input, _scaled(other, factor)) if same(shape(input), shape(other)) else None


@lowers("mul")
def _product(site: Site, input: Any, other: Any) -> Use | None:
    for x, number in ((input, other), (other, input)):
        if _is_number(number) and is_float(example(x)):
            return Use("", x) if number == 1 else Use("affine", x, scale=number)
    return Use("mul", *pair) if (pair := _by_rows(site, input, other)) else None


@lowers("div")
def _quotient(site: Site, input: Node, other: float) -> Use | None:
    if other == 1:
        return Use("", input)
    return Use("divide", input, divisor=other) if _is_number(other) and other else None


@lowers("neg")
def _negation(site: Site, input: Node) -> Use:
    return Use("affine", input, scale=-1)


@lowers("addcmul")
def _added_product(site: Site, input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Use | None:
    pair, types = _by_rows(site, tensor1, tensor2), {example(x).dtype for x in (input, tensor1, tensor2)}
    return Use("add", Use("mul", *pair), input) if pair and value == 1 and types == {site.result.dtype} else None


@lowers("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone")
def _conversion(site: Site, input: Node, *args: Any, **kwargs: Any) -> Use:
    """The result's example says all that these do. A layout only matters once the value leaves its region."""
    return Use("", input)


@lowers("dropout")
def _dropout(site: Site, input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Use | None:
    if not training or p == 0:
        return Use("", input)
    # The draws follow the input's order in memory.
    is_in_order = is_contiguous(example(input))
    if not is_in_order or not 0 < p < 1 or (site.result.is_cuda and (inplace or site.node.target is torch.dropout_)):
        return None
    return Use("dropout", input, ratio=p)


@lowers("dropout1d", "dropout2d", "dropout3d")
def _channel_dropout(
    site: Site, input: Node, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Use | None:
    if not training or p == 0:
        return Use("", input)
    if rank(input) != int(site.name[-2]) + 2:
        return None
    x, size = example(input), (*shape(input)[:2], *[1] * (rank(input) - 2))
    return Use("mul", input, Helper(channel_noise, (site.name, size, p, x.dtype, x.device), x, size, draws=True))


def channel_noise(name: str, size: tuple[int, ...], p: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return getattr(F, name)(torch.ones(size, dtype=dtype, device=device), p)
