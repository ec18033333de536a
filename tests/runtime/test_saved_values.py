"""What PyTorch's own nodes save: compressed where an error is harmless, and exact everywhere else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from comet_graph.errors import CometError
from comet_graph.runtime.bounds.manager import Manager, Pass
from comet_graph.runtime.spec import Policy
from comet_graph.runtime.steps.saved import UNCAPTURED, SavedValues


def step(function, bounds=None, policy="noise", shape=(4, 64, 64), place="place"):
    """The gradient's relative error, and the manager that counted what was held."""
    x, manager = torch.randn(shape, requires_grad=True), Manager({}, Policy(policy))
    torch.manual_seed(1)
    y = function(x + 0)
    grad = torch.randn_like(y)
    (want,) = torch.autograd.grad(y, x, grad)
    saved = SavedValues(Pass(manager, 1), bounds or {})
    torch.manual_seed(1)
    y = function(x + 0) + 0
    saved.collect(place, [y])
    saved.finish(lambda: [])
    first, second = (torch.autograd.grad(y, x, grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    return float((first - want).norm() / want.norm()), manager


WEIGHT = nn.Parameter(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))
TOLERANT = {
    "views of an activation's input": lambda x: F.gelu(x[:, :32]) + F.silu(x.transpose(1, 2)[:, 32:]),
    "a layer's input": lambda x: F.linear(x, WEIGHT) + x[:1].expand(4, -1, -1) * WEIGHT[0],
    "a loud activation": lambda x: F.gelu(100 * x),
    "norms of very different sizes": lambda x: (x * torch.logspace(-4, 4, 64)[:, None]).norm(dim=2, keepdim=True).log(),
    "beside a huge mask": lambda x: F.silu(x + torch.full((64, 64), -1e4).triu(1)),
    "pooled": lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "reflect").relu(), 2),
}
FRAGILE = {
    "product of activations": lambda x: (x @ x.mT / 64).softmax(-1) @ (x * x.sigmoid()),
    "divisor": lambda x: 1 / x,
    "logarithm": lambda x: x.square().log(),
    "log of a softmax": lambda x: ((20 * x).softmax(-1) + 1e-20).log(),
    "log of a gate": lambda x: (1.00001 - (9 * x).sigmoid()).log(),
    "log-sum-exp": lambda x: x.logsumexp(-1) + x.log_softmax(-1)[..., 0],
    "threshold": lambda x: x.clamp(0.3, 0.4),
    "also read exactly": lambda x: x * x + x.abs(),
    "mask": lambda x: x.masked_fill(x > 0.1, 0),
}


@pytest.mark.parametrize("name", TOLERANT)
def test_tolerant_values_are_compressed(name):
    error, manager = step(TOLERANT[name])
    raw, stored = map(sum, zip(*manager.usage.values(), strict=True))
    assert error < 0.06 and stored < raw / 1.5 and sum(manager.kept_bytes.values()) < raw / 20


@pytest.mark.parametrize("name", FRAGILE)
def test_fragile_values_stay_exact(name):
    error, manager = step(FRAGILE[name])
    assert error < 1e-6 and not manager.usage and (manager.kept_bytes or manager.mask_bytes)


def test_what_cannot_be_run_again_changes_no_gradient():
    assert step(F.gelu, place=UNCAPTURED)[0] == 0
    error, manager = step(TOLERANT["pooled"], place=UNCAPTURED)
    assert error == 0 and manager.usage


def test_a_storage_is_stored_once():
    _, manager = step(lambda x: F.silu(x) + F.gelu(x.mT))
    assert [raw for raw, _ in manager.usage.values()] == [4 * 4 * 64 * 64]


def test_neither_a_weight_nor_what_the_caller_holds_is_compressed():
    weight, held = nn.Parameter(torch.randn(128, 128)), torch.randn(128, 128)
    error, manager = step(lambda x: (x * weight.t().detach()).detach() + x * held, shape=(128, 128))
    assert error == 0 and not manager.usage


def test_the_users_bounds_and_policy_hold():
    assert step(F.gelu, {"place*": 0})[0] == step(F.gelu, policy="lossless")[0] == 0
    assert 0 < step(F.gelu, {"*": 0, "place*": 1e-4})[0] < 2e-4


@pytest.mark.parametrize("is_early", [True, False])
def test_a_change_in_place_is_still_noticed(is_early):
    saved = SavedValues(Pass(Manager({}, Policy()), 1), {})
    h = torch.randn(128, 128, requires_grad=True) + 0
    y = F.gelu(h)
    if not is_early:
        saved.collect("place", [y])
    h.add_(1)
    del h
    saved.collect("place", [y])
    with pytest.raises((RuntimeError, CometError), match="inplace operation"):
        y.sum().backward()
