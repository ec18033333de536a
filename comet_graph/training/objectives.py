"""Losses and validation metrics for one output, and how the right one is told from the data."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.dataset import TARGETS, Data
from comet_graph.training.data.stored import Array, is_surveyed_whole, mapped
from comet_graph.training.settings import Settings
from comet_graph.training.targets import labels_in, values_of

Outputs = dict[str, torch.Tensor]
Sums = dict[str, torch.Tensor]
_NO_LABEL = -100  # torch's own default for a label to ignore


class Objective(Protocol):
    @property
    def name(self) -> str: ...

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor: ...

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        """Counts that add up over batches and processes."""

    def summarise(self, sums: Sums) -> dict[str, float]: ...


@dataclass
class Classes:
    """Cross-entropy, for one label per sample or per pixel."""

    name = "cross-entropy"
    output: str
    count: int
    classes_last: bool = False
    ignore_label: int = _NO_LABEL
    dense: bool = False
    probabilities: bool = False  # the output has been through a softmax that can't be bypassed
    target: str = TARGETS
    soft: bool = False  # the targets give each class's share: one-hot, smoothed or mixed

    def _by_class(self, values: torch.Tensor, rows: int) -> torch.Tensor:
        if self.classes_last:
            values = values.reshape(rows, -1, self.count).transpose(1, 2)
        return values.reshape(rows, self.count, -1)

    def _flat(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores as (sample, class, position) and labels as (sample, position)."""
        targets = batch[self.target]
        scores = self._by_class(outputs[self.output].float(), len(targets))
        if self.probabilities:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        labels = self._by_class(targets, len(targets)).argmax(1) if self.soft else targets.long()
        return scores, labels.reshape(len(targets), -1)

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        scores, labels = self._flat(outputs, batch)
        if self.soft:
            shares = self._by_class(batch[self.target].float(), len(scores))
            return functional.cross_entropy(scores, functional.normalize(shares, p=1, dim=1))
        total = functional.cross_entropy(scores, labels, ignore_index=self.ignore_label, reduction="none").sum()
        return total / (labels != self.ignore_label).sum().clamp_min(1)  # a batch may have no labels at all

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        scores, labels = self._flat(outputs, batch)
        known = labels != self.ignore_label
        guesses, truth = scores.argmax(1)[known], labels[known]
        sums = {
            "right": truth[guesses == truth].bincount(minlength=self.count),
            "guessed": guesses.bincount(minlength=self.count),
            "present": truth.bincount(minlength=self.count),
        }
        if self.count > 10 and not self.dense:
            sums["top5"] = (scores.topk(5, dim=1).indices == labels[:, None]).sum()
        return sums

    def summarise(self, sums: Sums) -> dict[str, float]:
        total = sums["present"].sum().clamp_min(1)
        metrics = {"accuracy": float(sums["right"].sum() / total)}
        if "top5" in sums:
            metrics["top5_accuracy"] = float(sums["top5"] / total)
        if self.dense:
            union = sums["guessed"] + sums["present"] - sums["right"]
            metrics["mean_iou"] = float((sums["right"] / union)[union > 0].mean())
        return metrics


@dataclass
class YesOrNo:
    """Binary cross-entropy, for a single score or several independent labels."""

    name = "binary cross-entropy"
    output: str
    ignore_label: int = _NO_LABEL

    def _aligned(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Scores, targets and which of them count. Picking those out would wait for the device."""
        targets = batch[TARGETS].float()
        return outputs[self.output].float().reshape(targets.shape), targets, targets != self.ignore_label

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        scores, targets, known = self._aligned(outputs, batch)
        terms = functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        return torch.where(known, terms, 0).sum() / known.sum().clamp_min(1)

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        scores, targets, known = self._aligned(outputs, batch)
        return {"right": (((scores > 0) == (targets > 0.5)) & known).sum(), "count": known.sum()}

    def summarise(self, sums: Sums) -> dict[str, float]:
        return {"accuracy": float(sums["right"] / sums["count"].clamp_min(1))}


@dataclass
class Regression:
    name = "mean squared error"
    output: str
    ignore_label: int | None = None

    def _errors(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """With 0 where the target is ignored, and the count of the others."""
        targets = batch[TARGETS].float()
        known = targets != (math.nan if self.ignore_label is None else self.ignore_label)
        return torch.where(known, outputs[self.output].float().reshape(targets.shape) - targets, 0), known.sum()

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        errors, count = self._errors(outputs, batch)
        return errors.square().sum() / count.clamp_min(1)

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        errors, count = self._errors(outputs, batch)
        return {"squared": errors.square().sum(), "absolute": errors.abs().sum(), "count": count}

    def summarise(self, sums: Sums) -> dict[str, float]:
        return {"rmse": float((sums["squared"] / sums["count"]).sqrt()), "mae": float(sums["absolute"] / sums["count"])}


@dataclass
class OwnLoss:
    """The network returns one number for the batch."""

    name = "the network's own loss"
    output: str

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        return outputs[self.output].float()

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        return {}

    def summarise(self, sums: Sums) -> dict[str, float]:
        return {}


def choose(
    name: str, output: torch.Tensor, targets: torch.Tensor, data: Data, settings: Settings, classes: int | None
) -> Classes | YesOrNo | Regression:
    """Pick from one batch's output and targets, and the values of all targets."""
    scores, wanted = _squeezed(output), _squeezed(targets)
    ignored = _NO_LABEL if settings.ignore_label is None else settings.ignore_label
    if scores == wanted:
        return _for_each_value(name, scores, data.train[TARGETS], settings)
    if settings.task != "regression" and wanted in (scores[1:], scores[:-1]):
        last = wanted != scores[1:] or (wanted == scores[:-1] and output.ndim == 3)  # tokens: (sample, token, class)
        objective = Classes(name, scores[-1 if last else 0], last, ignored, dense=bool(wanted))
        check_labels(objective, data, classes)
        return objective
    raise CometError(
        f"Output {name!r} has shape {tuple(output.shape[1:])} per sample, and the targets have "
        f"{tuple(targets.shape[1:])}. Give one label per sample or pixel, or targets of the output's shape. "
        "--output picks another output, and --classes sets the last layer's width."
    )


def _for_each_value(
    name: str, shape: tuple[int, ...], targets: Array, settings: Settings
) -> Classes | YesOrNo | Regression:
    """The objective for targets of the output's own shape."""
    if settings.task == "regression":
        return Regression(name, settings.ignore_label)
    ignored = _NO_LABEL if settings.ignore_label is None else settings.ignore_label
    values = values_of(targets, ignored)
    if values.class_axis is not None:
        last = values.class_axis == -1
        return Classes(name, shape[-1 if last else 0], last, dense=len(shape) > 1, soft=True)
    if values.are_binary or values.are_two_levels or (settings.task and values.low >= 0 and values.high <= 1):
        return YesOrNo(name, ignored)
    if settings.task is None and targets.dtype.kind == "f":
        if len(values.distinct) == 2:
            message = (
                f"The targets are only {values.low:g} and {values.high:g}, and are trained on as quantities. "
                "If they mean no and yes, store them as 0 and 1. If not, add --task regression."
            )
            warnings.warn(message, CometWarning, stacklevel=1)
        return Regression(name, settings.ignore_label)
    raise CometError(
        f"The targets run from {values.low:g} to {values.high:g}, and output {name!r} has one value for each. "
        f"For classes, add --classes {values.high + 1:.0f}. For quantities, add --task regression."
    )


def check_labels(objective: Classes, data: Data, classes: int | None) -> None:
    """`classes` is what the user asked for, which settles the count when the data lacks the last classes."""
    labels = labels_in([split[objective.target] for split in data.splits])
    labels = labels[labels != objective.ignore_label]
    if not labels.size:
        raise CometError(f"Every label is {objective.ignore_label}, which is ignored. Check --ignore-label.")
    if (labels != np.round(labels)).any():
        raise CometError(
            f"Output {objective.output!r} has {objective.count} classes, and the targets aren't whole numbers. "
            "For regression on one quantity, add --classes 1."
        )
    if labels[0] < 0:
        raise CometError(f"The data has the label {labels[0]}. To skip such samples, add --ignore-label={labels[0]}.")
    found = len(data.class_names) if data.class_names else int(labels[-1]) + 1
    described = f"{found} classes" if data.class_names else f"labels from {int(labels[0])} to {found - 1}"
    mismatch = (
        f"The data has {described}, and the network's output {objective.output!r} has {objective.count} classes. "
        f"Add --classes {found} to replace the classifier"
    )
    if found > objective.count:
        only_last = labels.size > 1 and labels[-2] < objective.count < found - 1
        raise CometError(
            mismatch + (f", or --ignore-label {found - 1} if that marks missing labels." if only_last else ".")
        )
    in_part = [split for split in data.splits if not is_surveyed_whole(split[objective.target])]
    if found < objective.count and classes is None and not objective.dense:
        if not (in_part or data.from_layers):  # unread labels may be higher, and Caffe trains such a net as it is
            raise CometError(f"{mismatch}.")
        warnings.warn(f"{mismatch}, if the others never occur.", CometWarning, stacklevel=1)
    for split in in_part:
        split[objective.target] = mapped(partial(_checked, objective), split[objective.target])


def _checked(objective: Classes, labels: np.ndarray) -> np.ndarray:
    """On the host as they are loaded, since a GPU would answer a wrong label by ending the process."""
    known = labels[labels != objective.ignore_label]
    if (wrong := known[(known < 0) | (known >= objective.count) | (known != np.round(known))]).size:
        raise CometError(
            f"The data has the label {wrong[0]}, and the network's output {objective.output!r} has {objective.count} "
            f"classes. Correct it, or add --ignore-label={wrong[0]:.0f}."
        )
    return labels


def _squeezed(batch: torch.Tensor) -> tuple[int, ...]:
    return tuple(size for size in batch.shape[1:] if size != 1)
