"""`propagate_down: false`, which keeps a layer's gradient from one of its bottoms."""

import onnx_ir as ir

from comet_graph.importers.caffe.net import Layer
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.queries import is_a, operands


def flows(layer: Layer) -> list[bool]:
    """For each bottom, whether it gets a gradient from this layer."""
    count, stated = len(layer.spec.bottom), list(layer.spec.propagate_down)
    if len(stated) not in (0, count):
        raise layer.error(f"give one propagate_down for each of its {count} bottom(s), or none.")
    return stated or [True] * count


def freeze_what_is_cut_off(graph: ir.Graph) -> None:
    """A parameter that never gets a gradient would stall DistributedDataParallel."""
    if not any(is_a(node, "StopGradient") for node in graph):
        return
    reached = set(graph.outputs)
    for node in reversed(graph):
        if not reached.isdisjoint(node.outputs) and not is_a(node, "StopGradient"):
            reached.update(operands(node))
    for value in graph.initializers.values():
        if annotations.role(value) == Role.PARAMETER and value not in reached:
            annotations.set_role(value, Role.FROZEN, "propagate_down: false keeps every gradient from it")
