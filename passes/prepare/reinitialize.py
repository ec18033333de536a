"""Give the weights fresh values, drawn from torch's generator, so that training starts from scratch."""

import collections
import math

import numpy as np
import onnx_ir as ir
import torch

from comet_graph.ir.annotations import Role, role
from comet_graph.ir.editing import set_array
from comet_graph.ir.queries import LAYOUT, array_of, nodes_of, operand
from comet_graph.passes.prepare.filter_banks import designed_filter
from comet_graph.passes.prepare.tracing import Trace
from comet_graph.passes.prepare.weight_uses import LINEAR, NORMS, RECURRENT, Kind, Use, WeightUses

_FILL = {Kind.BIAS: 0.0, Kind.SCALE: 1.0, Kind.SLOPE: 0.25, Kind.MEAN: 0.0, Kind.VARIANCE: 1.0}
_RECTIFIERS = frozenset({"Relu", "LeakyRelu", "PRelu", "Clip", "Elu", "Gelu", "HardSwish", "Mish", "Mul", "MaxPool"})
_EMBEDDING_STD = 0.02


def reinitialize(graph: ir.Graph, trace: Trace) -> None:
    uses = WeightUses(graph)
    branches = _residual_branches(graph, uses)
    for value in graph.initializers.values():
        array, found = array_of(value), uses.of(value)
        if array is None or not found or role(value) == Role.CONSTANT or designed_filter(array, found):
            continue
        use = min(found, key=lambda use: use.kind == Kind.OPERAND)
        if role(value) == Role.BUFFER and use.kind not in (Kind.MEAN, Kind.VARIANCE):
            continue
        if use.kind == Kind.WEIGHT:
            rectified = any(reader.op_type in _RECTIFIERS | NORMS for reader in _readers(use.node, uses))
            # Without a norm after it, each residual branch would double the variance.
            gain = 1 / len(branches) if use.node in branches else 2.0 if rectified else 1.0
            fresh = normal(array.shape, math.sqrt(gain / _fan_in(use, trace, array)))
        else:
            fresh = _other_than_weight(array, use)
        set_array(value, fresh.astype(array.dtype, copy=False))


def normal(shape: tuple[int, ...], std: float) -> np.ndarray:
    return torch.empty(shape, dtype=torch.float32).normal_(0, std).numpy()


def _other_than_weight(array: np.ndarray, use: Use) -> np.ndarray:
    if use.kind in _FILL:
        return np.full(array.shape, _FILL[use.kind])
    if use.node.op_type in ("Mul", "Div"):
        return np.ones(array.shape)
    if use.node.op_type in ("Add", "Sub") and sum(n > 1 for n in array.shape) <= 1:
        return np.zeros(array.shape)
    return normal(array.shape, _EMBEDDING_STD)


def _residual_branches(graph: ir.Graph, uses: WeightUses) -> set[ir.Node]:
    """The layers whose output is only added to a shortcut that has no layer of its own."""
    feeding = collections.defaultdict(list)
    for node in nodes_of(graph, *LINEAR):
        readers = _readers(node, uses)
        if len(readers) == 1 and _is_residual(readers[0], uses):
            feeding[readers[0]].append(node)
    return {layers[0] for layers in feeding.values() if len(layers) == 1}


def _is_residual(node: ir.Node, uses: WeightUses) -> bool:
    return node.op_type in ("Add", "Sum") and all(value in uses.data for value in node.inputs)


def _readers(node: ir.Node, uses: WeightUses) -> list[ir.Node]:
    """What reads a layer's output, looking past its bias, dropout and rearrangements."""
    readers = list(node.outputs[0].consumers())
    while len(readers) == 1:
        adds_bias = readers[0].op_type == "Add" and not _is_residual(readers[0], uses)
        if not adds_bias and readers[0].op_type not in LAYOUT | {"Dropout", "DropPath"}:
            break
        readers = list(readers[0].outputs[0].consumers())
    return readers


def _fan_in(use: Use, trace: Trace, array: np.ndarray) -> float:
    """From the weight as its layer sees it, which may be a transposed or reshaped view of the stored one."""
    node, seen = use.node, trace.get(operand(use.node, use.index))
    shape = tuple(array.shape if seen is None else seen.shape)
    if len(shape) < 2 or 0 in shape:
        return max(array.size, 1)
    if node.op_type == "ConvTranspose":
        overlap = math.prod(shape[2:]) / math.prod(node.attributes.get_ints("strides", [1]))
        return shape[0] / node.attributes.get_int("group", 1) * max(overlap, 1)
    if node.op_type in ("Conv", "DeformConv"):
        return math.prod(shape[1:])
    if node.op_type in RECURRENT:
        return 3 * shape[-1]  # the variance of PyTorch's uniform start
    if node.op_type == "Einsum":
        return math.prod(shape) ** 0.5
    transposed = node.attributes.get_int("transB" if use.index else "transA", 0)
    return shape[-2] if bool(use.index) != bool(transposed) else shape[-1]
