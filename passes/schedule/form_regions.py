"""Groups kernels into regions, and orders regions and generic nodes into the forward pass.

Inside a region a value exists one tile at a time; between regions it exists whole. So regions are as long as they can
be, and end only where a kernel needs all of a value, at a residual block's end, or where values have become small.

Before: a lowered graph. A node's `meta["after"]` may list nodes that must run in an earlier unit. After: `plan.units`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import networkx as nx
import onnx_ir as ir

from comet_graph.estimation.blocks import residual_blocks
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, Unit, is_kernel, kernel_of, present, step_of
from comet_graph.passes.schedule.choose_tiles import TileSizes
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.spec import Region
from comet_graph.runtime.tiles import prevents_cutting

_MOST_LAYERS = 3  # in a row; short regions let DistributedDataParallel send gradients early
_SIDE_BRANCH = 1 / 16  # of the largest value: below this, as in squeeze-excite, a layer ends nothing
_MOST_FINER = 4
_LEAST_HUGE = 2**20


@dataclass
class _Place:
    """Kernels on one level that touch each other form a region."""

    level: int
    largest: int = 0  # bytes of the largest value on the way here, within the level
    entry: int = 0  # the same among the values that entered whole
    layers: int = 0  # convolutions and linear layers on the way here, within the level
    ends_region: bool = False
    is_whole: bool = False  # it follows a kernel that can't be cut
    axes: frozenset[int] | None = None  # where samples are cut: along which its output can arrive


def form_regions(plan: Plan, remade: frozenset[ir.Node] = frozenset()) -> None:
    """`remade` has the norms that share a region with the layer before them."""
    nodes, tiles = list(plan.model.graph), TileSizes(plan)
    groups = _grouped(nodes, tiles, remade)
    # The peak follows the values that exist whole, so tiles are measured against those.
    largest_whole = max(map(tiles.size, _whole_values(groups)), default=0)
    if largest_whole < tiles.largest:
        tiles.largest = max(largest_whole, tiles.largest // _MOST_FINER)
        groups = _grouped(nodes, tiles, remade)
    plan.units = _ordered(groups, nodes)
    _describe_regions(plan, tiles)


def _grouped(nodes: list[ir.Node], tiles: TileSizes, remade: frozenset[ir.Node]) -> list[list[ir.Node]]:
    while True:
        groups = _groups(nodes, _Placer(nodes, tiles, remade).places)
        if not (stacked := _stacked_norms(groups, remade) if remade else set()):
            return groups
        remade = remade - stacked


def _whole_values(groups: list[list[ir.Node]]) -> Iterator[ir.Value]:
    for group in groups:
        inside = set(group)
        for node in filter(is_kernel, group):
            yield from (x for x in _worked_on(node) if x.producer() not in inside)
            yield from (y for y in node.outputs if y.is_graph_output() or not inside.issuperset(y.consumers()))


def sliced_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs of a kernel that have a row for each row of its output."""
    if "sliced" not in node.meta:
        output = annotations.sizes(node.outputs[0]) or ()
        node.meta["sliced"] = [
            value
            for position, value in enumerate(node.inputs)
            if value is not None
            and position not in kernel_of(node).weights
            and (position == 0 or _has_rows(value, output))
        ]
    found: list[ir.Value] = node.meta["sliced"]
    return found


def _worked_on(node: ir.Node) -> list[ir.Value]:
    """The sliced inputs that set the size of a tile."""
    tables = step_of(node).tables
    return [x for x in sliced_inputs(node) if x.name not in tables]


def _has_rows(value: ir.Value, output: tuple[tuple[int, int], ...]) -> bool:
    sizes = annotations.sizes(value) or ()
    # At batch 1, a weight such as [1, channels, 1, 1] only looks as if it had a row for each.
    is_lone_weight = value.is_initializer() and sizes[:1] == ((0, 1),)
    return bool(sizes) and len(sizes) == len(output) and sizes[0] == output[0] and not is_lone_weight


def _is_seen_whole(value: ir.Value, node: ir.Node) -> bool:
    return not is_kernel(node) or list(node.inputs).count(value) > sliced_inputs(node).count(value)


def _is_live_norm(node: ir.Node) -> bool:
    return is_kernel(node) and isinstance(kernel_of(node), LiveNorm)


def _reads_off(node: ir.Node) -> bool:
    return node.op_type == "linear" or kernel_of(node).plain_keeps == "view"


class _Placer:
    def __init__(self, nodes: list[ir.Node], tiles: TileSizes, remade: frozenset[ir.Node]) -> None:
        self.tiles = tiles
        self.remade = remade
        self.places: dict[ir.Node, _Place] = {}
        # A block that no norm splits can be one region, which backward then replays only once.
        blocks = [b for b in residual_blocks(tiles.plan) if not any(map(_is_live_norm, b.branch))]
        self.in_blocks = {node for block in blocks for node in block.branch}
        self.block_ends = {block.end for block in blocks if not block.mixes_tokens}
        for node in nodes:
            self.places[node] = self._earliest_place(node)
        anchors = {earlier for node in nodes for earlier in node.meta.get("after", ())}
        for node in reversed(nodes):
            if is_kernel(node) and node not in anchors:
                self._sink(node)

    def _continues(self, value: ir.Value, node: ir.Node) -> bool:
        """Whether `node` could take `value` tile by tile from its producer."""
        producer = value.producer()
        if producer is None or not is_kernel(producer) or self.places[producer].ends_region:
            return False
        if _is_seen_whole(value, node) or kernel_of(node).indivisible:
            return False
        if kernel_of(node).needs_whole_batch and node not in self.remade:
            return False
        if self.places[producer].is_whole and not _reads_off(node):
            return False
        if self._outweighs_region(node, value, self.places[producer].largest):
            return False
        axes = self.places[producer].axes
        return axes is None or bool(self.tiles.output_axes(node, value, axes))

    def _earliest_place(self, node: ir.Node) -> _Place:
        places = self.places
        parents = [(x, p, self._continues(x, node)) for x in present(node.inputs) if (p := x.producer())]
        waits = [(earlier, False) for earlier in node.meta.get("after", ())] + [parent[1:] for parent in parents]
        # A chain of generic nodes is one step down, or it would cut the regions that it feeds.
        levels = (places[p].level + (not joined and (is_kernel(p) or is_kernel(node))) for p, joined in waits)
        level = max(levels, default=0)
        if not is_kernel(node):
            return _Place(level)
        inside = {x: places[p] for x, p, joined in parents if joined and places[p].level == level}
        kernel, own = kernel_of(node), self.tiles.size(node.outputs[0])
        entry = max(inside[x].entry if x in inside else self.tiles.size(x) for x in _worked_on(node))
        largest = max(own, entry, *(parent.largest for parent in inside.values()))
        place = _Place(level, largest, entry, max((parent.layers for parent in inside.values()), default=0))
        if isinstance(kernel, Weighted) and own >= _SIDE_BRANCH * largest:
            place.layers += 1
            long_enough = place.layers >= _MOST_LAYERS * (1 if own <= entry else 3)
            is_remade = not self.remade.isdisjoint(node.outputs[0].consumers())
            place.ends_region = (2 * own <= largest or long_enough) and not is_remade
            place.ends_region &= node not in self.in_blocks
        elif node in self.block_ends:
            place.ends_region = place.layers > 0
        elif node.op_type == "max_pool" and (not place.layers or self._follows_remade(node)):
            place.ends_region = True  # frees the region's large input before the next layers add their outputs
        # Attention with dropout can only be replayed whole, so it takes the layer that reads it along.
        place.is_whole = kernel.indivisible or any(parent.is_whole for parent in inside.values())
        place.ends_region |= (place.is_whole and bool(kernel.weights)) or self._has_huge_gradient(node)
        if not place.is_whole and self.tiles.cuts_samples(largest, node.outputs[0]):
            place.axes = self.tiles.output_axes(node)
            for x, parent in inside.items():
                if parent.axes is not None:
                    place.axes = place.axes & self.tiles.output_axes(node, x, parent.axes) or place.axes
            place.ends_region |= not place.axes and len(annotations.sizes(node.outputs[0]) or ()) > 2 and own == largest
            place.ends_region |= node.op_type == "attention"  # so it gets tiles of its own
            place.axes = place.axes or None
        return place

    def _gradient_bytes(self, node: ir.Node) -> int:
        weight = node.inputs[1] if isinstance(kernel_of(node), Weighted) else None
        is_trained = weight is not None and annotations.role(weight) is annotations.Role.PARAMETER
        return self.tiles.size(weight) if weight is not None and is_trained else 0

    def _has_huge_gradient(self, node: ir.Node) -> bool:
        """A region returns its weights' gradients all at once, so it holds only one that outweighs every activation."""
        return self._gradient_bytes(node) > max(self.tiles.largest, _LEAST_HUGE)

    def _outweighs_region(self, node: ir.Node, value: ir.Value, largest: int) -> bool:
        """A heavy layer on a small value, such as a classifier, would keep the large ones before it whole."""
        is_small = 4 * self.tiles.size(value) <= largest
        return is_small and prevents_cutting(self._gradient_bytes(node), largest, self.tiles.plan.settings.device)

    def _follows_remade(self, node: ir.Node | None) -> bool:
        while node is not None and is_kernel(node) and kernel_of(node).cheap and node not in self.remade:
            node = sliced_inputs(node)[0].producer()
        return node in self.remade

    def _sink(self, node: ir.Node) -> None:
        """Moves a cheap kernel to its first reader, such as a shortcut's BatchNorm to the Add, so it is never whole."""
        output, sliced = node.outputs[0], sliced_inputs(node)
        if output.is_graph_output() or len(sliced) != 1 or not output.uses():
            return
        is_cheap = kernel_of(node).cheap and self.tiles.size(output) >= self.tiles.size(sliced[0])
        if not is_cheap and self.remade.isdisjoint(output.consumers()):
            return
        first = min(self.places[reader].level for reader in output.consumers())
        if all(self._continues(output, reader) for reader in output.consumers() if self.places[reader].level == first):
            self.places[node].level = first


def _stacked_norms(groups: list[list[ir.Node]], remade: frozenset[ir.Node]) -> set[ir.Node]:
    """Remade norms that follow another in their region, whose sums one sweep couldn't find."""
    found = set()
    for group in groups:
        after: set[ir.Node] = set()
        for node in group:
            follows = not after.isdisjoint(node.predecessors())
            if follows and node in remade:
                found.add(node)
            if follows or node in remade:
                after.add(node)
    return found


def _groups(nodes: list[ir.Node], places: dict[ir.Node, _Place]) -> list[list[ir.Node]]:
    joined = nx.utils.UnionFind(nodes)
    touching: dict[tuple[ir.Value, int], ir.Node] = {}
    for node in filter(is_kernel, nodes):
        for value in (*(() if kernel_of(node).indivisible else sliced_inputs(node)), node.outputs[0]):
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
    pairs = (
        (group_of[before], group_of[node])
        for node in nodes
        for before in (*node.predecessors(), *node.meta.get("after", ()))
    )
    order.add_edges_from((a, b) for a, b in pairs if a != b)
    return [Unit(groups[index]) for index in nx.lexicographical_topological_sort(order)]


def _describe_regions(plan: Plan, tiles: TileSizes) -> None:
    position = {node: index for index, unit in enumerate(plan.units) for node in unit.nodes}
    for index, unit in enumerate(plan.units):
        if not is_kernel(unit.nodes[0]):
            continue
        produced = dict.fromkeys(node.outputs[0] for node in unit.nodes)
        sliced = dict.fromkeys(x for node in unit.nodes for x in sliced_inputs(node) if x not in produced)
        whole = dict.fromkeys(x for node in unit.nodes for x in present(node.inputs) if _is_seen_whole(x, node))
        outputs = [y for y in produced if y.is_graph_output() or any(position[n] != index for n in y.consumers())]
        largest = max(tiles.size(value) for node in unit.nodes for value in (*_worked_on(node), node.outputs[0]))
        first = tiles.size(next(iter(sliced)))
        unit.region = Region(
            inputs=_names(sliced),
            shared=_names(x for x in whole if x not in sliced),
            outputs=_names(outputs),
            steps=[step_of(node) for node in unit.nodes],
            consumes=_names(x for x in sliced if _is_private(x) and max(position[n] for n in x.consumers()) == index),
            private=_names(filter(_is_private, outputs)),
            growth=0.0 if not first or sliced.keys() & whole.keys() else _rounded(largest / first),
            share=_rounded(largest / max(tiles.largest, 1)),
        )


def _is_private(value: ir.Value) -> bool:
    """Whether only regions ever see this value, and none of them keeps it as a weight."""
    seen_whole = any(_is_seen_whole(value, node) for node in value.consumers())
    return is_kernel(value.producer()) and not value.is_graph_output() and not seen_whole


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [str(value.name) for value in values]


def _rounded(ratio: float) -> float:
    return float(f"{ratio:.3g}")
