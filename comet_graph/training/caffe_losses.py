"""A Caffe net's own loss layers, with Caffe's normalisation."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from comet_graph.errors import CometError
from comet_graph.recipe import Loss
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.dataset import Data
from comet_graph.training.objectives import Classes, Outputs, Sums, check_labels

_SMALLEST_PROBABILITY = 1e-20  # Caffe's kLOG_THRESHOLD


def _known(loss: Loss, labels: torch.Tensor) -> torch.Tensor:
    return torch.ones_like(labels, dtype=torch.bool) if loss.ignore_label is None else labels != loss.ignore_label


def _normalised(loss: Loss, terms: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    total = torch.where(known, terms, 0).sum()
    if loss.normalization == "VALID":
        return total / known.sum().clamp_min(1)
    return total / {"FULL": known.numel(), "BATCH_SIZE": len(known), "NONE": 1}[loss.normalization]


def _log_probabilities(loss: Loss, scores: torch.Tensor) -> torch.Tensor:
    """As (everything before the class axis, class, everything after it)."""
    axis = loss.axis % scores.ndim
    return scores.reshape(math.prod(scores.shape[:axis]), scores.shape[axis], -1).log_softmax(1)


def _softmax(loss: Loss, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logs = _log_probabilities(loss, scores)
    labels = labels.reshape(len(logs), logs.shape[2]).long()
    known = _known(loss, labels)
    return _normalised(loss, functional.nll_loss(logs, labels * known, reduction="none"), known)


def _infogain(loss: Loss, scores: torch.Tensor, labels: torch.Tensor, *matrix: torch.Tensor) -> torch.Tensor:
    logs = _log_probabilities(loss, scores).clamp_min(math.log(_SMALLEST_PROBABILITY))
    labels = labels.reshape(len(logs), logs.shape[2]).long()
    known = _known(loss, labels)
    gains = matrix[0] if matrix else torch.tensor(loss.infogain, dtype=logs.dtype).to(logs.device, non_blocking=True)
    gains = gains.reshape(logs.shape[1], logs.shape[1])
    return _normalised(loss, -(gains[labels * known] * logs.transpose(1, 2)).sum(2), known)


def _sigmoid_cross_entropy(loss: Loss, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    targets = targets.reshape(scores.shape)
    terms = functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    return _normalised(loss, terms, _known(loss, targets))


def _euclidean(loss: Loss, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (first - second.reshape(first.shape)).square().sum() / (2 * len(first))


def _contrastive(loss: Loss, first: torch.Tensor, second: torch.Tensor, similar: torch.Tensor) -> torch.Tensor:
    distance = torch.linalg.vector_norm((first - second).flatten(1), dim=1)
    apart = (loss.margin - distance**2).relu() if loss.legacy_version else (loss.margin - distance).relu() ** 2
    return torch.where(similar.reshape(len(first)) != 0, distance**2, apart).mean() / 2


def _hinge(loss: Loss, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    scores = scores.flatten(1)
    signs = 2 * functional.one_hot(labels.reshape(len(scores)).long(), scores.shape[1]) - 1
    margins = (1 - signs * scores).relu()
    return (margins.square() if loss.norm == "L2" else margins).sum() / len(scores)


def _multinomial_logistic(loss: Loss, probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logs = probabilities.flatten(1).clamp_min(_SMALLEST_PROBABILITY).log()
    return functional.nll_loss(logs, labels.reshape(len(logs)).long())


def _sum(loss: Loss, top: torch.Tensor) -> torch.Tensor:
    return top.sum()


_CLASSIFYING: dict[str, Callable[..., torch.Tensor]] = {
    "SoftmaxWithLoss": _softmax,
    "InfogainLoss": _infogain,
    "HingeLoss": _hinge,
    "MultinomialLogisticLoss": _multinomial_logistic,
}
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **_CLASSIFYING,
    "SigmoidCrossEntropyLoss": _sigmoid_cross_entropy,
    "EuclideanLoss": _euclidean,
    "ContrastiveLoss": _contrastive,
    "Sum": _sum,
}


@dataclass
class CaffeObjective:
    """The weighted sum of the losses. Accuracy is that of the classifier with the largest weight."""

    losses: list[Loss]
    sources: dict[str, str]  # the key in a batch of each blob that comes from the data
    classifier: Classes | None = None

    @property
    def name(self) -> str:
        return " + ".join(dict.fromkeys(loss.type for loss in self.losses))

    def term(self, loss: Loss, outputs: Outputs, batch: Batch) -> torch.Tensor:
        bottoms = [batch[self.sources[name]] if name in loss.labels else outputs[name] for name in loss.bottoms]
        return FUNCTIONS[loss.type](loss, *(bottom.float() for bottom in bottoms))

    def loss(self, outputs: Outputs, batch: Batch) -> torch.Tensor:
        return torch.stack([loss.weight * self.term(loss, outputs, batch) for loss in self.losses]).sum()

    def tally(self, outputs: Outputs, batch: Batch) -> Sums:
        return self.classifier.tally(outputs, batch) if self.classifier else {}

    def summarise(self, sums: Sums) -> dict[str, float]:
        return self.classifier.summarise(sums) if self.classifier else {}


def bind(
    objective: CaffeObjective, outputs: Outputs, batch: Batch, data: Data, classes: int | None, ignore: int | None
) -> CaffeObjective:
    """Check each loss against one batch's outputs and all of the labels, and find the classifier."""
    losses = [loss if ignore is None else dataclasses.replace(loss, ignore_label=ignore) for loss in objective.losses]
    bound = CaffeObjective(losses, objective.sources)
    for loss in sorted(losses, key=lambda loss: loss.weight):
        if loss.type in _CLASSIFYING and loss.bottoms[0] in outputs and loss.bottoms[1] in loss.labels:
            bound.classifier = _classifier(loss, outputs[loss.bottoms[0]], objective.sources[loss.bottoms[1]])
            check_labels(bound.classifier, data, classes)
        try:
            bound.term(loss, outputs, batch)
        except RuntimeError as error:
            blobs = {name: batch[key] for name, key in bound.sources.items()} | outputs
            shapes = ", ".join(f"{name} {tuple(blobs[name].shape[1:])}" for name in loss.bottoms)
            raise CometError(
                f"Layer {loss.name!r} ({loss.type}) can't compare {shapes}. Give targets of the shape it expects."
            ) from error
    return bound


def _classifier(loss: Loss, scores: torch.Tensor, target: str) -> Classes:
    axis = loss.axis % scores.ndim
    count = scores.shape[axis]
    classifier = Classes(loss.bottoms[0], count, axis > 1, dense=scores[0].numel() > count, target=target)
    return classifier if loss.ignore_label is None else dataclasses.replace(classifier, ignore_label=loss.ignore_label)
