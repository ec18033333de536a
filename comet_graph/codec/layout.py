"""How a tensor's elements, taken in memory order, fall into blocks, chunks and channels."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from comet_graph.errors import CometError

BLOCK = 32  # values in a block, and blocks in a chunk
CHUNK = BLOCK * BLOCK

Rows = tuple[int, int] | None


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick: the functions below hand out the same one again
class Layout:
    """A dense tensor's shape and strides, with what the format derives from them.

    Memory is read as a matrix with `columns` columns. A block is 32 consecutive rows of one column,
    so slot j of block k is element (k // columns * 32 + j) * columns + k % columns.
    Element i belongs to channel i // inner % channels.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    count: int
    columns: int
    channels: int
    inner: int
    chunks: int

    def span(self, rows: Rows) -> tuple[int, tuple[int, ...]] | None:
        """The first element and the shape of `rows`, or None if they are scattered through memory."""
        if rows is None:
            return 0, self.shape
        first, last = rows
        if not self.shape or not 0 <= first <= last <= self.shape[0]:
            raise CometError(f"Rows {first} to {last} are not inside a tensor of shape {tuple(self.shape)}.")
        shape = (last - first, *self.shape[1:])
        if last - first == self.shape[0] or 0 in shape:
            return 0, shape
        if self.strides[0] * self.shape[0] != self.count:
            return None
        return first * self.strides[0], shape

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Uninitialised memory for the whole tensor or a span of it."""
        return torch.empty_strided(shape, self.strides, dtype=dtype, device=device)

    def matches(self, x: Tensor) -> bool:
        """Whether x, which has the shape of a span, lies in memory in this layout's order."""
        strides = x.stride()
        if strides == self.strides:
            return True
        return _agree(x.shape, strides, self.strides)

    def chunk_range(self, start: int, stop: int) -> tuple[int, int]:
        """The chunks that hold elements `start` to `stop`."""
        band = BLOCK * self.columns
        first_block, last_block = start // band * self.columns, -(-stop // band) * self.columns
        return first_block // BLOCK, -(-last_block // BLOCK)


@functools.lru_cache(maxsize=4096)
def _agree(shape: torch.Size, strides: tuple[int, ...], others: tuple[int, ...]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, others, strict=True))


def dense(x: Tensor) -> Tensor:
    """x without gaps or overlaps in memory, and outside autograd. Copies only if it must."""
    if x.layout != torch.strided:
        raise CometError(f"The codec takes strided tensors, not {x.layout}. Call to_dense() first.")
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(x, FakeTensor):
        raise CometError(f"A {type(x).__name__} has no memory of its own for the codec to read. Pass a plain tensor.")
    if x.requires_grad:
        x = x.detach()
    if x.is_neg() or not (x.is_contiguous() or is_dense(x.shape, x.stride())):
        return x.clone()
    return x


def in_memory_order(x: Tensor) -> Tensor:
    """A flat view of a dense tensor."""
    return x.as_strided((x.numel(),), (1,))


@functools.lru_cache(maxsize=4096)
def layout_of(shape: torch.Size, strides: tuple[int, ...], per_channel: bool = False) -> Layout:
    count = math.prod(shape)
    channels = shape[1] if len(shape) > 1 and count else 1
    inner = strides[1] if channels > 1 else max(count, 1)
    columns = _columns(shape, strides, per_channel) if count else 1
    blocks = -(-count // (BLOCK * columns)) * columns
    return Layout(shape, strides, count, columns, channels, inner, -(-blocks // BLOCK))


@functools.lru_cache(maxsize=4096)
def layout_by_channel(shape: torch.Size, strides: tuple[int, ...]) -> Layout | None:
    """A column for each channel, however few the rows. None unless the tensor is dense with channels innermost."""
    if len(shape) < 2 or shape[1] < 2 or strides[1] != 1 or 0 in shape or not is_dense(shape, strides):
        return None
    count, channels = math.prod(shape), shape[1]
    blocks = -(-count // (BLOCK * channels)) * channels
    return Layout(shape, strides, count, channels, channels, 1, -(-blocks // BLOCK))


def _columns(shape: torch.Size, strides: tuple[int, ...], per_channel: bool) -> int:
    """Values of one channel or feature are alike, so blocks run across them where these are innermost."""
    if len(shape) > 1 and shape[1] > 1 and strides[1] == 1:
        columns = shape[1]
    elif len(shape) == 3 and strides[2] == 1 and not per_channel and shape[2] % 8 == 0 and shape[2] <= 8192:
        columns = shape[2]  # most likely [batch, tokens, features]
    else:
        return 1
    rows = math.prod(shape) // columns
    padding = -rows % BLOCK
    return columns if 6 * padding <= rows else 1


@functools.lru_cache(maxsize=4096)
def is_dense(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
