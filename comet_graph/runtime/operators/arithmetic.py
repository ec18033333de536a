"""Element-wise arithmetic."""

import functools

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import full_under_autocast
from comet_graph.runtime.operators.registry import Keeps, operator


@operator()
def Add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


@operator()
def Sub(a: Tensor, b: Tensor) -> Tensor:
    return a - b


@operator(Keeps.FACTORS)
def Mul(a: Tensor, b: Tensor) -> Tensor:
    return a * b


@operator(Keeps.DIVISOR)
def Div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


@operator(Keeps.INPUTS)
def Mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@operator(Keeps.BOTH)
def Pow(x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_floating_point() and not x.is_floating_point():
        return torch.pow(x.double(), exponent).to(x.dtype)
    x = full_under_autocast(x)
    return torch.pow(x, exponent).to(x.dtype)


@operator()
def Sum(*terms: Tensor) -> Tensor:
    return functools.reduce(torch.add, terms)


@operator()
def Mean(*terms: Tensor) -> Tensor:
    return Sum(*terms) / len(terms)


@operator(Keeps.INPUTS)
def Max(*terms: Tensor) -> Tensor:
    return functools.reduce(torch.maximum, terms)


@operator(Keeps.INPUTS)
def Min(*terms: Tensor) -> Tensor:
    return functools.reduce(torch.minimum, terms)


@operator()
def Neg(x: Tensor) -> Tensor:
    return -x


@operator(Keeps.INPUTS)
def Erf(x: Tensor) -> Tensor:
    return torch.erf(x).to(x.dtype)


@operator()
def Sign(x: Tensor) -> Tensor:
    return torch.sign(x)


@operator()
def Floor(x: Tensor) -> Tensor:
    return torch.floor(x)


@operator()
def Ceil(x: Tensor) -> Tensor:
    return torch.ceil(x)


@operator()
def Round(x: Tensor) -> Tensor:
    return torch.round(x)


@operator(Keeps.OUTPUT)
def Reciprocal(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


@operator(Keeps.OUTPUT)
def Sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


@operator(Keeps.OUTPUT)
def Exp(x: Tensor) -> Tensor:
    return torch.exp(x)


@operator(Keeps.OUTPUT)
def Expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


@operator(Keeps.OUTPUT)
def Tan(x: Tensor) -> Tensor:
    return torch.tan(x)


@operator(Keeps.INPUTS)
def Abs(x: Tensor) -> Tensor:
    return torch.abs(x)


@operator(Keeps.INPUTS)
def Log(x: Tensor) -> Tensor:
    return torch.log(x)


@operator(Keeps.INPUTS)
def Log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


@operator(Keeps.INPUTS)
def Sin(x: Tensor) -> Tensor:
    return torch.sin(x)


@operator(Keeps.INPUTS)
def Cos(x: Tensor) -> Tensor:
    return torch.cos(x)


@operator(Keeps.INPUTS)
def Asin(x: Tensor) -> Tensor:
    return torch.asin(x)


@operator(Keeps.INPUTS)
def Acos(x: Tensor) -> Tensor:
    return torch.acos(x)


@operator(Keeps.INPUTS)
def Atan(x: Tensor) -> Tensor:
    return torch.atan(x)


@operator(Keeps.INPUTS)
def Sinh(x: Tensor) -> Tensor:
    return torch.sinh(x)


@operator(Keeps.INPUTS)
def Cosh(x: Tensor) -> Tensor:
    return torch.cosh(x)


@operator(Keeps.INPUTS)
def Asinh(x: Tensor) -> Tensor:
    return torch.asinh(x)


@operator(Keeps.INPUTS)
def Acosh(x: Tensor) -> Tensor:
    return torch.acosh(x)


@operator(Keeps.INPUTS)
def Atanh(x: Tensor) -> Tensor:
    return torch.atanh(x)
