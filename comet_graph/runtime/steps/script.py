"""What every run of a region repeats. It follows from the schedule and the tiling, so it is decided once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from comet_graph.runtime.kernels.base import Kernel, Shape
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.runner import StepRunner
from comet_graph.runtime.steps.chains import find_chains
from comet_graph.runtime.steps.schedule import Schedule
from comet_graph.runtime.steps.tiling import Action, Tiling
from comet_graph.runtime.tiles import Part, shape_of


class Saving(NamedTuple):
    """How backward gets at one value. Steps go by their index in the region."""

    name: str
    norm: int | None  # the norm that reads the value or, if it is derived, whose input's code may give it
    derived_by: int | None = None


class Operand(NamedTuple):
    """An input of one step on one tile."""

    position: int
    name: str
    part: Part
    shape: Shape


class Reversal(NamedTuple):
    """One step's backward on one tile."""

    action: Action
    output: str
    needs: Sequence[bool]
    reads: Sequence[Operand]
    skips: Sequence[Operand]  # of these it sees only the shape
    targets: Sequence[Operand]  # these get a gradient


class Script:
    def __init__(self, schedule: Schedule, tiling: Tiling) -> None:
        self.schedule, self.tiling = schedule, tiling
        self.kernels = [self._new_kernel(index) for index in range(len(tiling.steps))]
        # Any other kernel remembers nothing, so all runs share it.
        self.stateful = [index for index, kernel in enumerate(self.kernels) if kernel.keeps_state]
        self.chains = find_chains(schedule, tiling, self.kernels)
        self.savings = self._savings()
        steps = schedule.region.steps
        self.layer_outputs = {step.output for step in steps if isinstance(step.prototype, Weighted)}
        region, read = schedule.region, schedule.needed & tiling.shared
        self.read_weights = [(position, name) for position, name in enumerate(region.arguments) if name in read]
        self.read_positions = [position for position, _ in self.read_weights]
        self.constant_outputs = [position for position, name in enumerate(region.outputs) if name not in schedule.flows]
        self.keepers: dict[str | None, list[int]] = {}  # by value, the steps for which plain PyTorch saves it
        for index, step in enumerate(steps):
            keeps = step.prototype.plain_keeps
            kept = [step.inputs[position] for position in schedule.reads[index] if keeps != "output"]
            for name in kept + [step.output] * (keeps in ("output", "both")):
                self.keepers.setdefault(name, []).append(index)
        self.backward = self._reversed(schedule.needs)
        self.backward_for_sums = schedule.needs_for_sums and self._reversed(schedule.needs_for_sums)

    def new_calls(self, autocast: torch.dtype | None) -> list[StepRunner]:
        kernels = list(self.kernels)
        for index in self.stateful:
            kernels[index] = self._configured(index, self.tiling.steps[index].step.new_kernel())
        pairs, repeats = zip(self.tiling.steps, kernels, strict=True), len(self.tiling.tiles) > 1
        return [StepRunner(step, kernel, autocast, repeats) for step, kernel in pairs]

    def _new_kernel(self, index: int) -> Kernel:
        by_sample = self.tiling.rows_per_slice == 1
        return self._configured(index, self.schedule.new_kernel(self.tiling.steps[index].step, by_sample))

    def _configured(self, index: int, kernel: Kernel) -> Kernel:
        schedule, geometry = self.schedule, self.tiling.steps[index]
        kernel.training, kernel.needs, kernel.shapes = schedule.training, schedule.needs[index], geometry.shapes
        kernel.has_backward = geometry.step.output in schedule.flows or geometry.step.output in schedule.needed
        return kernel

    def _savings(self) -> list[Saving]:
        schedule, steps = self.schedule, self.schedule.region.steps
        is_norm = [isinstance(kernel, LiveNorm) for kernel in self.kernels]
        norms = {step.inputs[0]: index for index, step in enumerate(steps) if is_norm[index]}
        savings = [Saving(name, norms.get(name)) for name in schedule.region.arguments]
        for index, step in enumerate(steps):
            if schedule.is_derived(step.output):
                norm = steps.index(schedule.split_norm(step) or step)
                savings.append(Saving(step.output, norm if is_norm[norm] else None, index))
            else:
                savings.append(Saving(step.output, norms.get(step.output)))
        return [saving for saving in savings if saving.name in schedule.needed]

    def _reversed(self, needs: Sequence[Sequence[bool]]) -> list[list[Reversal]]:
        """By tile, in the order of backward."""
        return [
            [self._reversal(action, needs[action.index]) for action in reversed(tile.actions)]
            for tile in reversed(self.tiling.tiles)
        ]

    def _reversal(self, action: Action, needs: Sequence[bool]) -> Reversal:
        geometry = self.tiling.steps[action.index]
        operands = [
            Operand(position, name, part, shape_of(part, geometry.shapes[position]))
            for position, (name, part) in enumerate(zip(geometry.step.inputs, action.inputs, strict=False))
            if name is not None
        ]
        read = set(self.schedule.reads[action.index])
        if needs is not self.schedule.needs[action.index]:
            read &= set(self.kernels[action.index].reads(needs))
        return Reversal(
            action,
            geometry.step.output,
            needs,
            [operand for operand in operands if operand.position in read],
            [operand for operand in operands if operand.position not in read],
            [operand for operand in operands if needs[operand.position]],
        )


def script_for(schedule: Schedule, tiling: Tiling) -> Script:
    if (script := tiling.scripts.get(schedule)) is None:
        script = tiling.scripts[schedule] = Script(schedule, tiling)
    return script
