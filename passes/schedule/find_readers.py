"""Finds the values that backward reads, and those among them that compression wouldn't free.

After: `plan.readers` and `plan.held_elsewhere`.
"""

from collections import defaultdict

import networkx as nx
import onnx_ir as ir

from comet_graph.ir import annotations, generic
from comet_graph.ir.plan import Plan, is_kernel, kernel_of, present, step_of
from comet_graph.ir.queries import is_float
from comet_graph.passes.schedule.form_regions import sliced_inputs


def find_readers(plan: Plan) -> None:
    graph = plan.model.graph
    readers: dict[str, list[ir.Node]] = defaultdict(list)
    reasons = {str(x.name): "the caller holds the input" for x in graph.inputs}
    reasons |= {str(y.name): "the caller holds the output" for y in graph.outputs}
    if plan.is_partial:  # an activation at a graph break, or in a cache of keys, is soon let go
        reasons = {name: reason for name, reason in reasons.items() if name not in plan.differentiated}
    reasons = graph.meta["fragile"] | reasons
    for node in graph:
        if is_kernel(node):
            read, exact = _kernel_reads(node, plan)
            reasons |= {str(x.name): f"{node.name} needs it exact" for x in exact if x.name not in reasons}
        else:
            read = generic.backward_reads(node, needs_gradient=lambda value: value.name in plan.differentiated)
            reasons |= {
                str(x.name): f"PyTorch keeps it for {node.op_type} {node.name}" for x in read if x.name not in reasons
            }
        for value in dict.fromkeys(read):
            if value.name in plan.activations:
                readers[str(value.name)].append(node)
    plan.readers = dict(readers)
    plan.held_elsewhere = _with_views(graph, reasons)


def _kernel_reads(node: ir.Node, plan: Plan) -> tuple[list[ir.Value], list[ir.Value]]:
    """As if every weight and input needed a gradient, since the user can unfreeze any at run time."""
    kernel = kernel_of(node)
    inputs = node.inputs[: len(step_of(node).inputs)]
    needs = [x is not None and is_float(x) and _may_need_gradient(x) for x in inputs]
    read = list(present(inputs[position] for position in kernel.reads(needs)))
    exact = [x for x in read if x not in sliced_inputs(node) or x.name not in plan.activations]
    exact += present(inputs[position] for position in kernel.exact_inputs if position < len(inputs))
    return read + [node.outputs[0]] * kernel.reads_output, exact


def _may_need_gradient(value: ir.Value) -> bool:
    return annotations.role(value) not in (annotations.Role.CONSTANT, annotations.Role.BUFFER)


def _with_views(graph: ir.Graph, reasons: dict[str, str]) -> dict[str, str]:
    views = nx.Graph()
    for node in graph:
        if not is_kernel(node) and generic.is_view(node):
            views.add_edges_from((x.name, y.name) for x in present(node.inputs[:1]) for y in present(node.outputs))
    for names in nx.connected_components(views):
        if held := sorted(name for name in names if name in reasons):
            reasons.update({name: f"a view of {held[0]}: {reasons[held[0]]}" for name in names - set(held)})
    return reasons
