"""The Gelu family, and convolutions and products with something fused into them."""

import math
from collections.abc import Sequence
from typing import Any

from comet_graph.passes.prepare.contrib.expansion import USE_THE_ORIGINAL, Expansion, Value

# The attributes that each activation takes, in the order of FusedConv's activation_params.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_CONV_ATTRIBUTES = {"auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"}


def copy(new: Expansion, x: Value, /) -> Value:
    return x


def bias_add(new: Expansion, x: Value, bias: Value, skip: Value, /) -> Value:
    return new.add(x, bias, skip)


def gelu(new: Expansion, x: Value, bias: Value | None = None, /) -> Value:
    x = new.add(x, bias)
    return _gated(new, x, new.op("Erf", new.scale(x, math.sqrt(0.5))))


def fast_gelu(new: Expansion, x: Value, bias: Value | None = None, /) -> Value:
    x = new.add(x, bias)
    cubic = new.add(x, new.scale(new.op("Pow", x, new.number(3, x)), 0.044715))
    return _gated(new, x, new.op("Tanh", new.scale(cubic, math.sqrt(2 / math.pi))))


def _gated(new: Expansion, x: Value, gate: Value) -> Value:
    return new.op("Mul", new.scale(x, 0.5), new.add(gate, new.number(1, x)))


def quick_gelu(new: Expansion, x: Value, /, *, alpha: float = 1.702) -> Value:
    return new.op("Mul", x, new.op("Sigmoid", new.scale(x, alpha)))


def bias_split_gelu(new: Expansion, x: Value, bias: Value, /) -> Value:
    left, right = new.split(new.add(x, bias), [new.shape(x)[-1] // 2] * 2)
    return new.op("Mul", left, gelu(new, right))


def gemm_fast_gelu(new: Expansion, x: Value, weight: Value, bias: Value | None = None, /) -> Value:
    return fast_gelu(new, new.op("MatMul", x, weight), bias)


def bias_softmax(new: Expansion, x: Value, bias: Value, /, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """The optimiser only fuses an Add whose operands broadcast as they stand."""
    total = new.add(x, bias)
    if axis in (-1, len(new.shape(total)) - 1):
        return new.op("Softmax", total, axis=-1)
    return new.op("Reshape", new.op("Softmax", new.op("Flatten", total, axis=axis), axis=1), new.op("Shape", total))


def fused_conv(
    new: Expansion,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    y = new.add(_conv(new, x, weight, bias, window), skip)
    if activation == "Clip":
        return new.op("Clip", y, *(new.number(limit, y) for limit in activation_params[:2]))
    return _activate(new, y, activation, dict(zip(_ACTIVATIONS.get(activation, ()), activation_params, strict=False)))


def nhwc_conv(new: Expansion, x: Value, weight: Value, bias: Value | None = None, /, **window: Any) -> Value:
    last = len(new.shape(x)) - 1
    x, weight = (new.transpose(value, [0, last, *range(1, last)]) for value in (x, weight))
    return new.transpose(_conv(new, x, weight, bias, window), [0, *range(2, last + 1), 1])


def _conv(new: Expansion, x: Value, weight: Value, bias: Value | None, window: dict[str, Any]) -> Value:
    if unknown := window.keys() - _CONV_ATTRIBUTES:
        raise new.refusal(f"it has the unknown attribute {min(unknown)!r}. {USE_THE_ORIGINAL}")
    return new.op("Conv", x, weight, *filter(None, [bias]), **window)


def fused_gemm(
    new: Expansion,
    a: Value,
    b: Value,
    c: Value | None = None,
    /,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = new.op("Gemm", a, b, *filter(None, [c]), alpha=alpha, beta=beta, transA=transA, transB=transB)
    settings = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(new, y, activation, settings)


def _activate(new: Expansion, x: Value, name: str, settings: dict[str, Any]) -> Value:
    if name == "HardSwish":  # newer than some files' opset
        return new.op("Mul", x, new.op("HardSigmoid", x, alpha=1 / 6, beta=0.5))
    if name and name not in _ACTIVATIONS:
        raise new.refusal(f"the activation {name!r} is not supported. {USE_THE_ORIGINAL}")
    taken = {key: number for key, number in settings.items() if key in _ACTIVATIONS.get(name, ())}
    return new.op(name, x, **taken) if name else x


def fused_matmul(
    new: Expansion,
    a: Value,
    b: Value,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    factors = []
    for factor, swaps, rotates in ((a, transA, transBatchA), (b, transB, transBatchB)):
        perm = list(range(len(new.shape(factor))))
        if rotates and len(perm) > 2:
            perm.insert(-1, perm.pop(0))
        factors.append(new.transpose(factor, perm[:-2] + perm[-2:][::-1] if swaps else perm))
    return new.scale(new.op("MatMul", *factors), alpha)
