"""How the runtime will cut a region, from the shapes in a plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from comet_graph.ir import annotations
from comet_graph.ir.plan import Plan, elements, size
from comet_graph.runtime.spec import Region
from comet_graph.runtime.steps.tiling import Tiling
from comet_graph.runtime.tiles import cuts_for


@dataclass(frozen=True)
class Tiles:
    rows: int
    rows_per_slice: int
    per_sample: int = 1
    axes: Mapping[str, int] = field(default_factory=dict, compare=False)  # of the values that are cut inside a sample

    @property
    def slices(self) -> float:
        return self.rows / min(self.rows_per_slice, self.rows)

    @property
    def count(self) -> float:
        return self.slices * self.per_sample


class Cutter:
    """One region at one batch size."""

    def __init__(self, plan: Plan, region: Region, batch: int) -> None:
        self.plan, self.region, self.batch = plan, region, batch
        self.rows = max((self._shape(region.inputs[0]) or (1,))[0], 1)
        tables = {name for step in region.steps for name in step.tables}
        names = [name for name in (*region.inputs, *(step.output for step in region.steps)) if name not in tables]
        self.largest_elements = max(elements(plan.values[name], batch) for name in names)
        self.largest_bytes = max(size(plan.values[name], batch) for name in names)
        self.is_divisible = bool(region.growth) and not any(step.prototype.indivisible for step in region.steps)
        self._tiling: Tiling | None = None
        self._found: dict[float, Tiles] = {}

    def stated(self) -> Tiles:
        item_bytes = math.ceil(self.largest_bytes / max(self.largest_elements, 1))
        return self.cut(self.region.tile_count(self.largest_elements, item_bytes))

    def cut(self, count: float) -> Tiles:
        if count not in self._found:
            self._found[count] = self._cut(count)
        return self._found[count]

    def _cut(self, count: float) -> Tiles:
        region, rows = self.region, self.rows
        if not self.is_divisible:
            return Tiles(rows, rows)
        rows_per_slice, per_sample = cuts_for(rows, count)
        if per_sample == 1:
            return Tiles(rows, 1 if any(step.prototype.one_sample for step in region.steps) else rows_per_slice)
        tiling = self._tiling = self._tiling or Tiling(region, {name: self._shape(name) for name in region.arguments})
        # Images and volumes are channels-last, and other values contiguous.
        ranks = {name: len(tiling.shapes[name]) for name in region.inputs}
        tiling.cut(count, {name: [0 if a == 1 and n > 3 else 9 - a for a in range(n)] for name, n in ranks.items()})
        return Tiles(rows, tiling.rows_per_slice, tiling.tiles_per_sample, tiling.axes)

    def _shape(self, name: str) -> tuple[int, ...]:
        return annotations.shape_at(self.plan.values[name], self.batch) or ()


def planned_tiles(plan: Plan, region: Region, batch: int) -> Tiles:
    return Cutter(plan, region, batch).stated()
