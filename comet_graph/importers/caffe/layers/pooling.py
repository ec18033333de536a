"""Pooling. Caffe rounds the output size up, so the last window may hang over the edge."""

import math

import onnx_ir as ir

from comet_graph.importers.caffe import schema
from comet_graph.importers.caffe.alignment import Axis
from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers.windows import Window, pooling_window, spatial_sizes
from comet_graph.importers.caffe.schema import Message
from comet_graph.ir.builder import describe, window_count

_MAX_PYRAMID_HEIGHT = 16


def pooling(step: Step) -> list[ir.Value]:
    settings = step.spec.pooling_param
    average = _is_average(step, settings)
    if settings.global_pooling:
        y = _global_pool(step, average)
    else:
        window, round_up = pooling_window(step), settings.ceil_mode and schema.choice(settings, "round_mode") == "CEIL"
        y = step.align(_pool(step, window, average, round_up), Axis.through_window, window.axes())
    return [y] if average or len(step.spec.top) < 2 else [y, _mask(step, y)]


def _mask(step: Step, y: ir.Value) -> ir.Value:
    """Where each maximum lies. Caffe counts within one plane, and ONNX within the whole blob."""
    node = y.producer()
    assert node is not None
    node.resize_outputs(2)
    indices = node.outputs[1]
    indices.name = step.conversion.graph.unique(f"{step.layer.name}.places")
    places = step.node("Mod", [indices, step.integers(math.prod(step.shape()[2:]))], step.shape(y))
    return step.node("Cast", [places], to=ir.DataType.FLOAT.value)


def spatial_pyramid(step: Step) -> ir.Value:
    settings, sizes = step.spec.spp_param, spatial_sizes(step)
    if not 1 <= settings.pyramid_height <= _MAX_PYRAMID_HEIGHT:
        raise step.layer.error(f"pyramid_height is {settings.pyramid_height}. Give 1 to {_MAX_PYRAMID_HEIGHT}.")
    average = _is_average(step, settings)
    if settings.pyramid_height == 1:
        return _global_pool(step, average)
    batch, levels = step.shape()[0], []
    for level in range(settings.pyramid_height):
        kernel = [math.ceil(size / 2**level) for size in sizes]
        pad = [(width * 2**level - size + 1) // 2 for width, size in zip(kernel, sizes, strict=True)]
        pooled = _pool(step, Window(kernel, kernel, pad, [1] * len(sizes)), average, round_up=True)
        levels.append(step.node("Flatten", [pooled], (batch, math.prod(step.shape(pooled)[1:])), axis=1))
    return step.node("Concat", levels, (batch, sum(step.shape(level)[1] for level in levels)), axis=1)


def _is_average(step: Step, settings: Message) -> bool:
    method = schema.choice(settings, "pool")
    if method == "STOCHASTIC":
        raise step.layer.error("STOCHASTIC pooling is not supported. Use MAX or AVE.")
    return method == "AVE"


def _global_pool(step: Step, average: bool) -> ir.Value:
    sizes = spatial_sizes(step)
    ones = [1] * len(sizes)
    if average:
        return step.node("GlobalAveragePool", [step.x], (*step.shape()[:2], *ones))
    return _pool(step, Window(sizes, ones, [0] * len(sizes), ones), average=False, round_up=False)


def _pool(step: Step, window: Window, average: bool, round_up: bool) -> ir.Value:
    if any(pad >= kernel for kernel, _, pad, _ in window.axes()):
        raise step.misfit(f"its padding, {window.pad}, must be less than its kernel, {window.kernel}. Reduce it.")
    sizes = spatial_sizes(step)
    whole = [window_count(size, *axis) for size, axis in zip(sizes, window.axes(), strict=True)]
    counts = _rounded_up(step, window, sizes) if round_up else whole
    window.check_fit(step, counts)

    # ceil_mode is on only where it changes something. Runtimes disagree about a last window that starts
    # in the padding, so on an axis that must not round up, the unused end padding is cut off.
    ends = list(window.pad)
    if counts != whole:
        for axis, (kernel, stride, pad, _) in enumerate(window.axes()):
            if counts[axis] == whole[axis]:
                ends[axis] = max(0, (counts[axis] - 1) * stride + kernel - pad - sizes[axis])
    attributes = {"count_include_pad": int(any(window.pad))} if average else {}
    return step.node(
        "AveragePool" if average else "MaxPool",
        [step.x],
        (*step.shape()[:2], *counts),
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=window.pad + ends,
        ceil_mode=int(counts != whole),
        **attributes,
    )


def _rounded_up(step: Step, window: Window, sizes: list[int]) -> list[int]:
    counts = []
    for size, (kernel, stride, pad, _) in zip(sizes, window.axes(), strict=True):
        count = window_count(size + stride - 1, kernel, stride, pad)
        if (count - 1) * stride >= size + pad:
            if not any(window.pad):  # Caffe drops this window only when there is padding
                raise step.misfit(
                    f"its last window lies wholly outside its bottom, {describe(step.shape())}, so Caffe's result "
                    "there is undefined. Add `round_mode: FLOOR` to its pooling_param."
                )
            count -= 1
        counts.append(count)
    return counts
