"""Exact packing of masks and pooling offsets: checks the arguments and hands the work to a back end."""

import functools
import itertools

import torch
from torch import Tensor

from comet_graph.codec import backends
from comet_graph.codec.layout import BLOCK, Layout, Rows, dense, layout_of
from comet_graph.codec.packed import FLOAT_TYPES, PackedBits
from comet_graph.codec.window import Window, window_tables
from comet_graph.errors import CometError


def pack_mask(x: Tensor) -> PackedBits:
    """One bit per element: x itself if it is bool, otherwise x > 0."""
    x = dense(x if x.dtype == torch.bool or x.dtype in FLOAT_TYPES else x > 0)
    words = x.new_empty(-(-x.numel() // BLOCK), dtype=torch.int32)
    if x.numel():
        backends.backend_for(x).pack_mask(x, words)
    return PackedBits(words, layout_of(x.shape, x.stride()))


def unpack_mask(bits: PackedBits, rows: Rows = None) -> Tensor:
    """The bool mask, or the range `rows` of its first dimension."""
    if bits.window is not None:
        raise _wrong_window(bits, None)
    span = bits.layout.span(rows)
    if span is None:
        assert rows is not None
        return unpack_mask(bits)[rows[0] : rows[1]].clone()
    start, shape = span
    out = torch.empty_strided(shape, bits.layout.strides, dtype=torch.bool, device=bits.words.device)
    if out.numel():
        backends.backend_for(bits.words).unpack_mask(bits.words, start, out)
    return out


def apply_mask(
    bits: PackedBits,
    grad: Tensor,
    rows: Rows = None,
    *,
    scale: float = 1.0,
    leak: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """grad * scale where the mask is set, and elsewhere grad * leak, or exactly 0 with no leak.

    `grad` covers just `rows`, and `out` may be `grad`.
    """
    if bits.window is not None:
        raise _wrong_window(bits, None)
    layout, span = bits.layout, (0, bits.layout.shape) if rows is None else bits.layout.span(rows)
    shape = layout.shape if rows is None else (rows[1] - rows[0], *layout.shape[1:])
    if grad.shape != shape or grad.device != bits.words.device:
        raise CometError(f"A mask of {tuple(shape)} on {bits.device} got {tuple(grad.shape)} on {grad.device}.")
    if out is not None and (out.shape, out.dtype, out.device) != (grad.shape, grad.dtype, grad.device):
        raise CometError("`out` must have the shape, type and device of the tensor that is masked.")

    is_traced = grad.requires_grad and torch.is_grad_enabled()  # a double backward differentiates this step
    if is_traced or span is None or grad.dtype not in FLOAT_TYPES or (out is not None and not layout.matches(out)):
        masked = torch.where(unpack_mask(bits, rows), grad * scale, grad * leak if leak else 0)
        return masked if out is None else out.copy_(masked)

    if out is None:
        out = torch.empty_strided(shape, layout.strides, dtype=grad.dtype, device=grad.device)
    if grad.is_neg() or (grad.stride() != layout.strides and not layout.matches(grad)):
        grad = out.copy_(grad)
    if out.numel():
        backends.backend_for(grad).apply_mask(bits.words, span[0], grad, scale, leak, out)
    return out


def pack_offsets(indices: Tensor, window: Window) -> PackedBits:
    """The indices of a torch max-pool, each stored as its place in its window."""
    spatial = len(window.kernel)
    if indices.dtype != torch.int64 or indices.dim() <= spatial:
        raise CometError(
            f"Expected the int64 indices of a {spatial}-D max-pool, not {indices.dtype} of {tuple(indices.shape)}."
        )
    indices = dense(indices)
    layout = layout_of(indices.shape, indices.stride())
    if _pixel_stride(layout, spatial) is None:
        return pack_offsets(indices.contiguous(), window)
    words = indices.new_empty(-(-layout.count // BLOCK) * window.bits, dtype=torch.int32)
    if words.numel() and (backend := backends.backend_for(indices)) is not backends.shapes_only:
        tables = window_tables(window, indices.shape[-spatial:], indices.device)
        backend.pack_offsets(indices, tables, _pixel_stride(layout, spatial) or 1, words)
    return PackedBits(words, layout, window)


def unpack_offsets(bits: PackedBits, window: Window, rows: Rows = None) -> Tensor:
    """The int64 indices, or the range `rows` of their first dimension. They always lie inside the input."""
    if bits.window is not window and bits.window != window:
        raise _wrong_window(bits, window)
    span = bits.layout.span(rows)
    if span is None:
        assert rows is not None
        return unpack_offsets(bits, window)[rows[0] : rows[1]].clone()
    start, shape = span
    spatial = len(window.kernel)
    out = torch.empty_strided(shape, bits.layout.strides, dtype=torch.int64, device=bits.words.device)
    if out.numel() and (backend := backends.backend_for(bits.words)) is not backends.shapes_only:
        tables = window_tables(window, bits.layout.shape[-spatial:], out.device)
        backend.unpack_offsets(bits.words, tables, _pixel_stride(bits.layout, spatial) or 1, start, out)
    return out


def _wrong_window(bits: PackedBits, window: Window | None) -> CometError:
    held, wanted = (f"offsets in {w}" if w else "a mask" for w in (bits.window, window))
    return CometError(f"These bits hold {held}, not {wanted}.")


@functools.lru_cache(maxsize=4096)
def _pixel_stride(layout: Layout, spatial: int) -> int | None:
    """The distance in memory from one output pixel to the next, if it is always the same."""
    axes = [(n, s) for n, s in zip(layout.shape[-spatial:], layout.strides[-spatial:], strict=True) if n > 1]
    if not axes or not layout.count:
        return max(layout.count, 1)
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return None
    return axes[-1][1]
