"""A tensor subclass that only carries metadata runs as a plain tensor, and the results get their metadata back.

To the subclass, the whole graph is then one function. That is allowed only if running the graph call by call, on the
meta device, computes the same and leaves the same metadata.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.overrides import handle_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

from comet_graph.wrapping.capture import Graph, is_ordinary
from comet_graph.wrapping.double_backward import words_of
from comet_graph.wrapping.modes import modes_restored

_RENAMING = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)


class Bare:
    """A call whose arguments have lost their subclasses."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.originals: dict[int, Tensor] = {}  # by the plain tensor
        self.twins: dict[int, Tensor] = {}  # by the original
        self.call = tuple(map(self._strip, args)), {name: self._strip(x) for name, x in kwargs.items()}
        self.classes = frozenset(map(type, self.originals.values()))

    def _strip(self, x: Any) -> Any:
        if not _may_be_stripped(x):
            return x
        if id(x) not in self.twins:
            with torch._C.DisableTorchFunctionSubclass():
                self.twins[id(x)] = x.as_subclass(Tensor)
            self.originals[id(self.twins[id(x)])] = x
        return self.twins[id(x)]

    def restored(self, tree: Any) -> Any:
        if not any(id(x) in self.originals for x in tree_leaves(tree)):
            return tree
        return tree_map(lambda x: self.originals.get(id(x), x), tree)

    def run(self, graph: Graph, arguments: Sequence[Any], run: Callable[[], Any], complain: Callable[..., None]) -> Any:
        given = [self.originals.get(id(x), x) for x in arguments]
        places = tuple(place for place, x in enumerate(arguments) if id(x) in self.originals)
        flags = tuple(value for place in places for value in vars(given[place]).values() if isinstance(value, bool))
        key = places, tuple(type(given[place]) for place in places), flags
        if key not in graph.carriers:
            graph.carriers[key] = _carriers(graph, given, places)
        if (carriers := graph.carriers[key]) is None:
            complain(f"{key[1][0].__name__} is a tensor subclass with behaviour of its own. Plain tensors save more.")
            return graph.module(*given)
        return tuple(_dressed(y, [given[place] for place in own]) for y, own in zip(run(), carriers, strict=True))


def _may_be_stripped(x: Any) -> bool:
    if not isinstance(x, Tensor) or isinstance(x, nn.Parameter) or is_ordinary(type(x)):
        return False
    return type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def hinders_capture(x: Any) -> bool:
    """Dynamo seldom gets through a `__torch_function__` of a subclass's own."""
    return _may_be_stripped(x) and any(
        "__torch_function__" in vars(cls) for cls in type(x).__mro__ if cls not in Tensor.__mro__
    )


def is_blind_to(classes: frozenset[type], graph: Graph) -> bool:
    """Whether the captured code can't have asked for the class, or whether a tensor has one of its attributes."""
    own = {base for cls in classes for base in cls.__mro__ if base not in Tensor.__mro__}
    attributes = {name for base in own for name in vars(base)} - set(dir(Tensor))
    attributes |= {name for base in own if (init := vars(base).get("__init__")) for name in _names_in(init)}
    return not any(
        {base.__name__ for base in own} & set(words_of(code))
        or ({"hasattr", "getattr"} & set(code.co_names) and attributes & set(code.co_consts))
        for code in graph.codes
    )


def _names_in(function: Any) -> set[str]:
    return set(getattr(getattr(function, "__code__", None), "co_names", ())) - set(dir(Tensor))


def _dressed(y: Any, sources: Sequence[Tensor]) -> Any:
    def graph(*_: Tensor) -> Any:
        return y

    return handle_torch_function(graph, sources, *sources) if sources and isinstance(y, Tensor) else y


def _carriers(graph: Graph, given: Sequence[Any], places: Sequence[int]) -> list[list[int]] | None:
    """For each result, the arguments whose metadata it gets. None if the subclass does more than carry that."""
    module, classes = graph.inlined or graph.module, {type(given[place]) for place in places}
    before = {cls: dict(vars(cls)) for cls in classes}
    reach: dict[fx.Node, set[int]] = {}
    for place, node in enumerate(module.graph.nodes):
        reach[node] = {place} & set(places) or set().union(*(reach[x] for x in node.all_input_nodes))

    def shadows(dressed: Sequence[int]) -> list[Any]:
        return [_shadow(x, place in dressed) for place, x in enumerate(given)]

    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), modes_restored():
            plain, wanted = _OnMeta(module).trace(shadows(()))
            results, calls = _OnMeta(module).trace(used := shadows(places))
            ends: Any = module.graph.output_node().args[0]
            found = [[] if _is_plain(y) else sorted(reach[end]) for end, y in zip(ends, results, strict=True)]
            fresh = shadows(places)
            at_once = [_dressed(y, [fresh[place] for place in own]) for y, own in zip(plain, found, strict=True)]
            is_same = all(map(_same_metadata, [*results, *used], [*at_once, *fresh]))
        return found if is_same and calls == wanted and all(vars(cls) == before[cls] for cls in classes) else None
    except Exception:  # it needs the data
        return None
    finally:
        for cls, members in before.items():
            for name, value in members.items():
                if vars(cls).get(name) is not value:
                    setattr(cls, name, value)


def _is_plain(y: Any) -> bool:
    return not isinstance(y, Tensor) or is_ordinary(type(y))


def _shadow(x: Any, is_dressed: bool) -> Any:
    if not isinstance(x, Tensor):
        return x
    with torch._C.DisableTorchFunctionSubclass():
        shadow = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        if is_dressed:
            shadow = shadow.as_subclass(type(x))
            vars(shadow).update(copy.deepcopy(vars(x)))
    return shadow


def _same_metadata(a: Any, b: Any) -> bool:
    if _is_plain(a) or type(a) is not type(b):
        return type(a) is type(b)
    (ours, layout), (theirs, other) = (tree_flatten(dict(sorted(vars(x).items()))) for x in (a, b))
    return layout == other and all(
        torch.equal(x, y) if isinstance(x, Tensor) else np.array_equal(x, y) for x, y in zip(ours, theirs, strict=True)
    )


class _OnMeta(fx.Interpreter):
    def trace(self, arguments: Any) -> tuple[Any, list[str]]:
        with _Recorder() as recorder:
            return self.run(*arguments), recorder.calls

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        found = super().fetch_args_kwargs_from_env(node)
        return fx.node.map_aggregate(found, lambda x: torch.device("meta") if isinstance(x, torch.device) else x)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        return result.to("meta") if type(result) is Tensor else result


class _Recorder(TorchDispatchMode):
    """Notes what is computed from the shadows. The metadata is real, and so is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function not in _RENAMING and any(isinstance(x, Tensor) and x.is_meta for x in tree_leaves(args)):
                self.calls.append(repr((function, tree_map_only(Tensor, lambda x: (x.shape, x.dtype), (args, kwargs)))))
            return function(*args, **(kwargs or {}))
