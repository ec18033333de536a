"""Which of a region's values exist at once, while it works on one tile."""

from collections import Counter
from collections.abc import Iterator

from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.spec import Step
from comet_graph.runtime.steps.schedule import Schedule

Moment = Counter[str]  # by value, how many tiles of its size


def forward_moments(schedule: Schedule) -> Iterator[Moment]:
    region, last, fused = schedule.region, _last_readers(schedule), _fused(schedule)
    made: list[str] = []
    for index, step in enumerate(region.steps):
        made += [step.output] * (step.prototype.plain_keeps != "view" and fused.get(step.output) in (None, step.output))
        alive = Counter(name for name in made if name in region.outputs or last.get(name, 0) >= index)
        yield alive if step.output in fused else alive + _scratch(step, is_backward=False)


def backward_moments(schedule: Schedule) -> Iterator[Moment]:
    """Gradients that wait for their producer, and what has been decoded or rederived."""
    region, fused = schedule.region, _fused(schedule)
    gradients: set[str] = set()
    decoded: set[str] = set()
    for index, step in reversed(list(enumerate(region.steps))):
        if step.output not in schedule.flows:
            continue
        is_fused = step.output in fused
        pending = [step.inputs[i] for i in schedule.reads[index]] + [step.output] * step.prototype.reads_output
        while pending and not is_fused:
            name = str(pending.pop())
            if name not in decoded and name in schedule.edges and schedule.edges[name].action != "keep":
                decoded.add(name)
                pending += schedule.producers[name].inputs if schedule.is_derived(name) and name not in fused else ()
        sliced = (name for name in step.inputs if name in schedule.producers or name in region.inputs)
        gradients.update(str(name) for name in sliced if name in schedule.flows)
        if is_fused or step.prototype.plain_keeps == "view" or step.kernel == "add":  # the gradient's memory passes on
            yield Counter(gradients - {step.output}) + Counter(decoded)
        else:
            yield Counter(gradients) + Counter(decoded) + _scratch(step, is_backward=True)
        gradients.discard(step.output)
        decoded.discard(step.output)


def _fused(schedule: Schedule) -> dict[str, str]:
    """A norm, any addition and a ReLU are one launch, which reads codes as they are. By their outputs, the ReLU's."""
    found: dict[str, str] = {}
    for step in schedule.region.steps:
        before = schedule.producers.get(str(step.inputs[0])) if step.kernel in ("relu", "leaky_relu") else None
        names = [] if before is None else [before.output, *(before.inputs if before.kernel == "add" else ())]
        steps = [schedule.producers[name] for name in names if name in schedule.producers]
        if norm := next((each for each in steps if isinstance(each.prototype, LiveNorm)), None):
            found |= dict.fromkeys((norm.output, steps[0].output, step.output), step.output)
    return found


def _last_readers(schedule: Schedule) -> dict[str, int]:
    """A view keeps its source alive."""
    last: dict[str, int] = {}
    for index, step in reversed(list(enumerate(schedule.region.steps))):
        until = max(index, last.get(step.output, 0)) if step.prototype.plain_keeps == "view" else index
        last |= {name: max(last.get(name, 0), until) for name in step.inputs if name}
    return last


def _scratch(step: Step, is_backward: bool) -> Moment:
    kernel, x, y = step.prototype, str(step.inputs[0]), step.output
    if kernel.plain_keeps == "view" or kernel.indivisible:
        return Counter()
    if not is_backward:
        return Counter([] if isinstance(kernel, Weighted) else [y])
    if isinstance(kernel, Weighted):  # a library may reorder the gradient or the input
        return Counter({x: 0.25, y: 0.25})  # type: ignore[dict-item]
    if type(kernel).backward is Kernel.backward:  # it runs again under autograd, on contiguous copies
        return Counter([x, y, y])
    return Counter([y])
