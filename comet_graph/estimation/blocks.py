"""Finds residual blocks from the graph's shape: the stretches that a shortcut spans, between two narrow cuts."""

from dataclasses import dataclass

import networkx as nx
import onnx_ir as ir

from comet_graph.ir import annotations, generic
from comet_graph.ir.plan import Plan, is_kernel, kernel_of, present


@dataclass(frozen=True)
class Block:
    branch: frozenset[ir.Node]  # what lies between the block's input and its end
    end: ir.Node  # adds the branch to the shortcut

    @property
    def mixes_tokens(self) -> bool:
        """Such a block and the next make one layer of a transformer."""
        return any(map(mixes_tokens, self.branch))


def mixes_tokens(node: ir.Node) -> bool:
    """A product of activations, of which a tile of the first needs the whole of the others."""
    return is_layer(node) and not kernel_of(node).weights


def is_layer(node: ir.Node) -> bool:
    return is_kernel(node) and not kernel_of(node).cheap


def residual_blocks(plan: Plan) -> list[Block]:
    """Only the innermost, since a U-Net's skip connection spans many."""
    graph = plan.model.graph
    if "blocks" not in graph.meta:
        nodes = list(graph)
        position = {node: index for index, node in enumerate(nodes)}
        found: list[Block] = []
        for node in nodes:
            terms = [_origin(x) for x in present(node.inputs) if x.name in plan.activations]
            if node.op_type.lower().strip("_") not in ("add", "iadd") or len(terms) != 2:
                continue
            first, shortcut = min(((position.get(x.producer(), -1), x) for x in terms), key=lambda pair: pair[0])  # type: ignore[arg-type]
            if found and first < position[found[-1].end]:
                continue
            branch = _between(shortcut, nodes[first + 1 : position[node] + 1])
            if any(map(is_layer, branch)):
                found.append(Block(frozenset(branch), node))
        graph.meta["blocks"] = found
    blocks: list[Block] = graph.meta["blocks"]
    return blocks


def _origin(value: ir.Value) -> ir.Value:
    """Before any views and casts."""
    while (node := value.producer()) is not None and node.inputs and (source := node.inputs[0]) is not None:
        is_view = kernel_of(node).plain_keeps == "view" if is_kernel(node) else generic.is_view(node)
        if not (is_view or node.op_type == "cast") or annotations.sizes(source) is None:
            break
        value = source
    return value


def _between(start: ir.Value, nodes: list[ir.Node]) -> set[ir.Node]:
    """Those on a path from `start` to the last."""
    flow = nx.DiGraph()
    flow.add_nodes_from([start, *nodes])
    for node in nodes:
        sources = (x if x is start else x.producer() for x in present(node.inputs))
        flow.add_edges_from((source, node) for source in sources if source in flow)
    return set(nx.descendants(flow, start) & nx.ancestors(flow, nodes[-1]))
