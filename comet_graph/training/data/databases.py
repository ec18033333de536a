"""Caffe's databases: an LMDB whose records are Datum messages, with bytes, floats or an encoded image."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from comet_graph.errors import CometError
from comet_graph.importers.caffe import schema
from comet_graph.training.data import names, stored
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split
from comet_graph.training.data.images import Encoded
from comet_graph.training.data.stored import Stored

CONVERT_LEVELDB = (
    "LevelDB is not read, so convert it to LMDB: run the tool that made it, such as convert_imageset, with "
    "--backend=lmdb, or copy its records over unchanged, as docs/data.md shows."
)
_STRIDE = 32  # one key in so many is kept in memory, and a cursor steps to those between
_ENCODED = ((), np.dtype(object))

Form = tuple[tuple[int, ...], np.dtype]  # of one record


def is_lmdb(path: Path) -> bool:
    return (path / "data.mdb").is_file() or (path.is_file() and path.suffix.lower() in (".mdb", ".lmdb"))


def is_leveldb(path: Path) -> bool:
    return path.is_dir() and any(any(path.glob(pattern)) for pattern in ("CURRENT", "MANIFEST-[0-9]*", "*.ldb"))


def read(path: Path) -> Data | None:
    """One database, or a folder with one for training and perhaps one for validation."""
    if is_lmdb(path) or is_leveldb(path):
        return Data(read_database(path))
    children = sorted(child for child in path.iterdir() if not names.is_clutter(child.name))
    databases = [*filter(is_lmdb, children)] or [*filter(is_leveldb, children)]
    parts = [[one for one in databases if names.part_of(one.name) == part] for part in (names.TRAIN, *names.HELD_OUT)]
    if not databases:
        return None
    if len(databases) == 1:
        return Data(read_database(databases[0]))
    if len(parts[0]) != 1 or any(len(part) > 1 for part in parts):
        listed = ", ".join(one.name for one in databases)
        raise CometError(f"{path} holds several databases ({listed}). Name one with --data, and one with --val-data.")
    return Data(read_database(parts[0][0]), next((read_database(part[0]) for part in parts[1:] if part), None))


def read_database(path: Path) -> Split:
    if not is_lmdb(path):
        if is_leveldb(path):
            raise CometError(f"{path} is a LevelDB database. {CONVERT_LEVELDB}")
        raise CometError(f"{path} is not an LMDB database, which is a folder that holds data.mdb. Check the path.")
    with _cursor(path) as (cursor, count):
        if not count:
            raise CometError(f"{path} has no records. Fill it again, and commit the transaction.")
        keys = _keys(path, count)
        cursor.first()
        size, form = len(cursor.value()), _parse(cursor, path)[1]
    records = _Records(path, keys, form)
    samples = Stored(records.samples, (count, *form[0]), form[1], size, from_caffe=True)
    stored.check_size(samples, str(path))
    labels = Stored(records.labels, (count,), np.dtype(np.int64), size)
    for _ in stored.survey(labels):  # parses the records, and so names a bad one now
        pass
    return {SAMPLES: samples, TARGETS: labels}


def _keys(path: Path, count: int) -> list[bytes]:
    file = _file_of(path)
    words = [Path(__file__).with_name("lmdb_keys.py"), file, _STRIDE, file.stat().st_size <= stored.SURVEY_BYTES]
    walk = subprocess.run([sys.executable, "-P", *map(str, words)], capture_output=True, text=True, errors="replace")
    keys = [] if walk.returncode else list(map(bytes.fromhex, walk.stdout.split()))
    if len(keys) != -(-count // _STRIDE):
        reason = walk.stderr.strip().rpartition("\n")[2] or f"some of its {count:,} records can't be reached"
        raise CometError(f"{file} is damaged, or was only partly copied ({reason}). Copy it again.")
    return keys


def _file_of(path: Path) -> Path:
    return path / "data.mdb" if path.is_dir() else path


@contextlib.contextmanager
def _cursor(path: Path) -> Iterator[tuple[Any, int]]:
    """A cursor and the count of records. A map that stayed open would keep every page it had touched resident."""
    import lmdb

    file = _file_of(path)
    try:
        with lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False) as database:
            facts = database.stat()
            size, needed = file.stat().st_size, (database.info()["last_pgno"] + 1) * facts["psize"]
            if size < needed:  # reading past the end of a map kills the process
                raise CometError(f"{file} is cut short: it has {size:,} of {needed:,} bytes. Copy it again.")
            with database.begin() as reading:
                yield reading.cursor(), facts["entries"]
    except (lmdb.Error, OSError) as error:
        raise CometError(f"{file} is cut short, damaged or not an LMDB file ({error}). Copy it again.") from error


@dataclass(frozen=True)
class _Records:
    path: Path
    keys: list[bytes]
    form: Form

    def samples(self, rows: np.ndarray) -> np.ndarray:
        shape, dtype = self.form
        block = np.empty((len(rows), *shape), dtype)
        for number, (datum, key) in enumerate(self._datums(rows)):
            if datum.encoded:
                block[number] = Encoded(_place(key, self.path), datum.data)
            else:
                numbers = np.frombuffer(datum.data, dtype) if dtype == np.uint8 else np.array(datum.float_data, dtype)
                block[number] = numbers.reshape(shape)
        return block

    def labels(self, rows: np.ndarray) -> np.ndarray:
        return np.array([datum.label for datum, _ in self._datums(rows)])

    def _datums(self, rows: np.ndarray) -> Iterator[tuple[Any, bytes]]:
        with _cursor(self.path) as (cursor, _):
            at = -_STRIDE
            for row in rows.tolist():
                present = True
                if row - at > row % _STRIDE:
                    at, present = row - row % _STRIDE, cursor.set_key(self.keys[row // _STRIDE])
                if not (present and all(cursor.next() for _ in range(row - at))):
                    raise CometError(f"{self.path} is damaged, or has lost records since the run began. Restore it.")
                at, (datum, form) = row, _parse(cursor, self.path)
                if form != self.form:
                    raise CometError(
                        f"{_place(cursor.key(), self.path)} is {_described(form)}, and the first one is "
                        f"{_described(self.form)}. Make the database again with all alike, as convert_imageset does "
                        "with --resize_height and --resize_width."
                    )
                yield datum, cursor.key()


def _parse(cursor: Any, path: Path) -> tuple[Any, Form]:
    datum = schema.new("datum")
    try:
        datum.ParseFromString(cursor.value())
    except DecodeError:
        datum.Clear()
    shape, size = (datum.channels, datum.height, datum.width), len(datum.data)
    count = size or len(datum.float_data)
    if not count:
        raise CometError(
            f"{_place(cursor.key(), path)} is damaged, or is not a Caffe Datum with data. "
            "Make the database with Caffe's tools, or save the samples as HDF5 or .npy arrays."
        )
    if datum.encoded:
        return datum, _ENCODED
    if min(shape) < 1 or shape[0] * shape[1] * shape[2] != count:
        raise CometError(
            f"{_place(cursor.key(), path)} has shape {shape}, but holds {count:,} {'bytes' if size else 'floats'}. "
            "Make it again, with uint8 pixels in data, floats in float_data, or encoded set for an image file."
        )
    return datum, (shape, np.dtype(np.uint8 if size else np.float32))


def _place(key: bytes, path: Path) -> str:
    return f"Record {key[:100].decode(errors='replace')!r} of {path}"


def _described(form: Form) -> str:
    return "an encoded image" if form == _ENCODED else f"{form[1]} {form[0]}"
