"""Turn a node's attributes into the keyword arguments of its runtime function."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from comet_graph.errors import CometError

TORCH_TYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.DOUBLE: torch.float64,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.INT64: torch.int64,
    ir.DataType.INT32: torch.int32,
    ir.DataType.INT16: torch.int16,
    ir.DataType.INT8: torch.int8,
    ir.DataType.UINT8: torch.uint8,
    ir.DataType.BOOL: torch.bool,
}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "softmax_precision", "precision")

# (operator, the opset that changed a default): the earlier default. The runtime has the newer one.
_EARLIER_DEFAULTS: dict[tuple[str, int], dict[str, Any]] = {
    ("DFT", 20): {"axis": 1},
    ("HammingWindow", 29): {"alpha": 25 / 46, "beta": 21 / 46},
    ("RoiAlign", 16): {"coordinate_transformation_mode": "output_half_pixel"},
}


class Unsupported(CometError):
    """A node that cannot be run. The message is the reason alone; callers add the place."""


def torch_type(code: int) -> torch.dtype:
    if code not in TORCH_TYPES:
        raise Unsupported(f"type {next((known.name for known in ir.DataType if known == code), code)}")
    return TORCH_TYPES[ir.DataType(code)]


def keywords(node: ir.Node) -> dict[str, Any]:
    """The attributes as plain Python values, with the meaning that they have in the node's opset."""
    found = {name: _plain(attribute) for name, attribute in node.attributes.items()}
    for name in _TYPE_ATTRIBUTES:
        code = found.pop(name, 0)
        if code:  # 0 is ONNX's "undefined"
            found[name] = torch_type(code)
    if node.op_type in ("Constant", "ConstantOfShape") and found:
        return _constant(node.op_type, found)
    for (op_type, changed), defaults in _EARLIER_DEFAULTS.items():
        if node.op_type == op_type and _opset(node) < changed:
            found = defaults | found
    return found


def _opset(node: ir.Node) -> float:
    declared = node.graph.opset_imports.get("") if node.graph is not None else None
    return declared or node.version or float("inf")


def _plain(attribute: ir.Attr) -> Any:
    kind, value = attribute.type, attribute.value
    if value is None:
        raise Unsupported(f"attribute {attribute.name!r} without a value")
    if kind == ir.AttributeType.FLOAT:
        return _shortest(value)
    if kind == ir.AttributeType.FLOATS:
        return [_shortest(number) for number in value]
    if kind in (ir.AttributeType.INTS, ir.AttributeType.STRINGS):
        return list(value)
    if kind in (ir.AttributeType.INT, ir.AttributeType.STRING):
        return value
    if kind == ir.AttributeType.TENSOR and attribute.name == "value":
        return value
    raise Unsupported(f"attribute {attribute.name!r} of type {kind.name}")


def _shortest(number: float) -> float:
    """Files hold float32, so 1e-05 arrives as 9.999999747378752e-06."""
    return float(str(np.float32(number)))


def _constant(op_type: str, found: dict[str, Any]) -> dict[str, Any]:
    name, value = next(iter(found.items()))
    if name in ("value_int", "value_ints", "value_float", "value_floats"):
        value = ir.Tensor(np.array(value, np.int64 if "int" in name else np.float32))
    if not isinstance(value, ir.TensorProtocol):
        raise Unsupported(f"attribute {name!r}")
    dtype, array = torch_type(value.dtype), value.numpy()
    numbers = (array.astype(np.float64) if dtype.is_floating_point else array).reshape(-1).tolist()
    if op_type == "Constant":
        return {"value": numbers, "shape": list(array.shape), "dtype": dtype}
    if len(numbers) != 1:
        raise Unsupported(f"a fill value of {len(numbers)} elements")
    return {"value": numbers[0], "dtype": dtype}
