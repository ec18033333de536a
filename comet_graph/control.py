"""Steering and inspecting a rewritten model while it trains."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from comet_graph.runtime.network import manager_of, networks_in
from comet_graph.runtime.status import Report, report_of


def attach(net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Let policy "comet" read the optimizer's momentum. The other policies don't need it, and ignore it."""
    for network in networks_in(net):
        manager_of(network).attach(optimizer, network.tensors)


@contextlib.contextmanager
def exact(net: nn.Module) -> Iterator[None]:
    """Forward passes inside the block compress nothing, and the bounds stand still."""
    managers = [manager_of(network) for network in networks_in(net)]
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
    return report_of(manager_of(net))


def compression_state(net: nn.Module) -> dict[str, Any]:
    """The bounds and all that decides them, as JSON-able data. `net.state_dict()` carries the same in its metadata."""
    return manager_of(net).state()


def restore_compression(net: nn.Module, state: Mapping[str, Any]) -> None:
    """Continue from a `compression_state`."""
    manager_of(net).restore(state)
