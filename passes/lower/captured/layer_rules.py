"""Rules for convolutions, products, norms, pools, resizing and attention."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, fixed, is_float, same
from comet_graph.passes.lower.captured.masks import as_formula
from comet_graph.passes.lower.captured.rules import Operand, Site, Use, before_widening, each_axis, lowers, rank, shape

Ints = int | Sequence[int]


def _spatial(site: Site, x: Node) -> int:
    """The number in a name such as conv2d, or 0 if the input has no batch."""
    count = int(site.name[-2])
    return count if rank(x) == count + 2 else 0


@lowers("conv1d", "conv2d", "conv3d")
def _conv(
    site: Site, input: Node, weight: Node, bias: Node | None = None,
    stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1, groups: int = 1,
) -> Use | None:  # fmt: skip
    kernel = [fixed(size) or 0 for size in shape(weight)[2:]]
    if not (count := _spatial(site, input)) or not all(kernel):
        return None
    dilation = each_axis(dilation, count)
    if isinstance(padding, str):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(kernel, dilation, strict=True)]
        pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    else:
        pads = each_axis(padding, count) * 2
    geometry = {"stride": each_axis(stride, count), "padding": pads, "dilation": dilation, "groups": groups}
    return Use("conv", input, weight, bias, **geometry)


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _conv_transpose(
    site: Site, input: Node, weight: Node, bias: Node | None = None,
    stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0, groups: int = 1, dilation: Ints = 1,
) -> Use | None:  # fmt: skip
    if not (count := _spatial(site, input)):
        return None
    stride, more = each_axis(stride, count), each_axis(output_padding, count)
    if any(extra >= step for extra, step in zip(more, stride, strict=True)):
        return None
    geometry = {"stride": stride, "padding": each_axis(padding, count) * 2, "dilation": each_axis(dilation, count)}
    return Use("conv_transpose", input, weight, bias, groups=groups, output_padding=more, **geometry)


@lowers("linear")
def _linear(site: Site, input: Node, weight: Node, bias: Node | None = None) -> Use | None:
    narrow = before_widening(site, input, site.result.dtype)  # adapters widen their input, which autocast undoes
    return linear(input if example(narrow).dtype == example(input).dtype else narrow, weight, bias, transposed=0)


@lowers("addmm")
def _addmm(site: Site, input: Node, mat1: Node, mat2: Node, *, beta: float = 1, alpha: float = 1) -> Use | None:
    return linear(mat1, mat2, input, transposed=1) if beta == alpha == 1 else None


def linear(x: Node, weight: Node, bias: Node | None, transposed: int) -> Use | None:
    if rank(weight) != 2 or (bias is not None and not same(shape(bias), [shape(weight)[transposed]])):
        return None
    return Use("linear", x, weight, bias, transposed=transposed)


@lowers("matmul", "mm", "bmm")
def _matmul(site: Site, input: Node, other: Node) -> Use | None:
    if rank(other) == 2:
        return linear(input, other, None, transposed=1)
    return Use("matmul", input, other) if rank(input) >= 3 and same(shape(input)[:-2], shape(other)[:-2]) else None


@lowers("batch_norm")
def _batch_norm(
    site: Site, input: Node, running_mean: Node | None, running_var: Node | None, weight: Node | None = None,
    bias: Node | None = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Use | None:  # fmt: skip
    statistics = [x for x in (running_mean, running_var) if x is not None]
    if len(statistics) not in (2, 0 if training else 2) or any(example(x).requires_grad for x in statistics):
        return None
    if eps <= 0 or momentum is None or not _are_per_channel(input, weight, bias, *statistics):
        return None
    settings = {"eps": eps, "momentum": momentum, "frozen": int(not training)}
    return Use("batch_norm", input, weight, bias, running_mean, running_var, **settings)


def _are_per_channel(x: Node, *vectors: Node | None) -> bool:
    return all(vector is None or same(shape(vector), shape(x)[1:2]) for vector in vectors)


@lowers("instance_norm")
def _instance_norm(
    site: Site, input: Node, running_mean: Node | None = None, running_var: Node | None = None,
    weight: Node | None = None, bias: Node | None = None, use_input_stats: bool = True, momentum: float = 0.1,
    eps: float = 1e-5,
) -> Use | None:  # fmt: skip
    if not use_input_stats:
        return _batch_norm(site, input, running_mean, running_var, weight, bias, False, 0.0, eps)
    if running_mean is not None or running_var is not None or rank(input) < 3 or not fixed(shape(input)[1]):
        return None
    return _group_norm(site, input, fixed(shape(input)[1]) or 0, weight, bias, eps)


@lowers("group_norm")
def _group_norm(
    site: Site, input: Node, num_groups: int, weight: Node | None = None, bias: Node | None = None, eps: float = 1e-5
) -> Use | None:
    is_sound = eps > 0 and _are_per_channel(input, weight, bias)
    return Use("group_norm", input, weight, bias, groups=num_groups, eps=eps) if is_sound else None


@lowers("layer_norm")
def _layer_norm(
    site: Site, input: Node, normalized_shape: Sequence[int], weight: Node | None = None, bias: Node | None = None,
    eps: float = 1e-5,
) -> Use | None:  # fmt: skip
    dims = len(normalized_shape)
    return Use("layer_norm", input, weight, bias, dims=dims, eps=eps) if dims < rank(input) else None


@lowers("rms_norm")
def _rms_norm(
    site: Site, input: Node, normalized_shape: Sequence[int], weight: Node | None = None, eps: float | None = None
) -> Use | None:
    dims = len(normalized_shape)
    return Use("rms_norm", input, weight, dims=dims, eps=eps) if dims < rank(input) else None


@lowers("local_response_norm")
def _lrn(site: Site, input: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Use:
    return Use("lrn", input, size=size, alpha=alpha, beta=beta, k=k)


def _window(count: int, kernel: Ints, stride: Ints | None, padding: Ints) -> dict[str, Any]:
    sizes = {"kernel": each_axis(kernel, count), "stride": each_axis(stride or kernel, count)}
    return sizes | {"padding": each_axis(padding, count) * 2}


@lowers("max_pool1d", "max_pool2d", "max_pool3d")
def _max_pool(
    site: Site, input: Node, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, dilation: Ints = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Use | None:  # fmt: skip
    if not (count := _spatial(site, input)):
        return None
    window, dilation = _window(count, kernel_size, stride, padding), each_axis(dilation, count)
    if max(dilation) > 1 and any(window["padding"]):  # a window could miss the input altogether
        return None
    return Use("max_pool", input, dilation=dilation, ceil_mode=int(ceil_mode), **window)


@lowers("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _avg_pool(
    site: Site, input: Node, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Use | None:  # fmt: skip
    if not (count := _spatial(site, input)) or divisor_override is not None:
        return None
    flags = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad)}
    return Use("avg_pool", input, **_window(count, kernel_size, stride, padding), **flags)


@lowers(*(f"adaptive_{kind}_pool{count}d" for kind in ("avg", "max") for count in (1, 2, 3)))
def _adaptive_pool(site: Site, input: Node, output_size: Any, return_indices: bool = False) -> Use | None:
    if not (count := _spatial(site, input)):
        return None
    before, after = shape(input)[2:], tuple(site.result.shape[2:])
    if same(before, after):
        return Use("", input)
    if "avg" in site.name and same(after, [1] * count):
        return Use("mean", input, axes=list(range(2, 2 + count)), keepdims=1)
    pairs = [(fixed(a) or 0, fixed(b) or 0) for a, b in zip(before, after, strict=True)]
    if not all(a and b and a % b == 0 for a, b in pairs):
        return None
    kernel = [a // b for a, b in pairs]
    return (_avg_pool if "avg" in site.name else _max_pool)(site, input, kernel)


@lowers("mean")
def _mean(site: Site, input: Node, dim: Ints | None, keepdim: bool = False) -> Use | None:
    axes = sorted(axis % max(rank(input), 1) for axis in each_axis([] if dim is None else dim, 1))
    return Use("mean", input, axes=axes, keepdims=int(keepdim)) if axes and axes[0] else None


@lowers("interpolate")
def _interpolate(
    site: Site, input: Node, size: Any = None, scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest", align_corners: bool | None = None, recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Use | None:  # fmt: skip
    before, after = shape(input)[2:], tuple(site.result.shape[2:])
    if antialias or not 1 <= len(before) <= 3 or mode == "lanczos":
        return None
    settings: dict[str, Any] = {"mode": mode, "align_corners": int(bool(align_corners))}
    if scale_factor is not None and not recompute_scale_factor:
        return Use("resize", input, scales=[float(s) for s in each_axis(scale_factor, len(before))], **settings)  # type: ignore[arg-type]
    if all(map(fixed, after)):
        return Use("resize", input, scales=[1.0] * len(after), size=list(map(fixed, after)), **settings)
    factors = [next((k for k in (1, 2, 4, 8) if same(k * a, b)), 0) for a, b in zip(before, after, strict=True)]
    return Use("resize", input, scales=list(map(float, factors)), **settings) if all(factors) else None


@lowers("scaled_dot_product_attention")
def _attention(
    site: Site, query: Node, key: Node, value: Node, attn_mask: Any = None, dropout_p: float = 0.0,
    is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
) -> Use | None:  # fmt: skip
    q, k, v, mask, width = shape(query), shape(key), shape(value), example(attn_mask), fixed(shape(query)[-1])
    if site.effects.picks_attention or not 3 <= len(q) == len(k) == len(v) or not width or not 0 <= dropout_p < 1:
        return None
    is_grouped = enable_gqa and len(q) == 4 and same(q[0], k[0])
    if not same(k[:-1], v[:-1]) or not (same(q[:-2], k[:-2]) or is_grouped):
        return None
    if mask is not None and (is_causal or not (is_float(mask) or mask.dtype == torch.bool) or mask.dim() < 2):
        return None
    if mask is not None and is_float(mask) and mask.dtype != example(query).dtype == site.result.dtype:
        return None  # a wide mask on narrow scores, which the kernel would round
    shared: list[Operand | None] = [_before_repeating(site, key), _before_repeating(site, value)]
    if shared[0] is None or shared[1] is None or not same(shape(shared[0])[1], shape(shared[1])[1]):  # type: ignore[arg-type]
        shared = [key, value]
    settings = {"scale": 1 / math.sqrt(width) if scale is None else scale, "causal": int(is_causal)}
    sizes = q[0], q[-2], k[-2]
    found = mask is not None and same(mask.shape[-2:], sizes[1:]) and as_formula(attn_mask, sizes, site.effects)
    if found and found[1] != [attn_mask]:
        formula, terms = found
        if all(map(fixed, sizes)) and formula.outline_at(tuple(map(fixed, sizes))).is_causal:
            return Use("attention", query, *shared, dropout=dropout_p, **settings | {"causal": 1})
        return Use("attention", query, *shared, *terms, dropout=dropout_p, formula=formula, **settings)
    return Use("attention", query, *shared, attn_mask, dropout=dropout_p, **settings)


def _before_repeating(site: Site, heads: Node) -> Node | None:
    """Keys or values from before each head was repeated for its group of queries."""
    if rank(heads) != 4:
        return None
    if repeat := site.producer(heads, "repeat_interleave"):
        given = dict(zip(("input", "repeats", "dim"), repeat.args, strict=False)) | dict(repeat.kwargs)
        return given["input"] if isinstance(given["repeats"], int) and given.get("dim") in (1, -3) else None  # type: ignore[return-value]
    merge = site.producer(heads, "reshape", "flatten")
    expand = merge and site.producer(merge.args[0], "expand")
    insert = expand and site.producer(expand.args[0], "getitem", "unsqueeze")
    if not expand or not insert or not isinstance(x := insert.args[0], Node) or rank(x) != 4:
        return None
    if site.producer(insert, "getitem") and not all(i in (None, ..., slice(None)) for i in _as_tuple(insert.args[1])):
        return None
    old, wide = shape(x), shape(expand)
    fits = same(shape(insert), (*old[:2], 1, *old[2:])) and len(wide) == 5 and same(wide[:2] + wide[3:], old)
    return x if fits and same(shape(heads), (old[0], old[1] * wide[2], *old[2:])) else None


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)
