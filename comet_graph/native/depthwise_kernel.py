"""A depthwise convolution's weight gradient, for which oneDNN takes up to five times as long as for the layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from comet_graph.native.code import Array, Code
from comet_graph.native.kernels import Field, compiled, read_job, shared_parts
from comet_graph.native.threads import run
from comet_graph.native.values import F32, LANES


class DepthwiseJob(NamedTuple):
    images: Field
    channels: Field
    height: Field  # of the gradient
    width: Field
    input_height: Field
    input_width: Field
    window_height: Field
    row_stride: Field
    column_stride: Field
    grad: Field
    source: Field
    sums: Field  # [image][window's row][window's column][channel], zeros at first


def depthwise_gradient(grad: Tensor, x: Tensor, window: tuple[int, ...], stride: tuple[int, ...]) -> Tensor:
    grad, x = (each.contiguous(memory_format=torch.channels_last) for each in (grad, x))
    sums = x.new_zeros((len(x), *window, x.shape[1]))
    job = (*grad.shape, *x.shape[2:], window[0], *stride, grad.data_ptr(), x.data_ptr(), sums.data_ptr())
    run(compiled(depthwise_sums, window[1]), job, x.numel())
    return sums.sum(0).permute(2, 0, 1).unsqueeze(1).contiguous()


def depthwise_sums(code: Code, fields: Array, window_width: int) -> None:
    """A part is one row of the window on one image. That row's sums stay in registers along a row of pixels."""
    job = read_job(fields, DepthwiseJob)
    grad, source, sums = (code.array(address, F32) for address in job[-3:])
    channels = job.channels
    with shared_parts(code, fields, job.images * job.window_height) as part, code.loop(0, job.height) as row:
        image, window_row = part // job.window_height, part % job.window_height
        outputs = grad.at((image * job.height + row) * job.width * channels)
        inputs = source.at((image * job.input_height + row * job.row_stride + window_row) * job.input_width * channels)
        with code.loop(0, channels, LANES) as channel:
            totals = [code.variable(code.zeros(F32)) for _ in range(window_width)]
            with code.loop(0, job.width) as column:
                g = outputs.load(column * channels + channel)
                for tap, total in enumerate(totals):
                    x = inputs.load((column * job.column_stride + tap) * channels + channel)
                    total.value = g.times_plus(x, total.value)
            for tap, total in enumerate(totals):
                place = (part * window_width + tap) * channels + channel
                sums.store(place, sums.load(place) + total.value)
