"""Finds modules that differentiate themselves, such as force fields and physics-informed networks.

A region can't be differentiated twice once it has compressed, and by the time that the call comes it would be too late.
"""

import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch import jit, nn


def mentions_create_graph(net: nn.Module) -> bool:
    """Whether any `forward` in `net`, or a function that it names, has the word in its code."""
    parts = [part for part in net.modules() if not isinstance(part, jit.ScriptModule)]
    pending: list[tuple[Any, Any]] = [(part, vars(part).get("forward", type(part).forward)) for part in parts]
    seen = set()
    while pending:
        owner, function = pending.pop()
        function = inspect.unwrap(function) if isinstance(function, types.FunctionType | types.MethodType) else None
        code = getattr(function, "__code__", None)
        if code is None or (type(owner), code) in seen or str(function.__module__).partition(".")[0] == "torch":
            continue
        seen.add((type(owner), code))
        words, scope = set(words_of(code)), function.__globals__  # type: ignore[union-attr]
        if "create_graph" in words:
            return True
        tables = [scope, vars(owner), *map(vars, type(owner).__mro__)]
        tables += [vars(scope[word]) for word in words if isinstance(scope.get(word), types.ModuleType)]
        pending += [(owner, table[word]) for table in tables for word in words if word in table]
    return False


def words_of(item: Any) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, types.CodeType):
        yield from words_of((item.co_names, item.co_consts))
    elif isinstance(item, tuple):
        for each in item:
            yield from words_of(each)
