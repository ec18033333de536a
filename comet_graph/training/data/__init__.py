"""Reads what `--data` names: class folders, idx files, CIFAR or .npz arrays."""

import zlib
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data import cifar, folders, idx, npz
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, holds_files, length, select

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def read(path: Path, validation_path: Path | None = None, validation_share: float = 0.1) -> Data:
    """Data with no validation part of its own gives up `validation_share` of its samples for one."""
    data = _read_any(path)
    if validation_path is not None:
        data.validation = _validation_from(_read_any(validation_path), data, validation_path)
    if data.validation is None and validation_share > 0:
        data.train, data.validation = _hold_out(data.train, validation_share)
    if data.validation is not None:
        _check_alike(data.train, data.validation, validation_path or path)
    return data


def _read_any(path: Path) -> Data:
    if not path.exists():
        raise CometError(f"{path} doesn't exist. Give --data a folder or an .npz file.")
    if path.is_file():
        if path.name.lower().endswith(_ARCHIVES):
            raise CometError(f"{path} is an archive. Unpack it, and give --data the folder.")
        if path.suffix.lower() != ".npz":
            raise CometError(f"{path} is not an .npz file. For other formats, give --data the folder that holds them.")
        return npz.read_file(path)
    for reader in (idx.read, cifar.read, npz.read_folder, folders.read):
        if data := reader(path):
            return data
    raise CometError(
        f"{path} holds no data that can be trained on. Expected one folder of images per class (perhaps under "
        "train/ and val/), MNIST-style idx files, CIFAR batches or .npz arrays. LMDB and LevelDB are not read: "
        "use the files that they were made from."
    )


def _validation_from(other: Data, data: Data, path: Path) -> Split:
    split = other.validation or other.train
    if other.class_names is None or data.class_names is None:
        return split
    return folders.renumber(split, other.class_names, data.class_names, path)


def _hold_out(split: Split, share: float) -> tuple[Split, Split | None]:
    """The same samples are held out whatever the seed, so that runs can be compared."""
    count = length(split)
    held = np.zeros(count, bool)
    if SAMPLES in split and holds_files(split[SAMPLES]):
        # Ranking by name keeps the choice nearly the same when files come or go.
        rank = np.array([zlib.crc32(Path(file).name.encode(errors="replace")) for file in split[SAMPLES]])
        for label in np.unique(split[TARGETS]):
            rows = np.flatnonzero(split[TARGETS] == label)
            held[rows[np.argsort(rank[rows], kind="stable")[: _held_count(len(rows), share)]]] = True
    else:
        held[np.random.default_rng(0).permutation(count)[: _held_count(count, share)]] = True
    return (select(split, ~held), select(split, held)) if held.any() else (split, None)


def _held_count(count: int, share: float) -> int:
    return min(max(1, round(count * share)), count - 1)


def _check_alike(train: Split, validation: Split, path: Path) -> None:
    for name, array in train.items():
        if name not in validation:
            raise CometError(f"{path}: the training data has an array {name!r}, and the validation data doesn't.")
        other = validation[name]
        both_files = holds_files(array) and holds_files(other)
        same_scale = (array.dtype == np.uint8) == (other.dtype == np.uint8) or name == TARGETS
        if not both_files and (array.shape[1:] != other.shape[1:] or not same_scale):
            raise CometError(
                f"{path}: {name!r} is {array.dtype} {array.shape[1:]} for training but {other.dtype} "
                f"{other.shape[1:]} for validation. Store both alike."
            )
