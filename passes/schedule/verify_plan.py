"""What must hold for a plan, as far as the passes have filled it in. The tests ask after every pass."""

from collections import Counter
from collections.abc import Iterator

from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.ir.plan import Plan, Unit, is_kernel, kernel_of, present
from comet_graph.passes.schedule.choose_actions import is_available
from comet_graph.passes.schedule.form_regions import sliced_inputs
from comet_graph.runtime.spec import DERIVED, Region


def plan_problems(plan: Plan) -> Iterator[str]:
    if plan.units:
        yield from _of_units(plan)
    if plan.choices:
        yield from _of_choices(plan)
    if plan.curve:
        yield from _of_the_chosen_point(plan)


def _of_units(plan: Plan) -> Iterator[str]:
    counts = Counter(node for unit in plan.units for node in unit.nodes)
    yield from (f"{node.name} is in {counts[node]} units" for node in plan.model.graph if counts[node] != 1)
    position = {node: index for index, unit in enumerate(plan.units) for node in unit.nodes}
    known = {x.name for x in (*plan.model.graph.inputs, *plan.model.graph.initializers.values())}
    last_read: dict[str | None, int] = {}
    for index, unit in enumerate(plan.units):
        first, region = unit.nodes[0], unit.region
        for node in unit.nodes:
            late = [earlier.name for earlier in node.meta.get("after", ()) if position.get(earlier, -1) > index]
            yield from (f"{node.name} runs before {name}, which it must follow" for name in late)
        read = [x.name for x in present(first.inputs)] if region is None else list(region.arguments)
        yield from (
            f"{unit.name} reads {name}, which doesn't exist whole by then" for name in read if name not in known
        )
        last_read |= dict.fromkeys(read, index)
        known.update([y.name for y in first.outputs] if region is None else region.outputs)
        if region is not None:
            yield from _of_region(unit, region)
        elif is_kernel(first) or len(unit.nodes) > 1:
            yield f"{unit.name} has no region"
    yield from (f"the output {y.name} never exists whole" for y in plan.model.graph.outputs if y.name not in known)
    for index, unit in enumerate(plan.units):
        for name in unit.region.consumes if unit.region else ():
            if last_read[name] != index or plan.values[name].is_graph_output():
                yield f"{unit.name} may overwrite {name}, which is read later"


def _of_region(unit: Unit, region: Region) -> Iterator[str]:
    if [step.output for step in region.steps] != [node.outputs[0].name for node in unit.nodes]:
        yield f"the steps of {unit.name} aren't its nodes"
    known: set[str | None] = {None, *region.arguments}
    for step in region.steps:
        yield from (f"{step.output} reads {name} from outside its region" for name in step.inputs if name not in known)
        known.add(step.output)


def _of_choices(plan: Plan) -> Iterator[str]:
    yield from (f"backward can't get {name}" for name in plan.readers if not is_available(plan, plan.values[name]))
    unit_of = {node: unit for unit in plan.units for node in unit.nodes}
    only_in: dict[str | None, Unit] = {}  # values that come from a kernel that can't be cut
    for name, value in plan.values.items():
        if name not in plan.choices:
            continue
        edge, node = plan.choices[name].edge, value.producer()
        if name in plan.held_elsewhere and edge.action != "keep":
            yield f"{name} must stay exact, but its action is {edge.action}"
        if edge.action == "compress" and plan.settings.policy == "lossless":
            yield f"{name} has a code under the policy lossless"
        if edge.action not in DERIVED:
            continue
        if node is None or not is_kernel(node):
            yield f"no kernel can derive {name}"
            continue
        parents = sliced_inputs(node)
        yield from (f"{name} is derived from {x.name}, which is gone" for x in parents if not is_available(plan, x))
        homes = [unit_of[node]] * kernel_of(node).indivisible + [only_in[x.name] for x in parents if x.name in only_in]
        if homes:
            only_in[name] = homes[0]
            readers = [reader for reader in plan.readers.get(name, ()) if is_kernel(reader)]
            if any(unit_of[each] is not home for each in (node, *readers) for home in homes):
                yield f"{name} needs a replay that can't be cut, in another region"


def _of_the_chosen_point(plan: Plan) -> Iterator[str]:
    for region in plan.regions:
        if region.device != plan.settings.device or region.tiles < 1 or region.tile_elements < 1:
            yield f"the region of {region.steps[-1].output} states no tiles"
    if isinstance(budget := plan.settings.memory_budget, int):
        if (peak := planned_lifetimes(plan).timeline.peak(plan.batch)) > budget:
            yield f"its peak of {peak} bytes is over the budget of {budget}"
    elif any(edge.offload for edge in plan.edges.values()):
        yield "it offloads without a budget"
