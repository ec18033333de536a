"""Comparisons, Boolean and bitwise operators, and casts."""

from typing import Literal

import torch
from torch import Tensor

from comet_graph.runtime.operators.registry import Keeps, operator

_FLOAT8_ONLY = ("saturate", "round_mode")


@operator()
def Equal(a: Tensor, b: Tensor) -> Tensor:
    return a == b


@operator()
def Less(a: Tensor, b: Tensor) -> Tensor:
    return a < b


@operator()
def LessOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return a <= b


@operator()
def Greater(a: Tensor, b: Tensor) -> Tensor:
    return a > b


@operator()
def GreaterOrEqual(a: Tensor, b: Tensor) -> Tensor:
    return a >= b


@operator()
def And(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@operator()
def Or(a: Tensor, b: Tensor) -> Tensor:
    return a | b


@operator()
def Xor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


@operator()
def BitwiseAnd(a: Tensor, b: Tensor) -> Tensor:
    return a & b


@operator()
def BitwiseOr(a: Tensor, b: Tensor) -> Tensor:
    return a | b


@operator()
def BitwiseXor(a: Tensor, b: Tensor) -> Tensor:
    return a ^ b


@operator()
def Not(x: Tensor) -> Tensor:
    return ~x


@operator()
def BitwiseNot(x: Tensor) -> Tensor:
    return ~x


@operator()
def IsNaN(x: Tensor) -> Tensor:
    return torch.isnan(x)


@operator()
def BitShift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    # Torch and ONNX agree on counts that are negative or too large: only the sign is left.
    return x << count if direction == "LEFT" else x >> count


@operator()
def IsInf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (torch.isneginf(x) & bool(detect_negative)) | (torch.isposinf(x) & bool(detect_positive))


@operator(Keeps.INDICES)
def Where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(condition, a, b)


@operator(ignores=_FLOAT8_ONLY)
def Cast(x: Tensor, *, to: torch.dtype) -> Tensor:
    return x.to(to)


@operator(ignores=_FLOAT8_ONLY)
def CastLike(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype)


@operator()
def BitCast(x: Tensor, *, to: torch.dtype) -> Tensor:
    return x.detach().clone().view(to)
