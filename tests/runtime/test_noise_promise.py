"""The noise share in loops and on data that a simple error model gets wrong, judged by plain PyTorch."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from region_cases import force_tiles
from torch import nn

import comet_graph
from comet_graph.runtime.bounds import best_fit
from comet_graph.runtime.bounds.noisy_reader import NoisyReader
from comet_graph.runtime.network import manager_of
from comet_graph.runtime.storage.sources import Coded

TARGET = 0.03


def pair(tmp_path, module, example):
    """The rewritten module, and the module itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        axes = {"x": {0: "batch"}}
        torch.onnx.export(module, (example,), tmp_path / "m.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False)
    return comet_graph.rewrite(tmp_path / "m.onnx"), module


def critic():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 1))


def rows(shift=0.0):
    return torch.randn(32, 24) + shift


def gradients(net, step, seed):
    torch.manual_seed(seed)
    net.zero_grad()
    step(net)
    return [weight.grad.clone() for weight in net.parameters() if weight.dim() > 1]


def error_and_variance(net, plain, step, steps=24):
    """For each element of each weight."""
    lossy, exact = ([gradients(side, step, 1000 + seed) for seed in range(steps)] for side in (net, plain))
    for a, b in zip(zip(*lossy, strict=True), zip(*exact, strict=True), strict=True):
        yield (torch.stack(a) - torch.stack(b)).square().mean(0), torch.stack(b).var(0)


def worst_share(net, plain, step):
    manager_of(net).noise.stop()
    return max(float(error.sum() / variance.sum()) for error, variance in error_and_variance(net, plain, step))


def settle(net, *steps, count=6):
    for seed in range(count):
        gradients(net, steps[seed % len(steps)], seed)


def real(net):
    F.softplus(-net(rows(0.5))).mean().backward()


def fake(net):
    F.softplus(net(rows(0.4))).mean().backward()


def two_passes(net):
    real(net)
    fake(net)


def two_calls(net):
    (F.softplus(-net(rows(0.5))) + F.softplus(net(rows(0.4)))).mean().backward()


def long_accumulation(net):
    for _ in range(7):
        two_passes(net)


@pytest.mark.parametrize("step", [real, two_passes, two_calls, long_accumulation])
def test_the_share_holds_for_the_sum_that_a_step_applies(tmp_path, step):
    net, plain = pair(tmp_path, critic(), rows())
    settle(net, step)
    assert TARGET / 5 < worst_share(net, plain, step) < 2 * TARGET


def test_tasks_that_take_turns_are_not_each_others_variance(tmp_path):
    net, plain = pair(tmp_path, critic(), rows())
    settle(net, real, fake)
    assert max(worst_share(net, plain, task) for task in (real, fake)) < 2 * TARGET


def test_a_critics_discarded_gradient_is_left_out(tmp_path):
    net, plain = pair(tmp_path, critic(), rows())
    optimizer = torch.optim.SGD(net.parameters(), 1e-5)
    for seed in range(6):
        gradients(net, two_passes, seed)
        optimizer.step()
        (100 * net(rows())).mean().backward()  # the generator's turn
    assert not manager_of(net).noise.pending
    with torch.no_grad():
        for own, trained in zip(plain.parameters(), net.parameters(), strict=True):
            own.copy_(trained)
    assert TARGET / 5 < worst_share(net, plain, two_passes) < 2 * TARGET


def test_bounds_settle_when_gradients_are_never_cleared(tmp_path):
    net, plain = pair(tmp_path, critic(), rows())
    for _ in range(5):
        real(net)
    assert TARGET / 5 < worst_share(copy.deepcopy(net), plain, real) < 2.5 * TARGET
    for _ in range(20):
        real(net)
    assert not manager_of(net).noise.pending


class Outliers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 32), nn.Linear(32, 32)
        self.first.weight.data[3] *= 1000

    def forward(self, x):
        return self.last(self.first(x))


@pytest.mark.parametrize("shape", [(64, 8), (4, 40, 8), (1, 160, 8)])
def test_the_share_holds_for_small_channels_beside_a_huge_one(tmp_path, monkeypatch, shape):
    def step(net):
        output = net(torch.randn(shape))
        (output * torch.randn_like(output)).mean().backward()

    force_tiles(monkeypatch, 4)
    monkeypatch.setattr(best_fit, "_TIME_SHARE", 1e9)  # or the coder, and so the ratio, would follow the clock
    torch.manual_seed(0)
    net, _ = pair(tmp_path, Outliers(), torch.randn(shape))
    with comet_graph.exact(plain := copy.deepcopy(net)):  # its weights lie as the file has them
        first, exact = (gradients(side, step, 0)[1] for side in (net, plain))
        outputs = int(len(shape) == 3)
        assert float(((first - exact).norm(dim=outputs) / exact.norm(dim=outputs)).max()) < 0.2
        settle(net, step)
        error, variance = list(error_and_variance(net, plain, step))[1]
    assert 0 < float((error.sum(outputs) / variance.sum(outputs)).max()) < 5 * TARGET
    assert comet_graph.report(net).ratio > 3.5


class FaintBranch(nn.Module):
    """As a layer scale or a LoRA adapter starts."""

    def __init__(self):
        super().__init__()
        self.trunk, self.branch = critic(), critic()

    def forward(self, x):
        return self.trunk(x) + 1e-6 * self.branch(x)


def test_the_share_holds_for_a_layer_whose_gradient_is_tiny_beside_the_others():
    plain = FaintBranch()
    net = comet_graph.wrap(copy.deepcopy(plain))
    settle(net, real)
    assert TARGET / 5 < worst_share(net, plain, real) < 2 * TARGET


def test_the_measured_share_agrees_with_the_true_one(tmp_path):
    def step(net):
        net(torch.randn(2048, 24)).mul(torch.randn(2048, 1)).mean().backward()

    net, plain = pair(tmp_path, critic(), rows())
    settle(net, step)
    report = comet_graph.report(net)
    assert max(edge.measured_noise or 0 for edge in report) == pytest.approx(worst_share(net, plain, step), rel=0.6)
    assert "measured" in str(report)


def test_a_wrong_prediction_is_caught_and_corrected(tmp_path, monkeypatch):
    change = NoisyReader.change
    monkeypatch.setattr(NoisyReader, "change", lambda *arguments: change(*arguments) / 10)
    net, plain = pair(tmp_path, critic(), rows())
    settle(net, real, count=9)
    assert all(edge.action != "keep" for edge in comet_graph.report(net))
    assert worst_share(net, plain, real) < 2.5 * TARGET


def test_an_edge_that_no_bound_helps_is_kept_exact_with_one_warning(tmp_path, monkeypatch):
    write = Coded.write
    monkeypatch.setattr(Coded, "write", lambda code, part, x, _: write(code, part, x.roll(code.seed % 29, 0)))
    net, plain = pair(tmp_path, critic(), rows())
    with pytest.warns(comet_graph.CometWarning, match="done again") as caught:
        settle(net, two_passes, count=20)
    assert len(caught) == 1
    resumed, _ = pair(tmp_path, plain, rows())
    comet_graph.restore_compression(resumed, json.loads(json.dumps(comet_graph.compression_state(net))))
    assert worst_share(resumed, plain, two_passes) < 1e-6


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_state_opens(tmp_path, version):
    state = json.loads((Path(__file__).parents[1] / "fixtures" / f"compression_v{version}.json").read_text())
    net, _ = pair(tmp_path, Outliers(), torch.randn(4, 8))
    comet_graph.restore_compression(net, state)
    again = json.loads(json.dumps(comet_graph.compression_state(net)))
    assert all(again[key] == state[key] for key in state if version == 3 or key not in ("version", "noise"))
    assert all(again["noise"][key] == state["noise"][key] for key in ("shares", "earlier", "pending", "next_step"))
    net(torch.randn(4, 8)).sum().backward()
    (edge,) = (edge for edge in comet_graph.report(net) if edge.bound)
    assert edge.bound != 0.1
