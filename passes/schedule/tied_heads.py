"""Lets a head leave the gradient of a tied table for the end of backward, so that no copy of it is held meanwhile."""

import onnx_ir as ir

from comet_graph.ir.plan import Plan, step_of
from comet_graph.runtime.spec import Step


def tied_heads(plan: Plan) -> list[ir.Node]:
    found = []
    for node in plan.model.graph:
        if node.op_type != "linear_cross_entropy" or (table := node.inputs[1]) is None:
            continue
        step, others = step_of(node), [reader for reader in table.consumers() if reader is not node]
        is_plain = step.inputs[2] is None and len(step.inputs) == 4 and step.attributes.get("reduction") != "none"
        is_plain &= not (step.attributes.get("label_smoothing") or step.attributes.get("transposed"))
        if is_plain and table.name in plan.differentiated and others and all(map(_is_tied_lookup, others)):
            found.append(node)
    return found


def _is_tied_lookup(node: ir.Node) -> bool:
    return "fx" in node.meta and bool(node.meta["fx"].meta.get("is_tied"))


def postpone(plan: Plan, heads: list[ir.Node]) -> None:
    for unit in plan.units:
        if unit.region is not None and unit.nodes[0] in heads:
            (step,) = unit.region.steps
            unit.region.steps = [Step(step.output, "tied_cross_entropy", step.inputs, **step.attributes)]
