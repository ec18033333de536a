"""Moves weights between a graph's initializers and torch."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role


def to_torch(value: ir.Value) -> Tensor:
    """A copy of an initializer."""
    assert value.const_value is not None
    array = np.array(value.const_value.numpy(), order="C")
    try:
        dtype = tensor_adapters.to_torch_dtype(value.const_value.dtype)
    except TypeError:
        raise CometError(f"PyTorch has no type for {value.name!r}, a {value.const_value.dtype.name} tensor.") from None
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)  # bfloat16 and the like


def state_values(model: ir.Model) -> dict[str, ir.Value]:
    """The initializers that training changes, which are those in a state_dict."""
    values = model.graph.initializers
    return {name: value for name, value in values.items() if annotations.role(value) not in (Role.CONSTANT, None)}


def without_weights(model: ir.Model) -> bytes:
    """The serialised graph, with only the shapes and types of its weights."""
    skeleton = model.clone()
    for name, value in state_values(skeleton).items():
        assert value.const_value is not None
        empty = onnx.TensorProto(name=name, dims=value.const_value.shape.numpy(), data_type=value.const_value.dtype)
        value.const_value = ir.serde.TensorProtoTensor(empty)
    serialised: bytes = ir.to_proto(skeleton).SerializeToString()
    return serialised


def put_weights(model: ir.Model, tensors: Mapping[str, Tensor], place: str) -> None:
    """Replaces the graph's weights, converted to the types that the graph declares."""
    for name, value in state_values(model).items():
        assert value.const_value is not None
        shape = list(value.const_value.shape.numpy())
        if name not in tensors or list(tensors[name].shape) != shape:
            found = f"has it as {list(tensors[name].shape)}" if name in tensors else "lacks it"
            raise CometError(
                f"The graph needs {name!r} with shape {shape}, but {place} {found}. Use this model's weights."
            )
        tensor = tensors[name].detach().to("cpu", tensor_adapters.to_torch_dtype(value.const_value.dtype))
        value.const_value = tensor_adapters.TorchTensor(tensor.contiguous(), name=name)
