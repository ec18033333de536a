"""Layer, RMS and group norms, with the sum that comes before them."""

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.passes.prepare.contrib import layers
from comet_graph.passes.prepare.contrib.expansion import Expansion, Results, Value


def layer_norm(
    new: Expansion,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    if new.opset >= 17 and x.dtype == scale.dtype:
        return new.op("LayerNormalization", x, scale, *filter(None, [bias]), axis=axis, epsilon=epsilon)
    x = _widened(new, x)
    centred = new.op("Sub", x, _mean(new, x, axis))
    return new.add(_over_root_mean_square(new, centred, scale, axis, epsilon), bias)


def rms_norm(
    new: Expansion, x: Value, scale: Value, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return _over_root_mean_square(new, _widened(new, x), scale, axis, epsilon)


def _widened(new: Expansion, x: Value) -> Value:
    """Squares overflow in half precision."""
    return x if x.dtype == ir.DataType.DOUBLE else new.cast(x, ir.DataType.FLOAT)


def _mean(new: Expansion, x: Value, axis: int) -> Value:
    rank = len(new.shape(x))
    if not -rank <= axis < rank:
        raise new.refusal(f"axis {axis} is outside its input's {rank} axes. Export the model again.")
    return new.reduce_mean(x, list(range(axis % rank, rank)), keepdims=1)


def _over_root_mean_square(new: Expansion, x: Value, scale: Value, axis: int, epsilon: float) -> Value:
    spread = new.op("Sqrt", new.add(_mean(new, new.op("Mul", x, x), axis), new.number(epsilon, x)))
    return new.op("Mul", new.cast(new.op("Div", x, spread), scale.dtype), scale)


def skip_layer_norm(
    new: Expansion,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> Results:
    total = new.add(x, bias, skip)
    return layer_norm(new, total, gamma, beta, epsilon=epsilon), None, None, total


def skip_rms_norm(
    new: Expansion, x: Value, skip: Value, gamma: Value, bias: Value | None = None, /, *, epsilon: float = 1e-12
) -> Results:
    total = new.add(x, bias, skip)
    return rms_norm(new, total, gamma, epsilon=epsilon), None, None, total


def embed_layer_norm(
    new: Expansion,
    ids: Value,
    segments: Value | None = None,
    word_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Results:
    """The second output is each sequence's length."""
    if gamma is None or word_table is None or position_table is None:
        raise new.refusal("it lacks an embedding table or its scale. Export the model again.")
    if position_table.is_initializer():  # no data reaches it, so it could pass for a fixed table
        annotations.set_role(
            position_table, annotations.Role.PARAMETER, "position embedding of EmbedLayerNormalization"
        )
    total = new.op("Gather", word_table, ids)
    if segments is not None and segment_table is not None:
        total = new.add(total, new.op("Gather", segment_table, segments))
    total = new.add(total, new.op("Gather", position_table, positions or new.positions(ids, 1)))
    counted = new.scale(ids, 0) if mask is None else mask
    lengths = new.op("ReduceSum", new.cast(counted, ir.DataType.INT32), new.constant([1]), keepdims=0)
    return layer_norm(new, total, gamma, beta, epsilon=epsilon), lengths, total


def group_norm(
    new: Expansion,
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    /,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Results:
    shape = new.shape(x)
    if len(shape) != 4 or groups < 1 or shape[3 if channels_last else 1] % groups:
        raise new.refusal(f"an input of shape {list(shape)} is no image with {groups} groups. Export the model again.")
    if skip is not None and len(new.shape(skip)) == 2:
        skip = new.unsqueeze(skip, *((1, 2) if channels_last else (2, 3)))
    total = new.add(x, bias if bias is None or channels_last else new.unsqueeze(bias, 1, 2), skip)
    image = new.transpose(total, [0, 3, 1, 2]) if channels_last else total
    assert x.dtype is not None
    ones, zeros = (new.constant(np.full(groups, fill), x.dtype.numpy()) for fill in (1, 0))
    grouped = new.op("InstanceNormalization", new.reshape(image, [0, groups, -1]), ones, zeros, epsilon=epsilon)
    gamma, beta = (new.unsqueeze(new.cast(value, x.dtype), 1, 2) for value in (gamma, beta))
    y = new.add(new.op("Mul", new.op("Reshape", grouped, new.op("Shape", image)), gamma), beta)
    y = layers.quick_gelu(new, y, alpha=1.0) if activation else y
    return new.transpose(y, [0, 2, 3, 1]) if channels_last else y, total
