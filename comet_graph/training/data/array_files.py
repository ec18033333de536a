"""Finds the files of named arrays that `--data` means: one file, a list of them, or a folder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from comet_graph.training.data import hdf5, named, names, numpy_files
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data
from comet_graph.training.data.named import Choice, Found

_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4")


def is_array_file(file: Path) -> bool:
    return file.is_file() and (file.suffix.lower() in _SUFFIXES or hdf5.is_hdf5(file))


def read_file(file: Path, choice: Choice) -> Data:
    if not _is_npy(file):
        return named.assemble(_arrays_in(file), file, choice)
    found = [numpy_files.read_npy(file, SAMPLES)]
    if choice.targets:
        beside = [file.parent / (name.removesuffix(".npy") + ".npy") for name in choice.targets]
        choice = replace(choice, targets=[f"target {number}" for number in range(len(beside))])
        found += map(numpy_files.read_npy, beside, choice.targets)
    elif targets := _targets_beside(file):
        found.append(numpy_files.read_npy(targets, TARGETS))
        found += _held_out_beside(file)
    return named.assemble(found, file, replace(choice, samples=()))


def read_listed(files: Sequence[Path], place: Path, choice: Choice) -> Data:
    return named.assemble([item for file in files for item in _arrays_in(file)], place, choice, one_series=True)


def read_folder(folder: Path, choice: Choice) -> Data | None:
    """Such as x_train.npy, train.h5 or train/0001.nc, each with its like for validation."""
    places = [folder, *(child for child in _children(folder) if child.is_dir() and names.part_of(child.name))]
    files = [file for place in places for file in _children(place) if file.suffix.lower() in _SUFFIXES]
    keys = {file: file.relative_to(folder).with_suffix("").as_posix() for file in files if file.is_file()}
    parts = {file: names.part_of(key) for file, key in keys.items()}
    if names.TRAIN in parts.values():
        parts = {file: part for file, part in parts.items() if part}
    bare = {file: names.divide(keys[file])[1] for file in parts if _is_npy(file)}
    # In mnist_x.npy and mnist_y.npy, the first words say nothing.
    words = {file: re.split(r"[ _.-](?=[^ _.-]*$)", name) for file, name in bare.items()}
    if len({tuple(pair[:-1]) for pair in words.values()}) == 1 and not (choice.samples or choice.targets):
        has_samples = any(pair[-1].lower() in names.ALIASES[SAMPLES] for pair in words.values())
        bare = {file: pair[-1] for file, pair in words.items()} if has_samples else bare
    found = []
    for file, part in parts.items():
        arrays = [numpy_files.read_npy(file, bare[file] or SAMPLES)] if _is_npy(file) else _arrays_in(file)
        found += [replace(item, part=part) for item in arrays]
    return named.assemble(found, folder, choice) if parts else None


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not names.is_clutter(child.name))


def _is_npy(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def _arrays_in(file: Path) -> list[Found]:
    return numpy_files.read_npz(file) if file.suffix.lower() == ".npz" else hdf5.read(file)


def _held_out_beside(file: Path) -> list[Found]:
    """X_test.npy and its targets, for X_train.npy."""
    own_part, name = names.divide(file.stem.lower())
    found = []
    for other in filter(_is_npy, _children(file.parent) if own_part == names.TRAIN else ()):
        part, other_name = names.divide(other.stem.lower())
        if part in names.HELD_OUT and other_name == name and (targets := _targets_beside(other)):
            pair = numpy_files.read_npy(other, SAMPLES), numpy_files.read_npy(targets, TARGETS)
            found += [replace(item, part=part) for item in pair]
    return found


def _targets_beside(file: Path) -> Path | None:
    """y_train.npy for x_train.npy: the same name, with a word for targets in place of the word for samples."""

    def without(role: str, path: Path) -> tuple[str | None, str] | None:
        part, name = names.divide(path.stem.lower())
        rest, count = re.subn(rf"(?<![a-z])({'|'.join(names.ALIASES[role])})(?![a-z])", "", name, count=1)
        return (part, rest.strip(" _.-")) if count else None

    wanted = without(SAMPLES, file) or names.divide(file.stem.lower())
    others = (other for other in _children(file.parent) if _is_npy(other) and other.name != file.name)
    matches = [other for other in others if without(TARGETS, other) == wanted]
    return matches[0] if len(matches) == 1 else None
