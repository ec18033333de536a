"""A module's plans and its plain baseline, for `estimate`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from comet_graph.errors import CometError
from comet_graph.estimation.totals import Job
from comet_graph.export.summary import Study
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, is_kernel
from comet_graph.passes.schedule.shared_budget import share_budget
from comet_graph.settings import SMALLEST, Settings
from comet_graph.wrapping.examples import example_call
from comet_graph.wrapping.fitting import batch_of, checked_options, job_of
from comet_graph.wrapping.outputs import checked_keys
from comet_graph.wrapping.plain_step import plain_timeline
from comet_graph.wrapping.shapes import capture_from_shapes
from comet_graph.wrapping.signatures import made_up
from comet_graph.wrapping.stand_in import session_of


class ModuleStudies:
    """Captures once, and plans for any settings."""

    def __init__(
        self, module: nn.Module, example: Any, optimizer: str, options: dict[str, Any], other_batches: bool
    ) -> None:
        session, self.module = session_of(module), module
        outputs = checked_keys(options.pop("outputs", session.outputs if session else None))
        base = session.settings if session else Settings()
        self.settings = dataclasses.replace(base, **checked_options("estimate", options, "outputs"))
        if example is not None:
            call = example_call(module, example)
        elif session is not None and session.last_call is not None:
            with torch.device("meta"):
                call = made_up(session.last_call, torch.Generator())
        else:
            raise CometError(
                f"estimate needs example_inputs for a {type(module).__name__}. They may be on the meta device."
            )
        self.call, self.batch, self.other_batches = call, batch_of(call), other_batches
        self.job: Job = job_of(module, call, optimizer, self.settings.device)
        captured = capture_from_shapes(module, *call, outputs, self.settings.precision)
        self.graphs, self.uncaptured = captured.graphs, sum(x.nbytes() for x in captured.saved_outside.values())
        self.baseline: Any = None

    def study(self, settings: Settings) -> Study:
        is_shared = isinstance(settings.memory_budget, int) and len(self.graphs) > 1
        each = dataclasses.replace(settings, memory_budget=SMALLEST) if is_shared else settings  # as `Planner` does
        plans = [plan_for(each) for plan_for in self.graphs]
        if isinstance(settings.memory_budget, int) and is_shared:
            share_budget(plans, settings.memory_budget)
        for plan in plans:
            _scale_with_batch(plan, self.batch)
        if self.baseline is None:
            attentions = [n for plan in plans for n in plan.model.graph if "attention" in n.op_type]
            has_masks = any(not is_kernel(node) or len(node.inputs) > 3 for node in attentions)
            arguments = settings.device, settings.precision, has_masks, self.other_batches
            self.baseline = plain_timeline(self.module, self.call, self.batch, *arguments)
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        weights = [_weight(name, tensor) for name, tensor in tensors]
        name = type(self.module).__name__
        return Study(
            name, settings, self.batch, plans, self.baseline, self.job, weights, uncaptured_bytes=self.uncaptured
        )


def _weight(name: str, tensor: Tensor) -> dict[str, Any]:
    role = "parameter" if tensor.requires_grad else "frozen" if isinstance(tensor, nn.Parameter) else "buffer"
    reason = {"parameter": "requires_grad=True", "frozen": "requires_grad=False", "buffer": "a buffer"}[role]
    return {"name": name, "shape": list(tensor.shape), "role": role, "reason": reason}


def _scale_with_batch(plan: Plan, batch: int) -> None:
    """A captured graph has the example's sizes. For other batches, take each activation to grow in proportion."""
    plan.batch = batch
    for name in plan.activations | {name for region in plan.regions for name in region.inputs}:
        sizes = list(annotations.sizes(plan.values[name]) or ())
        axis = next((axis for axis, (_, size) in enumerate(sizes) if size % batch == 0), None)
        if axis is not None:
            sizes[axis] = sizes[axis][1] // batch, 0
            annotations.set_sizes(plan.values[name], sizes)
