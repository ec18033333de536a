"""Compute now what no input or weight can change, which is mostly shape arithmetic."""

import onnx_ir as ir
import torch

from comet_graph.ir.annotations import Role, role
from comet_graph.ir.editing import add_constant, prune, replace
from comet_graph.passes.prepare.infer_sizes import has_open_sizes
from comet_graph.passes.prepare.tracing import Trace

MOST_FOLDED_ELEMENTS = 4096
# These only pick and join dimensions, so a result that is equal in all traces holds no batch size.
_PICKING = frozenset({"Cast", "Gather", "Slice", "Concat", "Unsqueeze", "Squeeze", "Reshape", "Identity", "Split"})
_FOLLOWS_THE_MODE = frozenset({"Dropout", "DropPath", "BatchNormalization"})


def fold_constants(graph: ir.Graph, traces: list[Trace]) -> None:
    constants = {value for value in graph.initializers.values() if role(value) == Role.CONSTANT}
    dimensions: set[ir.Value] = set()
    shapes_are_known = not has_open_sizes(graph)
    folded = []
    for node in graph:
        inputs = [value for value in node.inputs if value is not None]
        is_constant = constants.issuperset(inputs) and node.op_type not in _FOLLOWS_THE_MODE
        picks = node.op_type in _PICKING and all(value in constants or value in dimensions for value in inputs)
        if not (is_constant or picks or (node.op_type == "Shape" and shapes_are_known)):
            continue
        for value in node.outputs:
            if _is_settled(value, traces):
                constants.add(value)
                folded.append(value)
            elif not is_constant:
                dimensions.add(value)
    for value in folded:
        if value.is_graph_output() or not all(constants.issuperset(n.outputs) for n in value.consumers()):
            tensor = traces[0][value]
            assert tensor is not None
            name = f"{value.name}/value" if value.is_graph_output() else str(value.name)
            array = ir.tensor(tensor.contiguous()).numpy().copy()
            replace(value, add_constant(graph, name, array, "computed from constants and fixed sizes"))
    prune(graph)


def _is_settled(value: ir.Value, traces: list[Trace]) -> bool:
    first, *others = (trace[value] for trace in traces)
    if first is None or first.is_meta or first.numel() > MOST_FOLDED_ELEMENTS:
        return False
    return all(other is not None and not other.is_meta and torch.equal(first, other) for other in others)
