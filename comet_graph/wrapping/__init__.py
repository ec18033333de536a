"""`wrap`: the same savings for a PyTorch module, on its own weights."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from comet_graph.errors import CometError
from comet_graph.settings import Settings
from comet_graph.sizes import parse_size
from comet_graph.wrapping.examples import example_call, rehearse
from comet_graph.wrapping.fitting import batch_of, checked_options, job_of
from comet_graph.wrapping.session import Session
from comet_graph.wrapping.stand_in import Wrapped, restored, session_of, stand_in_for

__all__ = ["Wrapped", "restored", "wrap"]  # pickles name the first two here

Module = TypeVar("Module", bound=nn.Module)


def wrap(
    module: Module,
    example_inputs: Any = None,
    *,
    outputs: Sequence[str | int] | None = None,
    device_memory: int | str | None = None,
    optimizer: str | None = None,
    **options: Any,
) -> Module:
    """Return a module that computes what `module` does, on the same parameters and buffers, in less memory.

    With `example_inputs` (a tensor, a tuple of positional arguments or a mapping of keyword arguments) it plans at
    once, and otherwise on the first call. `outputs` names the results to keep; the others come back as None. The
    options are those of `rewrite` that concern compression: policy, error_bounds, memory_budget and so on.
    `device_memory` sets the budget to what the weights, their gradients and `optimizer`'s state leave of it.
    """
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise CometError(f"wrap takes a plain torch.nn.Module, not a {type(module).__name__}.")
    if isinstance(module, torch._dynamo.OptimizedModule):
        raise CometError("This module is compiled. Wrap the module that you gave to torch.compile instead.")
    if session_of(module) is not None:
        raise CometError(f"This {type(module).__name__} is wrapped already. Wrap the plain module instead.")
    chosen = checked_options("wrap", options, "outputs, device_memory, optimizer", "device", "precision")
    settings = Settings(**chosen)
    call = None if example_inputs is None else example_call(module, example_inputs)
    if device_memory is not None:
        if settings.memory_budget is not None:
            raise CometError("device_memory sets the memory budget. Give only one of the two.")
        job = job_of(module, call, str(optimizer or "adamw").lower(), settings.device)
        settings.memory_budget = job.room(parse_size(device_memory), batch_of(call))
    elif optimizer is not None:
        raise CometError("optimizer only tells how much of device_memory its state takes. Give that too.")
    session = Session(settings, outputs)
    net: Module = stand_in_for(module, session)
    if call is not None:
        rehearse(module, session, *call)
    return net
