"""Captures and plans a call from an example's shapes, without running a graph or leaving a trace on the module."""

import contextlib
import copy
import fnmatch
import inspect
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from comet_graph.errors import CometError, first_line
from comet_graph.wrapping import capture
from comet_graph.wrapping.lengths import lengths_free
from comet_graph.wrapping.session import Session
from comet_graph.wrapping.signatures import describe_call
from comet_graph.wrapping.subclasses import Bare

_CONTAINERS = (list, dict, set, OrderedDict, defaultdict, deque)


def example_call(module: nn.Module, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = () if isinstance(example, Mapping) else tuple(example) if isinstance(example, tuple | list) else (example,)
    kwargs = dict(example) if isinstance(example, Mapping) else {}
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise CometError(f"The example inputs don't suit {type(module).__name__}.forward: {error}") from error
    return args, kwargs


class _Enough(BaseException):
    """Ends a rehearsal. The user's `except Exception` doesn't catch it."""


class _Rehearsal(capture.Listener):
    def __init__(self, session: Session, net: nn.Module) -> None:
        self.session, self.net = session, net

    def run_graph(self, graph: capture.Graph, arguments: Sequence[Any]) -> Any:
        self.session.planner.program_for(graph, self.net, arguments, self.note_uncaptured)
        raise _Enough

    def note_uncaptured(self, reason: str) -> None:
        self.session.uncaptured[reason] = None


def rehearse(net: nn.Module, session: Session, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Plans the first graph, which is usually the only one. What follows a graph break may depend on the data."""
    session.last_call = describe_call(args, kwargs)
    if not _can_be_interrupted(net):
        return
    args, kwargs = tree_map_only(Tensor, _copy_of, Bare(args, kwargs).call)
    base = type(net)
    session.planner.refuses = True
    try:
        with leaving_no_trace(net), torch.enable_grad(), capture.capturing(_Rehearsal(session, net)):
            if not net.training:  # libraries hand out pretrained models in eval(), but it is train() that this is for
                net.train()
            with lengths_free(tree_leaves((args, kwargs))):
                session.entry(net, base.forward)(net, base.forward, session.outputs, args, kwargs)
    except _Enough:
        pass
    except CometError as error:
        raise CometError(f"{base.__name__}: {error}") from error
    except Exception as error:
        raise CometError(
            f"{base.__name__}: it fails on these inputs: {type(error).__name__}: {first_line(error)}."
        ) from error
    finally:
        session.planner.refuses = False
    session.note_classes(net)
    _check_patterns(net, session)


def _check_patterns(net: nn.Module, session: Session) -> None:
    """Only the first step shows every edge, but a pattern that fits no submodule can be refused now."""
    names = [*session.manager.edges, *(f"{path}/" for path, _ in net.named_modules())]
    for pattern in session.settings.error_bounds:
        wanted = pattern.partition("/")[0] + "/*" if "/" in pattern else pattern
        if session.planner.programs and session.planner.is_whole and not fnmatch.filter(names, wanted):
            raise CometError(
                f"The error bound for {pattern!r} matches no edge. Edges are named after their submodule, as in "
                f"{next(reversed(session.manager.edges), 'layer1.0/relu')!r}."
            )


def _copy_of(x: Tensor) -> Tensor:
    return x.detach().clone().requires_grad_(x.requires_grad)


def _can_be_interrupted(net: nn.Module) -> bool:
    """Sharded and lazy weights are prepared by hooks, which expect the call to finish. So may a patched forward.

    Wrapped, rewritten and scripted parts would really run.
    """
    is_plain = all(type(weight) is nn.Parameter for weight in net.parameters())
    inner = [part for part in net.modules() if part is not net]
    has_parts = any(hasattr(type(part), "_comet_part") or isinstance(part, torch.jit.ScriptModule) for part in inner)
    return is_plain and not has_parts and not net._forward_pre_hooks and "forward" not in vars(net)


@contextlib.contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Puts back the attributes and modes, what their lists and dicts held, the buffers and the random generators."""
    tables: list[Any] = [vars(part) for part in module.modules()]
    tables += [value for table in tables for value in table.values() if type(value) in _CONTAINERS]
    contents = [copy.copy(table) for table in tables]
    copies = {buffer: _copy_of(buffer) for buffer in module.buffers()}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = list({weight.device for weight in module.parameters() if weight.is_cuda})
    try:
        for part in module.modules():
            if not isinstance(part, torch.jit.ScriptModule):
                part._buffers.update({name: copies[x] for name, x in part._buffers.items() if x is not None})
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for table, content in zip(tables, contents, strict=True):
            table.clear()
            (table.extend if isinstance(table, list | deque) else table.update)(content)
