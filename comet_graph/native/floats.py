"""The four floating-point types: how each is stored, and what its arithmetic uses."""

import torch
from llvmlite import ir

from comet_graph.native.target import has_feature, is_arm
from comet_graph.native.values import F16, F32, F64, I16, I32, I64, Value


def stored_type(dtype: torch.dtype) -> ir.Type:
    """Elements move as integers, which every target can load and mask."""
    return {2: I16, 4: I32, 8: I64}[dtype.itemsize]


def arithmetic_type(dtype: torch.dtype) -> ir.Type:
    return F64 if dtype == torch.float64 else F32


def from_stored(bits: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return bits.view(F16).to(F32) if _converts_halves() else _widen_half(bits.to(I32))
    if dtype == torch.bfloat16:
        return (bits.to(I32) << 16).view(F32)
    return bits.view(arithmetic_type(dtype))


def to_stored(x: Value, dtype: torch.dtype) -> Value:
    if dtype == torch.float16:
        return x.to(F16).view(I16) if _converts_halves() else _narrow_to_half(x).to(I16)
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


def _converts_halves() -> bool:
    """Without instructions for float16, LLVM would call a library that Numba doesn't link."""
    return is_arm() or has_feature("f16c")


def _widen_half(bits: Value) -> Value:
    size = (bits & 0x7FFF) << 13
    finite = (size.view(F32) * 2.0**112).view(I32)  # moves the exponent, and normalises subnormals
    return ((size < 0x7C00 << 13).select(finite, size | 0x7F800000) | (bits & 0x8000) << 16).view(F32)


def _narrow_to_half(x: Value) -> Value:
    size = abs(x).view(I32)
    subnormal = (abs(x) + 0.5).view(I32) - 0x3F000000  # the sum's last bit is worth float16's smallest step
    normal = ((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13).min(0x7C00)
    return (x == x).select((abs(x) < 2.0**-14).select(subnormal, normal), 0x7E00) | x.view(I32) >> 16 & 0x8000
