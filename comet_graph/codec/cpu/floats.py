"""The four floating-point types: how each is stored, and what its arithmetic uses."""

import torch
from llvmlite import ir

from comet_graph.codec.cpu.values import F16, F32, F64, I16, I32, I64, Value


def stored_type(dtype: torch.dtype) -> ir.Type:
    """Elements move as integers, which every target can load and mask."""
    return {2: I16, 4: I32, 8: I64}[dtype.itemsize]


def arithmetic_type(dtype: torch.dtype) -> ir.Type:
    return F64 if dtype == torch.float64 else F32


def from_stored(bits: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return bits.view(F16).to(F32)
    if dtype == torch.bfloat16:
        return (bits.to(I32) << 16).view(F32)
    return bits.view(arithmetic_type(dtype))


def to_stored(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return x.to(F16).view(I16)
    if dtype == torch.bfloat16:
        return (rounded(x, dtype).view(I32) >> 16).to(I16)
    return x.view(stored_type(dtype))


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """The nearest value that `dtype` can hold, ties to even, still in the arithmetic type."""
    if dtype != torch.bfloat16:
        return from_stored(to_stored(x, dtype), dtype)
    bits = x.view(I32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return (x == x).select(nearest, 0x7FC00000).view(F32)
