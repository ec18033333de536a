"""A list of launches, as the source of a Python function with no branch and no loop."""

import dataclasses
import functools
import itertools
import linecache
import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from comet_graph.codec import Grid
from comet_graph.runtime.tiles import address

SLOT = re.compile(r"\bv\d+\b")


class Line(NamedTuple):
    targets: str
    call: str
    is_free: bool = False  # a view or an allocation, which launches nothing
    work: Any = None  # for `fusion.py`, if it is pointwise


class Launches:
    """Written a call at a time. Values go by numbered slots, and each is dropped after its last use."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed  # of the run that is being written down; a later run brings its own
        self.lines: list[Line] = []
        self.scope: dict[str, Any] = {"__name__": __name__}
        self.tables: dict[str, weakref.ref[Tensor]] = {}  # tensors that no call made, such as cached indices
        self.source = ""
        self._names: dict[int, str] = {}  # of what is in the scope, by identity
        self._known: dict[int, tuple[Callable[[], Any], str]] = {}  # by identity: the value, and how to get it
        self._count = 0
        self.sources: dict[str, str] = {}  # by a view's slot, the expression that its memory came by
        self.forms: dict[str, tuple[Any, ...]] = {}  # by a tensor's expression: its shape, strides and type
        self.unread: set[int] = set()  # numbers that calls returned. Arithmetic on one would go unseen.

    def bind(self, value: Any, expression: str) -> None:
        if isinstance(value, float):
            self._known[id(value)] = (lambda: value), expression
            self.unread.add(id(value))
            return
        self._known[id(value)] = weakref.ref(value), expression
        if isinstance(value, Tensor) and value.layout is torch.strided:
            self.forms[expression] = tuple(value.shape), value.stride(), value.dtype
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            if field.name in ("buffer", "grid", "words"):  # a code may be rebuilt with another layout
                self.bind(getattr(value, field.name), f"{expression}.{field.name}")

    def add(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Any, result: Any, is_free: bool = False
    ) -> None:
        given = [*map(self.expression, args), *(f"{key}={self.expression(x)}" for key, x in kwargs.items())]
        targets = self._targets(result)
        self.lines.append(Line(targets, f"{self.named(function, name)}({', '.join(given)})", is_free))
        for made, source in itertools.product(_tensors(result), _tensors([*args, *kwargs.values()])):
            if address(made) == address(source) and (slot := self.expression(made)) in SLOT.findall(targets):
                self.sources.setdefault(slot, self.memory_of(self.expression(source)))

    def memory_of(self, expression: str) -> str:
        """A slot if the list made that memory. Arguments that share theirs count as two, as they may be next time."""
        return self.sources.get(expression, expression)

    def varies(self, value: Any) -> bool:
        return self._found(value) is not None

    def expression(self, value: Any) -> str:
        return self._made(value) or self._constant(value)

    def _found(self, value: Any) -> str | None:
        reference, expression = self._known.get(id(value), (None, None))
        return expression if reference is not None and reference() is value else None

    def _made(self, value: Any) -> str | None:
        """None if it is the same in every run."""
        if (expression := self._found(value)) is not None:
            self.unread.discard(id(value))
            return expression
        if isinstance(value, Tensor):
            name = f"table{len(self.tables)}"
            self.tables[name] = weakref.ref(value)
            self.bind(value, name)
            return name
        if isinstance(value, Grid) and value.seed is not None and self.seed is not None:
            fields = map(self.expression, (value.step, value.origin, value.symbols, value.below))
            return f"{self.named(Grid, 'Grid')}({', '.join(fields)}, (seed + {value.seed - self.seed}) % {2**63})"
        parts = _parts(value)
        made = [self._made(part) for part in parts]
        if not any(made):
            return None
        text = ", ".join(own or self._constant(part) for own, part in zip(made, parts, strict=True))
        if type(value) in (list, tuple):
            return f"[{text}]" if type(value) is list else f"({text},)"
        return f"{self.named(type(value), type(value).__name__)}({text})"

    def _constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        if type(value) in (list, tuple, torch.Size) and all(type(each) in (bool, int) for each in value):
            return repr(tuple(value))
        # Users' text, such as an edge's name, stays out of the source.
        is_torchs = isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.device)
        return self.named(value, str(value).removeprefix("torch.") if is_torchs else f"a_{type(value).__name__}")

    def named(self, value: Any, stem: str) -> str:
        if id(value) not in self._names:
            stem = re.sub(r"\W", "_", stem)
            if isinstance(value, torch.device) and self.scope.get(stem) == value:
                return stem
            name = stem if stem not in self.scope else f"{stem}_{len(self.scope)}"
            self._names[id(value)], self.scope[name] = name, value
        return self._names[id(value)]

    def _targets(self, result: Any) -> str:
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._targets, result))}]"
        if result is None or isinstance(result, int) or self._found(result):
            return "_"
        self._count += 1
        self.bind(result, f"v{self._count}")
        return f"v{self._count}"

    def finish(self, name: str, parameters: Sequence[str], returned: str) -> None:
        body, alive = [f"return {returned}"], set(SLOT.findall(returned))
        for targets, call, is_free, _ in reversed(self.lines):
            made, read = SLOT.findall(targets), SLOT.findall(call)
            if is_free and alive.isdisjoint(made):
                continue
            spare = ["_"] * (bool(made) and "_" in targets)  # which would keep a result alive
            if dead := [slot for slot in dict.fromkeys((*read, *made, *spare)) if slot not in alive]:
                body.append(f"del {', '.join(dead)}")
            body.append(f"{targets} = {call}" if made else call)
            alive.update(read)
        self.source = "\n    ".join([f"def {name}({', '.join(parameters)}):", *reversed(body)]) + "\n"
        file = f"<comet-graph {name} {id(self):x}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)  # for tracebacks
        weakref.finalize(self, linecache.cache.pop, file, None)
        exec(compile(self.source, file, "exec"), self.scope)
        self.run: Callable[..., Any] = self.scope.pop(name)
        self.lines, self._known, self._names, self.sources, self.forms = [], {}, {}, {}, {}

    def is_sound(self) -> bool:
        """Ask on a later run. A table that hasn't outlived the first was that run's own, and would be stale."""
        if self.tables:
            found = {name: reference() for name, reference in self.tables.items()}
            if any(x is None for x in found.values()):
                return False
            self.scope |= found
            self.tables = {}
        return True


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [x for part in value for x in _tensors(part)]
    return [value] if isinstance(value, Tensor) and torch._C._has_storage(value) else []


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, list | tuple):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, name) for name in _field_names(type(value))]
    return ()


@functools.cache
def _field_names(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]
