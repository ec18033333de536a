"""Losses and validation metrics for one output, and how the right one is told from the data."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from comet_graph.errors import CometError
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.dataset import TARGETS, Data
from comet_graph.training.settings import Settings

Outputs = dict[str, torch.Tensor]
Sums = dict[str, torch.Tensor]
_NO_LABEL = -100  # torch's own default for a label to ignore


class Objective(Protocol):
    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor: ...

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        """Counts that add up over batches and processes."""

    def summarise(self, sums: Sums) -> dict[str, float]: ...


@dataclass
class Classes:
    """Cross-entropy, for one label per sample or per pixel."""

    output: str
    count: int
    classes_last: bool = False
    ignore_label: int = _NO_LABEL
    dense: bool = False
    probabilities: bool = False  # the output has been through a softmax that can't be bypassed
    target: str = TARGETS

    def _flat(self, outputs: Outputs, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores as (sample, class, position) and labels as (sample, position)."""
        scores, rows = outputs[self.output].float(), len(batch[self.target])
        if self.classes_last:
            scores = scores.reshape(rows, -1, self.count).transpose(1, 2)
        scores = scores.reshape(rows, self.count, -1)
        if self.probabilities:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        return scores, batch[self.target].long().reshape(rows, -1)

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        scores, labels = self._flat(outputs, batch)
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
    """Mean squared error."""

    output: str

    def _errors(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        targets = batch[TARGETS].float()
        return outputs[self.output].float().reshape(targets.shape) - targets

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        return self._errors(outputs, batch).square().mean()

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        errors = self._errors(outputs, batch)
        return {"squared": errors.square().sum(), "absolute": errors.abs().sum(), "count": torch.tensor(errors.numel())}

    def summarise(self, sums: Sums) -> dict[str, float]:
        return {"rmse": float((sums["squared"] / sums["count"]).sqrt()), "mae": float(sums["absolute"] / sums["count"])}


def choose(
    name: str, output: torch.Tensor, targets: torch.Tensor, data: Data, settings: Settings, classes: int | None
) -> Classes | YesOrNo | Regression:
    """Pick from one batch's output and targets. One-hot targets in `data` are replaced by labels."""
    scores, wanted = _squeezed(output), _squeezed(targets)
    stored = data.train[TARGETS]
    ignored = _NO_LABEL if settings.ignore_label is None else settings.ignore_label
    if scores == wanted:
        if settings.task == "regression":
            return Regression(name)
        if (axis := _one_hot_axis(stored)) is not None:
            for split in filter(None, (data.train, data.validation)):
                split[TARGETS] = split[TARGETS].argmax(axis)
            return Classes(name, stored.shape[axis], classes_last=axis == -1, dense=len(scores) > 1)
        known = stored[stored != ignored]
        soft = settings.task is not None and known.min() >= 0 and known.max() <= 1
        if soft or np.isin(known, (0, 1)).all():
            return YesOrNo(name, ignored)
        if settings.task is None and stored.dtype.kind == "f":
            return Regression(name)
        raise CometError(
            f"The targets run from {known.min()} to {known.max()}, and output {name!r} has one value for each. "
            f"For classes, add --classes {int(known.max()) + 1}. For quantities, add --task regression."
        )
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


def check_labels(objective: Classes, data: Data, classes: int | None) -> None:
    """`classes` is what the user asked for, which settles the count when the data lacks the last classes."""
    splits = filter(None, (data.train, data.validation))
    labels = np.unique(np.concatenate([np.unique(split[objective.target]) for split in splits]))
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
    if found > objective.count or (found < objective.count and classes is None and not objective.dense):
        described = f"{found} classes" if data.class_names else f"labels from {int(labels[0])} to {found - 1}"
        only_last = found > objective.count and labels.size > 1 and labels[-2] < objective.count < found - 1
        raise CometError(
            f"The data has {described}, and the network's output {objective.output!r} has {objective.count} classes. "
            f"Add --classes {found} to replace the classifier"
            + (f", or --ignore-label {found - 1} if that marks missing labels." if only_last else ".")
        )


def _squeezed(batch: torch.Tensor) -> tuple[int, ...]:
    return tuple(size for size in batch.shape[1:] if size != 1)


def _one_hot_axis(targets: np.ndarray) -> int | None:
    if targets.ndim < 2 or not np.isin(targets, (0, 1)).all():
        return None
    return next((axis for axis in (1, -1) if targets.shape[axis] > 1 and (targets.sum(axis) == 1).all()), None)
