"""What `wrap` returns: an instance of a subclass of the module's own class, with the same name and `__dict__`.

Its entry points run the *plain* module under capture, so Dynamo never sees the subclass.
"""

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from comet_graph import migrations
from comet_graph.runtime.parts import Part, restore_from_metadata, with_compression_state
from comet_graph.wrapping.doors import Doors, methods_that_use_layers
from comet_graph.wrapping.session import Session

_set_class = vars(object)["__class__"].__set__


class _Link:
    """Each stand-in has a class of its own that holds this, since the plain module shares its `__dict__`."""

    def __init__(self, net: nn.Module, plain: nn.Module, session: Session) -> None:
        self.net = weakref.ref(net, self._let_go)
        self.plain, self.session, self.doors = plain, session, Doors(plain, session)
        self.base: type | None = None  # that the stand-in's class was made for

    def _let_go(self, _: object) -> None:
        """Only the garbage collector frees a class, and the weights must not wait for that."""
        self.doors.remove()
        del self.plain, self.session, self.doors


def _link_of(net: nn.Module) -> _Link | None:
    """An instance that the class makes itself has none, and is plain."""
    link: _Link | None = getattr(type(net), "_comet_link", None)
    if link is None or link.net() is not net:
        return None
    if vars(link.plain) is not vars(net):  # a `__setstate__` may replace it
        link.plain = link.doors.root = _sharing(net, type(link.plain))
    if link.base is not type(link.plain) and "_modules" in vars(net):  # a parametrization gives a module a new class
        _follow(net, link)
    return link


def session_of(net: nn.Module) -> Session | None:
    link = _link_of(net)
    return None if link is None else link.session


def stand_in_for(module: nn.Module, session: Session) -> Any:
    net = _sharing(module, type(module))
    _follow(net, _Link(net, module, session))
    return net


def plain_of(net: nn.Module) -> nn.Module:
    """The same module without compression, on the same `__dict__`."""
    link = _link_of(net)
    return net if link is None else link.plain


@contextlib.contextmanager
def made_plain(net: nn.Module) -> Iterator[None]:
    """Inside, no part of `net` is wrapped. Dynamo then sees through all of it."""
    with contextlib.ExitStack() as stack:
        for part in list(net.modules()):
            if (link := _link_of(part)) is not None:
                stack.enter_context(link.doors.closed())
                stack.callback(_set_class, part, type(part))
                _set_class(part, type(link.plain))
        yield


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
        _set_class(self, type(module))
        _adopt(self, Session.from_data(stored))


def _sharing(module: nn.Module, cls: type) -> Any:
    twin: Any = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def _adopt(module: nn.Module, session: Session) -> nn.Module:
    _follow(module, _Link(module, _sharing(module, module.__class__), session))
    return module


def _follow(net: nn.Module, link: _Link) -> None:
    has_state = "_modules" in vars(net)  # a pickle's comes later
    _set_class(net, _subclass(type(link.plain), link, methods_that_use_layers(link.plain) if has_state else []))
    link.base = type(link.plain) if has_state else None


@torch.compiler.disable  # the user's compiler would save activations in its own way
def _run(net: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any, is_forward: bool = True) -> Any:
    link = _link_of(net)
    if link is None or not (is_forward or link.doors.admit(args, kwargs)):
        return function(net, *args, **kwargs)
    with link.doors.closed():
        return link.session.call(link.plain, link.plain, function, args, kwargs, is_forward)


def _is_ours(function: Any) -> bool:
    return hasattr(function, "_comet_forward")


def _method(base: type, name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(base, name))
    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, getattr(base, name), args, kwargs, is_forward=False)

    return method


def _subclass(base: Any, own: _Link, methods: list[str]) -> type:
    @functools.wraps(base.forward, updated=())
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _run(self, (base if own.net() is not self else type(own.plain)).forward, args, kwargs)

    vars(forward)["_comet_forward"] = True

    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        patch = self.__dict__.get("forward")  # it hides the class's forward, unless it calls that, as accelerate's does
        if patch is not None and not _is_ours(inspect.unwrap(patch, stop=_is_ours)):
            return _run(self, base.__call__, args, kwargs)
        return base.__call__(self, *args, **kwargs)

    def attribute(self: nn.Module, name: str) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return base.__getattr__(self, name)
        cls, link = type(self), _link_of(self)
        value = base.__getattr__(self, name) if type(self) is cls else getattr(self, name)
        if link is not None and isinstance(value, nn.Module):
            link.doors.add(value)
        return value

    def get_class(self: nn.Module) -> Any:
        return type(own.plain) if own.net() is self else base

    def set_class(self: nn.Module, cls: type) -> None:
        """Sharding and parametrizations change both modules, since they change the `__dict__`."""
        _set_class(plain_of(self), cls)
        _link_of(self)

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
        make, arguments, *rest = _sharing(self, self.__class__).__reduce_ex__(max(protocol, 2))
        session = session_of(self)
        return (make, arguments, *rest) if session is None else (restored, (make, arguments, session.to_data()), *rest)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> Any:
        plain, session = _sharing(self, self.__class__), session_of(self)
        memo.setdefault(id(memo), []).append(plain)  # keeps its id from being used again
        twin = plain.__deepcopy__(memo)
        return twin if session is None else _adopt(twin, Session.from_data(session.to_data()))

    members = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__class__": property(get_class, set_class),
        "__call__": call,
        "__getattr__": attribute,
        "__reduce_ex__": reduce,
        "state_dict": state_dict,
        "_load_from_state_dict": load,
        "_comet_link": own,
        "_comet_part": part,
        **{name: _method(base, name) for name in methods},
    }
    if hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    made: Any = types.new_class(base.__name__, (base,), exec_body=lambda scope: scope.update(members))
    made.forward = forward  # last, since an `__init_subclass__` may have put its own around the inherited one
    return made  # type: ignore[no-any-return]
