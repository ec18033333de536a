"""The noise share under an optimizer that orthogonalises its updates, judged by plain PyTorch and Muon itself."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet_graph

pytestmark = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch.optim.Muon")


@pytest.fixture(autouse=True)
def no_earlier_optimizer():
    gc.collect()
    yield
    gc.collect()


def network():
    torch.manual_seed(0)
    first, second, third = (nn.Linear(*widths, bias=False) for widths in ((64, 96), (96, 96), (96, 64)))
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), third)


def backward(net, seed):
    """Most directions of the input are faint, as in real data."""
    draw = torch.Generator().manual_seed(seed)
    x = torch.randn(512, 64, generator=draw) / torch.arange(1, 65)
    net.zero_grad()
    F.mse_loss(net(4 * x), torch.randn(512, 64, generator=draw)).backward()


def updates(net):
    copies, found = [torch.zeros_like(weight) for weight in net.parameters()], []
    optimizer = torch.optim.Muon(copies, 1.0, weight_decay=0.0, momentum=0.0, nesterov=False)
    for seed in range(10):
        backward(net, seed)
        for weight, own in zip(net.parameters(), copies, strict=True):
            own.zero_().grad = weight.grad
        optimizer.step()
        found.append([own.clone() for own in copies])
    return found


def test_muons_updates_keep_the_share_from_the_first():
    plain = network()
    net = comet_graph.wrap(copy.deepcopy(plain))
    ours, exact = updates(net), updates(plain)
    for found, wanted in zip(zip(*ours, strict=True), zip(*exact, strict=True), strict=True):
        found, wanted = torch.stack(found), torch.stack(wanted)
        assert (found - wanted).square().sum((1, 2)).max() < 0.03 * wanted.var(0).sum()
    assert 0 < comet_graph.report(net).held_bytes < 512 * 96 * 4 * 2


def test_other_optimizers_leave_the_bounds_alone():
    def bounds(make):
        net = comet_graph.wrap(network())
        optimizer = make(net.parameters())
        for seed in range(4):
            backward(net, seed)
            optimizer.step()
        return [edge.bound for edge in comet_graph.report(net) if edge.bound]

    assert min(bounds(lambda weights: torch.optim.AdamW(weights, 0.0))) > 0.03
    idle = torch.optim.Muon([torch.zeros(2, 2)])
    assert min(bounds(lambda weights: torch.optim.AdamW(weights, 1e-6))) > 0.03
    assert max(bounds(lambda weights: type(idle)(weights, 0.0))) < 0.03


def test_muon_is_noticed_after_a_step_longer_than_the_probes():
    net, x = comet_graph.wrap(network()), torch.randn(512, 64) / torch.arange(1, 65)
    for _ in range(40):
        net(x * torch.randn(512, 1)).square().mean().backward()
    before = max(edge.bound or 0 for edge in comet_graph.report(net))
    torch.optim.Muon(net.parameters()).step()
    net(x)
    assert 0 < max(edge.bound or 0 for edge in comet_graph.report(net)) < before / 4


def test_a_compiled_optimizer_step_stays_one_graph():
    net = comet_graph.wrap(network())
    optimizer, before = torch.optim.SGD(net.parameters(), 0.1), net[0].weight.detach().clone()
    backward(net, 0)
    graphs = []
    torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert len(graphs) == 1
    torch.testing.assert_close(net[0].weight, before - 0.1 * net[0].weight.grad)
