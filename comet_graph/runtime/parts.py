"""Finds the rewritten and the wrapped modules inside a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from comet_graph.errors import CometError
from comet_graph.runtime.bounds.manager import Manager

_STATE_KEY = "comet_graph"


class Part(NamedTuple):
    manager: Manager
    weights: Callable[[], Mapping[str, Tensor]]
    uncaptured: Sequence[str] = ()  # why some of a wrapped module's code runs as it is


def parts_in(net: nn.Module) -> dict[str, Part]:
    """By path. Looks inside wrappers such as DistributedDataParallel."""
    modules = net.named_modules() if isinstance(net, nn.Module) else ()
    found: dict[Manager, tuple[str, Part]] = {}
    for path, module in modules:
        describe = getattr(type(module), "_comet_part", None)  # an instance may pass attributes on to a child
        if describe is not None and (part := describe(module)) is not None:
            found.setdefault(part.manager, (path, part))
    if not found:
        raise CometError(f"This {type(net).__name__} holds no model from comet_graph.rewrite, load or wrap.")
    return dict(found.values())


def with_compression_state(state: Any, manager: Manager, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For `state_dict(*args, **kwargs)`. Metadata adds no key, so the original network still loads the result."""
    prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
    if hasattr(state, "_metadata"):
        state._metadata.setdefault(prefix[:-1], {})[_STATE_KEY] = manager.state()
    return state


def restore_from_metadata(manager: Manager, metadata: Mapping[str, Any]) -> None:
    if _STATE_KEY in metadata:
        manager.restore(metadata[_STATE_KEY])
