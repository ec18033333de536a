"""Interp and Upsample, which forks added for segmentation and detection."""

import math

import onnx_ir as ir

from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers import shapes
from comet_graph.importers.caffe.layers.windows import image_sizes
from comet_graph.importers.caffe.schema import Message
from comet_graph.ir.builder import BATCH, describe


def interp(step: Step) -> ir.Value:
    settings, x = step.spec.interp_param, step.x
    kept = [size + settings.pad_beg + settings.pad_end for size in image_sizes(step)]
    if max(settings.pad_beg, settings.pad_end) > 0 or min(kept) < 1:
        raise step.misfit(f"pad_beg and pad_end must be 0 or negative, and leave some of {describe(step.shape())}.")
    if settings.pad_beg or settings.pad_end:
        bounds = [[-settings.pad_beg] * 2, [size - settings.pad_beg for size in kept], [2, 3]]
        x = step.node("Slice", [x, *map(step.integers, bounds)], (*step.shape()[:2], *kept))
    sizes = _interp_sizes(step, settings, kept)
    return _resize(step, x, sizes, mode="linear", coordinate_transformation_mode="align_corners")


def _interp_sizes(step: Step, settings: Message, sizes: list[int]) -> list[int]:
    """In the order of precedence that DeepLab and PSPNet have."""
    factors = settings.HasField("shrink_factor") + settings.HasField("zoom_factor")
    has_size = settings.HasField("height") and settings.HasField("width")
    if len(step.bottoms) == 2 and not factors and not has_size:
        return image_sizes(step, step.bottoms[1])
    if len(step.bottoms) == 2 or not (factors or has_size) or min(settings.shrink_factor, settings.zoom_factor) < 1:
        raise step.layer.error(
            "give it a zoom_factor or shrink_factor of 1 or more, or a height and width, or a second bottom alone."
        )
    if has_size and factors != 1:
        return [settings.height, settings.width]
    return [(size - 1) // settings.shrink_factor * settings.zoom_factor + 1 for size in sizes]


def upsample(step: Step) -> ir.Value:
    settings = step.spec.upsample_param
    stated = {field.name for field, _ in settings.ListFields()}
    if len(step.bottoms) == 1 and not stated:
        raise step.layer.error("forks of Caffe differ in its default scale. Add `upsample_param { scale: 2 }`, or 1.")
    # Where there is a stride, as in Darknet, `scale` multiplies the values.
    factor = "stride" if any(name.startswith("stride") for name in stated) else "scale"
    sizes = []
    for size, side in zip(image_sizes(step), "hw", strict=True):
        times = getattr(settings, f"{factor}_{side}" if f"{factor}_{side}" in stated else factor)
        if times < 1 or times != int(times):
            raise step.layer.error(f"its {factor} is {times:g}. Give a whole number of 1 or more.")
        sizes.append(getattr(settings, f"upsample_{side}") or size * int(times) - getattr(settings, f"pad_out_{side}"))
    if len(step.bottoms) == 2:
        return _unpool(step, sizes)
    y = _resize(step, step.x, sizes, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    return step.affine(y, settings.scale) if factor == "stride" and "scale" in stated else y


def _resize(step: Step, x: ir.Value, sizes: list[int], **attributes: str) -> ir.Value:
    shape = (*step.shape()[:2], *sizes)
    step.check_size(shape)
    return step.node("Resize", [x, None, None, step.integers(sizes)], shape, axes=[2, 3], **attributes)


def _unpool(step: Step, sizes: list[int]) -> ir.Value:
    """SegNet's form puts each value where the pooling layer found its maximum."""
    x, mask = step.bottoms
    if step.shape(mask) != step.shape():
        raise step.misfit(
            f"its bottom has shape {describe(step.shape())} and its mask {describe(step.shape(mask))}. "
            "Correct upsample_h and upsample_w in the Upsample layer before it, which depend on the input shape."
        )
    planes, flat = step.shape()[:2], (*step.shape()[:2], math.prod(step.shape()[2:]))
    zeros = shapes.constant(step, (*planes, math.prod(sizes)), 0, x if planes[0] == BATCH else None)
    places = step.node("Cast", [step.reshape(mask, flat)], to=ir.DataType.INT64.value)
    return step.reshape(step.node("ScatterElements", [zeros, places, step.reshape(x, flat)], axis=2), (*planes, *sizes))
