"""Ways into a wrapped module other than its `forward`: methods such as `encode`, and submodules called from outside.

The plain module has the same submodules. So one gets a door only when it is fetched through the wrapped module, and the
door lets the plain module's own calls pass.
"""

import contextlib
import dis
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comet_graph.wrapping.children import SLOT, is_block
from comet_graph.wrapping.double_backward import words_of
from comet_graph.wrapping.session import Session


class Doors:
    def __init__(self, root: nn.Module, session: Session) -> None:
        self.root, self.session = root, session
        self.doors: dict[int, _Door] = {}  # by module
        self.inside = 0  # calls in progress

    def add(self, module: nn.Module) -> None:
        """For it and all the blocks that it holds."""
        if self.inside or id(module) in self.doors or not is_block(module):
            return
        if isinstance(vars(module).get(SLOT), _Door | None):
            vars(module)[SLOT] = self.doors[id(module)] = _Door(self, module)
            for child in module.children():
                self.add(child)

    def remove(self) -> None:
        for door in list(self.doors.values()):
            if vars(door.module).get(SLOT) is door:
                vars(door.module).pop(SLOT, None)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Dynamo would otherwise name what lies behind a door after it."""
        self.inside += 1
        self.remove()
        try:
            yield
        finally:
            self.inside -= 1
            for door in () if self.inside else list(self.doors.values()):
                vars(door.module).setdefault(SLOT, door)

    def admit(self, args: Any, kwargs: Any) -> bool:
        """Whether this call gets the savings. Those who call a part directly often differentiate it twice."""
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_replay = torch._C._current_graph_task_id() >= 0
        if not tensors or is_replay or any(x.requires_grad and x.is_leaf for x in tensors):
            return False
        own, frame = _codes_of(type(self.root)), inspect.currentframe()  # type: ignore[arg-type]
        while frame is not None:
            code = frame.f_code
            if code is _pass.__code__ or (code in own and frame.f_locals.get(code.co_varnames[0]) is self.root):
                return False
            if _mentions_create_graph(code):
                self.session.uncaptured[f"{code.co_filename} uses create_graph, so only forward saves memory"] = None
                return False
            frame = frame.f_back
        return True


class _Door:
    def __init__(self, doors: Doors, module: nn.Module) -> None:
        self.doors, self.module = doors, module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.module._call_impl(*args, **kwargs)
        doors, module = self.doors, sys._getframe(1).f_locals["self"]  # a replica has a copy of the `__dict__`
        if module is not self.module or not doors.admit(args, kwargs):
            return _pass(module, args, kwargs)
        with doors.closed():
            return doors.session.call(doors.root, module, type(module)._call_impl, args, kwargs, False)

    def __reduce__(self) -> Any:
        return type(None), ()


def _pass(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Its frame tells the doors further in to do the same."""
    return module._call_impl(*args, **kwargs)


def methods_that_use_layers(module: nn.Module) -> list[str]:
    """Public ones that compute with a lone layer of the module. In the others, the submodules' doors are enough."""
    layers = {name for name, part in module.named_children() if not part._modules and part._parameters}
    found = []
    for name, code in _methods_of(type(module)).items() if layers else ():
        is_candidate = not name.startswith("_") and name != "forward" and not layers.isdisjoint(code.co_names)
        if is_candidate and {"backward", "create_graph"}.isdisjoint(words_of(code)):
            pairs = itertools.pairwise(dis.get_instructions(code))
            if any(first.argval == code.co_varnames[0] and str(second.argval) in layers for first, second in pairs):
                found.append(name)
    return found


def _methods_of(cls: type) -> dict[str, types.CodeType]:
    members = {name: member for owner in reversed(cls.__mro__) for name, member in vars(owner).items()}
    functions = {name: inspect.unwrap(member) for name, member in members.items() if inspect.isfunction(member)}
    return {
        name: each.__code__
        for name, each in functions.items()
        if inspect.isfunction(each) and each.__code__.co_argcount
    }


@functools.lru_cache(maxsize=64)
def _codes_of(cls: type) -> frozenset[types.CodeType]:
    return frozenset(_methods_of(cls).values())


@functools.lru_cache(maxsize=1024)
def _mentions_create_graph(code: types.CodeType) -> bool:
    return code.co_filename != __file__ and "create_graph" in words_of(code)
