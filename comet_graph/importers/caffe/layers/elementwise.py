"""Layers whose top has their bottom's shape and that have no weights."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.conversion import Step
from comet_graph.ir.builder import describe


def same_as(op_type: str) -> Callable[[Step], ir.Value]:
    return lambda step: step.node(op_type, [step.x])


def relu(step: Step) -> ir.Value:
    slope = step.spec.relu_param.negative_slope
    return step.node("LeakyRelu", [step.x], alpha=slope) if slope else step.node("Relu", [step.x])


def relu6(step: Step) -> ir.Value:
    if step.spec.relu6_param.negative_slope or step.spec.relu_param.negative_slope:
        raise step.layer.error("forks of Caffe differ on whether ReLU6 obeys negative_slope. Write a ReLU and a Clip.")
    return step.node("Clip", [step.x, step.floats(0), step.floats(6)])


def elu(step: Step) -> ir.Value:
    return step.node("Elu", [step.x], alpha=step.spec.elu_param.alpha)


def swish(step: Step) -> ir.Value:
    return step.node("Mul", [step.x, step.node("Sigmoid", [step.affine(step.x, step.spec.swish_param.beta)])])


def clip(step: Step) -> ir.Value:
    settings, largest = step.spec.clip_param, float(np.finfo(np.float32).max)
    if not settings.min <= settings.max:
        raise step.layer.error(f"min is {settings.min} and max is {settings.max}. Give a min that is at most max.")
    limits = [step.floats(np.clip(limit, -largest, largest)) for limit in (settings.min, settings.max)]
    return step.node("Clip", [step.x, *limits])


def threshold(step: Step) -> ir.Value:
    above = step.node("Greater", [step.x, step.floats(step.spec.threshold_param.threshold)])
    return step.node("Cast", [above], to=ir.DataType.FLOAT.value)


def power(step: Step) -> ir.Value:
    settings = step.spec.power_param
    base = step.affine(step.x, settings.scale, settings.shift)
    if settings.power == 2:
        return step.node("Mul", [base, base])
    return base if settings.power == 1 else step.node("Pow", [base, step.floats(settings.power)])


def exp(step: Step) -> ir.Value:
    settings = step.spec.exp_param
    rate = _natural_log(step, settings.base)
    return step.node("Exp", [step.affine(step.x, rate * settings.scale, rate * settings.shift)])


def log(step: Step) -> ir.Value:
    settings = step.spec.log_param
    natural = step.node("Log", [step.affine(step.x, settings.scale, settings.shift)])
    return step.affine(natural, 1 / _natural_log(step, settings.base))


def _natural_log(step: Step, base: float) -> float:
    if base == -1:
        return 1.0
    if base <= 0 or base == 1:
        raise step.layer.error(f"base is {base}. Give a positive number other than 1, or -1 for e.")
    return math.log(base)


def dropout(step: Step) -> ir.Value:
    settings = step.spec.dropout_param
    ratio = settings.dropout_ratio
    if not 0 <= np.float32(ratio) < 1:
        raise step.layer.error(f"dropout_ratio is {ratio}. Give at least 0 and less than 1.")
    is_active = schema.choice(step.spec, "phase") == "TRAIN"
    y = step.node("Dropout", [step.x, step.floats(ratio)]) if is_active else step.x
    return y if settings.scale_train else step.affine(y, 1 - ratio)  # Faster R-CNN's fork rescales at test time


def softmax(step: Step) -> ir.Value:
    axis = step.axis(step.spec.softmax_param.axis)
    step.mixes([step.shape()[axis]])
    return step.node("Softmax", [step.x], axis=axis)


def eltwise(step: Step) -> ir.Value:
    settings = step.spec.eltwise_param
    _check_same_shape(step, step.bottoms)
    operation = schema.choice(settings, "operation")
    if settings.coeff and (len(settings.coeff) != len(step.bottoms) or operation == "PROD"):
        raise step.layer.error(f"give one coeff for each of its {len(step.bottoms)} bottoms, and only with SUM.")
    if operation == "MAX":
        return step.node("Max", step.bottoms)
    coefficients = list(settings.coeff) or [1.0] * len(step.bottoms)
    y = step.affine(step.x, coefficients[0])
    for x, coefficient in zip(step.bottoms[1:], coefficients[1:], strict=True):
        op_type = "Mul" if operation == "PROD" else "Sub" if coefficient < 0 else "Add"
        y = step.node(op_type, [y, step.affine(x, abs(coefficient))])
    return y


def axpy(step: Step) -> ir.Value:
    """a * x + y, where a has one number for each sample and channel (squeeze-and-excitation)."""
    gate, x, y = step.bottoms
    _check_same_shape(step, [x, y])
    shape = step.shape(x)
    per_channel = shape[:2] + (1,) * (len(shape) - 2)
    if step.shape(gate) not in (shape[:2], per_channel):
        raise step.misfit(f"its first bottom has shape {describe(step.shape(gate))}. Give it {describe(per_channel)}.")
    return step.node("Add", [step.node("Mul", [x, step.reshape(gate, per_channel)]), y])


def _check_same_shape(step: Step, values: list[ir.Value]) -> None:
    shapes = list(dict.fromkeys(map(step.shape, values)))
    if len(shapes) > 1:
        raise step.misfit(
            f"its bottoms have shapes {describe(shapes[0])} and {describe(shapes[1])}, which must be equal. "
            "Check the input shape and the layers before it."
        )
