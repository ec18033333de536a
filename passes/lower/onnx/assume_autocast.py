"""Gives a file's values the types that they have under autocast, so that sizes and budgets count those.

Before and after: a lowered graph. Only the plan changes: at run time, the caller's autocast decides.
"""

import onnx_ir as ir

from comet_graph.ir.plan import is_kernel, kernel_of, present
from comet_graph.ir.queries import is_float, rank

_TYPES = {"bfloat16": ir.DataType.BFLOAT16, "float16": ir.DataType.FLOAT16}
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "Attention")
_FOLLOW_FIRST = ("batch_norm", "prelu")


def assume_autocast(graph: ir.Graph, precision: str) -> None:
    if precision not in _TYPES:
        return
    for node in graph:
        rule = kernel_of(node).precision if is_kernel(node) else "low" if node.op_type in _PRODUCTS else "same"
        inputs = node.inputs[:1] if node.op_type in _FOLLOW_FIRST else node.inputs
        types = {x.dtype for x in present(inputs) if is_float(x) and rank(x)}
        is_low = rule == "low" or (rule == "same" and types == {_TYPES[precision]} and node.op_type.lower() != "cast")
        for y in present(node.outputs):
            if is_low and y.dtype == ir.DataType.FLOAT:
                y.type = ir.TensorType(_TYPES[precision])  # a new one, since the prepared graph may share the old
