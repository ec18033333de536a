"""The call that stands for a frozen, quantised layer in a captured graph, and its rule."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, fixed
from comet_graph.passes.lower.captured.rules import Helper, Site, Use, lowers, shape
from comet_graph.runtime.kernels.packed import PackedLinear
from comet_graph.runtime.tiles import WHOLE, has_data


def packed_linear(x: Tensor, *tensors: Tensor | None, threshold: float | None = None, **attributes: Any) -> Tensor:
    """Takes what the kernel does. With a threshold, forward is LLM.int8(), which quantises `x` as well."""
    return _Layer.apply(PackedLinear(**attributes), threshold, x, *tensors)  # type: ignore[no-any-return]


@lowers("packed_linear")
def _packed_linear(
    site: Site, input: Node, packed: Any, bias: Node | None, *scales: Any, threshold: Any = None, **attributes: object
) -> Use | None:  # fmt: skip
    if threshold is not None:
        return None  # which features are outliers depends on all the tokens
    frozen = [Helper(as_weight, (x,), example(x), shape(x), is_view=True) for x in scales]
    rows = site.result.shape[-1]
    if fixed(example(packed).numel() % rows) == 0:  # a layer's work is judged by the length of its weight's rows
        packed = Helper(
            Tensor.view, (packed, rows, -1), example(packed), (rows, example(packed).numel() // rows), is_view=True
        )
    return Use("packed_linear", input, packed, bias, *frozen, **attributes)


def as_weight(x: Tensor) -> Tensor:
    """Scales are no registered buffers, so they would count as memory that a step holds."""
    return torch.nn.Parameter(x, requires_grad=False)


class _Layer(torch.autograd.Function):
    """Holds neither its input nor the unpacked weight."""

    @staticmethod
    def forward(ctx: Any, kernel: PackedLinear, threshold: float | None, x: Tensor, *tensors: Any) -> Tensor:
        ctx.kernel = kernel
        ctx.save_for_backward(tensors[0], None, *tensors[2:])
        if not has_data(x):  # the sizes inside may depend on the data
            result = torch.nn.functional.linear(x, x.new_empty(kernel.shape), tensors[1])
            return result if threshold is None else result.to(x.dtype)
        return kernel.compute([x, *tensors]) if threshold is None else _int8_product(x, *tensors, threshold).detach()  # type: ignore[call-arg]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [None, *ctx.saved_tensors]
        found = ctx.kernel.backward(WHOLE, grad, inputs, None, ctx.needs_input_grad[2:])
        return None, None, *found, *[None] * (len(inputs) - len(found))


def _int8_product(x: Tensor, packed: Tensor, bias: Tensor | None, scales: Tensor, threshold: float) -> Tensor:
    import bitsandbytes  # only its own layers lead here

    state = bitsandbytes.MatmulLtState()
    state.CB, state.SCB, state.threshold, state.has_fp16_weights, state.is_training = (
        packed,
        scales,
        threshold,
        False,
        False,
    )
    return bitsandbytes.matmul(x, packed, state=state, bias=bias).to(x.dtype)  # type: ignore[no-any-return]
