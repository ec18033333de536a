"""Attention without a cache, and rotary embeddings. Heads are [batch, heads, length, width] here."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.passes.prepare.contrib.expansion import USE_THE_ORIGINAL, Expansion, Results, Value


def with_projection(
    new: Expansion,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    /,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    _refuse_cache(new, past)
    if do_rotary:
        raise new.refusal(f"do_rotary is not supported. {USE_THE_ORIGINAL}")
    packed = new.add(new.op("MatMul", x, weight), bias)
    parts = new.split(packed, qkv_hidden_sizes or [new.shape(packed)[-1] // 3] * 3)
    q, k, v = (_heads(new, part, num_heads) for part in parts)
    terms = [attention_bias, _padding(new, mask, q, k, mask_filter_value)]
    y = _attend(new, q, k, v, scale, terms, _visible(new, q, k) if unidirectional else None)
    has_present = new.shape(k) == new.shape(v)
    return y, new.op("Concat", new.unsqueeze(k, 0), new.unsqueeze(v, 0), axis=0) if has_present else None


def multi_head(
    new: Expansion,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    /,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Results:
    _refuse_cache(new, past_key, past_value)
    parts = _unpacked(new, q, 3) if k is None else [q, *(_unpacked(new, k, 2) if v is None else (k, v))]
    if bias is not None:
        widths = [shape[-1] * (shape[1] if len(shape) == 4 else 1) for shape in map(new.shape, parts)]
        # Keys and values that come as heads were projected earlier, and have their bias already.
        pairs = zip(parts, new.split(bias, widths), strict=True)
        parts = [x if len(new.shape(x)) == 4 else new.add(x, term) for x, term in pairs]
    q, k, v = (_heads(new, part, num_heads) for part in parts)
    terms = [attention_bias, _padding(new, mask, q, k, mask_filter_value)]
    return _attend(new, q, k, v, scale, terms, _visible(new, q, k) if unidirectional else None), k, v


def _unpacked(new: Expansion, x: Value, count: int) -> list[Value]:
    """From [batch, length, heads, count, width], or from parts that lie side by side."""
    shape = new.shape(x)
    if len(shape) != 5:
        return new.split(x, [shape[-1] // count] * count)
    return [new.reshape(part, [0, 0, shape[2] * shape[4]]) for part in new.split(x, [1] * count, 3)]


def group_query(
    new: Expansion,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_positions: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Results:
    """Without a cache, the lengths only mark padding at the end, which no earlier token sees."""
    _refuse_cache(new, past_key, past_value)
    if smooth_softmax == 1 or not causal:
        raise new.refusal(f"only a plain, causal softmax is supported. {USE_THE_ORIGINAL}")
    if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
        raise new.refusal(f"its {kv_num_heads} key heads don't divide its {num_heads} heads. Export the model again.")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    parts = [q, k, v] if k and v else new.split(q, [new.shape(q)[-1] // sum(counts) * count for count in counts])
    q, k, v = (_heads(new, part, count) for part, count in zip(parts, counts, strict=True))
    if do_rotary:
        if cos is None or sin is None:
            raise new.refusal("it has do_rotary but no tables. Export the model again.")
        tables = _angles(new, q, positions or new.constant([0]), cos, sin)
        q, k = (_rotate(new, x, *tables, rotary_interleaved) for x in (q, k))
    keys, values = (_repeat_heads(new, x, num_heads // kv_num_heads) for x in (k, v))
    return _attend(new, q, keys, values, scale, [attention_bias], _visible(new, q, k, local_window_size), softcap), k, v


def _refuse_cache(new: Expansion, *past: Value | None) -> None:
    if any(past):
        raise new.refusal(
            "it reads a cache of past keys, which only serves generation. Export the model without one: "
            "in Optimum, with a task that doesn't end in -with-past."
        )


def _heads(new: Expansion, x: Value, count: int) -> Value:
    shape = new.shape(x)
    if len(shape) == 4:
        return x
    if len(shape) != 3 or count < 1 or shape[2] % count:
        raise new.refusal(f"{x.name!r} of shape {list(shape)} doesn't have {count} heads. Export the model again.")
    return new.transpose(new.reshape(x, [0, 0, count, shape[2] // count]), [0, 2, 1, 3])


def _joined(new: Expansion, heads: Value) -> Value:
    _, count, _, width = new.shape(heads)
    return new.reshape(new.transpose(heads, [0, 2, 1, 3]), [0, 0, count * width])


def _repeat_heads(new: Expansion, x: Value, times: int) -> Value:
    if times == 1:
        return x
    _, count, _, width = new.shape(x)
    copies = new.op("Expand", new.unsqueeze(x, 2), new.constant([1, 1, times, 1, 1]))
    return new.reshape(copies, [0, count * times, -1, width])


def _padding(new: Expansion, mask: Value | None, q: Value, k: Value, fill: float) -> Value | None:
    """What a mask adds to the scores. It holds a flag for each key, or lengths, or ends and then starts."""
    if mask is None:
        return None
    shape, batch = new.shape(mask), new.shape(q)[0]
    mask = new.cast(mask, ir.DataType.INT64)
    if len(shape) in (2, 3):
        kept = new.op("Greater", mask, new.constant(0))
    elif shape == (batch,):
        kept = new.op("Less", new.positions(k, 2), new.unsqueeze(mask, 1))
    elif shape == (2 * batch,):
        ends, starts = (new.op("Gather", new.reshape(mask, [2, -1, 1]), new.constant(row)) for row in (0, 1))
        keys = new.positions(k, 2)
        kept = new.op("And", new.op("Less", keys, ends), new.op("GreaterOrEqual", keys, starts))
    else:
        raise new.refusal(f"a mask of shape {list(shape)} is not supported. Optimise it with a raw attention mask.")
    kept = new.unsqueeze(kept, *((1,) if len(shape) == 3 else (1, 2)))
    return new.op("Where", kept, new.number(0, q), new.number(fill, q))


def _visible(new: Expansion, q: Value, k: Value, window: int = -1) -> Value:
    """For each query, the keys up to its own, or the last `window` of them."""
    queries, keys = new.unsqueeze(new.positions(q, 2), 1), new.positions(k, 2)
    earlier = new.op("LessOrEqual", keys, queries)
    if window < 1:
        return earlier
    return new.op("And", earlier, new.op("Greater", keys, new.op("Sub", queries, new.constant(window))))


def _attend(
    new: Expansion,
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    terms: Sequence[Value | None],
    visible: Value | None,
    softcap: float = 0.0,
) -> Value:
    scores = new.scale(new.op("MatMul", q, new.transpose(k, [0, 1, 3, 2])), scale or new.shape(q)[3] ** -0.5)
    if softcap:
        scores = new.scale(new.op("Tanh", new.scale(scores, 1 / softcap)), softcap)
    # The scores get one mask, since that is what the attention kernel takes.
    present = [term for term in terms if term is not None]
    term = new.add(*present) if present else None
    if visible is not None:
        masked = new.op("Where", visible, term or scores, new.number(-math.inf, q))
        scores, term = (scores, masked) if term else (masked, None)
    return _joined(new, new.op("MatMul", new.op("Softmax", new.add(scores, term), axis=-1), v))


def rotary_embedding(
    new: Expansion,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    /,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    turned = 2 * new.shape(cos)[-1]
    if is_packed_batching or scale != 1 or rotary_embedding_dim not in (0, turned) or not turned:
        raise new.refusal(
            "packed batches, a scale, and tables of another width than rotary_embedding_dim are not supported. "
            f"{USE_THE_ORIGINAL}"
        )
    heads = _heads(new, x, num_heads if rotary_embedding_dim else new.shape(x)[-1] // turned)
    y = _rotate(new, heads, *_angles(new, heads, positions, cos, sin), interleaved)
    return y if heads is x else _joined(new, y)


def _angles(new: Expansion, heads: Value, positions: Value, cos: Value, sin: Value) -> tuple[Value, Value]:
    """Each token's row of both tables. A lone position is that of the first token."""
    if len(new.shape(positions)) < 2:
        positions = new.unsqueeze(new.add(new.positions(heads, 2), new.cast(positions, ir.DataType.INT64)), 0)
    for table in (cos, sin):
        if table.is_initializer():
            annotations.set_role(table, Role.CONSTANT, "a table of sines or cosines")
    cos, sin = (new.unsqueeze(new.op("Gather", table, positions), 1) for table in (cos, sin))
    return cos, sin


def _rotate(new: Expansion, heads: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    pairs = new.shape(cos)[-1]
    rest = new.shape(heads)[-1] - 2 * pairs
    x, *unturned = new.split(heads, [2 * pairs, rest]) if rest else [heads]
    if interleaved:
        a, b = new.split(new.reshape(x, [0, 0, 0, pairs, 2]), [1, 1])
        turned = new.reshape(new.op("Concat", new.op("Neg", b), a, axis=-1), [0, 0, 0, 2 * pairs])
        cos, sin = (new.op("Gather", table, new.constant(np.arange(2 * pairs) // 2), axis=-1) for table in (cos, sin))
    else:
        a, b = new.split(x, [pairs, pairs])
        turned = new.op("Concat", new.op("Neg", b), a, axis=-1)
        cos, sin = (new.op("Concat", table, table, axis=-1) for table in (cos, sin))
    y = new.add(new.op("Mul", x, cos), new.op("Mul", turned, sin))
    return new.op("Concat", y, *unturned, axis=-1) if unturned else y
