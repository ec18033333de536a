"""Has Dynamo capture the frozen, quantised layers of bitsandbytes as calls. Each would otherwise end a graph."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from comet_graph.passes.lower.captured.packed_layers import packed_linear
from comet_graph.wrapping.dynamo import corrects, private


def is_packed_weight(cls: type) -> bool:
    """Such a subclass only remembers how it was quantised."""
    return cls.__module__ == "bitsandbytes.nn.modules" and cls.__name__ in ("Params4bit", "Int8Params")


def _four_bit_product(
    original: Callable[..., Tensor], A: Tensor, B: Tensor, quant_state: Any, out: Any = None, bias: Any = None
) -> Tensor:
    state = quant_state
    is_usual = state is not None and out is None and not getattr(state, "packing_format_for_cpu", False)
    if not is_usual or len(state.shape) != 2 or A.shape[-1] != state.shape[1] or B.requires_grad or not A.numel():
        return original(A, B, state, out, bias)
    nested = (state.state2.absmax, state.state2.code, state.offset) if state.nested else ()
    blocks = (state.blocksize, state.state2.blocksize) if state.nested else (state.blocksize,)
    settings = {"format": state.quant_type, "shape": _fixed(state.shape), "blocks": _fixed(blocks)}
    packed = B if B.dtype == torch.uint8 else B.view(torch.uint8)
    return packed_linear(
        A, packed, bias, state.absmax, *nested, stored=str(state.dtype).removeprefix("torch."), **settings
    )


def _four_bit_layer(original: Callable[..., Tensor], layer: Any, x: Tensor) -> Tensor:
    """The layer would change the type of its bias for good, which Dynamo can't follow. A cast gives the same result."""
    import bitsandbytes

    bias, dtype, state = layer.bias, layer.compute_dtype, getattr(layer.weight, "quant_state", None)
    if (
        bias is None
        or bias.requires_grad
        or state is None
        or not layer.compute_type_is_set
        or dtype in (None, bias.dtype)
    ):
        return original(layer, x)
    return bitsandbytes.matmul_4bit(x.to(dtype), layer.weight, state, bias=bias.to(dtype)).to(x.dtype)  # type: ignore[no-any-return]


def _eight_bit_layer(original: Callable[..., Tensor], layer: Any, x: Tensor) -> Tensor:
    state, weight, bias = layer.state, layer.weight, layer.bias
    packed, scales = (state.CB, state.SCB) if weight.CB is None else (weight.CB, weight.SCB)
    is_settled = (
        packed is not None
        and weight.dtype == torch.int8
        and scales is not None
        and (bias is None or bias.dtype == x.dtype)
    )
    if not is_settled or state.has_fp16_weights or not x.numel():
        return original(layer, x)
    threshold = None if layer.training and x.device.type in ("cpu", "xpu") else state.threshold
    return packed_linear(x, weight, bias, scales, threshold=threshold, format="int8", shape=_fixed(packed.shape))


def _fixed(sizes: Any) -> tuple[int, ...]:
    """Dynamo may have let these vary, and `index` pins them."""
    return tuple(operator.index(size) for size in sizes)


_REPLACEMENTS = {
    ("bitsandbytes.autograd._functions", "matmul_4bit"): _four_bit_product,
    ("bitsandbytes.nn.modules", "Linear4bit.forward"): _four_bit_layer,
    ("bitsandbytes.nn.modules", "Linear8bitLt.forward"): _eight_bit_layer,
}


@functools.cache
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(packed_linear)


@corrects("variables.functions.UserFunctionVariable", "call_function")
def _quantised_layer(original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function = variable.fn
    replacement: Any = _REPLACEMENTS.get((function.__module__, function.__qualname__))
    if replacement is None or tx.f_code is replacement.__code__:
        return original(variable, tx, args, kwargs)
    _allow_in_graph()
    unbound = private("variables.UserFunctionVariable")
    return original(unbound(replacement), tx, [unbound(function), *variable.self_args(), *args], kwargs)
