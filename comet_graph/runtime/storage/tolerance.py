"""Which of the values that PyTorch's own autograd nodes save can bear an error. Whatever isn't listed stays exact.

A value is listed only if the gradient is linear in it, or a smooth and bounded function of it. That leaves out a
divisor, a logarithm's input, anything compared with a threshold, a ReLU's aside, a log-sum-exp and the attention that
uses one, a norm's input, a layer's weight, and all that a custom function saves.
"""

import enum
import functools
import re
from typing import NamedTuple


class Tolerance(enum.Enum):
    NONE = enum.auto()
    ANY = enum.auto()
    RECTIFIED = enum.auto()  # provided that what is positive stays so
    # A gate or a softmax. Where it saturates, a logarithm or a division after it would magnify the error without limit.
    IF_MULTIPLIED = enum.auto()
    BY_VECTOR = enum.auto()  # in proportion to the norm of each vector, which the node saves as its result


_PRODUCTS = {
    "Mul": "self other",
    "Addcmul": "tensor1 tensor2",
    "Mm": "self",
    "Addmm": "mat1",
    "GroupedMm": "self",
    "Linear": "input self",
    "Bmm": "self mat2",
    "Baddbmm": "batch1 batch2",
    "Convolution": "input",
    "NativeDropout": "",
}
_SMOOTH = {"Gelu": "self", "Silu": "self", "Mish": "self", "Glu": "self"}
_SHAPE_ONLY = {"IndexAdd": "source", "IndexCopy": "source", "Gather": "self", "FftR2C": "self"} | {
    f"{kind}{rank}D{suffix}": "self"
    for kind in ("AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool", "ReflectionPad", "ReplicationPad", "MaxPool")
    for rank in (1, 2, 3)
    for suffix in ["WithIndices" * (kind == "MaxPool")]
}
_TABLE = {
    Tolerance.ANY: _PRODUCTS | _SMOOTH | _SHAPE_ONLY,
    Tolerance.IF_MULTIPLIED: dict.fromkeys(("Softmax", "SafeSoftmax", "Sigmoid", "Tanh"), "result"),
    Tolerance.RECTIFIED: {"Relu": "result"},
    Tolerance.BY_VECTOR: {"LinalgVectorNorm": "self"},
}
_REARRANGING = {"View", "UnsafeView", "ReshapeAlias", "Expand", "Permute", "Transpose", "T", "Squeeze", "Unsqueeze"}
_REARRANGING |= {"Alias", "Clone", "ToCopy"}


# Custom operators that are known to be products, of the first tensor that they save and a weight.
_CUSTOM_PRODUCTS = {"GeneratedBackwardFor_transformers_grouped_mm_fallback_default"}  # Hugging Face's experts


class NodeKind(NamedTuple):
    name: str
    fields: tuple[tuple[str, Tolerance], ...]  # where a field is a list, the tolerance is its first entry's
    multiplies: bool
    rearranges: bool


@functools.cache
def kind_of(node_class: type) -> NodeKind:
    name = re.sub(r"Backward\d*$", "", node_class.__name__)
    is_builtin = node_class.__module__ == "builtins"  # a custom function may have any name
    listed = {
        field: tolerance for tolerance, nodes in _TABLE.items() for field in nodes.get(name, "").split() if is_builtin
    }
    if name in _CUSTOM_PRODUCTS:
        listed["tensors"] = Tolerance.ANY
    saved = [field.removeprefix("_raw_saved_") for field in dir(node_class) if field.startswith("_raw_saved_")]
    fields = tuple((field, listed.get(field, Tolerance.NONE)) for field in saved)
    return NodeKind(name, fields, is_builtin and name in _PRODUCTS, is_builtin and name in _REARRANGING)
