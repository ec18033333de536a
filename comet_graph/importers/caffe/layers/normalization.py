"""BatchNorm, LRN and MVN."""

import numpy as np
import onnx_ir as ir

from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers.windows import MAX_WINDOW
from comet_graph.importers.caffe.net import Layer
from comet_graph.ir.annotations import Role
from comet_graph.ir.builder import describe

# Caffe divides its running sums by their total weight, so they are right from the first step. A plain moving
# average needs 1 / (1 - fraction) steps to forget its start, which at Caffe's 0.999 would spoil short runs.
_FRESH_FRACTION = 0.9

_UNTRAINED = "These BatchNorm layers have no trained statistics, so they get mean 0 and variance 1 instead of zeros"
_UNTRAINED_AND_FROZEN = _UNTRAINED + ", and use_global_stats keeps them so until you pass --reinit"


def can_absorb(layer: Layer) -> bool:
    """Whether a BatchNorm before this layer can take it as its own weight and bias."""
    settings = layer.spec.scale_param
    is_per_channel = settings.axis == 1 and settings.num_axes == 1
    is_plain = len(layer.spec.bottom) == len(layer.spec.top) == 1 and all(layer.spec.propagate_down)
    return layer.type == "Scale" and is_plain and is_per_channel


def batch_norm(step: Step) -> ir.Value:
    settings, reinit = step.spec.batch_norm_param, step.conversion.reinit
    channels = step.shape()[step.axis(1)]
    if settings.eps < 0 or not 0 <= settings.moving_average_fraction <= 1:
        raise step.layer.error("give an eps of 0 or more, and a moving_average_fraction from 0 to 1.")
    is_test_phase = schema.choice(step.spec, "phase") == "TEST"
    frozen = not reinit and (settings.use_global_stats if settings.HasField("use_global_stats") else is_test_phase)

    step.reserve((channels,))
    step.expect_arrays(3)
    arrays = None if reinit else _trained_statistics(step, channels)
    fraction = settings.moving_average_fraction
    if arrays is None:
        arrays = [np.zeros(channels, np.float32), np.ones(channels, np.float32)]
        fraction = min(fraction, _FRESH_FRACTION)
        step.note_untrained(_UNTRAINED_AND_FROZEN if frozen else _UNTRAINED)
    affine = _weight_and_bias(step, channels)
    statistics = [
        step.shared(index, (channels,)) or step.store(index, suffix, arrays[index], Role.BUFFER, "running statistics")
        for index, suffix in enumerate(("running_mean", "running_var"))
    ]
    y = step.node("BatchNormalization", [step.x, *affine, *statistics], epsilon=settings.eps, momentum=fraction)
    if frozen:
        step.freeze_statistics(y)
    return y


def _trained_statistics(step: Step, channels: int) -> list[np.ndarray] | None:
    """Caffe stores running sums, and in a third array the total weight of their terms."""
    mean, variance, total = step.trained(0, (channels,)), step.trained(1, (channels,)), step.trained(2, (1,))
    if mean is None or variance is None or total is None or not total[0]:
        return None
    with np.errstate(all="ignore"):
        return [mean / total, variance / total]


def _weight_and_bias(step: Step, channels: int) -> list[ir.Value]:
    if step.scale is None:
        return [step.floats(np.ones(channels)), step.floats(np.zeros(channels))]
    scale, shape = Step(step.conversion, step.scale, step.bottoms), (channels,)
    settings = scale.spec.scale_param
    scale.expect_arrays(1 + settings.bias_term)
    weight = scale.parameter(0, "weight", shape, scale.filler(settings, "filler", shape, default=1))
    if not settings.bias_term:
        return [weight, scale.floats(np.zeros(channels))]
    return [weight, scale.parameter(1, "bias", shape, scale.filler(settings, "bias_filler", shape, default=0))]


def lrn(step: Step) -> ir.Value:
    settings, x = step.spec.lrn_param, step.x
    size = settings.local_size
    if size % 2 == 0 or size > MAX_WINDOW:
        raise step.layer.error(f"local_size is {size}. Give an odd number below {MAX_WINDOW}.")
    if len(step.shape()) != 4:
        raise step.misfit(f"its bottom has shape {describe(step.shape())}, but it needs four axes. Add a Reshape.")
    if schema.choice(settings, "norm_region") == "ACROSS_CHANNELS":
        if np.float32(min(settings.alpha, settings.beta)) <= 0:  # onnxruntime refuses these
            raise step.layer.error("alpha and beta must be positive. Correct them, or remove the layer.")
        return step.node("LRN", [x], size=size, alpha=settings.alpha, beta=settings.beta, bias=settings.k)
    squares = step.node("Mul", [x, x])
    mean = step.node("AveragePool", [squares], kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
    base = step.affine(mean, settings.alpha, 1.0)  # Caffe ignores k here
    return step.node("Mul", [x, step.node("Pow", [base, step.floats(-settings.beta)])])


def mvn(step: Step) -> ir.Value:
    settings, shape = step.spec.mvn_param, step.shape()
    first = step.axis(1 if settings.across_channels else 2)
    step.mixes(shape[first:])
    axes, reduced = step.integers(range(first, len(shape))), shape[:first] + (1,) * (len(shape) - first)
    centred = step.node("Sub", [step.x, step.node("ReduceMean", [step.x, axes], reduced)])
    if not settings.normalize_variance:
        return centred
    variance = step.node("ReduceMean", [step.node("Mul", [centred, centred]), axes], reduced)
    return step.node("Div", [centred, step.affine(step.node("Sqrt", [variance]), 1.0, settings.eps)])
