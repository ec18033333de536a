"""A CPU convolves a type that oneDNN has no instructions for by unfolding its whole input."""

import math
from collections.abc import Sequence

import onnx_ir as ir
import torch

from comet_graph.ir import annotations
from comet_graph.ir.generic.attributes import TORCH_TYPES
from comet_graph.ir.plan import Plan


def is_unfolded(dtype: torch.dtype) -> bool:
    if dtype == torch.float32 or not torch.backends.mkldnn.is_available():
        return dtype != torch.float32
    checks = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    return dtype not in checks or not getattr(torch.ops.mkldnn, checks[dtype])()


def unfolded_elements(output: Sequence[int], weight: Sequence[int]) -> int:
    return math.prod(output) // max(output[1], 1) * math.prod(weight[1:]) * (math.prod(weight[2:]) > 1)


def unfolded_bytes(node: ir.Node, plan: Plan, batch: int) -> int:
    y = node.outputs[0]
    if node.op_type != "conv" or plan.settings.device != "cpu" or y.dtype is None or node.inputs[1] is None:
        return 0
    shapes = (annotations.shape_at(value, batch) or (1, 1) for value in (y, node.inputs[1]))
    return unfolded_elements(*shapes) * int(y.dtype.itemsize) * is_unfolded(TORCH_TYPES[y.dtype])
