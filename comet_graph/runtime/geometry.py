"""The shapes in one run of a region, and the axis along which each value is cut inside a sample."""

import math
from collections.abc import Mapping, Sequence

from comet_graph.runtime.kernels.base import Shape
from comet_graph.runtime.spec import Step
from comet_graph.runtime.tiles import Part


class StepGeometry:
    """Which parts of its inputs a step needs for a part of its output."""

    def __init__(self, step: Step, shapes: Sequence[Shape], is_shared: Sequence[bool], output: Shape | None = None):
        self.step = step
        self.kernel = step.prototype
        self.shapes = shapes
        self.is_shared = is_shared  # by input, whether every row sees all of it
        self.output = tuple(self.kernel.output_shape(shapes)) if output is None else output
        self._parts: dict[Part, Sequence[Part] | None] = {}

    def input_axes(self, axis: int) -> Sequence[int | None] | None:
        return self.kernel.cut_axes(axis, self.shapes, self.output) if self.output[axis] > 1 else None

    def ways(self) -> dict[int, Sequence[int | None]]:
        """The inputs' axes, for each axis along which the output can be cut."""
        found = {axis: self.input_axes(axis) for axis in range(1, len(self.output))}
        return {axis: axes for axis, axes in found.items() if axes is not None}

    def input_parts(self, part: Part) -> Sequence[Part] | None:
        """None if the step can't be cut that way."""
        if part not in self._parts:
            self._parts[part] = self._find_parts(part)
        return self._parts[part]

    def _find_parts(self, part: Part) -> Sequence[Part] | None:
        rows = [None if shared else part.rows for shared in self.is_shared]
        if part.axis is None:
            return [Part(each) for each in rows]
        if (axes := self.input_axes(part.axis)) is None:
            return None
        span = self.kernel.reach(part, self.shapes)
        return [Part(each) if axis is None else Part(each, axis, span) for each, axis in zip(rows, axes, strict=True)]


def choose_axes(
    steps: Sequence[StepGeometry], shapes: Mapping[str, Shape], strides: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """By value, the axis to cut it along. A value is left out, and whole, if its readers don't agree on one.

    `strides` has the arguments that are sliced by rows. Among equal choices, the outermost in memory wins.
    """
    ways = [step.ways() for step in steps]
    possible = {name: set(range(1, len(shapes[name]))) for name in strides}
    possible |= {step.step.output: set(way) for step, way in zip(steps, ways, strict=True)}
    _narrow(steps, ways, possible)
    for name in sorted(strides, key=lambda name: -math.prod(shapes[name])):
        if len(possible[name]) > 1:
            possible[name] = {max(possible[name], key=lambda axis: (shapes[name][axis] > 1, strides[name][axis]))}
            _narrow(steps, ways, possible)
    asked: dict[str, set[int | None]] = {}
    for step, way in zip(reversed(steps), reversed(ways), strict=True):
        name = step.step.output
        wanted = asked.get(name) or {min(possible[name], default=None)}
        axis = wanted.pop() if len(wanted) == 1 else None
        asked[name] = {axis if axis in way else None}
        for position, source in enumerate(step.step.inputs):
            if source in possible:
                asked.setdefault(str(source), set()).add(way[axis][position] if axis in way else None)
    return {name: axis for name, (axis, *others) in asked.items() if axis is not None and not others}


def _narrow(
    steps: Sequence[StepGeometry], ways: Sequence[Mapping[int, Sequence[int | None]]], possible: dict[str, set[int]]
) -> None:
    """Drops the axes that a neighbour can't follow. A step that nothing suits constrains nothing."""
    pairs = list(zip(steps, ways, strict=True))
    for step, way in (*pairs, *reversed(pairs), *pairs):
        inputs = [(position, possible[name]) for position, name in enumerate(step.step.inputs) if name in possible]
        own = possible[step.step.output]
        suited = {axis for axis in own if all(way[axis][i] is None or way[axis][i] in axes for i, axes in inputs)}
        if suited:
            own &= suited
            for position, axes in inputs:
                if None not in (asked := {way[axis][position] for axis in suited}):
                    axes &= asked
