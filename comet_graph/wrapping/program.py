"""A captured graph's plan, as a list of calls that is worked out once and replayed on every step."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, fx

from comet_graph.ir.plan import Plan, Unit
from comet_graph.passes.lower.captured.calls import caller
from comet_graph.runtime.spec import Region
from comet_graph.runtime.steps.audited import AuditedGraph
from comet_graph.runtime.steps.saved import LEAST_BYTES
from comet_graph.runtime.steps.tape import Tape
from comet_graph.wrapping.replays import SAVED


class _Line(NamedTuple):
    region: Region | None
    function: Callable[..., Any] | None  # an opaque call
    inputs: Sequence[str]
    outputs: Sequence[str]
    dead: list[str]  # what nothing reads after this line


class Program:
    def __init__(self, plan: Plan, module: fx.GraphModule) -> None:
        graph = plan.model.graph
        self.edges = plan.edges
        self.arguments: Sequence[str] = graph.meta["arguments"]
        self.results = _names(graph.outputs)
        self.counters = [name for unit in plan.units if _counts(unit) for name in _names(unit.nodes[0].inputs)]
        self.lines = [_line(unit, module) for unit in plan.units if not _counts(unit)]
        last_use = {name: line for line in self.lines for name in (*line.inputs, *line.outputs)}
        for name in last_use.keys() - set(self.results):
            last_use[name].dead.append(name)
        # Plans that store the same values, such as those for other sizes, share one schedule of audits.
        names = "\n".join(sorted([*self.edges, *(line.outputs[0] for line in self.lines if line.region is None)]))
        key = f"{zlib.crc32(names.encode(errors='replace')):08x}"
        self.audited = AuditedGraph(key, self.arguments, _names(graph.inputs), graph.meta["written"])

    def run(self, tape: Tape, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return self.audited.run(self._run_on, tape, arguments)

    def _run_on(self, tape: Tape, arguments: Sequence[Any]) -> tuple[Any, ...]:
        token = SAVED.set(tape.saved)
        try:
            return self._results(tape, arguments)
        finally:
            SAVED.reset(token)

    def _results(self, tape: Tape, arguments: Sequence[Any]) -> tuple[Any, ...]:
        values = dict(zip(self.arguments, arguments, strict=True))
        if self.counters:
            torch._foreach_add_([values[name] for name in self.counters], 1)
        for region, function, inputs, outputs, dead in self.lines:
            if region is not None:
                result = tape.run(region, *map(values.__getitem__, inputs))
                values.update(zip(outputs, result if len(outputs) > 1 else (result,), strict=True))
            else:
                result = values[outputs[0]] = function(*map(values.__getitem__, inputs))  # type: ignore[misc]
            for name in dead:
                del values[name]
            if region is None and (type(result) is tuple or _may_have_saved_much(result)):
                tape.saved.collect(outputs[0], result if type(result) is tuple else (result,))
            del result
        return tuple(values[name] for name in self.results)


def _may_have_saved_much(result: Any) -> bool:
    """True of a large result, and of a loss. What the other calls save is collected later."""
    return isinstance(result, Tensor) and result.requires_grad and not 4 < 4 * result.numel() < LEAST_BYTES


def _counts(unit: Unit) -> bool:
    """Whether it adds 1 to a number that the graph doesn't read, as a BatchNorm does. One launch serves all those."""
    call = unit.nodes[0].meta.get("fx") if unit.region is None else None
    if call is None or call.target != "add_" or call.kwargs or call.users or call.args[1:] != (1,):
        return False
    counter = call.args[0]
    is_alone = counter.op == "placeholder" and len(counter.users) == 1
    return is_alone and str(unit.nodes[0].inputs[0].name).endswith("num_batches_tracked")  # type: ignore[union-attr]


def _line(unit: Unit, module: fx.GraphModule) -> _Line:
    if unit.region is not None:
        return _Line(unit.region, None, unit.region.arguments, unit.region.outputs, [])
    node = unit.nodes[0]
    return _Line(None, caller(node, module), _names(node.inputs), _names(node.outputs), [])


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [str(value.name) for value in values if value is not None]
