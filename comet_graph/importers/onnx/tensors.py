"""Bring a model's tensors into memory, from the file itself or from external data beside it."""

import os
from pathlib import Path

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError

MAX_TENSOR_BYTES = 64 * 2**30  # all tensors together


def load_tensors(model: ir.Model, path: Path) -> None:
    """Afterwards nothing refers to the parsed file, so each weight is in memory once."""
    values = [value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = [
        (node, attribute)
        for node in model.graph.all_nodes()
        for attribute in node.attributes.values()
        if attribute.type == ir.AttributeType.TENSOR
    ]
    tensors = [value.const_value for value in values] + [attribute.as_tensor() for _, attribute in attributes]
    external = sum(max(tensor.nbytes, 0) for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
    if external > MAX_TENSOR_BYTES:
        raise CometError(f"the external data comes to {external / 2**30:,.0f} GiB and the limit is 64 GiB.")
    for value in values:
        assert value.const_value is not None
        value.const_value = _load(value.const_value, value.name, path)
    for node, attribute in attributes:
        tensor = _load(attribute.as_tensor(), node.name or node.outputs[0].name, path)
        node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)


def _load(tensor: ir.TensorProtocol, name: str | None, path: Path) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    shape = list(tensor.shape.numpy())
    try:
        if min(shape, default=0) < 0:
            raise ValueError("negative dimension")
        array = _read_external(tensor, name, path) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
        if list(array.shape) != shape:
            raise ValueError("wrong shape")
        return ir.Tensor(array, dtype=tensor.dtype, name=tensor.name)
    except (ValueError, TypeError, AssertionError) as error:
        raise CometError(
            f"the data of tensor {name!r} does not fit its type {tensor.dtype.name} and shape {shape}. "
            "The file is damaged; export it again."
        ) from error


def _read_external(tensor: ir.ExternalTensor, name: str | None, path: Path) -> np.ndarray:
    file = _locate(os.fspath(tensor.location), name, path)
    offset = tensor.offset or 0
    if offset < 0 or tensor.length not in (None, tensor.nbytes):
        raise ValueError("wrong offset or length")
    size = file.stat().st_size
    if offset + tensor.nbytes > size:
        raise CometError(
            f"tensor {name!r} ends at byte {offset + tensor.nbytes:,} of the external data {file.name!r}, "
            f"which has {size:,}. That file is truncated or a Git LFS pointer; download it again."
        )
    try:
        array = np.fromfile(file, dtype=tensor.dtype.numpy(), count=tensor.size, offset=offset)
    except OSError as error:
        raise CometError(f"the external data {file.name!r} cannot be read: {error.strerror}.") from error
    return array.reshape(tensor.shape.numpy())


def _locate(location: str, name: str | None, path: Path) -> Path:
    # Download caches link both the model and its data into one store, so the model's real folder counts too.
    folders = (path.parent.resolve(), path.resolve().parent)
    file = Path(os.path.realpath(path.parent / location))
    if os.path.isabs(location) or ".." in Path(location).parts or not any(map(file.is_relative_to, folders)):
        raise CometError(
            f"tensor {name!r} has its external data at {location!r}, outside the model's folder. "
            "Put the data beside the model and save it with a relative location."
        )
    if not os.path.isfile(file):
        raise CometError(
            f"the external data {location!r} of tensor {name!r} is missing. Copy that file into the model's folder."
        )
    return file
