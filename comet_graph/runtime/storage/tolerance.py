"""Which of the values that PyTorch's own autograd nodes save can bear an error. Whatever isn't listed stays exact.

A value is listed only if no gradient reads its elements, if its error reaches nothing but a weight's gradient, or if
the gradient is a bounded function of it. That leaves out the factors of two activations, a softmax's or a gate's
result, a divisor, a logarithm's input, a norm's input, and all that a custom function saves.
"""

import enum
import functools
import re
from typing import Any, NamedTuple

from torch import nn


class Tolerance(enum.Enum):
    NONE = enum.auto()
    UNREAD = enum.auto()  # only its shape counts
    RECTIFIED = enum.auto()  # only whether it is positive counts
    BESIDE_WEIGHT = enum.auto()  # provided that the other factor is a weight
    SMOOTH = enum.auto()  # up to an absolute cap
    BY_VECTOR = enum.auto()  # in proportion to the norm of each vector, which the node saves as its result


_LAYERS = {
    "Mul": "self other",
    "Mm": "self",
    "Addmm": "mat1",
    "GroupedMm": "self",
    "Linear": "input self",
    "Convolution": "input",
}
_SMOOTH = {"Gelu": "self", "Silu": "self", "Mish": "self"}
_SHAPE_ONLY = {"IndexAdd": "source", "IndexCopy": "source", "Gather": "self", "FftR2C": "self"} | {
    f"{kind}{rank}D{suffix}": "self"
    for kind in ("AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool", "ReflectionPad", "ReplicationPad", "MaxPool")
    for rank in (1, 2, 3)
    for suffix in ["WithIndices" * (kind == "MaxPool")]
}
_TABLE = {
    Tolerance.UNREAD: _SHAPE_ONLY,
    Tolerance.BESIDE_WEIGHT: _LAYERS,
    Tolerance.SMOOTH: _SMOOTH,
    Tolerance.RECTIFIED: {"Relu": "result"},
    Tolerance.BY_VECTOR: {"LinalgVectorNorm": "self"},
}
_REARRANGING = {"View", "UnsafeView", "ReshapeAlias", "Expand", "Permute", "Transpose", "T", "Squeeze", "Unsqueeze"}
_REARRANGING |= {"Alias", "Clone", "ToCopy", "Select", "Slice", "Unbind", "Split"}


# Custom operators that are known to be products, of the first tensor that they save and a weight.
_CUSTOM_PRODUCTS = {"GeneratedBackwardFor_transformers_grouped_mm_fallback_default"}  # Hugging Face's experts


class NodeKind(NamedTuple):
    name: str
    fields: tuple[tuple[str, Tolerance], ...]  # where a field is a list, the tolerance is its first entry's
    rearranges: bool


@functools.cache
def kind_of(node_class: type) -> NodeKind:
    name = re.sub(r"Backward\d*$", "", node_class.__name__)
    is_builtin = node_class.__module__ == "builtins"  # a custom function may have any name
    listed = {
        field: tolerance for tolerance, nodes in _TABLE.items() for field in nodes.get(name, "").split() if is_builtin
    }
    if name in _CUSTOM_PRODUCTS:
        listed["tensors"] = Tolerance.BESIDE_WEIGHT
    saved = [field.removeprefix("_raw_saved_") for field in dir(node_class) if field.startswith("_raw_saved_")]
    fields = tuple((field, listed.get(field, Tolerance.NONE)) for field in saved)
    return NodeKind(name, fields, is_builtin and name in _REARRANGING)


def tolerance_of(node: Any, field: str, listed: Tolerance) -> Tolerance:
    """What the table's entry comes to for this node."""
    if listed is not Tolerance.BESIDE_WEIGHT:
        return listed
    other = node.next_functions[{"mat1": 2, "other": 0}.get(field, 1)][0]
    while other is not None and kind_of(other.__class__).rearranges:
        other = other.next_functions[0][0]
    is_weight = other is None or isinstance(getattr(other, "variable", None), nn.Parameter)
    return listed if is_weight else Tolerance.NONE
