"""Loss operators."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Outputs, first
from comet_graph.runtime.operators.registry import Keeps, operator

Reduction = Literal["none", "sum", "mean"]


@operator(Keeps.INPUTS)
def NegativeLogLikelihoodLoss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: Reduction = "mean"
) -> Tensor:
    target = target.long()
    if weight is None:
        return F.nll_loss(x, target, ignore_index=ignore_index, reduction=reduction)
    # Torch's own weighting refuses weights that need a gradient.
    counts = target != ignore_index
    weights = weight[target * counts] * counts
    losses = F.nll_loss(x, target, ignore_index=ignore_index, reduction="none") * weights
    if reduction == "none":
        return losses
    return losses.sum() / weights.sum() if reduction == "mean" else losses.sum()


@operator(Keeps.INPUTS)
def SoftmaxCrossEntropyLoss(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    outputs: int = 1,
) -> Outputs:
    logs = torch.log_softmax(scores, 1)
    loss = NegativeLogLikelihoodLoss(logs, target, weight, ignore_index=ignore_index, reduction=reduction)
    return first(outputs, loss, logs)
