"""Saves a graph as an ONNX file."""

from pathlib import Path

import onnx
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.export.tensors import state_values
from comet_graph.files import replacing

_LARGEST_INLINE = 2**31 - 2**27  # protobuf's limit, less room for the nodes


def write_onnx(model: ir.Model, path: Path) -> None:
    """Past protobuf's limit, the weights go to `<name>.data` beside the file, and `model` then refers to that."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_INLINE:
        values = list(state_values(model).values())
        weights = [value.const_value for value in values if value.const_value is not None]
        moved = ir.external_data.convert_tensors_to_external(weights, path.parent, f"{path.name}.data")
        for value, tensor in zip(values, moved, strict=True):
            value.const_value = tensor
    onnx.save(ir.to_proto(model), path, format="protobuf")


def replace_onnx(model: ir.Model, path: Path) -> None:
    """Like `write_onnx`, but a failure leaves whatever was there."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            write_onnx(model, partial)
    except OSError as error:
        raise CometError(f"Can't write {path}: {error.strerror}. Choose another place.") from error
