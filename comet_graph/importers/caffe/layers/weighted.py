"""Layers with weights."""

import math

import numpy as np
import onnx_ir as ir

from comet_graph.importers.caffe import fillers
from comet_graph.importers.caffe.alignment import Axis
from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers.windows import Window, convolution_window
from comet_graph.importers.caffe.schema import Message
from comet_graph.importers.caffe.weights import param_spec
from comet_graph.ir.builder import Shape, describe, window_count

_NO_FILLER = "These layers have neither weights nor a filler, so they get He initialisation instead of Caffe's zeros"
_BILINEAR = "These Deconvolutions have lr_mult 0 and neither weights nor a filler, so they interpolate bilinearly"


def convolution(step: Step) -> list[ir.Value]:
    settings, window = step.spec.convolution_param, convolution_window(step)
    batch, channels, *sizes = step.shape()
    groups, outputs = _groups(step), settings.num_output
    shape = (outputs, channels // groups, *window.kernel)
    sizes = [window_count(size, *axis) for size, axis in zip(sizes, window.axes(), strict=True)]
    window.check_fit(step, sizes)
    weight = _weight(step, settings, shape, fan_in=math.prod(shape[1:]))
    return _each_bottom(step, "Conv", weight, window, (batch, outputs, *sizes))


def deconvolution(step: Step) -> list[ir.Value]:
    settings, window = step.spec.convolution_param, convolution_window(step)
    batch, channels, *sizes = step.shape()
    groups, outputs = _groups(step), settings.num_output
    shape = (channels, outputs // groups, *window.kernel)
    sizes = [
        (size - 1) * stride + dilation * (kernel - 1) + 1 - 2 * pad
        for size, (kernel, stride, pad, dilation) in zip(sizes, window.axes(), strict=True)
    ]
    window.check_fit(step, sizes)
    is_fixed_upsampling = channels == outputs and not param_spec(step.layer, 0).lr_mult
    if is_fixed_upsampling and not settings.HasField("weight_filler"):
        step.expect_arrays(1 + settings.bias_term)
        weight = step.parameter(0, "weight", shape, lambda: _interpolation(step, shape))
    else:
        taps = max(1, math.prod(window.kernel) / math.prod(window.stride))
        weight = _weight(step, settings, shape, fan_in=channels // groups * taps)
    return _each_bottom(step, "ConvTranspose", weight, window, (batch, outputs, *sizes))


def im2col(step: Step) -> ir.Value:
    """A grouped convolution whose kernels each pick one position of the window."""
    window = convolution_window(step)
    batch, channels, *sizes = step.shape()
    sizes = [window_count(size, *axis) for size, axis in zip(sizes, window.axes(), strict=True)]
    window.check_fit(step, sizes)
    positions = math.prod(window.kernel)
    shape = (channels * positions, 1, *window.kernel)
    step.reserve(shape)
    picks = step.floats(np.tile(np.eye(positions, dtype=np.float32), (channels, 1)).reshape(shape))
    return step.node("Conv", [step.x, picks], (batch, shape[0], *sizes), group=channels, **window.attributes())


def inner_product(step: Step) -> ir.Value:
    settings = step.spec.inner_product_param
    axis, outputs = step.axis(settings.axis), _num_output(step, settings)
    leading, inputs = step.shape()[:axis], math.prod(step.shape()[axis:])
    weight = _weight(step, settings, (inputs, outputs) if settings.transpose else (outputs, inputs), fan_in=inputs)
    bias = _bias(step, settings)
    if axis == 1:
        x = step.x if len(step.shape()) == 2 else step.node("Flatten", [step.x], (*leading, inputs), axis=1)
        return step.node("Gemm", [x, weight, *bias], (*leading, outputs), transB=int(not settings.transpose))
    if not settings.transpose:
        weight = step.node("Transpose", [weight], (inputs, outputs), perm=[1, 0])
    y = step.node("MatMul", [step.reshape(step.x, (*leading, inputs)), weight], (*leading, outputs))
    return step.node("Add", [y, *bias]) if bias else y


def embed(step: Step) -> ir.Value:
    settings = step.spec.embed_param
    outputs = _num_output(step, settings)
    table = _weight(step, settings, (settings.input_dim, outputs), fan_in=2)  # one input is active; variance 1
    indices = step.node("Cast", [step.x], to=ir.DataType.INT64.value)
    y = step.node("Gather", [table, indices], (*step.shape(), outputs), axis=0)
    bias = _bias(step, settings)
    return step.node("Add", [y, *bias]) if bias else y


def parameter(step: Step) -> ir.Value:
    shape = tuple(step.spec.parameter_param.shape.dim)
    step.expect_arrays(1)
    return step.parameter(0, "weight", shape, lambda: np.zeros(shape, np.float32))


def prelu(step: Step) -> ir.Value:
    settings = step.spec.prelu_param
    axis = step.axis(1)
    shape = (1,) if settings.channel_shared else (step.shape()[axis],)
    step.expect_arrays(1)
    slope = step.parameter(0, "weight", shape, step.filler(settings, "filler", shape, default=0.25))
    return step.node("PRelu", [step.x, _aligned(step, slope, axis)])


def normalize(step: Step) -> ir.Value:
    settings, x, shape = step.spec.norm_param, step.x, step.shape()
    if settings.eps < 0:
        raise step.layer.error(f"eps is {settings.eps}. Give 0 or more.")
    axes = range(step.axis(1), len(shape) if settings.across_spatial else 2)
    step.fixed([shape[axis] for axis in axes])
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    # A mean, unlike a sum, is a region kernel.
    mean = step.node("ReduceMean", [step.node("Mul", [x, x]), step.integers(axes)], reduced)
    squares = step.affine(mean, math.prod(shape[axis] for axis in axes), settings.eps)
    unit = step.node("Mul", [x, step.node("Pow", [squares, step.floats(-0.5)])])
    sizes = (1,) if settings.channel_shared else shape[1:2]
    step.expect_arrays(1)
    factor = step.parameter(0, "weight", sizes, step.filler(settings, "scale_filler", sizes, default=1))
    return step.node("Mul", [unit, _aligned(step, factor, 1)])


def scale(step: Step) -> ir.Value:
    settings = step.spec.scale_param
    is_learned = len(step.bottoms) == 1
    step.expect_arrays(is_learned + settings.bias_term)
    factor, axis = _operand(step, settings, "weight", default=1)
    y = step.node("Mul", [step.x, _aligned(step, factor, axis)])
    if not settings.bias_term:
        return y
    shape = step.shape(factor)
    offset = step.parameter(int(is_learned), "bias", shape, step.filler(settings, "bias_filler", shape, default=0))
    return step.node("Add", [y, _aligned(step, offset, axis)])


def bias(step: Step) -> ir.Value:
    step.expect_arrays(int(len(step.bottoms) == 1))
    offset, axis = _operand(step, step.spec.bias_param, "bias", default=0)
    return step.node("Add", [step.x, _aligned(step, offset, axis)])


def _operand(step: Step, settings: Message, suffix: str, default: float) -> tuple[ir.Value, int]:
    """What Scale or Bias applies, a second bottom or else a parameter, and the axis where it starts."""
    if len(step.bottoms) == 2:
        operand = step.bottoms[1]
        shape = step.shape(operand)
        axis = step.axis(settings.axis) if shape else 0
        if step.shape()[axis : axis + len(shape)] != shape:
            raise step.misfit(
                f"its second bottom, {describe(shape)}, does not match {describe(step.shape())} from axis {axis}. "
                "Correct the axis, or reshape that bottom."
            )
        return operand, axis
    axis = step.axis(settings.axis) if settings.num_axes else 0
    available = step.shape()[axis:]
    if not -1 <= settings.num_axes <= len(available):
        raise step.misfit(f"num_axes is {settings.num_axes}. Give -1 to {len(available)}.")
    shape = available if settings.num_axes == -1 else available[: settings.num_axes]
    return step.parameter(0, suffix, shape, step.filler(settings, "filler", shape, default)), axis


def _aligned(step: Step, operand: ir.Value, axis: int) -> ir.Value:
    """Caffe lines an operand up from `axis`, and ONNX from the last axis."""
    shape = step.shape(operand)
    if math.prod(shape) == 1:
        return operand
    return step.reshape(operand, shape + (1,) * (len(step.shape()) - axis - len(shape)))


def _num_output(step: Step, settings: Message) -> int:
    if not settings.num_output:
        raise step.layer.error("num_output is missing or 0. Give the number of outputs.")
    return settings.num_output


def _groups(step: Step) -> int:
    settings, channels = step.spec.convolution_param, step.shape()[1]
    is_implied = "Depthwise" in step.layer.type and not settings.HasField("group")
    outputs, groups = _num_output(step, settings), channels if is_implied else settings.group
    if not groups or channels % groups or outputs % groups:
        raise step.misfit(f"group is {groups}. It must divide both the {channels} channels in and the {outputs} out.")
    return groups


def _weight(step: Step, settings: Message, shape: Shape, fan_in: float) -> ir.Value:
    def initial() -> np.ndarray:
        if settings.HasField("weight_filler"):
            return fillers.fill(step.layer, settings.weight_filler, shape)
        step.note_untrained(_NO_FILLER)
        return fillers.fill(step.layer, fillers.he(fan_in), shape)

    step.expect_arrays(1 + settings.bias_term)
    return step.parameter(0, "weight", shape, initial)


def _bias(step: Step, settings: Message) -> list[ir.Value]:
    if not settings.bias_term:
        return []
    shape = (settings.num_output,)
    return [step.parameter(1, "bias", shape, step.filler(settings, "bias_filler", shape, default=0))]


def _each_bottom(step: Step, op_type: str, weight: ir.Value, window: Window, shape: Shape) -> list[ir.Value]:
    if any(step.shape(x) != step.shape() for x in step.bottoms):
        raise step.misfit("its bottoms differ in shape. Give each its own layer, with a shared param name.")
    settings = step.spec.convolution_param
    tensors = [weight, *_bias(step, settings)]
    tops = [step.node(op_type, [x, *tensors], shape, group=_groups(step), **window.attributes()) for x in step.bottoms]
    step.align(tops[0], Axis.through_window if op_type == "Conv" else Axis.through_transposed, window.axes())
    return tops


def _interpolation(step: Step, shape: Shape) -> np.ndarray:
    """Fully convolutional nets leave these weights to a script, which makes each channel interpolate itself."""
    step.note(_BILINEAR)
    weight = np.zeros(shape, np.float32)
    channels = np.arange(shape[0])
    weight[channels, channels % shape[1]] = fillers.bilinear(shape[2:])
    return weight
