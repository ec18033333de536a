"""Rewritten networks on other devices: meta, fake CUDA tensors, the warp emulator and a real GPU."""

# ruff: noqa: F811  (imported fixtures)
import copy

import codec_cases
import pytest
import torch
import torch.nn.functional as F
from cuda_places import device  # noqa: F401
from region_cases import distance, force_tiles, random_network, resnet, squeeze_excite, vgg
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import comet_graph
from comet_graph.codec import reference

pytestmark = pytest.mark.filterwarnings("ignore:.*folded")

TWINS = {
    **{make.__name__: make for make in (resnet, vgg, squeeze_excite)},
    **{f"random{seed}": lambda seed=seed: random_network(seed) for seed in range(5)},
}


@pytest.fixture(autouse=True)
def several_slices(monkeypatch):
    force_tiles(monkeypatch, 3)


class HostWatch(TorchDispatchMode):
    """Notes each operation that involves a CPU tensor other than a scalar. On a GPU it would fail, or stall."""

    def __init__(self):
        super().__init__()
        self.on_host = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(isinstance(x, torch.Tensor) and x.is_cpu and x.dim() for x in tree_leaves((args, kwargs, result))):
            self.on_host.append(function)
        return result


def total(outputs):
    return sum(y.float().square().mean() for y in tree_leaves(outputs))


@pytest.mark.parametrize("name", TWINS)
@pytest.mark.parametrize("policy", ["noise", "lossless"])
def test_a_step_on_meta_never_touches_the_host(tmp_path, name, policy):
    twin = TWINS[name]()
    net, x = twin.rewrite(tmp_path, policy=policy).to("meta"), twin.batch().to("meta")
    with HostWatch() as watch:
        total(net(x)).backward()
    assert not watch.on_host
    assert all(weight.grad.is_meta and weight.grad.shape == weight.shape for weight in net.parameters())


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake CUDA tensors need a CUDA build of PyTorch")
@pytest.mark.parametrize("name", ["resnet", "squeeze_excite", "random0", "random1"])
def test_forward_with_fake_cuda_tensors(tmp_path, name):
    """They refuse to mix with CPU tensors. Autograd's engine asks the driver about a device, so backward can't run."""
    twin = TWINS[name]()
    net = twin.rewrite(tmp_path)
    tensors = dict((*net.named_parameters(), *net.named_buffers()))
    expected = [y.shape for y in tree_leaves(twin.plain()(twin.batch()))]
    with FakeTensorMode():
        fakes = {
            key: torch.empty(x.shape, dtype=x.dtype, device="cuda", requires_grad=x.requires_grad)
            for key, x in tensors.items()
        }
        x = torch.empty(6, *twin.shape, device="cuda")
        outputs = tree_leaves(torch.func.functional_call(net, fakes, (x,)))
    assert [y.shape for y in outputs] == expected
    assert all(y.is_cuda and y.requires_grad for y in outputs)


def gradients(net, x, autocast=None):
    net.zero_grad()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        loss = total(net(x))
    loss.backward()
    return {name: weight.grad.cpu() for name, weight in net.named_parameters()}


@pytest.mark.parametrize("name", ["resnet", "vgg", "squeeze_excite"])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_gradients_equal_those_through_the_reference(tmp_path, device, name, autocast):
    """Both back ends draw the same dither, so only the order of summing can differ."""
    twin = TWINS[name]()
    net, x = twin.rewrite(tmp_path, error_bounds={"*": 0.1}).to(device), twin.batch().to(device)
    with codec_cases.using(reference):
        expected = gradients(copy.deepcopy(net), x, autocast)
    found = gradients(net, x, autocast)
    assert distance(found, expected) <= (1e-5 if device == "cpu" else 0.1 if autocast else 1e-3)
    assert 0 < distance(found, gradients(twin.plain().to(device), x, autocast), floor=0.1) < 0.2


@pytest.mark.parametrize("policy", ["noise", "comet"])
def test_training_follows_plain_pytorch(tmp_path, device, policy):
    twin = resnet()
    net = twin.rewrite(tmp_path, policy=policy).to(device)
    labels = torch.arange(16, device=device) % 5

    def losses(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.9)
        if module is net:
            comet_graph.attach(net, optimizer)
        for step in range(8):
            optimizer.zero_grad()
            loss = F.cross_entropy(module(twin.batch(step, 16).to(device)), labels)
            loss.backward()
            optimizer.step()
            yield loss.item()

    assert list(losses(net)) == pytest.approx(list(losses(twin.plain().to(device))), rel=0.02)
    assert comet_graph.report(net).ratio > 2
