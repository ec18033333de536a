"""Steering and inspecting a rewritten model while it trains."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from comet_graph.errors import CometError
from comet_graph.runtime.parts import parts_in
from comet_graph.runtime.status import Report, report_of

_SEVERAL_PARTS = "parts-1"  # the version of a state that lists one for each part


def attach(net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Let policy "comet" read the optimizer's momentum. The other policies don't need it, and ignore it."""
    for part in parts_in(net).values():
        part.manager.attach(optimizer, part.weights)


@contextlib.contextmanager
def exact(net: nn.Module) -> Iterator[None]:
    """Forward passes inside the block compress nothing, and the bounds stand still."""
    managers = [part.manager for part in parts_in(net).values()]
    before = [manager.exact for manager in managers]
    for manager in managers:
        manager.exact = True
    try:
        yield
    finally:
        for manager, was_exact in zip(managers, before, strict=True):
            manager.exact = was_exact


def report(net: nn.Module) -> Report:
    """Each edge's bound, bytes, ratio and predicted noise in the last step, with their history. Prints as a table."""
    return report_of(parts_in(net))


def launches(net: nn.Module) -> str:
    """The last step's lists of launches, as Python. Empty until the bounds have settled."""
    return "\n".join(str(listing) for part in parts_in(net).values() for listing in part.manager.listings.values())


def compression_state(net: nn.Module) -> dict[str, Any]:
    """The bounds and all that decides them, as JSON-able data. `net.state_dict()` carries the same in its metadata."""
    states = [part.manager.state() for part in parts_in(net).values()]
    return states[0] if len(states) == 1 else {"version": _SEVERAL_PARTS, "parts": states}


def restore_compression(net: nn.Module, state: Mapping[str, Any]) -> None:
    """Continue from a `compression_state`."""
    managers = [part.manager for part in parts_in(net).values()]
    if state.get("version") != _SEVERAL_PARTS:
        managers[0].restore(state)
        return
    if len(state["parts"]) != len(managers):
        raise CometError(
            f"This compression state is for {len(state['parts'])} wrapped parts, but the model has {len(managers)}. "
            "Wrap the same submodules as before."
        )
    for manager, own in zip(managers, state["parts"], strict=True):
        manager.restore(own)
