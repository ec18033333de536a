"""Decide which stored tensors train. ONNX doesn't say, so each decision comes with its reason."""

import re

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations, origin
from comet_graph.ir.annotations import Role
from comet_graph.ir.queries import LAYOUT, array_of, is_float, is_uniform, made_by, operand, operands
from comet_graph.passes.prepare.filter_banks import designed_filter
from comet_graph.passes.prepare.weight_uses import LINEAR, NORMS, Kind, Stage, Use, WeightUses

Decision = tuple[Role, str]

_WEIGHT_WORDS = {"weight", "weights", "bias", "biases", "gamma", "beta", "kernel", "embed", "embedding", "token"}
_STATISTIC_WORDS = {"mean", "std", "var", "variance", "stddev"}
_TABLE_WORDS = {"anchor", "anchors", "prior", "priors", "grid", "stride", "strides", "mask", "eps", "epsilon", "pe"}
_TABLE_WORDS |= {"freq", "freqs", "cos", "sin"}
_MASK_VALUE = -100  # at or below this, a term of the attention scores is there to mask


def assign_roles(model: ir.Model) -> None:
    undecided = [value for value in model.graph.initializers.values() if annotations.role(value) is None]
    if not undecided:
        return
    uses = WeightUses(model.graph)
    kinds = dict(origin.module_tensors(model).values())
    for value in undecided:
        role, reason = _decide(model, value, uses, kinds)
        if role == Role.PARAMETER and value not in uses.gets_gradient:
            role, reason = Role.FROZEN, f"{reason}, but no gradient reaches it from the outputs"
        elif role == Role.PARAMETER and (what := designed_filter(value.const_value.numpy(), uses.of(value))):  # type: ignore[union-attr]
            role, reason = Role.FROZEN, what  # exporters don't record which of a module's parameters are frozen
        annotations.set_role(value, role, reason)


def _decide(model: ir.Model, value: ir.Value, graph_uses: WeightUses, kinds: dict[str, str]) -> Decision:
    array = array_of(value)
    assert array is not None
    if not is_float(value):
        return Role.CONSTANT, "integers: a shape, an index or a flag"
    uses = graph_uses.of(value)
    for use in uses:
        if use.direct and use.kind in (Kind.MEAN, Kind.VARIANCE):
            return Role.BUFFER, f"{use.kind.value} of BatchNormalization"
    if kind := kinds.get(str(value.name)):
        role = {"PARAMETER": Role.PARAMETER, "BUFFER": Role.BUFFER}.get(kind, Role.CONSTANT)
        return role, f"a {role.value} of the exported module"
    # The TorchScript exporter gives a name to what is in the state_dict, and to nothing else.
    in_state_dict = origin.is_from_pytorch(model) and not kinds and not origin.has_made_up_name(value)
    words = _words(value)
    if not uses or array.size == 0:
        if in_state_dict and words & (_WEIGHT_WORDS | {"p", "alpha"}) and value in graph_uses.gets_gradient:
            return Role.PARAMETER, "a learnt exponent or bound"
        return Role.CONSTANT, "a setting, such as a bound, a ratio or a scale"
    if _turns_positions_into_angles(value) and not words & _WEIGHT_WORDS:
        return Role.BUFFER if in_state_dict else Role.CONSTANT, "the frequencies of a position encoding"
    for use in uses:
        if use.kind != Kind.OPERAND and (use.direct or (array.size > 1 and not words & _STATISTIC_WORDS)):
            return _in_a_layer(model, value, array, use)
    fixed = Role.BUFFER if in_state_dict else Role.CONSTANT
    if why := _fixed_by_contents(array):
        return fixed, why
    if words & _WEIGHT_WORDS and (in_state_dict or array.size > 1):
        return Role.PARAMETER, f"named as a weight, and used by {uses[0].node.op_type}"
    if words & _STATISTIC_WORDS:
        return Role.BUFFER if array.size > 1 else fixed, "named as a statistic"
    if words & _TABLE_WORDS:
        return fixed, "named as a fixed table"
    if array.size == 1 and not in_state_dict and not _is_lone_bias(array, uses[0]):
        return Role.CONSTANT, "a scalar in a formula"
    reasons = [_fixed_by_place(array, use, graph_uses) for use in uses]
    if all(reasons):
        return fixed, str(reasons[0])
    return Role.PARAMETER, f"learnt operand of {uses[0].node.op_type}"


def _words(value: ir.Value) -> set[str]:
    """The words in the last part of the name. Those before it name the enclosing layers."""
    if origin.has_made_up_name(value):
        return set()
    name = re.sub(r"(/(Read\w*|read|resource)|:\d+)+$", "", str(value.name))
    return set(re.findall(r"[a-z]+", re.split(r"[./]", name)[-1].lower()))


def _turns_positions_into_angles(value: ir.Value) -> bool:
    products = _readers_past(value, LAYOUT | {"Expand"})
    if len(products) != 1 or products[0].op_type not in ("MatMul", "Mul"):
        return False
    readers = {node.op_type for node in _readers_past(products[0].outputs[0], LAYOUT | {"Concat"})}
    factors = []
    for factor in operands(products[0]):
        while node := made_by(factor, *LAYOUT):
            factor = operand(node, 0)
        factors.append(factor)
    return readers == {"Sin", "Cos"} and not all(map(is_float, factors))


def _readers_past(value: ir.Value, skipped: frozenset[str]) -> list[ir.Node]:
    readers = list(value.consumers())
    while readers and all(node.op_type in skipped for node in readers):
        readers = list({reader for node in readers for reader in node.outputs[0].consumers()})
    return readers


def _in_a_layer(model: ir.Model, value: ir.Value, array: np.ndarray, use: Use) -> Decision:
    op_type = use.node.op_type
    if use.kind in (Kind.MEAN, Kind.VARIANCE):
        return Role.BUFFER, f"{use.kind.value} of {op_type}"
    if op_type in NORMS and is_uniform(array):
        unnamed = origin.is_from_pytorch(model) and origin.has_made_up_name(value)
        if unnamed or _is_group_norm(use.node):
            return Role.CONSTANT, f"stands in for a {use.kind.value} that this {op_type} doesn't have"
    return Role.PARAMETER, f"{use.kind.value} of {op_type}"


def _is_group_norm(node: ir.Node) -> bool:
    """Exporters write it as an InstanceNormalization between Reshapes, with the real weights after it."""
    readers = {reader.op_type for reader in node.outputs[0].consumers()}
    return (
        node.op_type == "InstanceNormalization" and bool(made_by(node.inputs[0], "Reshape")) and readers == {"Reshape"}
    )


def _is_table(array: np.ndarray) -> bool:
    return sum(n > 1 for n in array.shape) > 1


def _fixed_by_contents(array: np.ndarray) -> str | None:
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all() or (low <= _MASK_VALUE and high <= 0 and _is_table(array)):
        return "an attention mask"
    if _is_table(array) and low != high and low >= -1 and 0.999 < high <= 1:
        first = array.squeeze()[0]
        if np.isin(first, (0, 1)).all():
            return "a mask or a table of sines and cosines"
    return None


def _follows_a_layer(use: Use, through: frozenset[str] = frozenset()) -> bool:
    if use.node.op_type != "Add":
        return False
    value = operand(use.node, 1 - use.index)
    while node := made_by(value, *through):
        value = operand(node, 0)
    return made_by(value, *LINEAR) is not None


def _is_lone_bias(array: np.ndarray, use: Use) -> bool:
    """The bias of a layer with a single output."""
    if array.ndim == 0 or not use.direct or not _follows_a_layer(use, LAYOUT):
        return False
    value = operand(use.node, 1 - use.index)
    while node := made_by(value, *LAYOUT):
        value = operand(node, 0)
    layer = value.producer()
    weight = None if layer is None or len(layer.inputs) != 2 else operand(layer, 1)
    while node := made_by(weight, *LAYOUT):
        weight = operand(node, 0)
    stored = array_of(weight)
    return stored is not None and 1 in (stored.shape[:1] + stored.shape[-1:])


def _fixed_by_place(array: np.ndarray, use: Use, graph_uses: WeightUses) -> str | None:
    node, stage = use.node, graph_uses.stage_before(use.node)
    feeds_a_layer = node.outputs[0] in graph_uses.feeds_a_layer
    if node.op_type in ("Max", "Min", "GridSample") or node.op_type.startswith("Scatter"):
        return f"a fixed operand of {node.op_type}"
    if node.op_type in ("LSTM", "GRU", "RNN", "Where") and is_uniform(array):
        return f"a filler for {node.op_type}"
    if node.op_type == "Add" and not array.any() and _is_table(array) and _feeds_a_softmax(node):
        return "an attention mask that hides nothing"
    if stage == Stage.INPUT and feeds_a_layer and 1 < array.size <= 4 and _is_on_an_image(node):
        return "normalises the input"
    if use.index == 1 and (node.op_type == "Div" or (node.op_type == "Sub" and use.direct)):
        return "a statistic that is subtracted or divided by"
    decodes = stage == Stage.DECODED or (stage == Stage.FEATURES and _is_table(array))
    if decodes and not feeds_a_layer and not _follows_a_layer(use):
        return "a table that decodes the outputs, such as anchors"
    return None


def _feeds_a_softmax(node: ir.Node) -> bool:
    return [reader.op_type for reader in node.outputs[0].consumers()] == ["Softmax"]


def _is_on_an_image(node: ir.Node) -> bool:
    assert node.graph is not None
    return any(value.shape is not None and len(value.shape) >= 4 for value in node.graph.inputs)
