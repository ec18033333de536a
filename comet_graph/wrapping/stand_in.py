"""What `wrap` returns: an instance of a subclass of the module's own class, with the same name and `__dict__`."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from comet_graph import migrations
from comet_graph.runtime.parts import Part, restore_from_metadata, with_compression_state
from comet_graph.wrapping.session import Session

# Not in `__dict__`, which the plain module shares. An instance that the class makes itself has none, and is plain.
_SESSIONS = WeakIdKeyDictionary()


def session_of(net: nn.Module) -> Session | None:
    session: Session | None = _SESSIONS.get(net)
    return session


def stand_in_for(module: nn.Module, session: Session) -> Any:
    return _adopt(_sharing(module, type(module)), session)


def plain_of(net: nn.Module) -> Any:
    """The same module without compression, on the same `__dict__`."""
    return _sharing(net, vars(type(net)).get("_comet_base", type(net)))


@contextlib.contextmanager
def made_plain(net: nn.Module) -> Iterator[None]:
    """Inside, no part of `net` is wrapped. Dynamo then sees through all of it."""
    classes = {part: type(part) for part in net.modules() if "_comet_base" in vars(type(part))}
    try:
        for part, cls in classes.items():
            object.__setattr__(part, "__class__", vars(cls)["_comet_base"])
        yield
    finally:
        for part, cls in classes.items():
            object.__setattr__(part, "__class__", cls)


def restored(make: Callable[..., nn.Module], arguments: tuple[Any, ...], stored: dict[str, Any]) -> nn.Module:
    """Pickles name this function as `comet_graph.wrapping.restored`, so it stays there."""
    return _adopt(make(*arguments), Session.from_data(stored))


restored.__module__ = "comet_graph.wrapping"


class Wrapped(nn.Module):
    """The class that the first release's pickles name. Each instance turns into a stand-in as it is read."""

    def __new__(cls) -> "Wrapped":
        migrations.supply_old_names()
        return super().__new__(cls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        module, stored = migrations.wrapped_state(state)
        object.__setattr__(self, "__dict__", vars(module))
        object.__setattr__(self, "__class__", type(module))
        _adopt(self, Session.from_data(stored))


def _sharing(module: nn.Module, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _adopt(module: nn.Module, session: Session) -> nn.Module:
    if "_comet_base" not in vars(type(module)):
        object.__setattr__(module, "__class__", _subclass(type(module)))  # type: ignore[arg-type]
    _SESSIONS[module] = session
    return module


@torch.compiler.disable  # the user's compiler would save activations in its own way
def _run(net: nn.Module, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    session = session_of(net)
    return function(net, *args, **kwargs) if session is None else session.call(net, function, args, kwargs)


def _is_ours(function: Any) -> bool:
    return hasattr(function, "_comet_forward")


@functools.cache
def _subclass(base: Any) -> type:
    @functools.wraps(base.forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, base.forward, args, kwargs)

    vars(forward)["_comet_forward"] = True

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        patch = self.__dict__.get("forward")  # it hides the class's forward, unless it calls that, as accelerate's does
        if patch is not None and not _is_ours(inspect.unwrap(patch, stop=_is_ours)):
            return _run(self, base.__call__, args, kwargs)
        return base.__call__(self, *args, **kwargs)

    def state_dict(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state, session = base.state_dict(self, *args, **kwargs), session_of(self)
        return state if session is None else with_compression_state(state, session.manager, args, kwargs)

    def load(self: nn.Module, state: Any, prefix: str, metadata: Any, *args: Any, **kwargs: Any) -> None:
        if (session := session_of(self)) is not None:
            restore_from_metadata(session.manager, metadata)
        base._load_from_state_dict(self, state, prefix, metadata, *args, **kwargs)

    def part(self: nn.Module) -> Part | None:
        session = session_of(self)
        return None if session is None else session.part(self)

    def reduce(self: nn.Module, protocol: int) -> Any:
        make, arguments, *rest = _sharing(self, base).__reduce_ex__(max(protocol, 2))
        session = session_of(self)
        return (make, arguments, *rest) if session is None else (restored, (make, arguments, session.to_data()), *rest)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> Any:
        plain, session = _sharing(self, base), session_of(self)
        memo.setdefault(id(memo), []).append(plain)  # keeps its id from being used again
        twin = plain.__deepcopy__(memo)
        return twin if session is None else _adopt(twin, Session.from_data(session.to_data()))

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__call__": call,
        "__reduce_ex__": reduce,
        "forward": forward,
        "state_dict": state_dict,
        "_load_from_state_dict": load,
        "_comet_base": base,
        "_comet_part": part,
    }
    if hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    return types.new_class(base.__name__, (base,), exec_body=lambda scope: scope.update(members))
