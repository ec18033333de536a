"""Cuts one run of a region into tiles. This depends only on shapes, so it is worked out once and replayed.

Inside a sample, values stream: each step makes only the stretch that its readers need next, and the few rows that the
next tile needs again are carried over. Nothing is computed twice, and backward takes the same tiles in reverse.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.runtime.geometry import StepGeometry, choose_axes
from comet_graph.runtime.kernels.base import Shape
from comet_graph.runtime.spec import Region
from comet_graph.runtime.tiles import WHOLE, Part, Span, cuts_for, split, tensor_bytes, unplanned_count, weight_traffic

_MOST_CACHED = 32  # sets of shapes per region
_BEYOND = 2**62


@dataclass
class Action:
    """One step on one tile."""

    index: int
    part: Part
    inputs: Sequence[Part]
    # Values that this tile has now done with, and the first row that a later tile needs of each, if any does.
    finished: list[tuple[str, int | None]] = field(default_factory=list)
    is_probed: bool = False


@dataclass
class Tile:
    parts: dict[str, Part]  # of each value and sliced argument: what is new in this tile
    actions: list[Action]
    # What the sample's remaining tiles read: in forward of each argument, in backward of each output's gradient.
    unread: dict[str, Span] = field(default_factory=dict)
    unread_gradients: dict[str, Span] = field(default_factory=dict)


class Tiling:
    def __init__(self, region: Region, shapes: Mapping[str, Shape]) -> None:
        """Starts as one tile. `shapes` has the arguments'."""
        self.region = region
        self.shapes = dict(shapes)
        self.rows = max(shapes[name][0] if shapes[name] else 1 for name in region.inputs)
        # A dimension that only broadcasts at run time can't be sliced, so every argument is then seen whole.
        self.ragged = any(shapes[name][:1] != (self.rows,) for name in region.inputs)
        self.shared = set(region.arguments if self.ragged else region.shared)
        self.steps: list[StepGeometry] = []
        for step in region.steps:
            is_shared = [self.ragged or name is None or name in self.shared for name in step.inputs]
            try:
                self.steps.append(
                    StepGeometry(step, [self.shapes.get(name or "", ()) for name in step.inputs], is_shared)
                )
            except CometError as error:
                raise CometError(f"{step.output!r}: {error}") from None
            self.shapes[step.output] = self.steps[-1].output
        self.sliced = [*region.inputs, *(step.output for step in region.steps)]
        kernels = [step.kernel for step in self.steps]
        self.divisible = bool(region.growth) and not self.ragged and not any(k.indivisible for k in kernels)
        self.one_sample = any(kernel.one_sample for kernel in kernels)
        self.axes: dict[str, int] = {}
        self._possible_axes: dict[str, int] = {}
        self.scripts: dict[Any, Any] = {}  # a cache, by schedule
        self.rows_per_slice, self.tiles_per_sample = max(self.rows, 1), 1

    @functools.cached_property
    def largest(self) -> int:
        """The elements of the largest value that is worked on."""
        tables = {name for step in self.region.steps for name in step.tables}
        return max((math.prod(self.shapes[name]) for name in self.sliced if name not in tables), default=0)

    def cut(self, count: float, strides: Mapping[str, Sequence[int]]) -> None:
        """Into about `count` tiles, along the axes that allow it."""
        if not self.divisible:
            return
        rows_per_slice, per_sample = cuts_for(self.rows, count)
        self.rows_per_slice, self.axes, self.tiles_per_sample = 1 if self.one_sample else rows_per_slice, {}, 1
        if per_sample > 1:
            axes = self._possible_axes = self._possible_axes or choose_axes(self.steps, self.shapes, strides)
            made = [name for name in axes if name not in strides]
            if any(2 * math.prod(self.shapes[name]) * per_sample > 3 * self.largest for name in made):
                self.axes = axes
                self.tiles_per_sample = min(per_sample, max(self.shapes[name][axes[name]] for name in made))

    def lay_out(self) -> None:
        spans = self._stream() if self.axes else [dict.fromkeys(self.sliced, (0, 0))]
        self.tiles: list[Tile] = []
        has_rows = not self.ragged and all(self.shapes[name] for name in self.region.outputs)  # a loss has none
        for rows in split(self.rows, self.rows_per_slice):
            sample = [self._tile(rows if has_rows else None, made) for made in spans]
            self._mark_ends(sample)
            self.tiles += sample
        self.parts = {name: [t.parts[name] for t in self.tiles if name in t.parts] for name in self.sliced}
        for index in range(len(self.steps)):
            actions = [action for tile in self.tiles for action in tile.actions if action.index == index]
            # The edge of a volume or an image is often empty.
            for place in (1 / 3, 2 / 3) if self.axes else (0, 1 / 2):
                actions[int(place * len(actions))].is_probed = True

    def _stream(self) -> list[dict[str, Span]]:
        """For each tile of a sample, the new stretch of each value. Values that aren't cut are made in the first."""
        lengths = {name: self.shapes[name][axis] for name, axis in self.axes.items()}
        ends = [name for name in self.region.outputs if name in lengths]
        longest = max(lengths.values())
        stride = -(-longest // self.tiles_per_sample)
        done, tiles = dict.fromkeys(lengths, 0), []
        for _, stop in split(longest, stride):
            wanted = dict(lengths) if stop == longest else done | {n: stop * lengths[n] // longest for n in ends}
            for step in reversed(self.steps):
                name = step.step.output
                if name in lengths and wanted[name] > done[name]:
                    parts = step.input_parts(Part(None, self.axes[name], (done[name], wanted[name])))
                    for source, part in zip(step.step.inputs, parts or (), strict=True):
                        if source in lengths:
                            wanted[source] = max(wanted[source], done[source], part.span[1])
            if made := {name: (done[name], stop) for name, stop in wanted.items() if stop > done[name]}:
                done |= {name: span[1] for name, span in made.items()}
                tiles.append(made)
        tiles[0] |= {name: (0, 0) for name in self.sliced if name not in lengths}
        return tiles

    def _tile(self, rows: Span | None, made: Mapping[str, Span]) -> Tile:
        parts = {name: Part(rows, self.axes.get(name), span) for name, span in made.items()}
        parts |= {name: WHOLE for name in made if not self.shapes[name]}  # a loss has no rows
        actions = [
            Action(index, parts[step.step.output], step.input_parts(parts[step.step.output]) or ())
            for index, step in enumerate(self.steps)
            if step.step.output in parts
        ]
        return Tile(parts, actions)

    def _mark_ends(self, sample: Sequence[Tile]) -> None:
        for earlier, tile in itertools.pairwise(sample):
            made = {name: (0, part.span[1]) for name, part in earlier.parts.items() if name in self.region.outputs}
            tile.unread_gradients = earlier.unread_gradients | made
        later: dict[str, int] = {}  # by value, the first row that the tiles after this one need
        for tile in reversed(sample):
            needed = dict(later)
            tile.unread = {name: (later[name], _BEYOND) for name in self.region.inputs if name in later}
            seen = set(self.region.arguments)
            for action in reversed(tile.actions):
                step = self.steps[action.index].step
                for name, part in (*zip(step.inputs, action.inputs, strict=True), (step.output, WHOLE)):
                    if name is not None and name not in seen:
                        seen.add(name)
                        action.finished.append((name, needed.get(name)))
                    if name is not None and part is not WHOLE:
                        later[name] = min(later.get(name, part.span[0]), part.span[0])
            for name in self.region.inputs:  # its new stretch is read to be stored
                if name in tile.parts:
                    later[name] = min(later.get(name, tile.parts[name].span[0]), tile.parts[name].span[0])


def tiling_for(region: Region, tensors: Sequence[Tensor]) -> Tiling:
    first = tensors[0]
    key = (first.device, first.dtype, first.stride(), *[x.shape for x in tensors])
    if (tiling := region.tilings.get(key)) is not None:
        return tiling
    tiling = Tiling(region, {name: tuple(x.shape) for name, x in zip(region.arguments, tensors, strict=True)})
    sliced, shared = tensors[: len(region.inputs)], tensors[len(region.inputs) :]
    item_bytes = max((x.element_size() for x in sliced if x.is_floating_point()), default=4)
    if (device := first.device.type) == region.device:
        count = region.tile_count(tiling.largest, item_bytes)
    else:
        weight_bytes = weight_traffic((tensor_bytes(x), x.requires_grad) for x in shared)
        count = unplanned_count(tiling.largest * item_bytes, region.share, weight_bytes, device, region.fineness)
    tiling.cut(count, {name: x.stride() for name, x in zip(region.inputs, sliced, strict=True)})
    tiling.lay_out()
    if len(region.tilings) >= _MOST_CACHED:
        del region.tilings[next(iter(region.tilings))]
    region.tilings[key] = tiling
    return tiling
