"""Text files that list other files: HDF5 files, or images with their labels, as Caffe's data layers take them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data import images
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Split
from comet_graph.training.data.stored import Stored

MAX_BYTES = 2**31
_LABELLED = re.compile(r"(.+?)\s+([-+]?\d{1,18})(?:\.0*)?")


def lists_images(file: Path) -> bool:
    first = next(_lines(file))[1]
    return bool(_LABELLED.fullmatch(first)) or any(suffix in first.lower() for suffix in images.EXTENSIONS)


def read_paths(file: Path) -> list[Path]:
    found: list[Path] = []
    for number, line in _lines(file):
        # Caffe splits at any space, but a line that names one file is taken whole.
        paths = [_find(line, file)] if _find(line, file) else [_find(word, file) for word in line.split()]
        if None in paths:
            raise CometError(f"{file}, line {number}: {line[:200]} doesn't exist. {_where(file)}")
        found += filter(None, paths)
    return found


def read_images(file: Path, root: str = "") -> Split:
    """Each line is a path, a space and a label. `root` goes in front of each path."""
    names, labels = [], []
    for number, line in _lines(file):
        if not (match := _LABELLED.fullmatch(line)):
            raise CometError(f"{file}, line {number}: expected a path, a space and a whole number, not {line[:200]!r}.")
        names.append(os.fsencode(match[1].replace("\\", "/")))
        labels.append(int(match[2]))
    prefix = _prefix([os.fsdecode(name) for name in names[:100]], root.replace("\\", "/"), file)
    paths = Stored(partial(_paths, prefix, np.array(names)), (len(names),), np.dtype(object))
    images.check_files([paths])
    return {SAMPLES: paths, TARGETS: np.array(labels)}


def _paths(prefix: str, names: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.array([prefix + os.fsdecode(name) for name in names[rows]], object)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if file.stat().st_size > MAX_BYTES:
        raise CometError(f"{file} is larger than {MAX_BYTES // 2**30} GiB, the limit for a list. Check the path.")
    empty = True
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
        for number, line in enumerate(text, 1):
            if "\0" in line:
                raise CometError(f"{file} should be a text file that lists other files. Save it as UTF-8.")
            if line.strip() and not line.startswith("#"):
                empty = False
                yield number, line.strip()
    if empty:
        raise CometError(f"{file} lists nothing. Put one file on each line.")


def _folders(file: Path) -> list[Path]:
    """Caffe reads from the folder that it runs in, which is usually the list's or some way above it."""
    return [Path.cwd(), *file.absolute().parents]


def _find(written: str, file: Path) -> Path | None:
    candidates = (folder / written.replace("\\", "/") for folder in _folders(file))
    return next((path for path in candidates if os.path.isfile(path)), None)


def _prefix(names: Sequence[str], root: str, file: Path) -> str:
    """One for the whole list, so that images of the same name in two folders are never mixed."""
    prefixes = [""] if os.path.isabs(root + names[0]) and not root else []
    prefixes += [os.path.join(folder, root) + end for folder in _folders(file) for end in ("", "/")]
    for prefix in prefixes:
        if any(os.path.isfile(prefix + name) for name in names):
            return prefix
    raise CometError(f"{file} lists {(root + names[0])[:200]}, which doesn't exist. {_where(file)}")


def _where(file: Path) -> str:
    return f"Paths count from the current folder, or else from {file.parent} or a folder above it."
