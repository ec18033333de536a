"""Attention and the other sequence operators of language models."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph.runtime.operators.common import Outputs, first, matching, widened
from comet_graph.runtime.operators.registry import Keeps, operator


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, length, heads * width] as [batch, heads, length, width]."""
    if x.ndim == 4:
        return x
    if not heads:
        raise ValueError("3-D inputs need the number of heads")
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


@operator(Keeps.BOTH, ignores=("softmax_precision",))
def Attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    outputs: int = 1,
) -> Outputs:
    is_packed = q.ndim == 3
    q, k, v = _split_heads(q, q_num_heads), _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    offset: Tensor | int = 0 if lengths is None else lengths.view(-1, 1, 1, 1) - q.shape[2]
    if past_k is not None and past_v is not None:
        k, v, offset = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2), past_k.shape[2]
    bias = _bias(q, k.shape[2], mask, lengths, offset, left_window_size, 0 if is_causal else right_window_size)
    keys, values = (matching(_repeat_heads(x, q.shape[1]), q) for x in (k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    extra = []
    if softcap or outputs > 3:
        stages = _score_stages(widened(q) @ widened(keys).mT * scale, softcap, bias)
        y, extra = stages[-1].to(values.dtype) @ values, [stages[qk_matmul_output_mode].to(q.dtype)]
    else:
        y = F.scaled_dot_product_attention(q, keys, values, bias, scale=scale)
    return first(outputs, y.transpose(1, 2).flatten(2) if is_packed else y, k, v, *extra)


def _bias(
    q: Tensor, count: int, mask: Tensor | None, lengths: Tensor | None, offset: Tensor | int, left: int, right: int
) -> Tensor | None:
    """What is added to the scores against `count` keys. The first query has the position `offset` among them."""
    if mask is None and lengths is None and left < 0 and right < 0:
        return None
    bias = q.new_zeros(1, 1, 1, count)
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        bias = bias + F.pad(mask.to(q.dtype), (0, count - mask.shape[-1]), value=-math.inf)
    keys = torch.arange(count, device=q.device)
    ahead = keys - (torch.arange(q.shape[2], device=q.device)[:, None] + offset)
    if lengths is not None:
        bias = torch.where(keys < lengths.view(-1, 1, 1, 1), bias, -math.inf)
    if left >= 0:
        bias = torch.where(ahead >= -left, bias, -math.inf)
    if right >= 0:
        bias = torch.where(ahead <= right, bias, -math.inf)
    return bias


def _score_stages(scores: Tensor, softcap: float, bias: Tensor | None) -> list[Tensor]:
    capped = softcap * torch.tanh(scores / softcap) if softcap else scores
    biased = capped if bias is None else capped + bias
    is_empty = biased.isneginf().all(-1, keepdim=True)
    return [scores, capped, biased, biased.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)]


@operator()
def RotaryEmbedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else table[positions])[:, None] for table in (cos, sin))
    pair_axis = -1 if interleaved else -2
    a, b = heads[..., :width].unflatten(3, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(3)
    y = torch.cat([turned, heads[..., width:]], 3)
    return y if x.ndim == 4 else y.transpose(1, 2).flatten(2)


@operator(Keeps.INPUTS, ignores=("chunk_size",))
def LinearAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
    outputs: int = 1,
) -> Outputs:
    if ("gated" in update_rule) != (decay is not None) or ("delta" in update_rule) != (beta is not None):
        raise ValueError(f"the decay and beta inputs don't fit update_rule={update_rule!r}")
    heads = v_num_heads or kv_num_heads
    q = _repeat_heads(_split_heads(widened(query), q_num_heads), max(heads, q_num_heads))
    k = _repeat_heads(_split_heads(widened(key), kv_num_heads), heads)
    v = _split_heads(widened(value), heads)
    state = k.new_zeros(len(k), heads, k.shape[3], v.shape[3]) if past is None else widened(past)
    states = [state[:, :, None][:, :, :0]]  # so that an empty sequence has a shape
    for t in range(k.shape[2]):
        key_row, update = k[:, :, t, None], v[:, :, t, None]
        if decay is not None:
            state = state * widened(decay[:, t]).exp().reshape(len(k), heads, -1, 1)
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - key_row @ state)
        state = state + key_row.mT * update
        states.append(state[:, :, None])
    history = torch.cat(states, 2)
    y = (q.unsqueeze(3) @ _repeat_heads(history, q.shape[1])).squeeze(3) * (scale or q.shape[3] ** -0.5)
    dtype = query.dtype if past is None else past.dtype
    y = y.transpose(1, 2).flatten(2).to(query.dtype)
    return first(outputs, y, state.to(dtype), history.transpose(1, 2).to(dtype))


@operator(Keeps.INPUTS)
def CausalConvWithState(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
    outputs: int = 1,
) -> Outputs:
    padded = F.pad(x, ((weight.shape[2] - 1) * dilation, 0)) if past is None else torch.cat([past, x], 2)
    y = F.conv1d(matching(padded, weight), weight, bias, dilation=dilation, groups=len(weight)) if x.numel() else x
    return first(outputs, y if activation == "none" else F.silu(y), padded[:, :, x.shape[2] :])
