"""Replace each If whose condition follows from constants and shapes by the branch that it takes.

PyTorch's TorchScript exporter writes `squeeze(dim)` that way. Any other If is left to be refused.
"""

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.editing import add_initializer, prune, replace
from comet_graph.ir.queries import array_of, nodes_of, operand
from comet_graph.passes.prepare.choose_example import Given, choose_example
from comet_graph.passes.prepare.tracing import Trace, Tracer, taken_branch


def inline_branches(graph: ir.Graph, given: Given) -> None:
    if not nodes_of(graph, "If"):
        return
    tracer = Tracer(graph)
    try:
        example, trace = choose_example(tracer, given)
    except CometError:
        return  # `generic.check_supported` comes next and names everything that is in the way
    others = [example.at(batch) for batch in (1, 3) if example.declared_free] + example.other_sizes()
    traces = [trace, *tracer.run_those_that_fit(others)]
    taken = {node: _always_taken(node, traces) for node in graph.all_nodes() if node.op_type == "If"}
    pending = nodes_of(graph, "If")
    while pending:
        node = pending.pop()
        if (branch := taken[node]) is not None:
            pending += nodes_of(branch, "If")
            _inline(graph, node, branch)
    prune(graph)


def _always_taken(node: ir.Node, traces: list[Trace]) -> ir.Graph | None:
    first, *others = (taken_branch(node, trace.get(operand(node, 0))) for trace in traces)
    return first if all(other is first for other in others) else None


def _inline(graph: ir.Graph, node: ir.Node, branch: ir.Graph) -> None:
    results = list(branch.outputs)
    branch.outputs.clear()
    for value in list(branch.initializers.values()):
        array = array_of(value)
        assert array is not None
        moved = add_initializer(graph, str(value.name), array)
        moved.metadata_props.update(value.metadata_props)
        value.replace_all_uses_with(moved)
        results = [moved if result is value else result for result in results]
    nodes = list(branch)
    branch.remove(nodes)
    graph.insert_before(node, nodes)
    for output, result in zip(node.outputs, results, strict=True):
        replace(output, result)
