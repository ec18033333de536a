"""Whole blocks replayed from their input, and the curve of time against peak that plans are picked from."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from region_cases import force_tiles
from torch import nn
from wrap_cases import memory

import comet_graph
from comet_graph.estimation.blocks import residual_blocks
from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.estimation.planned_tiles import planned_tiles
from comet_graph.ir.plan import Choice
from comet_graph.passes import pipeline
from comet_graph.passes.schedule.verify_plan import plan_problems
from comet_graph.runtime.spec import Edge


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.first, self.second, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), dropout
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.first(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(mixed), self.dropout)
        return x + self.mlp(self.second(x))


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 4)
        self.up, self.down = (nn.Parameter(torch.randn(4, *shape) / 8) for shape in ((96, width), (96, width)))

    def forward(self, x):
        rows = x.flatten(0, 1)
        share, choice = self.router(rows).softmax(1).max(1)
        order, ends = choice.argsort(), (choice[:, None] <= torch.arange(4)).sum(0, dtype=torch.int32)
        hidden = F.silu(F.grouped_mm(rows[order].bfloat16(), self.up.bfloat16().transpose(1, 2), offs=ends))
        found = F.grouped_mm(hidden, self.down.bfloat16(), offs=ends)
        return x + (found[order.argsort()] * share[:, None]).view_as(x)


def stack(*blocks, width=32):
    return nn.Sequential(nn.Linear(8, width), *blocks, nn.LayerNorm(width), nn.Linear(width, 4))


@pytest.fixture
def plans(monkeypatch):
    found, schedule = [], pipeline.schedule
    monkeypatch.setattr(pipeline, "schedule", lambda plan: found.append(schedule(plan)) or found[-1])
    return found


def worst_error(net, plain, x):
    for each in (net, plain):
        each.zero_grad()
        torch.manual_seed(1)
        each(x).sin().sum().backward()
    pairs = zip(net.parameters(), plain.parameters(), strict=True)
    return max(float((a.grad - b.grad).norm() / b.grad.norm()) for a, b in pairs)


def actions(plan, *kernels):
    nodes = [node for node in plan.model.graph if node.op_type in kernels]
    return [plan.choices[name].edge.action for node in nodes if (name := node.outputs[0].name) in plan.choices]


@pytest.mark.parametrize(
    ("shape", "dropout", "policy"),
    [((8, 48), 0.0, "lossless"), ((1, 384), 0.0, "noise"), ((8, 48), 0.2, "noise"), ((8, 48), 0.2, "lossless")],
)
def test_a_transformer_is_replayed_from_few_values(monkeypatch, plans, shape, dropout, policy):
    force_tiles(monkeypatch, 4)
    plain, x = stack(*(Layer(32, dropout) for _ in range(3))), torch.randn(*shape, 8)
    net = comet_graph.wrap(copy.deepcopy(plain), memory_budget="min", policy=policy)
    assert worst_error(net, plain, x) < (1e-4 if policy == "lossless" else 0.1)
    assert len(residual_blocks(plans[0])) == 6
    assert actions(plans[0], "gelu")[:2] == ["recompute"] * 2
    stream = 4 * 32 * shape[0] * shape[1]
    assert comet_graph.report(net).held_bytes < 3 * stream * (4 if policy == "lossless" else 2)  # plain holds 16


def test_experts_are_replayed_in_tiles(monkeypatch, plans):
    force_tiles(monkeypatch, 4)
    plain, x = stack(Experts(32), Experts(32)), torch.randn(4, 64, 8)
    net = comet_graph.wrap(copy.deepcopy(plain), memory_budget="min", policy="lossless")
    assert worst_error(net, plain, x) < 0.02
    assert actions(plans[0], "grouped_linear")[0] == "recompute"
    region = next(each for each in plans[0].regions if any(step.kernel == "grouped_linear" for step in each.steps))
    assert len(next(iter(region.tilings.values())).tiles) > 1


def test_the_default_halves_checkpointing_and_budgets_lie_on_its_curve(plans):
    with torch.device("meta"):
        module, x = stack(*(Layer(512, 0.0) for _ in range(4)), width=512), torch.empty(64, 256, 8)
    found = comet_graph.estimate(module, x, device="cuda").to_dict()
    curve, plan = found["curve"], plans[0]
    assert 2 * curve["planned"]["peak_bytes"] <= curve["checkpointing"]["peak_bytes"] < curve["plain"]["peak_bytes"]
    assert [point.seconds for point in plan.curve] == sorted({point.seconds for point in plan.curve}, reverse=True)
    seconds = []
    for share in (1.6, 2.5, 6):
        budget = int(share * plan.curve[0].peak)
        other = pipeline.schedule(replace(plan, settings=replace(plan.settings, memory_budget=budget), curve=[]))
        assert planned_lifetimes(other).timeline.peak(plan.batch) <= budget
        seconds.append(other.seconds)
    assert seconds[0] > seconds[1] > seconds[2]


class Broken(nn.Sequential):
    def forward(self, x):
        y = x + super().forward(x)
        torch._dynamo.graph_break()
        return y


@pytest.mark.filterwarnings("error::comet_graph.CometWarning", "ignore:This call holds more")
def test_a_budget_holds_across_graph_breaks():
    blocks = (Broken(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)) for _ in range(16))
    plain, x, budget = nn.Sequential(*blocks), torch.randn(2048, 64), 6 * 2**20
    net = comet_graph.wrap(copy.deepcopy(plain), memory_budget=budget, policy="lossless")
    first, *later = (memory(net, x)[1] for _ in range(4))
    assert max(later) < budget < first
    assert worst_error(net, plain, x) < 1e-4


def test_the_runtime_cuts_as_the_plan_states_under_autocast(plans):
    net = comet_graph.wrap(nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)), memory_budget="min")
    with torch.autocast("cpu", torch.bfloat16):
        net(torch.randn(16, 512, 8))
    (region,) = plans[0].regions
    (tiling,) = region.tilings.values()
    assert len(tiling.tiles) == planned_tiles(plans[0], region, 16).count == region.tiles > 1


def test_the_verifier_sees_a_broken_plan(plans):
    comet_graph.estimate(stack(Layer(32, 0.0)), torch.randn(4, 16, 8))
    plan = plans[0]
    assert not list(plan_problems(plan))
    assert "doesn't exist whole" in next(plan_problems(replace(plan, units=plan.units[::-1])))
    held = next(name for name in plan.readers if name in plan.held_elsewhere)
    lossy = plan.choices | {held: Choice(Edge("compress"), "")}
    assert "must stay exact" in next(plan_problems(replace(plan, choices=lossy)))
    assert "can't get" in next(plan_problems(replace(plan, choices=dict(list(plan.choices.items())[:1]))))
