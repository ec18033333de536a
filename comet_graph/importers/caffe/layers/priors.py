"""SSD's default boxes. They follow from the sizes alone, so they are a constant."""

import math

import numpy as np
import onnx_ir as ir

from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.layers.windows import image_sizes
from comet_graph.importers.caffe.schema import Message

_MOST_SHAPES = 1024


def prior_box(step: Step) -> ir.Value:
    """[1, 2, 4 * boxes]: the corners as shares of the image, then their variances."""
    settings, cells = step.spec.prior_box_param, image_sizes(step)
    stated = _height_and_width(step, settings, "img_size", "img_h", "img_w")
    if stated is None and len(step.bottoms) < 2:
        raise step.layer.error("it doesn't know the image's size. Give the image as a second bottom, or img_size.")
    image = np.array(stated or image_sizes(step, step.bottoms[1]))
    strides = _height_and_width(step, settings, "step", "step_h", "step_w") or image / cells
    variance = list(settings.variance) or [0.1]
    if len(variance) not in (1, 4) or min(variance) <= 0:
        raise step.layer.error(f"variance is {variance[:8]}. Give one positive number, or four.")

    halves = np.array(_box_shapes(step, settings)) / 2
    step.reserve((1, 2, 4 * math.prod(cells) * len(halves)))
    y, x = ((np.arange(count) + settings.offset) * stride for count, stride in zip(cells, strides, strict=True))
    centres = np.stack(np.meshgrid(x, y), -1)[:, :, None]
    corners = np.concatenate([centres - halves, centres + halves], -1) / np.tile(image[::-1], 2)
    if settings.clip:
        corners = corners.clip(0, 1)
    return step.floats(np.stack([corners, np.broadcast_to(variance, corners.shape)]).reshape(1, 2, -1))


def _height_and_width(step: Step, settings: Message, both: str, *each: str) -> list[float] | None:
    stated = [name for name in (both, *each) if settings.HasField(name)]
    if not stated:
        return None
    if stated not in ([both], list(each)) or min(getattr(settings, name) for name in stated) <= 0:
        raise step.layer.error(f"give either a positive {both}, or a positive {each[0]} and {each[1]}.")
    return [getattr(settings, name) for name in (stated[0], stated[-1])]


def _box_shapes(step: Step, settings: Message) -> list[tuple[float, float]]:
    """The width and height of each box in a cell, in SSD's order."""
    smaller, larger = list(settings.min_size), list(settings.max_size)
    if not smaller or min([*smaller, *settings.aspect_ratio]) <= 0:
        raise step.layer.error("give at least one min_size. It and every aspect_ratio must be positive.")
    if larger and (len(larger) != len(smaller) or any(a >= b for a, b in zip(smaller, larger, strict=True))):
        raise step.layer.error("give a larger max_size for each min_size, or none at all.")
    if len(smaller) * (2 + 2 * len(settings.aspect_ratio)) > _MOST_SHAPES:
        raise step.layer.error(f"it has more than the limit of {_MOST_SHAPES} boxes in a cell. Give fewer sizes.")
    ratios = [1.0]
    for ratio in settings.aspect_ratio:
        if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
            ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
    shapes: list[tuple[float, float]] = []
    for index, size in enumerate(map(int, smaller)):  # SSD drops the fraction of a size
        squares = [size, *(math.sqrt(size * int(other)) for other in larger[index : index + 1])]
        shapes += [(side, side) for side in squares]
        shapes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return shapes
