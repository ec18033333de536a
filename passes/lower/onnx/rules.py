"""Which single ONNX nodes are region kernels. A rule returns None to leave its node generic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.facts import Facts
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.generic.calls import find_operator
from comet_graph.ir.queries import either_order, made_by, operands, optional_operand, permutation, rank, sizes
from comet_graph.passes.lower.onnx import window_rules

Rule = Callable[[Editor, ir.Node], KernelNode | None]

# ONNX operator: its kernel, and the attributes that they share with their defaults
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "Relu": ("relu", {}),
    "Sigmoid": ("sigmoid", {}),
    "Tanh": ("tanh", {}),
    "HardSwish": ("hardswish", {}),
    "Softplus": ("softplus", {}),
    "Mish": ("mish", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("hardsigmoid", {"alpha": 0.2, "beta": 0.5}),
    "Gelu": ("gelu", {"approximate": "none"}),
    "DropPath": ("drop_path", {"ratio": 0.0, "rescale": 1}),
}


def lower_nodes(editor: Editor) -> None:
    editor.apply(lower_node)


def lower_node(editor: Editor, node: ir.Node) -> KernelNode | None:
    if node.op_type not in RULES or find_operator(node) is None:
        return None
    if any(annotations.sizes(value) is None or (0, 0) in sizes(value) for value in (*operands(node), node.outputs[0])):
        return None
    if node.op_type not in ("Add", "Sub", "Mul", "Sum", "Concat") and not editor.is_activation(operands(node)[0]):
        return None
    return RULES[node.op_type][1](editor, node)


def mean_axes(facts: Facts, node: ir.Node) -> tuple[list[int], int] | None:
    """The sorted, non-negative axes of a ReduceMean or GlobalAveragePool, and whether it keeps them."""
    count = rank(operands(node)[0])
    if node.op_type == "GlobalAveragePool":
        return (list(range(2, count)), 1) if count > 2 else None
    found = keywords(node)
    axes = found.get("axes") or facts.ints(optional_operand(node, 1))
    return (sorted({axis % count for axis in axes}), found.get("keepdims", 1)) if axes and count else None


def _activation(editor: Editor, node: ir.Node) -> KernelNode:
    name, defaults = _ACTIVATIONS[node.op_type]
    return KernelNode(name, node.inputs, defaults | keywords(node))


def _swish(editor: Editor, node: ir.Node) -> KernelNode | None:
    return KernelNode("silu", node.inputs) if keywords(node).get("alpha", 1) == 1 else None


def _clip(editor: Editor, node: ir.Node) -> KernelNode | None:
    low = -math.inf if optional_operand(node, 1) is None else editor.scalar(node.inputs[1])
    high = math.inf if optional_operand(node, 2) is None else editor.scalar(node.inputs[2])
    if low is None or high is None or not low < high:
        return None
    return KernelNode("clip", node.inputs[:1], {"low": low, "high": high})


def _prelu(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, slope = operands(node)
    is_shared_by_rows = rank(slope) < rank(x) or editor.size(slope, 0) == 1
    return KernelNode("prelu", [x, slope]) if is_shared_by_rows and sizes(x) == sizes(node.outputs[0]) else None


def _has_rows(editor: Editor, value: ir.Value, result: ir.Value) -> bool:
    return editor.is_activation(value) and rank(value) == rank(result) and sizes(value)[0] == sizes(result)[0]


def _commutative(editor: Editor, node: ir.Node) -> KernelNode | None:
    result = node.outputs[0]
    orders = [pair for pair in either_order(node) if _has_rows(editor, pair[0], result)]
    orders.sort(key=lambda pair: sizes(pair[0]) != sizes(result))
    return KernelNode("mul" if node.op_type == "Mul" else "add", orders[0]) if orders else None


def _sub(editor: Editor, node: ir.Node) -> KernelNode | None:
    (a, b), result = operands(node), node.outputs[0]
    if _has_rows(editor, a, result):
        return KernelNode("sub", node.inputs)
    number = editor.scalar(a)
    is_complement = number is not None and _has_rows(editor, b, result)
    return KernelNode("affine", [b], {"scale": -1.0, "shift": number}) if is_complement else None


def _neg(editor: Editor, node: ir.Node) -> KernelNode:
    return KernelNode("affine", node.inputs, {"scale": -1.0, "shift": 0.0})


def _div(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, divisor = operands(node)
    number = editor.scalar(divisor)
    if x.dtype is None or number is None or not 1e-4 < abs(number) < 1e4 or sizes(x) != sizes(node.outputs[0]):
        return None  # beyond that range, half precision cannot hold the reciprocal
    return KernelNode(
        "mul", [x, editor.new_constant(f"{divisor.name}/reciprocal", np.array(1 / number, x.dtype.numpy()))]
    )


def _sum(editor: Editor, node: ir.Node) -> KernelNode | None:
    terms, result = operands(node), node.outputs[0]
    total = next((term for term in terms if editor.is_activation(term) and sizes(term) == sizes(result)), None)
    if total is None or len(terms) < 2:
        return None
    terms.remove(total)
    for term in terms[:-1]:
        total = editor.insert(node, "add", [total, term], sizes(result), result)
    return KernelNode("add", [total, terms[-1]])


def _along_axis(editor: Editor, node: ir.Node) -> KernelNode | None:
    axis = keywords(node).get("axis", -1) % rank(node.outputs[0])
    return KernelNode(node.op_type.lower(), node.inputs, {"axis": axis}) if axis else None


def _transpose(editor: Editor, node: ir.Node) -> KernelNode | None:
    perm = permutation(node)
    return KernelNode("transpose", node.inputs, {"perm": perm}) if perm[0] == 0 else None


def _mean(editor: Editor, node: ir.Node) -> KernelNode | None:
    found = mean_axes(editor, node)
    if found is None or 0 in found[0]:
        return None
    return KernelNode("mean", node.inputs[:1], {"axes": found[0], "keepdims": found[1]})


def _dropout(editor: Editor, node: ir.Node) -> KernelNode | None:
    ratio = 0.5 if optional_operand(node, 1) is None else editor.scalar(node.inputs[1])
    if ratio is None or not 0 <= ratio < 1 or optional_operand(node, 2) is not None:
        return None
    return KernelNode("dropout", node.inputs[:1], {"ratio": ratio})


def _linear(x: ir.Value, weight: ir.Value, bias: ir.Value | None, transposed: int) -> KernelNode:
    while (flip := made_by(weight, "Transpose")) and permutation(flip) == [1, 0]:
        weight, transposed = operands(flip)[0], 1 - transposed
    return KernelNode("linear", [x, weight, bias], {"transposed": transposed})


def _matmul(editor: Editor, node: ir.Node) -> KernelNode | None:
    a, b = operands(node)
    if rank(a) >= 2 and rank(b) == 2 and editor.shape(b) is not None:
        return _linear(a, b, None, transposed=1)
    return KernelNode("matmul", [a, b]) if rank(a) >= 3 and sizes(a)[:-2] == sizes(b)[:-2] else None


def _gemm(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, weight, bias, found = *operands(node)[:2], optional_operand(node, 2), keywords(node)
    if found.get("transA") or found.get("alpha", 1) != 1 or rank(x) < 2 or editor.shape(weight) is None:
        return None
    if bias is not None:
        width = sizes(node.outputs[0])[-1][1]
        if found.get("beta", 1) != 1 or editor.shape(bias) not in ([width], [1, width]):
            return None
        bias = editor.reshaped(node, bias, [width])
    return _linear(x, weight, bias, transposed=0 if found.get("transB") else 1)


def _batch_norm(editor: Editor, node: ir.Node) -> KernelNode | None:
    found, inputs = keywords(node), operands(node)
    has_stored_statistics = all(annotations.role(v) in (Role.BUFFER, Role.CONSTANT) for v in inputs[3:])
    if found.get("training_mode") or rank(inputs[0]) < 2 or not has_stored_statistics:
        return None
    if any(value.dtype != inputs[0].dtype for value in inputs):
        return None
    momentum, frozen = 1 - found.get("momentum", 0.9), int(annotations.has_frozen_statistics(node))
    return KernelNode("batch_norm", inputs, {"eps": _epsilon(node), "momentum": round(momentum, 9), "frozen": frozen})


def _epsilon(node: ir.Node) -> float:
    return keywords(node).get("epsilon", 1e-5)


def _trailing_norm(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, *affine = operands(node)
    axis = keywords(node).get("axis", -1) % rank(x)
    if axis == 0 or any(sizes(value) != sizes(x)[axis:] or value.dtype != x.dtype for value in affine):
        return None
    name = "layer_norm" if node.op_type == "LayerNormalization" else "rms_norm"
    return KernelNode(name, node.inputs, {"dims": rank(x) - axis, "eps": _epsilon(node)})


def _group_norm(editor: Editor, node: ir.Node) -> KernelNode | None:
    x, scale, _ = operands(node)
    if rank(x) < 2 or sizes(scale) != sizes(x)[1:2]:
        return None
    groups = keywords(node).get("num_groups", sizes(x)[1][1])
    return KernelNode("group_norm", node.inputs, {"groups": groups, "eps": _epsilon(node)})


def _lrn(editor: Editor, node: ir.Node) -> KernelNode | None:
    found = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | keywords(node)
    found["k"] = found.pop("bias")
    x = operands(node)[0]
    return (
        KernelNode("lrn", [x], found) if found["size"] % 2 and rank(x) >= 3 and x.dtype != ir.DataType.FLOAT16 else None
    )


# ONNX operator: the kernels that it can become, and the rule
RULES: dict[str, tuple[str, Rule]] = {
    **{op_type: (name, _activation) for op_type, (name, _) in _ACTIVATIONS.items()},
    "Swish": ("silu", _swish),
    "Clip": ("clip", _clip),
    "PRelu": ("prelu", _prelu),
    "Add": ("add", _commutative),
    "Mul": ("mul", _commutative),
    "Sub": ("sub, affine", _sub),
    "Neg": ("affine", _neg),
    "Div": ("mul", _div),
    "Sum": ("add", _sum),
    "Concat": ("concat", _along_axis),
    "Softmax": ("softmax", _along_axis),
    "Transpose": ("transpose", _transpose),
    "ReduceMean": ("mean", _mean),
    "GlobalAveragePool": ("mean", _mean),
    "Dropout": ("dropout", _dropout),
    "MatMul": ("linear, matmul", _matmul),
    "Gemm": ("linear", _gemm),
    "BatchNormalization": ("batch_norm", _batch_norm),
    "LayerNormalization": ("layer_norm", _trailing_norm),
    "RMSNormalization": ("rms_norm", _trailing_norm),
    "GroupNormalization": ("group_norm", _group_norm),
    "InstanceNormalization": ("group_norm", _group_norm),
    "LRN": ("lrn", _lrn),
    "Conv": ("conv", window_rules.conv),
    "ConvTranspose": ("conv_transpose, slice", window_rules.conv_transpose),
    "MaxPool": ("max_pool", window_rules.max_pool),
    "AveragePool": ("avg_pool", window_rules.avg_pool),
    "Resize": ("resize, resample", window_rules.resize),
}
