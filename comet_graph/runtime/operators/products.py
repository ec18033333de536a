"""Matrix products."""

import torch
from torch import Tensor

from comet_graph.runtime.operators.common import matching, widened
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
    a, b = matching(a.mT if transA and a.ndim > 1 else a, b), b.T if transB else b
    if c is not None and a.ndim == 2 and a.is_floating_point():
        return torch.addmm(c, a, b, alpha=alpha, beta=beta)
    y = a @ b if alpha == 1 else alpha * (a @ b)
    if c is not None and beta != 0:
        y = y + (c if beta == 1 else beta * c)
    return y if a.is_floating_point() else y.to(a.dtype)


@operator(Keeps.INPUTS)
def GroupedMatMul(x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *, transB: int = 0) -> Tensor:
    weights = weights.mT if transB else weights
    y = x.new_zeros(*groups.shape, weights.shape[2])
    # One product per group: gathering a matrix for every row would take far more memory.
    for group in () if x.is_meta else groups.unique().tolist():
        rows, slots = (groups == group).nonzero(as_tuple=True)
        y[rows, slots] = MatMul(x[rows], weights[group]).to(y.dtype)
    return y if bias is None else y + bias[groups.long()]


@operator(Keeps.INPUTS)
def Einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *(matching(x, operands[-1]) for x in operands))


@operator(Keeps.BOTH)
def Det(x: Tensor) -> Tensor:
    return torch.linalg.det(widened(x)).to(x.dtype)
