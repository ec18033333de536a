"""Runs a function as a planned graph, beside the function itself."""

import copy
import types

import torch
from torch.utils._pytree import tree_leaves

from comet_graph.ir.plan import is_kernel
from comet_graph.passes import pipeline
from comet_graph.passes.lower.captured.calls import caller
from comet_graph.runtime.bounds.manager import Manager, Pass
from comet_graph.runtime.spec import Policy
from comet_graph.runtime.steps.saved import SavedValues
from comet_graph.runtime.steps.tape import Tape
from comet_graph.settings import Settings


class Planned:
    def __init__(self, function, dynamic=False, **settings):
        self.plans, self.settings = [], Settings(**{"policy": "lossless", "device": "cpu"} | settings)

        def entry(*args):
            return function(*args)

        torch._dynamo.reset_code(entry.__code__)
        entry = types.FunctionType(entry.__code__.replace(), globals(), closure=entry.__closure__)
        self.compiled = torch.compile(entry, backend=self._backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *args):
        with torch._dynamo.config.patch(specialize_float=True):
            return self.compiled(*args)

    @property
    def kernels(self):
        return [node.op_type for plan in self.plans for node in plan.model.graph if is_kernel(node)]

    @property
    def opaque(self):
        return [node.op_type for plan in self.plans for node in plan.model.graph if not is_kernel(node)]

    def _backend(self, module, inputs):
        arguments = module.graph.find_nodes(op="placeholder")
        names = {node: node.name for node in arguments if "_parameters_" in node.name or "_buffers_" in node.name}
        plan = pipeline.plan_captured(module, self.settings, names)
        self.plans.append(plan)
        manager, graph = Manager(plan.edges, Policy(self.settings.policy)), plan.model.graph

        def run(*args):
            tape = Tape(plan.edges, SavedValues(Pass(manager, plan.batch), {}), True, None, plan.batch)
            known = dict(zip(graph.meta["arguments"], args, strict=True))
            for unit in plan.units:
                if region := unit.region:
                    results = tape.run(region, *(known[name] for name in region.arguments))
                    known.update(zip(region.outputs, tree_leaves(results), strict=True))
                else:
                    node = unit.nodes[0]
                    known[node.outputs[0].name] = caller(node, module)(*(known[x.name] for x in node.inputs))
            return tuple(known[y.name] for y in graph.outputs)

        return run


def observe(function, inputs, weights=(), autocast=None):
    """All that a caller can see of one call and its backward."""
    leaves = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    torch.manual_seed(1)
    with torch.autocast("cpu", autocast or torch.bfloat16, enabled=autocast is not None):
        outputs = tree_leaves(function(*leaves))
    next_draw = torch.rand(1)
    sources = [x for x in (*leaves, *weights) if x.requires_grad]
    flowing = [y for y in outputs if y.requires_grad]
    grads = torch.autograd.grad(
        flowing, sources, [torch.randn(y.shape).to(y.dtype) for y in flowing], allow_unused=True
    )
    tensors = [*leaves, *outputs]
    facts = {
        "strides": [[step for step, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in outputs],
        "aliases": [[a.untyped_storage()._cdata == b.untyped_storage()._cdata for a in tensors] for b in tensors],
        "requires_grad": [y.requires_grad for y in outputs],
        "next draw": next_draw.item(),
    }
    return {"outputs": outputs, "gradients": grads, "inputs": leaves}, facts


def assert_same(got, want, tolerance):
    assert got[1] == want[1], f"{got[1]} != {want[1]}"
    for key, expected in want[0].items():
        for index, (a, b) in enumerate(zip(got[0][key], expected, strict=True)):
            assert (a is None) == (b is None), f"{key}[{index}]"
            if b is not None:
                scale = float(b.detach().double().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
                options = {"rtol": tolerance, "atol": tolerance * (scale + 0.1), "equal_nan": True}
                torch.testing.assert_close(a, b, **options, msg=lambda text: f"{key}[{index}]: {text}")  # noqa: B023


def check(function, *inputs, autocast=None, tolerance=1e-4, **options):
    """Asserts that the planned function can't be told from the plain one, and returns it."""
    is_module = isinstance(function, torch.nn.Module)
    twin = copy.deepcopy(function)
    planned, seen = Planned(twin, **options), []
    for runner, owner in ((planned, twin), (function, function)):
        values, facts = observe(runner, inputs, list(owner.parameters()) if is_module else (), autocast)
        seen.append((values | {"buffers": list(owner.buffers()) if is_module else []}, facts))
    assert_same(*seen, 0.05 if autocast else tolerance)
    return planned
