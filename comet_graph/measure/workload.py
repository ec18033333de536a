"""Batches to measure with, and the training step that is measured."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.generic.attributes import TORCH_TYPES
from comet_graph.ir.queries import vocabulary

Sizes = Sequence[tuple[int, int]]  # as in `annotations.sizes`
ZERO_GRADIENT = 1e-7  # of the sum over all weights: a floor, since some gradients are always zero


class Batch(NamedTuple):
    inputs: Sequence[Tensor]
    targets: Sequence[Tensor | None]  # by output: class labels, values to approach, or None for zeros
    autocast: torch.dtype | None = None

    def to(self, device: torch.device) -> "Batch":
        targets = [y if y is None else y.to(device) for y in self.targets]
        return Batch([x.to(device) for x in self.inputs], targets, self.autocast)


@dataclass(frozen=True)
class _Draw:
    """A random tensor: normal if it is floating-point, and otherwise uniform over `span`."""

    sizes: Sizes
    dtype: torch.dtype
    span: tuple[int, int] = (1, 2)  # all ones suits masks, and is a valid index nearly everywhere

    def at(self, batch: int, generator: torch.Generator) -> Tensor:
        shape = [per_sample * batch + fixed for per_sample, fixed in self.sizes]
        if self.dtype.is_floating_point:
            return torch.randn(shape, generator=generator).to(self.dtype)
        return torch.randint(*self.span, shape, generator=generator).to(self.dtype)


class Workload:
    """Batches of any size for a rewritten model: rows of `samples` (one tensor per input), or else random ones.

    `labels` are the first output's classes. Without them, targets are random too.
    """

    def __init__(
        self,
        net: nn.Module,
        samples: Sequence[Tensor] = (),
        labels: Tensor | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.autocast = autocast
        model = api.source_graph(net)
        fixed = annotations.fixed_batch(model)
        self.fixed_batch = fixed[0] if fixed else None
        self.samples = samples
        self.inputs = [_input_draw(value) for value in model.graph.inputs]
        self.targets = [_target_draw(value) for value in model.graph.outputs]
        self.labels = labels if labels is not None and _are_classes(labels, model.graph.outputs[0]) else None

    @property
    def description(self) -> str:
        if not self.samples:
            return "random inputs"
        return f"{len(self.samples[0])} real samples" + " with random targets" * (
            self.labels is None and any(self.targets)
        )

    def batch(self, size: int, number: int = 0) -> Batch:
        generator = torch.Generator().manual_seed(number)
        targets = [None if draw is None else draw.at(size, generator) for draw in self.targets]
        if not self.samples:
            return Batch([draw.at(size, generator) for draw in self.inputs], targets, self.autocast)
        rows = torch.arange(number * size, (number + 1) * size) % len(self.samples[0])
        if self.labels is not None:
            targets[0] = self.labels[rows].long()
        return Batch([x[rows] for x in self.samples], targets, self.autocast)


def choose_batch(net: nn.Module, wanted: int | None, default: int) -> int:
    fixed = annotations.fixed_batch(api.source_graph(net))
    if fixed and wanted not in (None, fixed[0]):
        raise CometError(f"This model works only with --batch {fixed[0]}: {fixed[1]}")
    return fixed[0] if fixed else wanted or default


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise CometError(f"Can't measure on the device {name!r}. Give cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise CometError(f"There is no {name}: PyTorch sees {torch.cuda.device_count()} GPUs. Use --device cpu.")
    return device


def loss_of(module: nn.Module, batch: Batch) -> Tensor:
    """A scalar output is a loss. Others get cross-entropy if they have labels, or else the mean squared error."""
    with torch.autocast(batch.inputs[0].device.type, batch.autocast, enabled=batch.autocast is not None):
        results: Any = module(*batch.inputs)
    losses = []
    for y, target in zip(results if isinstance(results, tuple) else (results,), batch.targets, strict=True):
        if not y.requires_grad:
            continue
        if y.dim() == 0:
            losses.append(y.float())
        elif target is None:
            losses.append(y.float().square().mean())
        elif target.is_floating_point():
            losses.append(F.mse_loss(y.float(), target) if y.shape == target.shape else y.float().square().mean())
        else:
            losses.append(F.cross_entropy((y.flatten(1) if target.dim() == 1 else y).float(), target))
    if not losses:
        raise CometError("No output of this model depends on a weight that trains. Release some with --unfreeze.")
    return torch.stack(losses).sum()


def step(module: nn.Module, batch: Batch) -> None:
    """Forward and backward, into gradients that already exist."""
    module.zero_grad(set_to_none=False)
    loss_of(module, batch).backward()


def gradients(module: Any, batch: Batch) -> dict[str, Tensor]:
    """By the file's names. Every call draws the same dropout masks."""
    module.zero_grad(set_to_none=True)
    device = batch.inputs[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        loss_of(module, batch).backward()
    return {name: x.grad for name, x in module.tensors().items() if x.grad is not None}


def squared_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=torch.float64)) ** 2


def variances(grads: Sequence[Mapping[str, Tensor]]) -> dict[str, float]:
    """Each weight's gradient variance between batches, summed over its elements: what a noise share divides by."""
    found = {name: float(torch.stack([grad[name] for grad in grads]).float().var(0).sum()) for name in grads[0]}
    floor = ZERO_GRADIENT * sum(found.values()) + sys.float_info.min
    return {name: variance + floor for name, variance in found.items()}


def _input_draw(value: ir.Value) -> _Draw:
    sizes = annotations.sizes(value)
    assert sizes is not None and value.dtype is not None  # as prepare leaves inputs
    dtype = TORCH_TYPES[value.dtype]
    if length := vocabulary(value):
        return _Draw(sizes, dtype, (0, length))
    return _Draw(sizes, dtype, (0, 256)) if dtype == torch.uint8 else _Draw(sizes, dtype)


def _target_draw(value: ir.Value) -> _Draw | None:
    sizes = annotations.sizes(value)
    if not sizes:
        return None
    classes = sizes[1][1] if len(sizes) > 1 and all(pair == (0, 1) for pair in sizes[2:]) else 0
    return _Draw(sizes[:1], torch.int64, (0, classes)) if classes > 1 else _Draw(sizes, torch.float32)


def _are_classes(labels: Tensor, output: ir.Value) -> bool:
    shape = annotations.shape_at(output, len(labels))
    if shape is None or len(shape) < 2 or shape[1] < 2 or labels.is_floating_point():
        return False
    fits = labels.shape == (shape[0], *shape[2:]) or (labels.shape == shape[:1] and set(shape[2:]) <= {1})
    return fits and int(labels.min()) >= 0 and int(labels.max()) < shape[1]
