"""What a region makes and lets go of while it works on one tile, in the runtime's order."""

from collections.abc import Mapping

from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.spec import Step
from comet_graph.runtime.steps.chains import leak_of
from comet_graph.runtime.steps.schedule import Schedule

Changes = list[tuple[str, float]]  # a value, and how many tiles of its size come or go


def forward_changes(schedule: Schedule) -> Changes:
    region, last, fused = schedule.region, _last_readers(schedule), fused_steps(schedule)
    found: Changes = []
    ending: dict[int, list[str]] = {}
    for index, step in enumerate(region.steps):
        if not _is_view(step) and fused.get(step.output) in (None, step.output):
            found.append((step.output, 1))
            ending.setdefault(last.get(step.output, index), []).append(step.output)
        if step.output not in fused:
            found += _briefly(_scratch(step, is_backward=False))
        found += [(name, -1) for name in ending.pop(index, ())]
    return found


class BackwardWalk:
    """Gradients that wait for their producer, and what has been decoded or derived.

    `origins` has the schedule that derives each derived value, in this region or an earlier one.
    """

    def __init__(self, schedule: Schedule, origins: Mapping[str, Schedule]) -> None:
        self.schedule, self.origins = schedule, origins
        self.changes: Changes = []
        self.decoded: list[str] = []
        self.replayed: list[str] = []
        self._cached: dict[str, float] = {}  # by value, the tiles that it holds
        self._gradients: set[str] = set()
        self.fused = {name: norm for name, norm in _chains(schedule).items() if _has_own_grid(schedule, norm.inputs[0])}
        for index, step in reversed(list(enumerate(schedule.region.steps))):
            if step.output in schedule.flows:
                self._reverse(index, step)
            self.changes.append((step.output, -self._cached.pop(step.output, 0)))

    def _reverse(self, index: int, step: Step) -> None:
        schedule, is_fused = self.schedule, step.output in self.fused
        read = [step.inputs[i] for i in schedule.reads[index]] + [step.output] * step.prototype.reads_output
        for name in () if is_fused else read:
            self._get(str(name))
        own = [(step.output, -1.0)] * (step.output in self._gradients)
        passes_on = is_fused or _is_view(step) or step.kernel == "add"
        self.changes += own * passes_on
        for name in step.inputs:
            if name in schedule.flows and (name in schedule.producers or name in schedule.region.inputs):
                # A second term and the new sum exist beside the first.
                self.changes += _briefly([(name, 2 - passes_on)]) if name in self._gradients else [(name, 1)]
                self._gradients.add(name)
        if not passes_on:
            self.changes += _briefly(_scratch(step, is_backward=True)) + own

    def _get(self, name: str) -> float:
        """Returns the tiles that the caller must let go of."""
        edge = self.schedule.edges.get(name)
        if name in self._cached or edge is None or edge.action == "keep":
            return 0
        origin, held = self.origins.get(name), 1.0
        if origin is None or _is_read_off_code(origin, name):
            self.decoded.append(name)
            self.changes.append((name, 1))
        else:
            step = origin.producers[name]
            parents = [(parent, self._get(parent)) for parent in step.inputs if parent is not None]
            self.replayed.append(name)
            if _is_view(step):  # it stands for its source's memory
                held = parents[0][1]
                self.changes += [(parents[0][0], -held), (name, held)]
            else:
                self.changes += [(name, 1), *((parent, -count) for parent, count in parents)]
        if origin is not None and name in origin.passing:
            return held
        self._cached[name] = held
        return 0


def _is_read_off_code(schedule: Schedule, name: str) -> bool:
    """Whether it is a norm's output, or its activation's, that the decoder gives in one pass."""
    step = schedule.producers[name]
    if step.kernel == "silu" and (before := step.inputs[0]) in schedule.producers and schedule.is_derived(before):
        norm = schedule.producers[before]
    else:
        norm = schedule.split_norm(step) or step
    return isinstance(norm.prototype, LiveNorm) and _has_own_grid(schedule, norm.inputs[0])


def _has_own_grid(schedule: Schedule, name: str | None) -> bool:
    edge = schedule.edges.get(name or "")
    return edge is not None and edge.action == "compress" and edge.grid != "rms"


def fused_steps(schedule: Schedule) -> dict[str, str]:
    """By the output of each step in a chain, that of the chain's last."""
    chains = _chains(schedule)
    last = {norm: name for name, norm in chains.items()}
    return {name: last[norm] for name, norm in chains.items()}


def _chains(schedule: Schedule) -> dict[str, Step]:
    """A norm, any addition and an activation are one launch, straight on the code. By their outputs, the norm."""
    found: dict[str, Step] = {}
    for step in schedule.region.steps:
        if isinstance(step.prototype, LiveNorm):
            found[step.output] = step
        elif (before := next((name for name in step.inputs if name in found), None)) is not None:
            earlier = schedule.producers[before]
            follows_norm, follows_add = earlier is found[before], earlier.kernel == "add"
            is_activation = (follows_norm or follows_add) and leak_of(step, follows_add) != 1
            if is_activation or (follows_norm and step.kernel == "add"):
                found[step.output] = found[before]
    return found


def _is_view(step: Step) -> bool:
    return step.prototype.plain_keeps == "view"


def _briefly(changes: Changes) -> Changes:
    return changes + [(name, -count) for name, count in changes]


def _last_readers(schedule: Schedule) -> dict[str, int]:
    """A view keeps its source alive, and an output lasts to the end."""
    steps = schedule.region.steps
    last = dict.fromkeys(schedule.region.outputs, len(steps))
    for index, step in reversed(list(enumerate(steps))):
        until = max(index, last.get(step.output, 0)) if _is_view(step) else index
        last |= {name: max(last.get(name, 0), until) for name in step.inputs if name}
    return last


def runs_again(kernel: Kernel) -> bool:
    """Whether its backward repeats its forward, under autograd."""
    return type(kernel).backward is Kernel.backward


def _scratch(step: Step, is_backward: bool) -> Changes:
    kernel, x, y = step.prototype, str(step.inputs[0]), step.output
    if _is_view(step) or (kernel.indivisible and kernel.weights):
        return []
    if not is_backward:
        return [] if step.kernel == "linear" else [(y, 1)]
    if isinstance(kernel, Weighted):  # a library may reorder the gradient or the input
        return [(x, 0.25), (y, 0.25)]
    if isinstance(kernel, LiveNorm):  # unfused, it centres its input in float32
        return [(y, 3)]
    return [(x, 1), (y, 2 if kernel.cheap else 1)] if runs_again(kernel) else [(y, 1)]
