"""Groups kernels into regions, and orders regions and generic nodes into the forward pass.

Inside a region a value exists one slice at a time; between regions it exists whole. So regions are as long as they can
be, and end only where a kernel needs the whole batch, or where the values have become small.

Before: a lowered graph. After: `plan.units`.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import networkx as nx
import onnx_ir as ir

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, Unit, is_kernel, kernel_of, present, size, step_of
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.spec import Region

_MOST_LAYERS = 3  # in a row; short regions let DistributedDataParallel send gradients early
_SIDE_BRANCH = 1 / 16  # of the largest value: below this, as in squeeze-excite, a layer ends nothing
_NOMINAL_BATCH = 32


@dataclass
class _Place:
    """Kernels on one level that touch each other form a region."""

    level: int
    largest: int = 0  # bytes of the largest value on the way here, within the level
    layers: int = 0  # convolutions and linear layers on the way here, within the level
    ends_region: bool = False


def form_regions(plan: Plan) -> None:
    nodes = list(plan.model.graph)
    places: dict[ir.Node, _Place] = {}
    for node in nodes:
        places[node] = _earliest_place(node, places)
    for node in reversed(nodes):
        _sink(node, places)
    plan.units = _ordered(_groups(nodes, places), nodes)
    _describe_regions(plan)


def sliced_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs of a kernel that have a row for each row of its output."""
    if "sliced" not in node.meta:
        output = annotations.sizes(node.outputs[0]) or ()
        node.meta["sliced"] = [
            value
            for position, value in enumerate(node.inputs)
            if value is not None
            and position not in kernel_of(node).weights
            and (
                position == 0 or (len(sizes := annotations.sizes(value) or ()) == len(output) and sizes[0] == output[0])
            )
        ]
    found: list[ir.Value] = node.meta["sliced"]
    return found


def _is_seen_whole(value: ir.Value, node: ir.Node) -> bool:
    return not is_kernel(node) or list(node.inputs).count(value) > sliced_inputs(node).count(value)


def _continues(value: ir.Value, node: ir.Node, places: dict[ir.Node, _Place]) -> bool:
    """Whether `node` could take `value` slice by slice from its producer."""
    producer = value.producer()
    if producer is None or not is_kernel(producer) or places[producer].ends_region:
        return False
    return not _is_seen_whole(value, node) and not kernel_of(node).needs_whole_batch


def _earliest_place(node: ir.Node, places: dict[ir.Node, _Place]) -> _Place:
    parents = [(places[p], _continues(x, node, places)) for x in present(node.inputs) if (p := x.producer())]
    level = max((parent.level + (not joined) for parent, joined in parents), default=0)
    if not is_kernel(node):
        return _Place(level)
    inside = [parent for parent, _ in parents if parent.level == level]
    own = size(node.outputs[0], _NOMINAL_BATCH)
    largest = max(own, *(size(x, _NOMINAL_BATCH) for x in sliced_inputs(node)), *(parent.largest for parent in inside))
    place = _Place(level, largest, max((parent.layers for parent in inside), default=0))
    if isinstance(kernel_of(node), Weighted) and own >= _SIDE_BRANCH * largest:
        place.layers += 1
        place.ends_region = 2 * own <= largest or place.layers >= _MOST_LAYERS
    elif node.op_type == "max_pool" and not place.layers:
        place.ends_region = True  # frees the region's large input before the next layers add their outputs
    return place


def _sink(node: ir.Node, places: dict[ir.Node, _Place]) -> None:
    """Moves a cheap kernel to its first reader, such as a shortcut's BatchNorm to the Add, so it is never whole."""
    output = node.outputs[0] if is_kernel(node) else None
    if output is None or not kernel_of(node).cheap or output.is_graph_output() or len(sliced_inputs(node)) != 1:
        return
    if size(output, _NOMINAL_BATCH) < size(sliced_inputs(node)[0], _NOMINAL_BATCH) or not output.uses():
        return
    first = min(places[reader].level for reader in output.consumers())
    if all(_continues(output, reader, places) for reader in output.consumers() if places[reader].level == first):
        places[node].level = first


def _groups(nodes: list[ir.Node], places: dict[ir.Node, _Place]) -> list[list[ir.Node]]:
    joined = nx.utils.UnionFind(nodes)
    touching: dict[tuple[ir.Value, int], ir.Node] = {}
    for node in filter(is_kernel, nodes):
        for value in (*sliced_inputs(node), node.outputs[0]):
            joined.union(node, touching.setdefault((value, places[node].level), node))
    groups = defaultdict(list)
    for node in nodes:
        groups[joined[node]].append(node)
    return list(groups.values())


def _ordered(groups: list[list[ir.Node]], nodes: list[ir.Node]) -> list[Unit]:
    """As close to the file's order as the grouping allows."""
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    order = nx.DiGraph()
    order.add_nodes_from(range(len(groups)))
    pairs = ((group_of[before], group_of[node]) for node in nodes for before in node.predecessors())
    order.add_edges_from((a, b) for a, b in pairs if a != b)
    return [Unit(groups[index]) for index in nx.lexicographical_topological_sort(order)]


def _describe_regions(plan: Plan) -> None:
    position = {node: index for index, unit in enumerate(plan.units) for node in unit.nodes}
    kernel_values = [x for node in position if is_kernel(node) for x in (*sliced_inputs(node), node.outputs[0])]
    network_largest = max((size(value, _NOMINAL_BATCH) for value in kernel_values), default=0)
    for index, unit in enumerate(plan.units):
        if not is_kernel(unit.nodes[0]):
            continue
        produced = dict.fromkeys(node.outputs[0] for node in unit.nodes)
        sliced = dict.fromkeys(x for node in unit.nodes for x in sliced_inputs(node) if x not in produced)
        whole = dict.fromkeys(x for node in unit.nodes for x in present(node.inputs) if _is_seen_whole(x, node))
        outputs = [y for y in produced if y.is_graph_output() or any(position[n] != index for n in y.consumers())]
        largest = max(size(value, _NOMINAL_BATCH) for value in (*sliced, *produced))
        first = size(next(iter(sliced)), _NOMINAL_BATCH)
        unit.region = Region(
            inputs=_names(sliced),
            shared=_names(x for x in whole if x not in sliced),
            outputs=_names(outputs),
            steps=[step_of(node) for node in unit.nodes],
            consumes=_names(x for x in sliced if _is_private(x) and max(position[n] for n in x.consumers()) == index),
            private=_names(filter(_is_private, outputs)),
            growth=0.0 if not first or sliced.keys() & whole.keys() else _rounded(largest / first),
            share=_rounded(largest / max(network_largest, 1)),
        )


def _is_private(value: ir.Value) -> bool:
    """Whether only regions ever see this value, and none of them keeps it as a weight."""
    seen_whole = any(_is_seen_whole(value, node) for node in value.consumers())
    return is_kernel(value.producer()) and not value.is_graph_output() and not seen_whole


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _rounded(ratio: float) -> float:
    return float(f"{ratio:.3g}")
