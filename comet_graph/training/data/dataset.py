"""A data set in memory, whatever format it came from."""

from dataclasses import dataclass

import numpy as np

SAMPLES = "x"
TARGETS = "y"

# Arrays of equal length. SAMPLES holds either numbers or the paths of image files. Any key
# other than SAMPLES and TARGETS is the name of one of the network's inputs.
Split = dict[str, np.ndarray]


@dataclass
class Data:
    train: Split
    validation: Split | None = None
    class_names: list[str] | None = None
    augment: tuple[str, ...] = ()  # what is usual for this kind of data


def length(split: Split) -> int:
    return len(split[TARGETS]) if TARGETS in split else len(next(iter(split.values())))


def select(split: Split, rows: np.ndarray) -> Split:
    return {name: array[rows] for name, array in split.items()}


def holds_files(array: np.ndarray) -> bool:
    return array.dtype.kind == "U"


def smaller_end_is_last(shape: tuple[int, ...]) -> bool:
    """Whether one picture of three dimensions has its channels last: it has fewer of them than rows."""
    return shape[-1] < shape[0]
