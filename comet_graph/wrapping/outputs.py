"""`outputs=`: dropping results while the call is still being captured, so that a graph need not make them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.errors import CometError

Keys = tuple[str | int, ...]


def checked_keys(outputs: Sequence[str | int] | None) -> Keys | None:
    if outputs is None:
        return None
    keys = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
    if not keys or not all(isinstance(key, str | int) for key in keys):
        raise CometError(f"outputs is {outputs!r}. List the keys of the results to keep, such as ['loss'].")
    return keys  # type: ignore[return-value]


def without_others(result: Any, keys: Keys) -> tuple[type, dict[Any, Any]]:
    """The result's class and its entries. Dynamo follows this, so it is kept simple."""
    if isinstance(result, Mapping):
        entries = list(result.items())
    elif isinstance(result, tuple | list):
        entries = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    elif dataclasses.is_dataclass(result):
        entries = [(field.name, getattr(result, field.name)) for field in dataclasses.fields(result)]
    else:
        entries = []
    if all(value is None for key, value in entries if key in keys):  # no labels were given, as when generating
        return type(result), dict(entries)
    return type(result), {key: value if key in keys else None for key, value in entries}


def rebuilt(cls: Any, entries: dict[Any, Any], keys: Keys) -> Any:
    # Hugging Face's outputs have a field for the loss even when no labels were given.
    known = [*entries, *(field.name for field in (dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()))]
    if missing := [key for key in keys if key not in known]:
        has = f"has only {list(dict.fromkeys(known))}" if known else "has no keys"
        raise CometError(f"outputs names {missing[0]!r}, but the module returned a {cls.__name__} that {has}.")
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"):
        return cls(**entries)
    if issubclass(cls, Mapping):
        return entries if hasattr(cls, "default_factory") else cls(entries)
    return cls(entries.values())
