"""NumPy's files. An .npy array stays on disk; an .npz archive is compressed as a whole, and is read into memory."""

import tokenize
import zipfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.named import Found
from comet_graph.training.data.stored import Stored

_DAMAGE = (OSError, ValueError, EOFError, OverflowError, SyntaxError, tokenize.TokenError)


def read_npz(file: Path) -> list[Found]:
    if not zipfile.is_zipfile(file):
        raise CometError(f"{file} is cut short or is not an .npz file. Save it again with numpy.savez.")
    try:
        with np.load(file, allow_pickle=False) as archive:
            arrays = {key: np.asarray(archive[key]) for key in archive.files}
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise CometError(f"{file} can't be read ({error}). Save plain numeric arrays with numpy.savez.") from error
    except MemoryError as error:
        raise CometError(f"{file} doesn't fit in memory. Unzip it, and give --data the folder.") from error
    return [Found(key, file, x.astype(x.dtype.newbyteorder("="), copy=False)) for key, x in arrays.items()]


def read_npy(file: Path, key: str) -> Found:
    """A file that can't be read is refused only if it is used, since folders often hold pickled notes too."""
    try:
        array = _mapped(file)
    except _DAMAGE as error:
        fault = f"is cut short, or is not an .npy array of numbers ({error}). Save it again with numpy.save"
        return Found(key, file, np.zeros(1), fault=fault)
    return Found(key, file, Stored(partial(_read, file, array.shape), array.shape, array.dtype.newbyteorder("=")))


def _mapped(file: Path) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


def _read(file: Path, shape: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
    """Maps the file anew each time: a map that stayed open would keep every page it had touched resident."""
    try:
        array = _mapped(file)
        if array.shape != shape:
            raise ValueError(f"its shape was {shape} and is now {array.shape}")
        return np.asarray(array[rows])
    except _DAMAGE as error:
        raise CometError(f"{file} can no longer be read ({error}). Restore it.") from error
