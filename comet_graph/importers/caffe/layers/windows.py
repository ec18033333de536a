"""The many ways in which Caffe states a kernel, stride and padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.importers.caffe.conversion import Step
from comet_graph.importers.caffe.schema import Message
from comet_graph.ir.builder import describe

MAX_WINDOW = 2**16  # for kernels, strides, padding and dilation alike


class Window(NamedTuple):
    kernel: list[int]
    stride: list[int]
    pad: list[int]
    dilation: list[int]

    def axes(self) -> Iterator[tuple[int, int, int, int]]:
        return zip(self.kernel, self.stride, self.pad, self.dilation, strict=True)

    def attributes(self) -> dict[str, list[int]]:
        return {"kernel_shape": self.kernel, "strides": self.stride, "pads": 2 * self.pad, "dilations": self.dilation}

    def check_fit(self, step: Step, output_sizes: Sequence[int]) -> None:
        if min(output_sizes) < 1:
            raise step.misfit(
                f"a kernel of {self.kernel} with padding {self.pad} leaves nothing of its bottom, "
                f"{describe(step.shape())}. Give a larger --input-shape, or change the layer."
            )


def spatial_sizes(step: Step) -> list[int]:
    shape = step.shape()
    if not 3 <= len(shape) <= 5:
        raise step.misfit(
            f"its bottom has shape {describe(shape)}, but it needs a batch, channels and 1 to 3 more axes. "
            "Check the input shape, or add a Reshape."
        )
    step.fixed(shape[1:])
    return list(shape[2:])


def image_sizes(step: Step, value: ir.Value | None = None) -> list[int]:
    shape = step.shape(value)
    if len(shape) != 4:
        raise step.misfit(f"it has a bottom of shape {describe(shape)}, but needs four axes. Add a Reshape.")
    step.fixed(shape[1:])
    return list(shape[2:])


def convolution_window(step: Step) -> Window:
    settings, rank = step.spec.convolution_param, len(spatial_sizes(step))
    if step.axis(settings.axis) != 1:
        raise step.layer.error("only axis 1 is supported for the channels. Reshape the bottom first.")
    dilation = _per_axis(step, "dilation", list(settings.dilation) or [1], rank, least=1)
    return _window(step, settings, rank, dilation)


def pooling_window(step: Step) -> Window:
    rank = len(spatial_sizes(step))
    return _window(step, step.spec.pooling_param, rank, [1] * rank)


def _window(step: Step, settings: Message, rank: int, dilation: list[int]) -> Window:
    kernel = _per_axis(step, "kernel_size", _stated(step, settings, "kernel_size"), rank, least=1)
    stride = _per_axis(step, "stride", _stated(step, settings, "stride") or [1], rank, least=1)
    pad = _per_axis(step, "pad", _stated(step, settings, "pad") or [0], rank, least=0)
    return Window(kernel, stride, pad, dilation)


def _stated(step: Step, settings: Message, name: str) -> list[int]:
    """From `name`, which may be repeated, or from its _h and _w forms."""
    stated = {field.name: value for field, value in settings.ListFields()}
    pair = [name.removesuffix("_size") + suffix for suffix in ("_h", "_w")]
    if any(field in stated for field in pair):
        if name in stated:
            raise step.layer.error(f"it has both {name} and {pair[0]} or {pair[1]}. Keep one form.")
        return [getattr(settings, field) for field in pair]
    value = stated.get(name, [])
    return [value] if isinstance(value, int) else list(value)


def _per_axis(step: Step, name: str, values: list[int], rank: int, least: int) -> list[int]:
    if len(values) not in (1, rank) or min(values) < least or max(values) > MAX_WINDOW:
        raise step.layer.error(
            f"{name} is {values or 'missing'}. Give one value from {least} to {MAX_WINDOW}, "
            f"or one for each of its {rank} axes."
        )
    return values * (rank // len(values))
