"""Plans each graph of a wrapped module once for each submodule that it serves, and again when its sizes grow."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from comet_graph import migrations
from comet_graph.errors import CometError, CometWarning, InternalError
from comet_graph.ir.plan import Plan
from comet_graph.passes.pipeline import plan_captured
from comet_graph.passes.schedule.fit_budget import RESERVE
from comet_graph.passes.schedule.shared_budget import share_budget
from comet_graph.runtime.bounds.manager import Manager
from comet_graph.runtime.spec import Budget
from comet_graph.settings import SMALLEST, Settings
from comet_graph.sizes import format_size
from comet_graph.wrapping import checkpoints, progress, ties
from comet_graph.wrapping.capture import Graph
from comet_graph.wrapping.program import Program

_GROWTH = 1.5  # without a budget, a plan serves sizes up to this many times those that it was made for


class _Planned(NamedTuple):
    program: Program | None  # None runs the graph as it is
    budget: Budget | None
    most: Sequence[tuple[int, int, float]]  # for each size that may change: its argument, its axis and its limit


_AS_IT_IS = _Planned(None, None, ())


class Scopes:
    def __init__(self) -> None:
        self.paths = WeakIdKeyDictionary()  # by weight

    def of(self, graph: Graph, net: nn.Module, arguments: Sequence[Any]) -> str:
        """The path of the submodule that the graph runs for this time."""
        if graph.anchor is None:
            return ""
        position, depth = graph.anchor
        weight = arguments[position]
        if weight not in self.paths:
            self.paths.update({each: name.split(".") for name, each in net.named_parameters()})
        return ".".join(self.paths.setdefault(weight, [])[:-depth])


class Planner:
    def __init__(self, settings: Settings, manager: Manager) -> None:
        self.settings = settings
        self.manager = manager
        self.programs: dict[tuple[Graph, str], list[_Planned]] = {}
        self.scopes = Scopes()
        self.is_whole = True  # whether each call so far was one graph
        self.parts: dict[tuple[Graph, str], tuple[Plan, Program]] = {}  # the latest of those that share a budget
        self.is_shared_out = True
        self.refuses = False  # whether a budget that can't be met is an error, as it is for an example

    def program_for(
        self, graph: Graph, net: nn.Module, arguments: Sequence[Any], complain: Callable[[str], None]
    ) -> tuple[Program | None, Budget | None]:
        key = graph, self.scopes.of(graph, net, arguments)
        plans = self.programs.get(key, ())
        known = next((each for each in plans if all(arguments[i].shape[a] <= n for i, a, n in each.most)), None)
        if known is None:
            try:
                with progress.shown(f"planning {key[1] or type(net).__name__}"):
                    known = self._prepare(graph, net, key[1], arguments, complain)
            except InternalError as error:
                complain(str(error))
                warnings.warn(f"Part of a wrapped module runs as it is: {error}", CometWarning, stacklevel=2)
                known = _AS_IT_IS
            self.programs[key] = [*plans, known]
            self.is_whole &= graph.is_whole or not graph.trains
        elif not self.is_shared_out and isinstance(self.settings.memory_budget, int):
            self._share_budget(self.settings.memory_budget)
            return self.program_for(graph, net, arguments, complain)
        return known[:2]

    def _prepare(
        self, graph: Graph, net: nn.Module, scope: str, arguments: Sequence[Any], complain: Callable[[str], None]
    ) -> _Planned:
        for cls in graph.subclasses.values():
            # Dynamo switches a subclass's __torch_function__ off once it has put all of that into the graph.
            if torch._C._is_torch_function_enabled() or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
                complain(f"{cls.__name__} is a tensor subclass with behaviour of its own. Plain tensors save more.")
                return _AS_IT_IS
        if graph.trains and not any(isinstance(x, Tensor) and x.requires_grad for x in arguments):
            return _AS_IT_IS
        plan = self._plan_within_reach(graph, net, scope, arguments)
        if graph.trains:
            self._register(plan)
            if graph.inlined is not None and any(node.op_type == "checkpointed" for node in plan.model.graph):
                complain("the model's own checkpoints stay, since a plan without them would take no less memory")
        limit = plan.settings.memory_budget
        budget = Budget(int(limit * (1 - RESERVE)), 1) if isinstance(limit, int) else None
        growth = 1.0 if isinstance(self.settings.memory_budget, int) else _GROWTH
        most = [
            (position, axis, growth * arguments[position].shape[axis])
            for position, node in enumerate(graph.placeholders)
            for axis, size in enumerate(getattr(node.meta["example_value"], "shape", ()))
            if isinstance(size, torch.SymInt)
        ]
        program = ties.postpone_heads(Program(plan, graph.module))
        if isinstance(self.settings.memory_budget, int) and graph.trains and not graph.is_whole:
            self.parts[graph, scope], self.is_shared_out = (plan, program), False
        return _Planned(program, budget, most)

    def _share_budget(self, budget: int) -> None:
        """Once a graph comes round again, the others of its call are known too."""
        self.is_shared_out = True
        if not share_budget([plan for plan, _ in self.parts.values()], budget):
            message = f"The graphs of this module can't meet a memory budget of {format_size(budget)}. Raise it."
            warnings.warn(message, CometWarning, stacklevel=2)
        for key, (plan, program) in self.parts.items():
            program.edges.update(plan.edges)
            if any(edge.offload for edge in program.edges.values()):
                room = Budget(int(budget * (1 - RESERVE)), 1)
                self.programs[key] = [
                    p._replace(budget=room) if p.program is program else p for p in self.programs[key]
                ]

    def _register(self, plan: Plan) -> None:
        awaited = self.manager.awaited
        for name in plan.edges.keys() - awaited.keys() - self.manager.edges.keys() if awaited else ():
            if (old := migrations.released_edge_name(name, awaited.keys() - plan.edges.keys())) is not None:
                awaited[name] = awaited.pop(old)
        self.manager.add_edges(plan.edges)

    def _plan_within_reach(self, graph: Graph, net: nn.Module, scope: str, arguments: Sequence[Any]) -> Plan:
        if not isinstance(self.settings.memory_budget, int):
            return plan_graph(graph, net, scope, arguments, self.settings)
        try:
            if (
                graph.is_whole and graph.trains
            ):  # one of several graphs can't know how much of the budget the others need
                return plan_graph(graph, net, scope, arguments, self.settings)
        except CometError as error:
            if self.refuses or isinstance(error, InternalError):
                raise
            warnings.warn(f"{error} Until then, such calls take as little as they can.", CometWarning, stacklevel=2)
        return plan_graph(graph, net, scope, arguments, dataclasses.replace(self.settings, memory_budget=SMALLEST))


def plan_graph(graph: Graph, net: nn.Module, scope: str, arguments: Sequence[Any], settings: Settings) -> Plan:
    device = next((x.device.type for x in arguments if isinstance(x, Tensor) and not x.is_cpu), "cpu")
    return planning(graph, net, scope, arguments)(dataclasses.replace(settings, device=device))


def planning(graph: Graph, net: nn.Module, scope: str, arguments: Sequence[Any]) -> Callable[[Settings], Plan]:
    own = {id(tensor): name for name, tensor in (*net.named_buffers(), *net.named_parameters())}
    names = [own.get(id(x)) for x in arguments]
    sizes: dict[Any, int] = {}
    for node, x in zip(graph.placeholders, arguments, strict=True):
        example = node.meta["example_value"]
        pairs = zip(example.shape, x.shape, strict=True) if isinstance(example, Tensor) else [(example, x)]
        sizes |= {size.node.expr: n for size, n in pairs if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol}

    def plan_of(module: fx.GraphModule, settings: Settings) -> Plan:
        nodes = [node for node in module.graph.nodes if node.op == "placeholder"]
        weights = {node: name for node, name in zip(nodes, names, strict=True) if name is not None}
        return plan_captured(module, settings, weights, scope, sizes)

    def plan(settings: Settings) -> Plan:
        if graph.inlined is None:
            return plan_of(graph.module, settings)
        if not graph.trains:
            return plan_of(graph.inlined, settings)
        if isinstance(settings.memory_budget, int):
            with contextlib.suppress(CometError):
                return plan_of(graph.inlined, settings)
            return plan_of(graph.module, settings)
        kept, count = plan_of(graph.module, settings), checkpoints.count_in(graph.module)
        for budget in dict.fromkeys((settings.memory_budget, SMALLEST)):
            found = plan_of(graph.inlined, dataclasses.replace(settings, memory_budget=budget))
            if checkpoints.takes_less(found, kept, count):
                return found
        return kept

    return plan
