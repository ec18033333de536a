"""Tells the scheduler, which follows the flow of data, what else fixes a node's place."""

from collections.abc import Sequence

import onnx_ir as ir

from comet_graph.ir.plan import is_kernel, present


def drop_unread(nodes: Sequence[ir.Node], results: Sequence[ir.Value]) -> list[ir.Node]:
    """A kernel with an effect keeps a reader, since a region computes only what leaves it."""
    wanted, kept = set(results), []
    for node in reversed(nodes):
        is_last_reader = any(_has_effect(x.producer()) and len(x.uses()) == 1 for x in present(node.inputs))
        if node.outputs[0] in wanted or node.meta["ordered"] or node.meta.get("changes_mode") or is_last_reader:
            wanted.update(present(node.inputs))
            kept.append(node)
        else:
            node.resize_inputs(0)
    return kept[::-1]


def _has_effect(node: ir.Node | None) -> bool:
    return node is not None and is_kernel(node) and (node.meta["ordered"] or node.op_type == "batch_norm")


def keep_order(nodes: Sequence[ir.Node]) -> None:
    """Calls that draw or write stay in their order, and nothing crosses a change of mode."""
    barrier: list[ir.Node] = []
    previous: list[ir.Node] = []
    loose: dict[ir.Node, None] = {}  # since the barrier: nodes that nothing follows yet
    for node in nodes:
        if node.meta.get("changes_mode"):
            node.meta["after"] = [*barrier, *loose]
            barrier, previous, loose = [node], [], {}
            continue
        node.meta["after"] = [*barrier, *(previous if node.meta["ordered"] else ())]
        for earlier in (*node.predecessors(), *node.meta["after"]):
            loose.pop(earlier, None)
        loose[node] = None
        if node.meta["ordered"]:
            previous = [node]
