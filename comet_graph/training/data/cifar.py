"""CIFAR-10 and CIFAR-100, in the Python version or the binary one.

torchvision's reader accepts only the official files' checksums, and unpickles without restriction.
"""

import importlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32
# Patterns of the training and test files, and how many label bytes lead a binary record.
_LAYOUTS = (
    ("data_batch_[0-9]", "test_batch", None),
    ("data_batch_[0-9].bin", "test_batch.bin", 1),
    ("train", "test", None),
    ("train.bin", "test.bin", 2),
)


def read(folder: Path) -> Data | None:
    found = [data for place in (folder, *sorted(folder.glob("cifar-10*"))) if (data := _read_place(place))]
    if len(found) > 1:
        raise CometError(f"{folder} holds several CIFAR data sets. Give --data the folder of one.")
    return found[0] if found else None


def _read_place(folder: Path) -> Data | None:
    for train_pattern, test_name, label_bytes in _LAYOUTS:
        files = [file for file in sorted(folder.glob(train_pattern)) if file.is_file()]
        if files:
            test = folder / test_name
            validation = _read_files([test], label_bytes) if test.is_file() else None
            return Data(_read_files(files, label_bytes), validation, augment=("shift", "flip"))
    return None


def _read_files(files: list[Path], label_bytes: int | None) -> Split:
    parts = [_read_binary(file, label_bytes) if label_bytes else _read_pickle(file) for file in files]
    return {name: np.concatenate([part[name][:] for part in parts]) for name in (SAMPLES, TARGETS)}


def _read_binary(file: Path, label_bytes: int) -> Split:
    content, record = np.fromfile(file, np.uint8), label_bytes + _PIXELS
    if not content.size or content.size % record:
        raise CometError(f"{file} is not a whole number of {record}-byte CIFAR records. Download it again.")
    records = content.reshape(-1, record)
    return {SAMPLES: records[:, label_bytes:].reshape(-1, *_SHAPE), TARGETS: records[:, label_bytes - 1]}


def _read_pickle(file: Path) -> Split:
    try:
        with file.open("rb") as stream:
            stored = _ArrayUnpickler(stream, encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in stored.items()}
        labels = np.asarray(batch["labels"] if "labels" in batch else batch["fine_labels"], np.int64)
        return {SAMPLES: np.asarray(batch["data"], np.uint8).reshape(len(labels), *_SHAPE), TARGETS: labels}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CometError(f"{file} is not a CIFAR batch ({error}). Download it again.") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers, and refuses to call anything else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in {
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("_codecs", "encode"),
        }:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return getattr(importlib.import_module(module), name)
