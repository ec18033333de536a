"""A step that runs from its lists of launches is the step that would have been worked out, bit for bit."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from random_modules import Case
from region_cases import force_tiles, gradients, resnet, squeeze_excite, vgg
from torch import nn
from torch.testing import assert_close

import comet_graph
from comet_graph.measure.meters import TensorMeter
from comet_graph.runtime.network import manager_of
from comet_graph.runtime.steps import fusion
from comet_graph.runtime.steps.listing import ListedRun, Listings
from comet_graph.runtime.storage.spill import SpillStore

pytestmark = pytest.mark.filterwarnings("ignore::comet_graph.CometWarning")


@pytest.fixture
def same(monkeypatch):
    """Runs a story with lists and without, and returns how many regions ran from their lists."""

    def check(story):
        forward, counted = ListedRun.forward, []
        with monkeypatch.context() as patch:
            patch.setattr(ListedRun, "forward", lambda *given: counted.append(1) or forward(*given))
            torch.manual_seed(0)
            listed = story()
            patch.setattr(Listings, "for_run", lambda *given: None)
            torch.manual_seed(0)
            assert_close(listed, story(), rtol=0, atol=0, equal_nan=True)
        return len(counted)

    return check


def steady(net):
    manager_of(net).noise.stop()
    return net


@pytest.mark.parametrize("tiles", [1, 12])
@pytest.mark.parametrize("make", [resnet, vgg, squeeze_excite])
def test_files(tmp_path, monkeypatch, same, make, tiles):
    def story():
        net = steady(twin.rewrite(tmp_path))
        with torch.autocast("cpu", torch.bfloat16, enabled=make is resnet and tiles == 1):
            found = [copy.deepcopy(gradients(net, twin.batch(seed, 3))) for seed in range(4)]
        return found, net.state_dict(), comet_graph.report(net).held_bytes

    force_tiles(monkeypatch, tiles)
    twin = make()
    assert same(story)


def test_lists_spill_to_stay_within_a_budget(monkeypatch, same):
    """The codes are far larger than planned, and one value is kept exactly."""

    def story():
        net, found = steady(comet_graph.wrap(copy.deepcopy(module), memory_budget=budget, error_bounds=bounds)), []
        for _ in range(4):
            net.zero_grad(set_to_none=False)
            spilled.clear()
            x = torch.randn(16, 8, 32, 32)
            peak = TensorMeter().read(lambda x=x: net(x).sum()).peak
            found.append(([weight.grad.clone() for weight in net.parameters()], sum(spilled)))
        assert spilled and peak <= budget
        return found

    force_tiles(monkeypatch, 4)
    spilled, put, budget = [], SpillStore.put, 4 * 2**20
    monkeypatch.setattr(SpillStore, "put", lambda store, x: spilled.append(x.nbytes) or put(store, x))
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(12)]
    module = nn.Sequential(*(layer for group in layers for layer in group))
    bounds = {"*": 1e-6, "3/conv": 0}
    assert same(story) > 20


@pytest.mark.parametrize("seed", range(20, 26))
def test_random_modules(same, seed):
    def story():
        net = steady(comet_graph.wrap(copy.deepcopy(case.module)))
        return [case.gradients(net, step) for step in range(4)]

    case = Case(seed)
    assert same(story)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x, other):
        hidden = F.dropout(F.gelu(self.body(x) * other), 0.2)
        attended = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.0)
        return self.left(attended), self.right(attended)


def test_whatever_the_caller_does_next(same):
    """Other outputs, other layouts, a second backward, one tensor twice, frozen weights, and probes in between."""

    def story():
        net, draw, found = comet_graph.wrap(copy.deepcopy(module)), random.Random(0), []
        for step in range(40):
            x = torch.randn(4, 8, 16)
            net.left.weight.requires_grad_(not 25 < step < 30)
            outputs = draw.sample(net(x, x if step < 12 else torch.randn_like(x)), draw.randint(1, 2))
            loss = sum(draw.choice([y.sum(), y.mT.square().mean()]) for y in outputs)
            net.zero_grad()
            for _ in range(draw.randint(0, 1)):
                loss.backward(retain_graph=True)
            loss.backward()
            found.append([weight.grad for weight in net.parameters()])
        return found

    module = TwoHeads()
    assert same(story) > 10


def test_attention_draws_its_dropout_again(monkeypatch, same):
    def story():
        net = steady(comet_graph.wrap(copy.deepcopy(module)))
        for _ in range(4):
            net(torch.randn(2, 8, 16)).square().mean().backward()
        return [weight.grad for weight in net.parameters()], torch.rand(1)

    module = nn.TransformerEncoderLayer(16, 2, 16, 0.3, batch_first=True)
    same(story)


def test_a_step_prints_as_python():
    module = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
    module.add_module("odd\nname'", nn.Tanh())
    net = steady(comet_graph.wrap(module))
    assert not comet_graph.launches(net)
    net(torch.randn(64, 16)).sum().backward()
    text = comet_graph.launches(net)
    compile(text, "step", "exec")
    assert text.count("def forward") == text.count("def backward") > 0 and "mm(" in text and "if " not in text


class Block(nn.Module):
    """Has rotary embeddings, an adapter, a gate and dropout."""

    def __init__(self):
        super().__init__()
        self.query, self.gate, self.up, self.adapter, self.down = (nn.Linear(64, 64) for _ in range(5))
        self.register_buffer("angles", torch.randn(32, 16).repeat(1, 2))

    def forward(self, x):
        q = self.query(x).unflatten(2, (2, 32)).transpose(1, 2)
        q = q * self.angles.cos() + torch.cat([-q[..., 16:], q[..., :16]], -1) * self.angles.sin()
        x = x + F.dropout(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2), 0.1)
        return x + self.down(F.silu(self.gate(x) + self.adapter(x)) * self.up(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformers_pointwise_work_is_fused(monkeypatch, same, dtype):
    def story():
        nets.append(steady(comet_graph.wrap(nn.Sequential(Block(), Block()).to(dtype))))
        found = []
        for _ in range(4):
            nets[-1].zero_grad()
            y = nets[-1](torch.randn(8, 32, 64, dtype=dtype))
            y.square().sum().backward()
            found.append([y, *(weight.grad for weight in nets[-1].parameters())])
        return found

    force_tiles(monkeypatch, 4)
    monkeypatch.setattr(fusion, "_LEAST_ELEMENTS", 1)
    nets = []
    assert same(story)
    text = comet_graph.launches(nets[0])
    assert "fused_mul_mul_sub_mul_mul_add" in text and "fused_mask_add" in text and "add_cast" in text
