"""Lets attention with dropout run in tiles on a CPU. A GPU's fused kernels draw in ways that only one call repeats.

Before and after: a lowered graph.
"""

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, is_kernel, present, redefine_kernel, step_of


def tile_attention_dropout(plan: Plan) -> None:
    for node in plan.model.graph if plan.settings.device == "cpu" else ():
        if is_kernel(node) and node.op_type == "attention" and step_of(node).attributes["dropout"]:
            *_, keys, width = annotations.shape_at(list(present(node.inputs))[2], plan.batch) or ()
            redefine_kernel(node, node.op_type, dropout_bits=-(-keys // width))
