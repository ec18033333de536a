"""Swaps ReLU → MaxPool into MaxPool → ReLU, which gives the same values and gradients.

The ReLU then runs on the smaller tensor, and the next layer's input doubles as its mask. After a BatchNorm the order
stays, since there one code already serves the whole chain.

Before and after: a lowered graph.
"""

import onnx_ir as ir

from comet_graph.ir.plan import is_kernel


def pool_before_relu(model: ir.Model) -> None:
    graph = model.graph
    names = {value.name for node in graph for value in node.outputs}
    for pool in list(graph):
        middle = pool.inputs[0] if _is(pool, "max_pool") else None
        relu = middle.producer() if middle is not None else None
        if middle is None or relu is None or not _is(relu, "relu") or len(middle.uses()) > 1:
            continue
        x, y = relu.inputs[0], pool.outputs[0]
        name = f"{y.name}/before_relu"
        if x is None or middle.is_graph_output() or _is(x.producer(), "batch_norm") or name in names:
            continue
        if relu.meta.get("after") != pool.meta.get("after"):  # a change of mode lies between them
            continue
        # The nodes trade roles, so that each keeps its place in any required order.
        relu.op_type, pool.op_type, relu.name, pool.name = "max_pool", "relu", pool.name, relu.name
        relu.attributes.update(pool.attributes)
        pool.attributes.clear()
        middle.name, middle.shape = name, y.shape
        middle.metadata_props.update(y.metadata_props)


def _is(node: ir.Node | None, kernel: str) -> bool:
    return node is not None and is_kernel(node) and node.op_type == kernel
