"""Packed tensors, and the constants of their byte format."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout, dense, is_dense
from comet_graph.codec.window import Window
from comet_graph.errors import CometError

FORMAT_VERSION = 1
CODERS = ("blocks", "lorenzo", "entropy")
FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

SYMBOL_LIMIT = 2.0**23  # positions this far from the origin are not quantised
RAW = 255  # the exception count that marks a raw chunk
SLACK = 32  # zero bytes that end a buffer, so that vector loads may run past the last chunk
SPARSE_TAIL = 0x8000  # set in a unary stream's length when its zero bytes are left out

# Where each field of a chunk's header word starts. The exception count is at bit 0.
CENTRE_AT, MODE_BASE_AT, MODE_PLANES_AT, ANCHOR_PLANES_AT, FAR_AT = 8, 16, 23, 26, 31

# The kinds of block in the entropy coder.
PLANES_ONLY, FROM_LOWEST, FROM_BLEND, FROM_PREVIOUS = range(4)

# What a rectified positive value becomes if it rounds to 0. These survive flush-to-zero arithmetic.
TINY = {torch.float16: 2.0**-24, torch.bfloat16: 2.0**-126, torch.float32: 2.0**-126, torch.float64: 2.0**-1022}


def dense_floats(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.dtype not in FLOAT_TYPES:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise CometError(f"The codec takes float16, bfloat16, float32 and float64 tensors, not {found}.")
    is_plain = type(x) is Tensor and x.layout is torch.strided and not (x.requires_grad or x.is_neg())
    return x if is_plain and is_dense(x.shape, x.stride()) else dense(x)


@functools.lru_cache(maxsize=4096)
def largest_size(layout: Layout, item_size: int) -> int:
    """The most bytes that a packed tensor takes: every chunk raw, with its header and directory entry."""
    return -(-layout.count * item_size // 4) * 4 + 10 * layout.chunks + SLACK


@functools.lru_cache(maxsize=4096)
def check_addressable(layout: Layout, item_size: int) -> None:
    """The directory holds 32-bit word offsets."""
    if largest_size(layout, item_size) > 4 * 2**32:
        raise CometError(f"A tensor of shape {tuple(layout.shape)} could pack to over 16 GiB. Compress it in slices.")


class Buffer:
    """The bytes of a packed tensor. A back end that learns their number late overrides `settle`."""

    def __init__(self, data: Tensor) -> None:
        self.data = data  # uint8; always decodable in stream order, but may be oversized until settled

    def settle(self) -> Tensor:
        """The bytes in an allocation of exactly their size. May wait for the device."""
        return self.data

    def expected_size(self) -> int:
        """Their number or, while only the device knows it, a forecast. Waits only if there is none."""
        return self.data.numel()


@dataclass(eq=False)
class Packed:
    """A floating-point tensor, compressed within an error bound."""

    buffer: Buffer
    layout: Layout
    dtype: torch.dtype
    grid: Grid
    coder: str
    version: int = FORMAT_VERSION

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    @property
    def device(self) -> torch.device:
        return self.buffer.data.device

    @property
    def nbytes(self) -> int:
        """The memory held, without the grid, which the slices of a batch share. May wait for a GPU."""
        return self.buffer.settle().numel()

    @property
    def expected_bytes(self) -> int:
        """`nbytes` or, until a GPU has reported that, what the same site took a step ago."""
        return self.buffer.expected_size()


@dataclass(frozen=True, eq=False)
class PackedBits:
    """A mask or pooling offsets, stored exactly as bit planes of 32 elements."""

    words: Tensor  # int32
    layout: Layout
    window: Window | None = None  # None for a mask

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    @property
    def device(self) -> torch.device:
        return self.words.device

    @property
    def nbytes(self) -> int:
        return 4 * self.words.numel()
