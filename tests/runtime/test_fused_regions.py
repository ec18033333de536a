"""Settled steps, whose backward reads packed codes directly. The first steps probe, and take the steps one by one."""

import copy

import pytest
import torch
import torch.nn.functional as F
from region_cases import Twin, distance, force_tiles, gradients, random_network, resnet

from comet_graph import codec
from comet_graph.runtime.network import manager_of

pytestmark = pytest.mark.filterwarnings("ignore:.*folded")

FINE = {"error_bounds": {"*": 1e-5}}
TILES = {"whole": 1, "sliced": 3, "tiled": 12}  # for the largest value of a batch of 3


def settled(net):
    manager_of(net).noise.stop()
    return net


@pytest.fixture(params=TILES)
def tiles(request, monkeypatch):
    force_tiles(monkeypatch, TILES[request.param])


@pytest.fixture
def fused_calls(monkeypatch):
    calls, real = [], codec.norm_gradient
    monkeypatch.setattr(codec, "norm_gradient", lambda *arguments: (calls.append(1), real(*arguments)))
    return calls


def norm(twin, kind, x):
    if kind == "batch":
        return twin.norm(x)
    count = twin.examples[x].shape[1]
    names = [x, twin.weight(count, shift=0.5), twin.weight(count, scale=0.5)]
    if kind == "instance":
        return twin.add("InstanceNormalization", names, lambda _, x, w, b: F.instance_norm(x, weight=w, bias=b))
    return twin.add("GroupNormalization", names, lambda _, x, w, b: F.group_norm(x, 2, w, b), num_groups=2)


def residual_network(kind, rank):
    """Has a norm before each of ReLU, a leaky ReLU, an addition, both of those, SiLU and GELU."""
    twin = Twin((3, *{1: [40], 2: [12, 6], 3: [8, 4, 4]}[rank]))
    twin.opset = 21
    x = twin.relu(norm(twin, kind, twin.conv("x", 8)))
    inner = twin.unary("LeakyRelu", norm(twin, kind, twin.conv(x, 8)), lambda x: F.leaky_relu(x, 0.125), alpha=0.125)
    x = twin.relu(twin.binary("Add", norm(twin, kind, twin.conv(inner, 8, bias=True)), x))
    before = norm(twin, kind, twin.conv(x, 8))
    x = twin.binary("Mul", before, twin.unary("Sigmoid", before, torch.sigmoid))
    both = twin.binary("Add", norm(twin, kind, twin.conv(x, 8)), norm(twin, kind, twin.conv(x, 8, 1)))
    return twin.head(twin.unary("Gelu", norm(twin, kind, twin.conv(both, 8)), F.gelu))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
def test_every_norm_matches_plain_pytorch(tmp_path, tiles, fused_calls, kind, rank):
    twin = residual_network(kind, rank)
    size = 3 if kind == "batch" else 2
    net, plain, x = settled(twin.rewrite(tmp_path, batch=size, **FINE)), twin.plain(), twin.batch(size=size)
    assert distance(gradients(net, x), gradients(plain, x)) < 1e-3
    torch.testing.assert_close(net.state_dict(), plain.state_dict())
    assert fused_calls


@pytest.mark.parametrize("seed", range(102, 112))
def test_random_graphs_match_plain_pytorch(tmp_path, tiles, seed):
    twin = random_network(seed)
    training, x = seed % 5 != 0, twin.batch(size=3).requires_grad_()
    net, plain = settled(twin.rewrite(tmp_path, batch=3, **FINE)).train(training), twin.plain().train(training)
    if seed % 3 == 0:
        for name, _ in list(plain.named_parameters())[::3]:
            net.get_parameter(name).requires_grad_(False)
            plain.get_parameter(name).requires_grad_(False)
    wanted = gradients(plain, x) | {"x": x.grad}
    for _ in range(2):  # the second step replays what the first decided
        x.grad = None
        assert distance(gradients(net, x) | {"x": x.grad}, wanted) < 3e-3


@pytest.mark.parametrize("autocast", [False, True])
def test_a_settled_step_gives_the_gradients_of_a_probed_one(tmp_path, tiles, fused_calls, autocast):
    twin = resnet()
    net, x = twin.rewrite(tmp_path), twin.batch(size=3)
    gradients(net, x)  # the first step of all takes its scales from its own tiles
    fused_calls.clear()  # by that step's audit
    other = settled(copy.deepcopy(net))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        wanted = gradients(net, x)
        assert not fused_calls
        assert distance(gradients(other, x), wanted) < (0.02 if autocast else 1e-5)
    assert fused_calls
