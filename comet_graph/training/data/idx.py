"""MNIST-style idx files, gzipped or not."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split

_IMAGES = re.compile(r"(?P<prefix>.*?)(?P<part>train|t10k|test)-images[-.]idx\d-\w+(\.gz)?")
_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read(folder: Path) -> Data | None:
    """Also looks where torchvision downloads to: MNIST/raw and the like."""
    places = [folder, folder / "raw", *sorted(folder.glob("*/raw"))]
    found = [
        (file, match)
        for place in places
        for file in sorted(place.glob("*-images*"), reverse=True)  # an unpacked file comes last, and wins
        if not file.name.startswith(".") and (match := _IMAGES.fullmatch(file.name))
    ]
    sets = sorted({str(file.parent / match["prefix"]) for file, match in found})
    if not sets:
        return None
    if len(sets) > 1:
        raise CometError(f"{folder} holds several idx data sets ({', '.join(sets)}). Give --data a folder with one.")
    files = {match["part"]: file for file, match in found}
    splits = [_read_pair(files[part]) for part in ("train", "t10k", "test") if part in files]
    return Data(splits[0], splits[1] if len(splits) > 1 else None)


def _read_pair(images_file: Path) -> Split:
    stem = images_file.name.rpartition("-images")[0]
    labels_files = sorted(images_file.parent.glob(f"{stem}-labels[-.]idx*"))
    if not labels_files:
        raise CometError(f"{images_file} has no labels. Put {stem}-labels-idx1-ubyte beside it.")
    images, labels = _read_array(images_file), _read_array(labels_files[0])
    if len(images) != len(labels) or not len(images):
        raise CometError(f"{images_file} has {len(images)} images, and {labels_files[0]} has {len(labels)} labels.")
    return {SAMPLES: images, TARGETS: labels}


def _read_array(file: Path) -> np.ndarray:
    content = file.read_bytes()
    if content[:2] == b"\x1f\x8b":  # browsers unpack downloads without renaming them, so the name says little
        try:
            content = gzip.decompress(content)
        except (OSError, EOFError, zlib.error) as error:
            raise CometError(f"{file} is damaged ({error}). Download it again.") from error
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _TYPES or content[3] == 0:
        raise CometError(f"{file} is not an idx file. Download it again.")
    dtype, start = np.dtype(_TYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise CometError(f"{file} has {len(content):,} bytes, and its header promises {expected:,}. Download it again.")
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))
