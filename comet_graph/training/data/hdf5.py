"""HDF5 files, which NetCDF-4 files are too."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.named import Found
from comet_graph.training.data.stored import Stored

MAX_ENTRIES = 10_000  # arrays and groups in one file
_MAX_DEPTH = 16  # links can make a loop
_NETCDF_FILLS = (9.969209968386869e36, -32767, -2147483647)  # what it leaves where nothing was written
_ROWS_AT_ONCE = 256  # HDF5 takes quadratic time to select scattered rows


def is_hdf5(file: Path) -> bool:
    import h5py

    return bool(h5py.is_hdf5(file))


def read(file: Path) -> list[Found]:
    """Describes the file's arrays, and reads none of them."""
    with file.open("rb") as stream:
        if stream.read(3) == b"CDF":
            raise CometError(f"{file} is in NetCDF's classic format. Convert it: nccopy -k nc4 {file.name} NEW.nc")
    with _opened(file) as root:
        return [item for key, dataset in _datasets(root, file) for item in _found(key, dataset, file)]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(file, "r", locking=False) as root:  # many clusters' file systems have no locks
            yield root
    except (OSError, RuntimeError, KeyError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise CometError(f"{file} is cut short, damaged or not an HDF5 file ({error}). Copy it again.") from error


def _datasets(root: Any, file: Path) -> Iterator[tuple[str, Any]]:
    """Unlike h5py's own walk, this follows links. A broken one comes as None."""
    import h5py

    groups, count = [("", root)], 0
    while groups:
        prefix, group = groups.pop()
        count += len(group)
        if count > MAX_ENTRIES:
            raise CometError(
                f"{file} has more than {MAX_ENTRIES:,} arrays and groups, which is the limit. "
                "Store the samples in one array, along its first axis."
            )
        for name in group:
            item = group.get(name)
            if isinstance(item, h5py.Group):
                groups += [(f"{prefix}{name}/", item)] if prefix.count("/") < _MAX_DEPTH else []
            elif item is None or (isinstance(item, h5py.Dataset) and item.shape and not _is_axis(item)):
                yield f"{prefix}{name}", item


def _is_axis(dataset: Any) -> bool:
    """NetCDF stores each dimension as an array, and often calls them x and y."""
    return bool(dataset.is_scale) and dataset.ndim == 1


def _found(key: str, dataset: Any, file: Path) -> list[Found]:
    if dataset is None:
        return [Found(key, file, np.zeros(1), fault="is a link to something that is missing. Restore that file")]
    found = []
    fault, caution = _fault(dataset, file), _caution(dataset)
    for field in dataset.dtype.names or [None]:  # each column of a table is an array
        dtype = dataset.dtype[field] if field else dataset.dtype
        coding = _Coding.of(dataset) if dtype.kind in "iuf" else _Coding()
        decoded = coding.decode(np.zeros(0, dtype.base)).dtype.newbyteorder("=")
        array = Stored(partial(_read, file, key, field, coding), dataset.shape + dtype.shape, decoded)
        name = key.replace("_nc4_non_coord_", "")  # NetCDF's mark for a variable with a dimension's name
        found.append(Found(f"{name}/{field}" if field else name, file, array, fault=fault, caution=caution))
    return found


def _fault(dataset: Any, file: Path) -> str | None:
    """HDF5 reads data that isn't there as zeros, without a word."""
    import h5py

    if dataset.is_virtual:
        for name in {source.file_name for source in dataset.virtual_sources()} - {"."}:
            if not any(path.is_file() for path in (Path(name), file.parent / name, file.parent / Path(name).name)):
                return f"takes its data from {name}, which is missing. Put that file beside it"
    elif dataset.size and not dataset.external and not dataset.id.get_storage_size():
        return "was created, but nothing was written to it. Write the file again"
    properties = dataset.id.get_create_plist()
    for number, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            return (
                f"is compressed with the filter {name.decode(errors='replace') or number}, which h5py lacks. "
                "Install hdf5plugin, and set HDF5_PLUGIN_PATH to its plugins folder"
            )
    return None


def _caution(dataset: Any) -> str | None:
    if not dataset.chunks:
        return None
    expected = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    if (written := dataset.id.get_num_chunks()) < expected:
        return f"has only {written:,} of its {expected:,} chunks, and the others read as {dataset.fillvalue}"
    rows = min(dataset.chunks[0], len(dataset))
    if dataset.compression and rows >= 16 and rows * dataset.nbytes // max(1, len(dataset)) > 2**20:
        chunk = "x".join(map(str, (1, *dataset.shape[1:])))
        return (
            f"is compressed {rows:,} samples at a time, so shuffled reading is slow. "
            f"This mends it: h5repack -l {dataset.name}:CHUNK={chunk} OLD NEW"
        )
    return None


@dataclass(frozen=True)
class _Coding:
    """The CF conventions for packed and missing values. Missing ones become NaN."""

    missing: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    unsigned: bool = False

    @classmethod
    def of(cls, dataset: Any) -> "_Coding":
        def numbers(name: str) -> list[float]:
            values = np.ravel(dataset.attrs.get(name, []))
            return values.tolist() if values.dtype.kind in "iuf" else []

        missing = numbers("_FillValue") + numbers("missing_value")
        is_quantity = dataset.dtype.kind == "f" or "scale_factor" in dataset.attrs
        if is_quantity and dataset.dtype.kind in "if" and float(dataset.fillvalue) in _NETCDF_FILLS:
            missing.append(float(dataset.fillvalue))
        unsigned = dataset.dtype.kind == "i" and "true" in str(dataset.attrs.get("_Unsigned")).lower()
        return cls(tuple(missing), [*numbers("scale_factor"), 1.0][0], [*numbers("add_offset"), 0.0][0], unsigned)

    def decode(self, raw: np.ndarray) -> np.ndarray:
        values = raw.view(raw.dtype.str.replace("i", "u")) if self.unsigned else raw
        is_packed = (self.scale, self.offset) != (1, 0)
        if not is_packed and (not self.missing or values.dtype == np.uint8):  # a picture uses all of its 256 values
            return values
        values = values.astype(np.promote_types(values.dtype, np.float32)) * self.scale + self.offset
        for marker in self.missing:
            values[raw == marker] = np.nan
        return values


def _read(file: Path, key: str, field: str | None, coding: _Coding, rows: np.ndarray) -> np.ndarray:
    with _opened(file) as root:
        dataset = root[key].fields(field) if field else root[key]
        if rows[-1] >= len(dataset):
            raise IndexError(f"{key!r} has lost rows")
        if rows[-1] - rows[0] + 1 == len(rows):
            return coding.decode(dataset[rows[0] : rows[-1] + 1])
        groups = np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE))
        return coding.decode(np.concatenate([dataset[group] for group in groups]))
