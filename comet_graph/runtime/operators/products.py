"""Matrix products."""

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import matching
from comet_graph.runtime.operators.registry import Keeps, operator


@operator(Keeps.FACTORS)
def MatMul(a: Tensor, b: Tensor) -> Tensor:
    return matching(a, b) @ b


@operator(Keeps.FACTORS)
def Gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = matching(a.T if transA else a, b), b.T if transB else b
    if c is not None and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    if c is not None:
        y = y + (c if beta == 1 else beta * c)
    return y if a.is_floating_point() else y.to(a.dtype)


@operator(Keeps.INPUTS)
def Einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *(matching(x, operands[-1]) for x in operands))


@operator(Keeps.BOTH)
def Det(x: Tensor) -> Tensor:
    return torch.linalg.det(x)
