"""Caffe's binary files: weights (.caffemodel) and single arrays (.binaryproto)."""

import math
import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from comet_graph.errors import CometError
from comet_graph.importers.caffe import files, schema
from comet_graph.importers.caffe.schema import Message

MAX_BYTES = 2**31  # protobuf's own limit
MAX_AXES = 32  # Caffe's


def read_weights(path: Path) -> dict[str, list[np.ndarray]]:
    """The arrays of each layer that has any, by the layer's name."""
    net = _parse(path, "stored_net", ".caffemodel")
    old_layers = [layer.layer if layer.HasField("layer") else layer for layer in net.layers]
    weights = {}
    for layer in [*net.layer, *old_layers]:
        if layer.blobs:
            name = layer.name.decode(errors="replace")
            weights[name] = [_stored_array(blob, f"{path}, layer {name!r}") for blob in layer.blobs]
    if not weights:
        raise CometError(f"{path} holds no weights. Give the .caffemodel that training saved, not a .solverstate.")
    return weights


def read_array(path: Path) -> np.ndarray:
    return _stored_array(_parse(path, "stored_blob", ".binaryproto"), str(path))


def read_mean(path: str | os.PathLike[str]) -> np.ndarray:
    """A data layer's `mean_file`, as [channels, height, width]."""
    array = read_array(Path(path))
    if array.ndim < 3 or math.prod(array.shape[:-3]) != 1:
        raise CometError(f"{path} has shape {list(array.shape)}, so it is no mean image. Check mean_file.")
    return array.reshape(array.shape[-3:]).copy()


def written_array(blob: Message, place: str) -> np.ndarray:
    """An array that is spelled out in a prototxt."""
    return _shaped(np.array(blob.data or blob.double_data, np.float32), blob, place)


def _parse(path: Path, kind: str, suffix: str) -> Message:
    data = files.read_bytes(path, MAX_BYTES, advice="Caffe cannot have written it; check the path.")
    if data.startswith(b"\x89HDF"):
        raise CometError(f"{path} is in HDF5 format. Save it again from Caffe with `snapshot_format: BINARYPROTO`.")
    message = schema.new(kind)
    try:
        message.ParseFromString(data)
    except DecodeError:
        raise CometError(f"{path} is truncated, or is not a {suffix} file. Download or copy it again.") from None
    return message


def _stored_array(blob: Message, place: str) -> np.ndarray:
    chunks, dtype = (blob.double_data, np.dtype("<f8")) if blob.double_data else (blob.data, np.dtype("<f4"))
    data = b"".join(chunks)
    with np.errstate(all="ignore"):  # a diverged run's doubles may overflow
        numbers = np.frombuffer(data, dtype, len(data) // dtype.itemsize).astype(np.float32, copy=False)
    return _shaped(numbers, blob, place)


def _shaped(numbers: np.ndarray, blob: Message, place: str) -> np.ndarray:
    legacy = [blob.num, blob.channels, blob.height, blob.width]
    shape = legacy if any(legacy) else list(blob.shape.dim)
    if len(shape) > MAX_AXES or min(shape, default=1) < 1 or math.prod(shape) != numbers.size:
        raise CometError(
            f"{place}: an array of shape {shape[:MAX_AXES]} holds {numbers.size} numbers. "
            "The file is damaged; download or copy it again."
        )
    return numbers.reshape(shape)
