"""How the runtime will cut a region, from the shapes in a plan."""

from dataclasses import dataclass

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, size
from comet_graph.runtime.spec import Region
from comet_graph.runtime.steps.tiling import Tiling
from comet_graph.runtime.tiles import tile_counts, weight_traffic


@dataclass(frozen=True)
class Tiles:
    rows: int
    rows_per_slice: int
    per_sample: int = 1
    axis: int | None = None  # of the region's first output that is cut inside a sample

    @property
    def count(self) -> float:
        return self.rows / min(self.rows_per_slice, self.rows) * self.per_sample


def planned_tiles(plan: Plan, region: Region, batch: int) -> Tiles:
    first, device = plan.values[region.inputs[0]], plan.settings.device
    rows = max((annotations.shape_at(first, batch) or (1,))[0], 1)
    kernels = [step.prototype for step in region.steps]
    if not region.growth or any(kernel.indivisible for kernel in kernels):
        return Tiles(rows, rows)
    weight_bytes = weight_traffic(
        (size(plan.values[name], batch), name in plan.differentiated) for name in region.shared
    )
    largest = region.growth * size(first, batch)
    rows_per_slice, per_sample = tile_counts(rows, largest, region.share, weight_bytes, device, region.fineness)
    if per_sample == 1:
        return Tiles(rows, 1 if any(kernel.one_sample for kernel in kernels) else rows_per_slice)
    shapes = {name: annotations.shape_at(plan.values[name], batch) or () for name in region.arguments}
    tiling = Tiling(region, shapes)
    # Images and volumes are channels-last, and other values contiguous.
    strides = {
        name: [0 if axis == 1 and len(shapes[name]) > 3 else 9 - axis for axis in range(len(shapes[name]))]
        for name in region.inputs
    }
    tiling.choose(
        strides,
        4 if first.dtype is None or not first.dtype.is_floating_point() else int(first.dtype.itemsize),
        weight_bytes,
        device,
    )
    axis = next((tiling.axes[name] for name in region.outputs if name in tiling.axes), None)
    return Tiles(rows, tiling.rows_per_slice, tiling.tiles_per_sample, axis)
