"""`estimate`: whether a job fits a device, from shapes alone."""

import copy
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.export.summary import Study
from comet_graph.reports.plan_page import write_page
from comet_graph.reports.plan_text import plan_lines
from comet_graph.runtime.network import Network
from comet_graph.settings import SMALLEST, Settings
from comet_graph.sizes import parse_size


class Estimate:
    """Prints as `comet-graph plan` does."""

    def __init__(self, summary: dict[str, Any]) -> None:
        self._summary = summary

    def to_dict(self) -> dict[str, Any]:
        """What `plan --json` prints."""
        return copy.deepcopy(self._summary)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        write_page(self._summary, Path(path))

    def __repr__(self) -> str:
        return "\n".join(plan_lines(self._summary))


def estimate(
    model: nn.Module | str | os.PathLike[str],
    example_inputs: Any = None,
    device_memory: int | str | None = None,
    optimizer: str | None = None,
    precision: str | None = None,
    *,
    device: str | None = None,
    **options: Any,
) -> Estimate:
    """The memory of a training step, in plain PyTorch and with comet-graph. Nothing is run or allocated.

    `model` is a plain module, a wrapped or rewritten one, or whatever `rewrite` takes. `options` are those of `wrap`
    or of `rewrite`. `precision` is autocast's type, and `device` is "cpu" or "cuda".
    """
    memory = None if device_memory is None else parse_size(device_memory)
    optimizer = str(optimizer or ("sgd" if memory is None else "adamw")).lower()
    options = {
        name: value
        for name, value in (options | {"precision": precision, "device": device}).items()
        if value is not None
    }
    study_for: Callable[[Settings], Study]
    if isinstance(model, nn.Module) and not isinstance(model, Network):
        from comet_graph.wrapping.studies import ModuleStudies  # Dynamo takes a second to import

        studies = ModuleStudies(model, example_inputs, optimizer, options, other_batches=memory is not None)
        study_for, settings = studies.study, studies.settings
    elif isinstance(model, str | os.PathLike | Network):
        study_for, settings = api.studies_of(model, example_inputs, optimizer, options)
    else:
        raise CometError(f"estimate takes a module, a model file or a built-in name, not a {type(model).__name__}.")
    study = study_for(settings)
    summary = study.summary()
    if memory is not None:
        study.add_fit(summary, memory, lambda: study_for(dataclasses.replace(settings, memory_budget=SMALLEST)))
    return Estimate(summary)
