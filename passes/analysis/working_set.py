"""Which of a region's values exist at once, while it works on one tile."""

from collections import Counter
from collections.abc import Iterator

from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.kernels.weighted import Weighted
from comet_graph.runtime.regions.schedule import Schedule
from comet_graph.runtime.spec import Step

Moment = Counter[str]  # by value, how many tiles of its size


def forward_moments(schedule: Schedule) -> Iterator[Moment]:
    region, last = schedule.region, _last_readers(schedule)
    made: list[str] = []
    for index, step in enumerate(region.steps):
        made += [step.output] * (step.prototype.plain_keeps != "view")
        alive = [name for name in made if name in region.outputs or last.get(name, 0) >= index]
        yield Counter(alive) + _scratch(step, is_backward=False)


def backward_moments(schedule: Schedule) -> Iterator[Moment]:
    """Gradients that wait for their producer, and what has been decoded or rederived."""
    region = schedule.region
    gradients: set[str] = set()
    decoded: set[str] = set()
    for index, step in reversed(list(enumerate(region.steps))):
        if step.output not in schedule.flows:
            continue
        sliced = [name for name in step.inputs if name in schedule.producers or name in region.inputs]
        pending = [step.inputs[i] for i in schedule.reads[index]] + [step.output] * step.prototype.reads_output
        while pending:
            name = str(pending.pop())
            if name not in decoded and name in schedule.edges and schedule.edges[name].action != "keep":
                decoded.add(name)
                pending += schedule.producers[name].inputs if schedule.is_derived(name) else ()
        gradients.update(str(x) for x in sliced if x in schedule.flows)
        # The gradient of a view, or of a sum, is the same memory as its input's.
        shared = [step.output] * (step.prototype.plain_keeps == "view" or step.kernel == "add")
        yield Counter(gradients) - Counter(shared) + Counter(decoded) + _scratch(step, is_backward=True)
        gradients.discard(step.output)
        decoded.discard(step.output)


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
