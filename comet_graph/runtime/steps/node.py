"""A region as one node of PyTorch's autograd graph."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.bounds.probe import Probe
from comet_graph.runtime.kernels.base import channels_last
from comet_graph.runtime.steps.backward import Backward, traced_gradients
from comet_graph.runtime.steps.forward import Run
from comet_graph.runtime.steps.listing import Gradients, ListedRun, Unlisted
from comet_graph.runtime.tiles import has_data

# For the arguments whose gradients other code sees: their positions and, where those are binding, their strides.
Layouts = Sequence[tuple[int, tuple[int, ...] | None]]


class RegionNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tape: Any, run: Run | ListedRun | Unlisted, layouts: Layouts, *tensors: Tensor) -> Any:
        outputs, current = run.forward(tape, tensors), tape.current
        ctx.run = run.result if isinstance(run, Unlisted) else run
        ctx.current, ctx.layouts, ctx.is_metered, script = current, layouts, False, ctx.run.script
        # Under `exact` every argument is saved, for double backward. Else autograd notices a weight that changes.
        ctx.save_for_backward(*(tensors if current.exact else map(tensors.__getitem__, script.read_positions)))
        # Autograd forbids changing a function's output in place if that is a view.
        if any(map(Tensor._is_view, outputs)):
            outputs = tuple(y.detach() if y._is_view() else y for y in outputs)
        ctx.set_materialize_grads(False)
        if script.constant_outputs:
            ctx.mark_non_differentiable(*[outputs[position] for position in script.constant_outputs])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if ctx.run is None:
            raise CometError(
                "Backward has already run through this forward pass and freed its saved values. "
                "Pass retain_graph=True to the first backward() to run another."
            )
        found: Gradients = [None] * len(ctx.run.region.arguments)
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        for grad in grads:
            if grad is not None:
                with torch._C._DisableAutocast():  # the kernels cast as they did in forward
                    found = _gradients(ctx, grads, grad, is_last)
                break
        if is_last:
            ctx.run = None
        return (None, None, None, *found)


def _gradients(ctx: Any, grads: Gradients, first: Tensor, is_last: bool) -> Gradients:
    run, current = ctx.run, ctx.current
    if torch.is_grad_enabled() or not torch._C._has_storage(first):
        if not current.exact:
            kind = "Double backward (create_graph=True)" if torch.is_grad_enabled() else "A batch of gradients"
            raise CometError(
                f"{kind} can't pass through {run.region.outputs[0]!r}, whose saved values are compressed or packed. "
                "Run that forward pass inside `with comet_graph.exact(net):`."
            )
        return _by_position(run, traced_gradients(run, ctx.saved_tensors, _by_name(run, grads)), ctx.layouts)
    has_values = not first.is_meta if type(first) is Tensor else has_data(first)
    # Unpacking a weight makes autograd check that it hasn't changed.
    if current.exact:
        for position in run.script.read_positions:
            ctx._raw_saved_tensors[position].unpack()
    else:
        _ = ctx.saved_tensors
        if has_values and not ctx.is_metered:
            meter(ctx)
    for stored in run.leaves:
        stored.fetch()
    for stored in run.earlier:
        stored.prefetch()
    probe = current.probe if current.entered or not has_values else current.enter_backward()
    if isinstance(run, ListedRun):
        if is_last and probe is None:
            return run.gradients(grads, functools.partial(_worked_out, None, ctx.layouts))
        ctx.run = run = run.as_run()
    return _worked_out(probe, ctx.layouts, run, grads)


def _worked_out(probe: Probe | None, layouts: Layouts, run: Run, grads: Gradients) -> Gradients:
    return _by_position(run, Backward(run, probe).gradients(_by_name(run, grads)), layouts)


def _by_name(run: Run, grads: Gradients) -> dict[str, Tensor]:
    return {name: grad for name, grad in zip(run.region.outputs, grads, strict=True) if grad is not None}


def _by_position(run: Run, results: Mapping[str, Tensor], layouts: Layouts) -> Gradients:
    found = list(map(results.get, run.region.arguments))
    for position, strides in layouts:
        if (grad := found[position]) is not None and torch._C._has_storage(grad):
            found[position] = _as_plain(grad, strides)
    return found


def _as_plain(grad: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    """Other code may count on plain PyTorch's layout: a contiguous value's or a weight's own, and else a usual one.

    That includes axes of length 1, by whose strides some kernels choose their path, and of which DDP warns.
    """
    if strides is None:
        return grad if grad.is_contiguous(memory_format=channels_last(grad)) else grad.contiguous()
    if grad.stride() == strides or 0 in strides:
        return grad
    if all(n == 1 or own == wanted for n, own, wanted in zip(grad.shape, grad.stride(), strides, strict=True)):
        return grad.as_strided(grad.shape, strides)
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def meter(node: Any) -> None:
    """Adds, since a submodule may run more than once in a step."""
    node.is_metered, manager = True, node.current.manager
    for name, raw, held in node.run.held_bytes():
        before = manager.usage.get(name, (0, 0))
        manager.usage[name] = before[0] + raw, before[1] + held
    for name, count in node.run.mask_bytes().items():
        manager.mask_bytes[name] = manager.mask_bytes.get(name, 0) + count
