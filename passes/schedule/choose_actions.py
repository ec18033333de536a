"""Gives each value that backward reads one action, and each compressed value its grid and starting bound.

A value is rederived where a few cheap kernels lead to it from values that are stored anyway, and else compressed.

Before: regions and readers. After: `plan.choices`.
"""

import difflib
import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.plan import Choice, Plan, elements, is_kernel, kernel_of, present
from comet_graph.passes.schedule.form_regions import sliced_inputs
from comet_graph.passes.schedule.routes import Routes
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.spec import DERIVED, Edge

_SMALL = 1 / 256  # of the largest value read; below this, and below _FEW, a value isn't worth a code
_FEW = 4096  # elements per sample

# Starting bounds are cautious but already fit in memory. Smooth kernels pass error upstream, so they start finer.
_START = {False: 0.1, True: 0.03}
# Typical bits per element once the bounds have settled, by policy and by whether a smooth kernel reads the value.
_BITS = {"noise": {False: 4.0, True: 5.7}, "comet": {False: 4.0, True: 6.0}, "fixed": {False: 4.0, True: 6.0}}
_PINNED_BITS = 8.0
_BITS_BESIDE_IDLE_SCALE = 7.5


def choose_actions(plan: Plan) -> None:
    finish(plan, first_choices(plan))


def first_choices(plan: Plan) -> dict[str, Choice]:
    """Which values are stored if no layer runs again. "compress" here only says that a value is worth a code."""
    _choose(plan, forced=set())
    # A pattern that finds only values that would be rederived or kept asks for codes of their own.
    compressed = [name for name, choice in plan.choices.items() if choice.edge.action == "compress"]
    forced: set[str] = set()
    for pattern in plan.settings.error_bounds:
        if not any(_matches(name, pattern) for name in compressed):
            forced.update(_readable_matches(plan, pattern))
    if forced:
        _choose(plan, forced)
    return plan.choices


def finish(
    plan: Plan, first: Mapping[str, Choice], replayed: Collection[str] = (), added: Collection[str] = ()
) -> None:
    """Makes `plan.choices`. The values in `replayed` lose their codes, and those in `added` get one."""
    plan.choices = {**first, **dict.fromkeys(added, Choice(Edge("compress"), ""))}
    for name in replayed:
        mark_derived(plan, plan.values[name], "recompute")
    for name, value in plan.values.items() if replayed else ():
        if _is_derived(plan, value) and (node := value.producer()) is not None:
            parents = (plan.choices.get(str(x.name)) for x in sliced_inputs(node))
            runs_layer = not kernel_of(node).cheap or any(p and p.edge.action == "recompute" for p in parents)
            plan.choices[name] = replace(plan.choices[name], edge=Edge("recompute" if runs_layer else "rederive"))
    _choose_grids(plan)
    _choose_bounds(plan)
    lossless = plan.settings.policy == "lossless"
    for name, choice in plan.choices.items():
        bounds = [bound for pattern, bound in plan.settings.error_bounds.items() if _matches(name, pattern)]
        if choice.edge.action == "compress" and (lossless or bounds[-1:] == [0]):
            reason = "policy lossless" if lossless else "its error bound is 0"
            plan.choices[name] = Choice(replace(choice.edge, action="keep"), reason)
        elif bounds and bounds[-1] > 0 and choice.edge.action != "keep":
            plan.choices[name] = Choice(
                replace(choice.edge, bound=bounds[-1], pinned=True), choice.reason, _PINNED_BITS
            )


def _choose(plan: Plan, forced: set[str]) -> None:
    wanted = [name for name in plan.values if name in plan.readers and name not in plan.held_elsewhere]
    largest = max((elements(plan.values[name], plan.batch) for name in wanted), default=0)
    small = min(_SMALL * largest, _FEW * plan.batch)
    plan.choices = {}
    routes = Routes(plan)
    for name, value in plan.values.items():  # in topological order
        if name in plan.held_elsewhere or name not in plan.activations:
            routes.keep(value)
        elif name not in plan.readers:
            routes.pass_through(value)
        elif elements(value, plan.batch) < small and name not in forced:
            plan.choices[name] = Choice(Edge("keep"), "too small to be worth a code")
            routes.keep(value)
        else:
            codes = [value] if name in forced else routes.codes_for(value, bool(_norms_reading(plan, name)))
            for code in codes:
                plan.choices[str(code.name)] = Choice(Edge("compress"), "")
                routes.compress(code)
            if value not in codes:
                mark_derived(plan, value, "recompute" if routes.derive(value).layers else "rederive")


def mark_derived(plan: Plan, value: ir.Value, action: str) -> None:
    """Marks the value, and those between it and what is stored."""
    pending = [value]
    while pending:
        value = pending.pop()
        node = value.producer()
        assert node is not None
        parents = sliced_inputs(node)
        reason = f"{node.op_type} of {', '.join(str(x.name) for x in parents)}"
        plan.choices[str(value.name)] = Choice(Edge(action), reason)
        pending += [x for x in parents if not is_available(plan, x)]


def is_available(plan: Plan, value: ir.Value) -> bool:
    return value.name in plan.choices or value.name in plan.held_elsewhere or value.name not in plan.activations


def _norms_reading(plan: Plan, name: str) -> list[ir.Node]:
    return [node for node in plan.readers.get(name, []) if is_kernel(node) and isinstance(kernel_of(node), LiveNorm)]


def _is_derived(plan: Plan, value: ir.Value) -> bool:
    return value.name in plan.choices and plan.choices[str(value.name)].edge.action in DERIVED


def _choose_grids(plan: Plan) -> None:
    """A value that backward only ever sees through one norm is stored in that norm's terms."""
    unit_of = {node: unit for unit in plan.units for node in unit.nodes}
    for name, choice in list(plan.choices.items()):
        value, norms = plan.values[name], _norms_reading(plan, name)
        if choice.edge.action != "compress" or len(norms) != 1 or plan.readers[name] != norms:
            continue
        norm, producer = norms[0], value.producer()
        replayed_from = any(_is_derived(plan, node.outputs[0]) for node in value.consumers() if node is not norm)
        region = unit_of[norm].region
        if region is None or (kernel_of(norm).one_sample and not region.growth):
            continue
        if replayed_from or (is_kernel(producer) and producer is not None and producer.op_type == "relu"):
            continue
        grid, reason = "std", "per channel, in standard deviations"
        relu, *others = norm.outputs[0].consumers() or [norm]
        fused = relu.op_type == "relu" and not others and unit_of[relu] is unit_of[norm]
        relu_stored = is_available(plan, relu.outputs[0]) and not _is_derived(plan, relu.outputs[0])
        if fused and not relu_stored and norm.outputs[0].name not in plan.held_elsewhere:
            mark_derived(plan, relu.outputs[0], "rederive")
            grid, reason = "split", "one code for the norm, the ReLU's mask and what reads the ReLU"
        plan.choices[name] = Choice(replace(choice.edge, grid=grid), reason)


def _choose_bounds(plan: Plan) -> None:
    smooth = {name for name, nodes in plan.readers.items() if any(is_kernel(n) and kernel_of(n).smooth for n in nodes)}
    for name in reversed(plan.values):
        node = plan.values[name].producer()
        if name in smooth and node is not None and _is_derived(plan, plan.values[name]):
            smooth.update(str(x.name) for x in sliced_inputs(node))
    bits = _BITS.get(plan.settings.policy, _BITS["fixed"])
    fine = _beside_idle_scales(plan) if plan.settings.policy == "noise" else set()
    for name, choice in plan.choices.items():
        edge = replace(choice.edge, bound=_START[name in smooth])
        plan.choices[name] = Choice(
            edge, choice.reason, _BITS_BESIDE_IDLE_SCALE if name in fine else bits[name in smooth]
        )


def _beside_idle_scales(plan: Plan) -> set[str | None]:
    """The inputs of two norms with a ReLU and a depthwise convolution between them, as in MobileNet.

    The second undoes the first one's scale, whose gradient is then so small that it bears very little noise.
    """
    found: set[str | None] = set()
    for name, y in plan.values.items():
        conv = y.producer()
        if conv is None or conv.op_type != "conv" or not _norms_reading(plan, name):
            continue
        x, weight = list(present(conv.inputs))[:2]
        gate = x.producer()
        if (
            gate is not None
            and gate.op_type in ("relu", "clip")
            and (annotations.shape_at(weight, 1) or ())[1:2] == (1,)
        ):
            norm = next(present(gate.inputs)).producer()
            if norm is not None and is_kernel(norm) and isinstance(kernel_of(norm), LiveNorm):
                found |= {name, next(present(norm.inputs)).name}
    return found


def has_own_bound(plan: Plan, name: str) -> bool:
    """Whether the user singled this value out."""
    patterns = [pattern for pattern in plan.settings.error_bounds if _matches(name, pattern)]
    return bool(patterns) and patterns[-1] != "*"


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def _readable_matches(plan: Plan, pattern: str) -> list[str]:
    names = [name for name in plan.choices if name in plan.readers]
    if found := [name for name in names if _matches(name, pattern)]:
        return found
    if plan.is_partial:
        return []
    if held := [name for name in plan.readers if _matches(name, pattern)]:
        raise CometError(
            f"The error bound for {pattern!r} matches only {held[0]!r}, which isn't compressed: "
            f"{plan.held_elsewhere[held[0]]}. Drop that bound."
        )
    close = difflib.get_close_matches(pattern, names, 3, 0.3)
    hint = f" The closest are {', '.join(map(repr, close))}." if close else ""
    raise CometError(f"The error bound for {pattern!r} matches no edge.{hint} `comet-graph plan` lists them all.")
