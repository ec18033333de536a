"""Decides which values are too large to take a sample at a time, and gives the kernels on them their tiled form.

`fit_budget` chooses each region's tiles. This pass only has to shape the regions so that the finest are possible.

Before and after: a lowered graph.
"""

from collections.abc import Collection

import onnx_ir as ir

from comet_graph.estimation.costs import device_of
from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, is_kernel, kernel_of, present, redefine_kernel, size, step_of
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.tiles import cuts_for, least_tile_bytes

_HUGE_SAMPLE = 4  # in tiles that run at full speed: with no batch given, such a network is planned for one sample
_FEW_SAMPLES = 2  # up to here, a norm loses no time by taking them one by one
_EXPANDING = 2  # a convolution whose output is this many times its input is cheap to run again


def choose_tiles(plan: Plan) -> None:
    kernels = [node for node in plan.model.graph if is_kernel(node)]
    least = least_tile_bytes(plan.settings.device)
    if plan.tile_batch is None:
        is_huge = max((size(node.outputs[0], 1) for node in kernels), default=0) >= _HUGE_SAMPLE * least
        is_open = plan.settings.batch is None and annotations.fixed_batch(plan.model) is None
        plan.tile_batch = 1 if is_open and is_huge else plan.batch
    tiles = TileSizes(plan)
    for node in kernels:
        y = node.outputs[0]
        if node.op_type == "group_norm" and len(shape := tiles.shape(y)) > 2:
            count = tiles.size(y) / max(2 * tiles.finest, least)  # such a norm has to take every sample by itself
            if shape[0] <= _FEW_SAMPLES or cuts_for(shape[0], count)[0] == 1:
                redefine_kernel(node, "tiled_group_norm")


class TileSizes:
    """How finely a value may be cut, at the batch that regions are formed for."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.batch = plan.tile_batch or plan.batch
        kernels = [node for node in plan.model.graph if is_kernel(node)]
        values = (x for node in kernels for x in present((node.inputs[0], node.outputs[0])))
        self.largest = max(map(self.size, values), default=0)

    @property
    def finest(self) -> float:
        """The bytes of the smallest tile that is worth pricing."""
        device = device_of(self.plan)
        return max(self.largest / device.most_tiles, device.least_tile)

    def size(self, value: ir.Value) -> int:
        return size(value, self.batch)

    def shape(self, value: ir.Value | None) -> tuple[int, ...]:
        return () if value is None else annotations.shape_at(value, self.batch) or ()

    def cuts_samples(self, largest: int, value: ir.Value) -> bool:
        """In a region that holds `value` and nothing above `largest` bytes."""
        return cuts_for((self.shape(value) or (1,))[0], largest / self.finest)[1] > 1

    def output_axes(
        self, node: ir.Node, source: ir.Value | None = None, arrives: Collection[int] = ()
    ) -> frozenset[int]:
        """The axes along which a kernel can be cut, while `source` arrives cut along one of `arrives`."""
        inputs = node.inputs[: len(step_of(node).inputs)]
        shapes, output = list(map(self.shape, inputs)), self.shape(node.outputs[0])
        ways = {
            axis: kernel_of(node).cut_axes(axis, shapes, output) for axis in range(1, len(output)) if output[axis] > 1
        }
        positions = [position for position, x in enumerate(inputs) if x is source and x is not None]
        return frozenset(axis for axis, way in ways.items() if way and all(way[i] in arrives for i in positions))


def remade_norms(plan: Plan) -> list[frozenset[ir.Node]]:
    """Sets of norms whose input could be computed twice, once for the statistics, so that it never exists whole."""
    tiles, before_pools, others = TileSizes(plan), set(), set()
    for node in plan.model.graph:
        x = node.inputs[0] if is_kernel(node) and isinstance(kernel_of(node), LiveNorm) else None
        conv = None if x is None else x.producer()
        if x is None or conv is None or not is_kernel(conv) or not conv.op_type.startswith("conv"):
            continue
        own, source = tiles.size(x), next(present(conv.inputs))
        is_projection = set(tiles.shape(conv.inputs[1])[2:]) == {1}
        is_cheap = is_projection or own >= _EXPANDING * tiles.size(source)
        if len(x.uses()) > 1 or x.is_graph_output() or not is_cheap or max(own, tiles.size(source)) < tiles.largest / 2:
            continue
        # It only pays where no value of that size has to be made whole right afterwards.
        after = _after_activations(node)
        if after is not None and after.op_type in ("max_pool", "avg_pool", "mean") and not is_projection:
            before_pools.add(node)
        elif after is not None and after.op_type in ("max_pool", "avg_pool", "mean", "add"):
            others.add(node)
    return list(dict.fromkeys(map(frozenset, ((), before_pools, before_pools | others))))


def _after_activations(node: ir.Node) -> ir.Node | None:
    while len(readers := node.outputs[0].consumers()) == 1 and is_kernel(readers[0]):
        before, node = node, readers[0]
        same_size = annotations.sizes(node.outputs[0]) == annotations.sizes(before.outputs[0])
        if len(node.inputs) > 1 or not same_size or not kernel_of(node).cheap:
            return node
    return None
