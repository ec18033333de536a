"""Arrays that stay on disk, and the few operations that work alike on them and on arrays in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from comet_graph.errors import CometError

MAX_ROWS = 2**28  # an epoch's order is held in memory
MAX_ROW_BYTES = 2**33
SURVEY_BYTES = 2**28  # of one array, read before the first step
_BLOCK_BYTES = 2**22


@dataclass(frozen=True, eq=False)
class Stored:
    """Reads rows when it is indexed. It keeps no file open, so it can be forked or pickled into a loader process."""

    read: Callable[[np.ndarray], np.ndarray]  # takes distinct rows in ascending order
    shape: tuple[int, ...]
    dtype: np.dtype
    row_cost: int = 0  # the bytes read for a row, if that is more than its own
    from_caffe: bool = False  # pictures have their channels first, and already the size that a data layer expects

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        distinct, places = np.unique(numbers, return_inverse=True)
        return self.read(distinct).astype(self.dtype, copy=False)[places]


Array = np.ndarray | Stored


def check_size(array: Array, place: str) -> None:
    if len(array) > MAX_ROWS:
        raise CometError(f"{place} has {len(array):,} samples, and the limit is {MAX_ROWS:,}. Train on a part of it.")
    if _row_bytes(array) > MAX_ROW_BYTES:
        raise CometError(
            f"{place} has shape {array.shape}, and the limit for one sample is {MAX_ROW_BYTES // 2**30} GiB. "
            "Store it with the samples along the first axis."
        )


def picked(array: Array, rows: np.ndarray) -> Array:
    """`array[rows]`, without reading anything."""
    if isinstance(array, np.ndarray):
        return array[rows]
    return replace(array, read=partial(_read_picked, array, rows), shape=(len(rows), *array.shape[1:]))


def _read_picked(array: Stored, chosen: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array[chosen[rows]]


def mapped(function: Callable[..., np.ndarray], *arrays: Array) -> Array:
    """`function(*arrays)`, applied as rows are read. It must treat each row alone, and be picklable."""
    on_disk = [array for array in arrays if isinstance(array, Stored)]
    if not on_disk:
        return function(*arrays)
    read = partial(_read_mapped, function, arrays)
    first = read(np.arange(1))
    shape = (len(arrays[0]), *first.shape[1:])
    return replace(on_disk[0], read=read, shape=shape, dtype=first.dtype, row_cost=sum(map(_row_bytes, arrays)))


def _read_mapped(function: Callable[..., np.ndarray], arrays: Sequence[Array], rows: np.ndarray) -> np.ndarray:
    return function(*(array[rows] for array in arrays))


def joined(parts: Sequence[Array]) -> Array:
    """The parts, one after another."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *map(len, parts)])
    dtype = np.result_type(*{part.dtype for part in parts})
    return Stored(partial(_read_joined, parts, starts), (int(starts[-1]), *parts[0].shape[1:]), dtype)


def _read_joined(parts: Sequence[Array], starts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    owners = np.searchsorted(starts, rows, side="right") - 1
    return np.concatenate([parts[owner][rows[owners == owner] - starts[owner]] for owner in np.unique(owners)])


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` evenly spaced rows, with the first and the last, since data is often sorted by class."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def is_surveyed_whole(array: Array) -> bool:
    return isinstance(array, np.ndarray) or len(array) * _row_bytes(array) <= SURVEY_BYTES


def survey(array: Array) -> Iterator[np.ndarray]:
    """Every row, a few at a time; or rows from all over, if reading all would hold up the start."""
    size = _row_bytes(array)
    chosen = None if is_surveyed_whole(array) else spread(len(array), max(2, min(SURVEY_BYTES // size, 2**16)))
    step = max(1, min(_BLOCK_BYTES // size, 2**16))
    for start in range(0, len(array if chosen is None else chosen), step):
        block = slice(start, start + step)
        yield array[block if chosen is None else chosen[block]]


def _row_bytes(array: Array) -> int:
    own = max(1, math.prod(array.shape[1:]) * array.dtype.itemsize)
    return max(own, array.row_cost) if isinstance(array, Stored) else own
