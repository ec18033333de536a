"""A data set, whatever format it came from."""

from dataclasses import dataclass

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.stored import Array, Stored, picked

SAMPLES = "x"
TARGETS = "y"

# Arrays of equal length. SAMPLES holds either numbers or image files. Any key
# other than SAMPLES and TARGETS is the name of one of the network's inputs.
Split = dict[str, Array]


@dataclass
class Data:
    train: Split
    validation: Split | None = None
    class_names: list[str] | None = None
    augment: tuple[str, ...] = ()  # what is usual for this kind of data
    from_layers: bool = False  # a Caffe net's data layers named it, and its other keys are their blobs

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.validation) if split]


def length(split: Split) -> int:
    return len(next(iter(split.values())))


def select(split: Split, rows: np.ndarray) -> Split:
    """`rows` holds numbers, or is a mask."""
    numbers = np.flatnonzero(rows) if rows.dtype == bool else rows
    return {name: picked(array, numbers) for name, array in split.items()}


def holds_files(array: Array) -> bool:
    """Paths of image files, or the files' bytes from a database."""
    return array.dtype.kind in "UO"


def is_from_caffe(array: Array) -> bool:
    return isinstance(array, Stored) and array.from_caffe


def smaller_end_is_last(shape: tuple[int, ...]) -> bool:
    """Whether one picture of three dimensions has its channels last: it has fewer of them than rows."""
    return shape[-1] < shape[0]


def is_dense(shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape can have a value for each pixel of its sample."""
    return sum(size > 1 for size in shape[1:]) > 1


def check_alike(data: Data, name: str, place: object) -> None:
    """Refuses an array that validation lacks, or stores in another way than training."""
    if data.validation is None or name not in data.train:
        return
    if name not in data.validation:
        raise CometError(f"{place}: the training data has an array {name!r}, and the validation data doesn't.")
    array, other = data.train[name], data.validation[name]
    if holds_files(array) and holds_files(other):
        return
    same_scale = (array.dtype == np.uint8) == (other.dtype == np.uint8) or name == TARGETS
    if array.shape[1:] != other.shape[1:] or not same_scale or holds_files(array) or holds_files(other):
        raise CometError(
            f"{place}: {name!r} is {described(array)} for training but {described(other)} for validation. "
            "Store both alike."
        )


def described(array: Array) -> str:
    return "image files" if holds_files(array) else f"{array.dtype} {array.shape[1:]}"
