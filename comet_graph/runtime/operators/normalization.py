"""Normalisation layers."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Outputs, along, first, full_under_autocast, matching, widened
from comet_graph.runtime.operators.registry import Keeps, operator
from comet_graph.runtime.running_statistics import momentum_now


@operator(Keeps.INPUTS)
def BatchNormalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training: bool = False,
) -> Tensor:
    """While training, `mean` and `var` are updated in place as torch does it: with the unbiased variance."""
    if x.ndim == 1:
        return BatchNormalization(
            x[:, None], scale, bias, mean, var, epsilon=epsilon, momentum=momentum, training=training
        )[:, 0]
    mixed = scale.dtype != mean.dtype or scale.dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32))
    if not training and (mean.requires_grad or var.requires_grad or mixed):
        # Torch's kernel gives no gradient to statistics that the graph computes.
        factor = along(scale * torch.rsqrt(var + epsilon), 1, x.ndim)
        return ((x - along(mean, 1, x.ndim)) * factor + along(bias, 1, x.ndim)).to(x.dtype)
    if training and x.numel() == x.shape[1]:
        raise ValueError(f"BatchNormalization needs more than one value per channel to train, not {list(x.shape)}")
    return torch.batch_norm(
        x, scale, bias, mean, var, training, momentum_now(1 - momentum), epsilon, torch.backends.cudnn.enabled
    )


@operator(Keeps.INPUTS)
def BatchNormalizationTraining(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    outputs: int = 1,
) -> Outputs:
    """BatchNormalization with ONNX's training_mode=1: it returns the new statistics, with the biased variance."""
    batch_var, batch_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    y = BatchNormalization(x, scale, bias, batch_mean, batch_var, epsilon=epsilon)
    return first(
        outputs, y, batch_mean.to(mean.dtype).lerp(mean, momentum), batch_var.to(var.dtype).lerp(var, momentum)
    )


@operator(Keeps.INPUTS, ignores=("stash_type",))
def LayerNormalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, outputs: int = 1
) -> Outputs:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(matching(x, scale), shape, scale, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * scale
        y = y if bias is None else y + bias
    if outputs == 1:
        return y
    var, mean = torch.var_mean(x.float(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return first(outputs, y, mean, torch.rsqrt(var + epsilon))


@operator(Keeps.INPUTS, ignores=("stash_type",))
def RMSNormalization(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    return matching(F.rms_norm(x, x.shape[axis:], eps=epsilon), scale) * scale


@operator(Keeps.INPUTS, ignores=("stash_type",))
def GroupNormalization(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """`scale` and `bias` have one element per channel or, as in opset 18, per group."""
    if len(scale) != x.shape[1]:
        scale, bias = (v.repeat_interleave(x.shape[1] // num_groups) for v in (scale, bias))
    return torch.group_norm(matching(x, scale), num_groups, scale, bias, epsilon)


@operator(Keeps.INPUTS)
def InstanceNormalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(matching(x, scale), x.shape[1], scale, bias, epsilon)


@operator(Keeps.BOTH)
def MeanVarianceNormalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    std, mean = torch.std_mean(widened(x), list(axes), correction=0, keepdim=True)
    return ((x - mean) / (std + epsilon)).to(x.dtype)


@operator(Keeps.INPUTS)
def LpNormalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm == 0, 1, norm)


@operator(Keeps.INPUTS)
def LRN(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    x = full_under_autocast(x)
    # For an even size, ONNX's window reaches further up the channels and torch's further down.
    squares = F.pad(widened(x).square().reshape(x.shape[0], 1, x.shape[1], -1), (0, 0, (size - 1) // 2, size // 2))
    return (x / (bias + alpha * F.avg_pool2d(squares, (size, 1), 1).reshape(x.shape)) ** beta).to(x.dtype)
