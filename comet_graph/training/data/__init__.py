"""Reads what `--data`, or else a Caffe net's data layers, name."""

import zlib
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.recipe import Feed
from comet_graph.training.data import array_files, cifar, databases, folders, idx, layers, lists
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, check_alike, holds_files, length, select
from comet_graph.training.data.named import Choice

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_LISTS = (".txt", ".list", ".lst")
_BY_USUAL_NAMES = Choice()


def read(
    path: Path, validation_path: Path | None = None, validation_share: float = 0.1, choice: Choice = _BY_USUAL_NAMES
) -> Data:
    """Data with no validation part of its own gives up `validation_share` of its samples for one."""
    return _with_validation(_read_any(path, choice), path, validation_path, validation_share, choice)


def read_layers(
    train: Feed, test: Feed | None, validation_path: Path | None, validation_share: float, choice: Choice
) -> Data:
    data = layers.read(train, None if validation_path else test, choice)
    if validation_path and len(train.blobs) > 1:  # other data has its labels under the standard name
        data.train[TARGETS] = data.train.pop(train.blobs[1])
    return _with_validation(data, (test or train).source, validation_path, validation_share, choice)


def _with_validation(data: Data, place: object, path: Path | None, share: float, choice: Choice) -> Data:
    if path is not None:
        data.validation = _validation_from(_read_any(path, choice), data, path)
    if data.validation is None and share > 0:
        data.train, data.validation = _hold_out(data.train, share)
    for role in (SAMPLES, TARGETS):
        check_alike(data, role, path or place)
    return data


def _read_any(path: Path, choice: Choice) -> Data:
    if not path.exists():
        raise CometError(f"{path} doesn't exist. Check the path.")
    if path.is_file() and not databases.is_lmdb(path):
        return _read_file(path, choice)
    if path.is_file():
        return _without_names(Data(databases.read_database(path)), path, choice)
    # Arrays that lie among image folders are usually notes on them, unless their names or the flags say otherwise.
    arrays_first = choice.samples or choice.targets or (path / "train.npz").is_file()
    if arrays_first and (data := array_files.read_folder(path, choice)):
        return data
    found = idx.read(path) or cifar.read(path) or folders.read(path)
    if found is None or len(found.class_names or ()) == 1:  # a lone folder of images may hold just plots of the data
        found = databases.read(path) or found
        if (found is None or found.class_names) and (data := array_files.read_folder(path, choice)):
            return data
    if found:
        return _without_names(found, path, choice)
    raise CometError(
        f"{path} holds no data that can be trained on. Expected one folder of images per class (perhaps under "
        "train/ and val/), an LMDB, HDF5 or NetCDF-4 files, .npy or .npz arrays, idx files or CIFAR batches."
    )


def _read_file(file: Path, choice: Choice) -> Data:
    if file.name.lower().endswith(_ARCHIVES):
        raise CometError(f"{file} is an archive. Unpack it, and give --data the folder.")
    if array_files.is_array_file(file):
        return array_files.read_file(file, choice)
    if file.suffix.lower() not in _LISTS:
        raise CometError(
            f"{file} is not an HDF5, NetCDF-4, .npy or .npz file, or a .txt list of files. "
            "For other formats, give --data the folder that holds them."
        )
    if lists.lists_images(file):
        return _without_names(Data(lists.read_images(file), augment=("crop", "flip")), file, choice)
    return array_files.read_listed(lists.read_paths(file), file, choice)


def _without_names(data: Data, path: Path, choice: Choice) -> Data:
    if choice.samples or choice.targets:
        raise CometError(f"{path} has no named arrays to choose from. Leave out --samples and --targets.")
    return data


def _validation_from(other: Data, data: Data, path: Path) -> Split:
    split = other.validation or other.train
    if other.class_names is None or data.class_names is None:
        return split
    return folders.renumber(split, other.class_names, data.class_names, path)


def _hold_out(split: Split, share: float) -> tuple[Split, Split | None]:
    """The same samples are held out whatever the seed, so that runs can be compared."""
    count = length(split)
    held = np.zeros(count, bool)
    files, labels = split.get(SAMPLES), split.get(TARGETS)
    if isinstance(files, np.ndarray) and holds_files(files) and isinstance(labels, np.ndarray):
        # Ranking by name keeps the choice nearly the same when files come or go.
        rank = np.array([zlib.crc32(Path(file).name.encode(errors="replace")) for file in files])
        for label in np.unique(labels):
            rows = np.flatnonzero(labels == label)
            held[rows[np.argsort(rank[rows], kind="stable")[: _held_count(len(rows), share)]]] = True
    else:
        held[np.random.default_rng(0).permutation(count)[: _held_count(count, share)]] = True
    return (select(split, ~held), select(split, held)) if held.any() else (split, None)


def _held_count(count: int, share: float) -> int:
    return min(max(1, round(count * share)), count - 1)
