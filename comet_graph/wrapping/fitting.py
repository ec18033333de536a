"""A module as a job for a device."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comet_graph.errors import CometError
from comet_graph.estimation.totals import Job, Weights
from comet_graph.settings import Settings


def checked_options(function: str, options: Mapping[str, Any], own: str, *without: str) -> dict[str, Any]:
    """Those that are given. `own` lists the function's other keywords."""
    known = [field.name for field in dataclasses.fields(Settings) if field.name not in without]
    if unknown := sorted(set(options) - set(known)):
        raise CometError(f"{function} has no option {unknown[0]!r}. It takes {own}, {', '.join(known)}.")
    return {name: value for name, value in options.items() if value is not None}


def batch_of(call: Any) -> int:
    return max(next((len(x) for x in _tensors(call) if x.dim()), 1), 1)


def job_of(module: nn.Module, call: Any, optimizer: str, device: str) -> Job:
    local = [
        (x.to_local() if hasattr(x, "to_local") else x, x.requires_grad)
        for x in (*module.parameters(), *module.buffers())
    ]
    if any(nn.parameter.is_lazy(x) for x, _ in local):
        raise CometError("This module has lazy weights, whose sizes aren't known yet. Call it once first.")
    given = sum(x.numel() * x.element_size() for x in set(_tensors(call)))
    weights = Weights.of((x.numel() * x.element_size(), x.numel(), trains) for x, trains in local)
    example = batch_of(call)
    return Job(weights, lambda batch: given * batch // example, optimizer, device)


def _tensors(call: Any) -> list[Tensor]:
    return [x for x in tree_leaves(call) if isinstance(x, Tensor)]
