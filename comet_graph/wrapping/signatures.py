"""A call's shapes and types as plain data, from which a call like it can be made up later."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_PLAIN = (bool, int, float, str, type(None))


def describe_call(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if it holds anything but tensors, numbers and strings in tuples, lists and dicts."""
    try:
        return _describe((args, kwargs))
    except TypeError:
        return None


def _describe(value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor) and not value.is_nested:
        return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, Mapping):
        return {"dict": {key: _describe(item) for key, item in value.items()}}
    if type(value) in (tuple, list):
        return {type(value).__name__: [_describe(item) for item in value]}
    if type(value) in _PLAIN:
        return {"value": value}
    raise TypeError


def made_up(described: Mapping[str, Any], draw: torch.Generator) -> Any:
    """Floats are drawn from [0, 1). Integers are 1, with a few zeros: valid as tokens, labels and masks alike."""
    if "shape" in described:
        dtype, values = getattr(torch, described["dtype"]), torch.rand(described["shape"], generator=draw)
        return values.to(dtype) if dtype.is_floating_point else (values > 0.2).to(dtype)
    ((kind, content),) = described.items()
    if kind == "dict":
        return {key: made_up(item, draw) for key, item in content.items()}
    return content if kind == "value" else {"tuple": tuple, "list": list}[kind](made_up(x, draw) for x in content)
