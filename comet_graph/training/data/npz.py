"""NumPy .npz arrays, under the names that Keras, MedMNIST and most scripts give them."""

import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, length

_PARTS = ("train", "val", "valid", "validation", "test")  # after train, in order of preference
_PART = "|".join(_PARTS)
_KEY = re.compile(rf"(?:(?P<before>{_PART})_)?(?P<name>.*?)(?:_(?P<after>{_PART}))?", re.DOTALL)
_ROLES = {
    **dict.fromkeys(("x", "images", "image", "inputs", "data", "features", "arr_0"), SAMPLES),
    **dict.fromkeys(("y", "labels", "label", "targets", "target", "masks", "mask", "arr_1"), TARGETS),
}


def read_folder(folder: Path) -> Data | None:
    """train.npz, with val.npz or test.npz beside it."""
    if not (folder / "train.npz").is_file():
        return None
    data = read_file(folder / "train.npz")
    other = next((file for part in _PARTS[1:] if (file := folder / f"{part}.npz").is_file()), None)
    if other is not None:
        data.validation = read_file(other).train
    return data


def read_file(file: Path) -> Data:
    parts: dict[str, Split] = {}
    for key, array in _load(file).items():
        match = _KEY.fullmatch(key)
        assert match is not None  # every part of the pattern may be empty
        parts.setdefault(match["before"] or match["after"] or "train", {})[match["name"]] = array
    splits = [split for part in _PARTS if part in parts and (split := _tidy(parts[part], file))]
    if not splits:
        raise CometError(f"{file} holds no samples. Save them with numpy.savez(file, x=samples, y=targets).")
    return Data(splits[0], splits[1] if len(splits) > 1 else None)


def _load(file: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(file):
        raise CometError(f"{file} is cut short or is not an .npz file. Save it again with numpy.savez.")
    try:
        with np.load(file, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CometError(f"{file} can't be read ({error}). Save plain numeric arrays with numpy.savez.") from error


def _tidy(arrays: Split, file: Path) -> Split:
    """Give the samples and targets their standard names, and drop what isn't one row per sample."""
    split = {name: array for name, array in arrays.items() if array.ndim and array.dtype.kind in "biuf"}
    for alias, role in _ROLES.items():
        name = next((name for name in arrays if name.lower() == alias), None)
        if name is None or (role in split and name != role):
            continue
        if name not in split:
            raise CometError(f"{file}: {name!r} should be an array of numbers, not {arrays[name].dtype}.")
        split[role] = split.pop(name)
    if not split:
        return split
    count = length(split)
    if SAMPLES in split and len(split[SAMPLES]) != count:
        raise CometError(f"{file} has {len(split[SAMPLES])} samples but {count} targets.")
    return {
        name: array.astype(array.dtype.newbyteorder("="), copy=False)
        for name, array in split.items()
        if len(array) == count > 0
    }
