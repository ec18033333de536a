"""Runs a module's own code as it is, and hands each call of a submodule to somebody else."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

SLOT = "_compiled_call_impl"  # a module calls this in place of its hooks and forward, and leaves it out of its copies

Runner = Callable[[nn.Module, Any, Any], Any]


@contextlib.contextmanager
def children_run_by(module: nn.Module, run: Runner) -> Iterator[None]:
    children = [child for child in _blocks_of(module) if vars(child).get(SLOT) is None]
    for child in children:
        vars(child)[SLOT] = _Detour(child, run)
    try:
        yield
    finally:
        for child in children:
            vars(child).pop(SLOT, None)


def is_block(module: nn.Module) -> bool:
    """A lone layer has nothing to gain, and a wrapped or scripted module runs in its own way."""
    is_special = hasattr(type(module), "_comet_part") or isinstance(module, torch.jit.ScriptModule)
    return not is_special and bool(module._modules) and next(module.parameters(), None) is not None


def _blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(is_block, module.children()):
        yield from _blocks_of(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


class _Detour:
    def __init__(self, module: nn.Module, run: Runner) -> None:
        self.module, self.run = module, run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.module._call_impl(*args, **kwargs)
        return self.run(self.module, args, kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()
