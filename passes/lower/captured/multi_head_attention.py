"""`nn.MultiheadAttention`, which TorchDynamo leaves as one call on [tokens, batch, features]."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, is_float, name_of
from comet_graph.passes.lower.captured.rules import Helper, Operand, Site, Use, lowers, rank, shape

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_UNHANDLED = ("bias_k", "bias_v", "add_zero_attn", "use_separate_proj_weight", "static_k", "static_v")
_TO_HEADS = [0, 2, 1, 3]


@lowers("transpose", first=True)
def _batch_first(site: Site, input: Node, dim0: int, dim1: int) -> Use | None:
    result = site.producer(input, "getitem")
    return _layer(site, result) if result and {dim0, dim1} == {0, 1} else None


@lowers("getitem", first=True)
def _tokens_first(site: Site, results: Any, index: int) -> Use | None:
    if any(name_of(user) == "transpose" and user.args[1:] in ((0, 1), (1, 0)) for user in site.node.users):
        return None
    if not (layer := _layer(site, site.node)):
        return None
    use = Use("", Helper(torch.transpose, (layer, 0, 1), site.result, site.result.shape, is_view=True))
    use.replaces = layer.replaces
    return use


def _layer(site: Site, result: Node) -> Use | None:
    """The layer on [batch, tokens, features]."""
    call, index = result.args
    if not isinstance(call, Node) or name_of(call) != "multi_head_attention_forward" or index != 0:
        return None
    bound = _SIGNATURE.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    given, effects = bound.arguments, site.effects
    heads, width, ratio = (
        given["num_heads"],
        given["embed_dim_to_check"],
        given["dropout_p"] if given["training"] else 0.0,
    )
    if any(given[key] for key in _UNHANDLED) or any(isinstance(x, Node) for x in (heads, width, ratio)):
        return None
    if (
        any(user.users for user in call.users if user is not result)
        or rank(given["query"]) != 3
        or effects.picks_attention
    ):
        return None
    # Nothing may come between the call and its result, as the draws move there.
    between = [
        node for node, at in effects.position.items() if effects.position[call] < at < effects.position[site.node]
    ]
    masks = given["attn_mask"], given["key_padding_mask"]
    if not all(map(effects.is_pure, between)) or any(
        mask is not None and not is_float(example(mask)) for mask in masks
    ):
        return None
    if not 0 <= ratio < 1 or (given["need_weights"] and (ratio or any(masks))):
        return None  # that path draws differently, and gives NaN for a row that is all masked
    causal = bool(given["is_causal"]) and masks[1] is None
    projected = [_projected(site, given, place, width, heads) for place in range(3)]
    settings = {"scale": 1 / math.sqrt(width // heads), "causal": int(causal), "dropout": ratio}
    attended = Use("attention", *projected, None if causal else _mask(given, heads), **settings)
    merged = Use("reshape", Use("transpose", attended, perm=_TO_HEADS), shape=["0", "1", width])
    use = Use("linear", merged, given["out_proj_weight"], given["out_proj_bias"], transposed=0)
    use.replaces = call
    return use


def _projected(site: Site, given: dict[str, Any], place: int, width: int, heads: int) -> Use:
    def third(packed: Node | None) -> Helper | None:
        if packed is None:
            return None
        sizes = (width, *shape(packed)[1:])
        return Helper(torch.narrow, (packed, 0, place * width, width), example(packed), sizes, is_view=True)

    x = _with_batch_first(site, given[("query", "key", "value")[place]])
    y = Use("linear", x, third(given["in_proj_weight"]), third(given["in_proj_bias"]), transposed=0)
    return Use("transpose", Use("reshape", y, shape=["0", "1", heads, width // heads]), perm=_TO_HEADS)


def _with_batch_first(site: Site, x: Node) -> Operand:
    is_undone = name_of(x) == "transpose" and x.args[1:] in ((0, 1), (1, 0)) and x not in site.effects.returned
    if is_undone and site.effects.segment[x] == site.effects.segment[site.node]:
        return x.args[0]  # type: ignore[return-value]
    tokens, rows, features = shape(x)
    return Helper(torch.transpose, (x, 0, 1), example(x), (rows, tokens, features), is_view=True)


def _mask(given: dict[str, Any], heads: int) -> Helper | None:
    mask, padding = given["attn_mask"], given["key_padding_mask"]
    if mask is None and padding is None:
        return None
    (queries, rows, _), keys = shape(given["query"]), shape(given["key"])[0]
    by_head = mask is not None and rank(mask) == 3
    sizes = (rows if by_head or padding else 1, heads if by_head else 1, queries if mask else 1, keys)
    return Helper(merged_masks, (mask, padding, heads), example(mask or padding), sizes)


def merged_masks(mask: Tensor | None, padding: Tensor | None, heads: int) -> Tensor:
    parts = [] if padding is None else [padding[:, None, None]]
    if mask is not None:
        parts.append(mask[None, None] if mask.dim() == 2 else mask.unflatten(0, (-1, heads)))
    return parts[0] if len(parts) == 1 else parts[0] + parts[1]
