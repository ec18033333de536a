"""Facts that importers and passes attach to a graph.

They live in `metadata_props`, so they are saved in `rewritten.onnx` and are part of its format.
"""

import enum
import functools
import json
from collections.abc import Sequence

import onnx_ir as ir

KERNEL_DOMAIN = "comet.kernel"  # nodes that the runtime's regions execute; never saved
CALL_DOMAIN = "comet.call"  # a captured module's own calls, which run as they are; never saved
DROP_PATH = ("comet", "DropPath")  # the domain and name of our own operator for stochastic depth
STOP_GRADIENT = ("comet", "StopGradient")


class Role(enum.StrEnum):
    """What an initializer is to the PyTorch module."""

    PARAMETER = "parameter"
    FROZEN = "frozen"  # a parameter with requires_grad=False
    BUFFER = "buffer"  # running statistics: in the state_dict, not trained
    CONSTANT = "constant"  # shapes, epsilons, tables: outside the state_dict


def set_role(value: ir.Value, role: Role, reason: str) -> None:
    value.metadata_props["comet.role"] = role.value
    value.metadata_props["comet.reason"] = reason


def role(value: ir.Value) -> Role | None:
    """None for anything but an initializer whose role has been decided."""
    text = value.metadata_props.get("comet.role")
    return Role(text) if text else None


def role_reason(value: ir.Value) -> str:
    return value.metadata_props.get("comet.reason", "")


def set_sizes(value: ir.Value, sizes: Sequence[tuple[int, int]]) -> None:
    """Record each dimension as (per_sample, fixed): its size is per_sample * batch + fixed."""
    value.metadata_props["comet.sizes"] = json.dumps([list(pair) for pair in sizes], separators=(",", ":"))


def sizes(value: ir.Value) -> tuple[tuple[int, int], ...] | None:
    """None where the shape depends on the data. Other free dimensions have their example size."""
    if (tensor := value.const_value) is not None and value.is_initializer():
        return tuple((0, n) for n in tensor.shape.numpy())
    text = value.metadata_props.get("comet.sizes")
    return None if text is None else _parsed_sizes(text)


@functools.lru_cache(maxsize=4096)
def _parsed_sizes(text: str) -> tuple[tuple[int, int], ...]:
    return tuple((a, b) for a, b in json.loads(text))


def shape_at(value: ir.Value, batch: int) -> tuple[int, ...] | None:
    pairs = sizes(value)
    return None if pairs is None else tuple(a * batch + b for a, b in pairs)


def set_fixed_batch(model: ir.Model, size: int, reason: str) -> None:
    """Record that the graph is only right at one batch size, so that the module refuses others."""
    model.metadata_props["comet.fixed_batch"] = json.dumps([size, reason])


def fixed_batch(model: ir.Model) -> tuple[int, str] | None:
    text = model.metadata_props.get("comet.fixed_batch")
    return None if text is None else tuple(json.loads(text))


def set_frozen_statistics(node: ir.Node) -> None:
    """Mark a BatchNormalization that uses its statistics inputs in train() too."""
    node.metadata_props["comet.frozen_statistics"] = "1"


def has_frozen_statistics(node: ir.Node) -> bool:
    return "comet.frozen_statistics" in node.metadata_props
