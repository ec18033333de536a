"""`wrap`: the same savings for a PyTorch module, on its own weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from comet_graph.errors import CometError
from comet_graph.settings import Settings
from comet_graph.wrapping.examples import example_call, rehearse
from comet_graph.wrapping.session import Session
from comet_graph.wrapping.stand_in import Wrapped, restored, session_of, stand_in_for

__all__ = ["Wrapped", "restored", "wrap"]  # pickles name the first two here

Module = TypeVar("Module", bound=nn.Module)


def wrap(
    module: Module, example_inputs: Any = None, *, outputs: Sequence[str | int] | None = None, **options: Any
) -> Module:
    """Return a module that computes what `module` does, on the same parameters and buffers, in less memory.

    With `example_inputs` (a tensor, a tuple of positional arguments or a mapping of keyword arguments) it plans at
    once, and otherwise on the first call. `outputs` names the results to keep; the others come back as None. The
    options are those of `rewrite` that concern compression: policy, error_bounds, memory_budget and so on.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise CometError(f"wrap takes a plain torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(module, torch._dynamo.OptimizedModule):
        raise CometError("This module is compiled. Wrap the module that you gave to torch.compile instead.")
    if session_of(module) is not None:
        raise CometError(f"This {type(module).__name__} is wrapped already. Wrap the plain module instead.")
    known = [field.name for field in dataclasses.fields(Settings) if field.name != "device"]
    if unknown := sorted(set(options) - set(known)):
        raise CometError(f"wrap has no option {unknown[0]!r}. It takes outputs, {', '.join(known)}.")
    session = Session(Settings(**{name: value for name, value in options.items() if value is not None}), outputs)
    net: Module = stand_in_for(module, session)
    if example_inputs is not None:
        rehearse(net, session, *example_call(module, example_inputs))
    return net
