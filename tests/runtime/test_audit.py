"""The audit of the whole gradient: what it catches, and that nobody else sees it run."""

import copy
import itertools
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from random_modules import Case
from torch import nn
from torch.testing import assert_close

import comet_graph
from comet_graph.runtime.network import manager_of
from comet_graph.runtime.steps import audited
from comet_graph.runtime.storage.sources import Coded


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))
        self.norm, self.function = nn.BatchNorm1d(32), function

    def forward(self, *inputs):
        return self.function(self, *inputs)


def layers(s, x):
    return s.c(F.gelu(s.b(F.gelu(s.a(x)))))


def worst_error(net, plain):
    pairs = zip(net.parameters(), plain.parameters(), strict=True)
    return max(float((a.grad - b.grad).norm() / b.grad.norm()) for a, b in pairs if b.grad is not None)


def first_step(function, x=None, loss=lambda y: y.square().mean()):
    plain, x = Function(function), torch.randn(128, 32) if x is None else x
    net = comet_graph.wrap(copy.deepcopy(plain))
    for side in (net, plain):
        loss(side(x)).backward()
    return net, plain


@pytest.mark.parametrize("seed", [*range(10), 456, 525, 563, 1379])  # those four have tiny or steady gradients
@pytest.mark.filterwarnings("ignore::comet_graph.CometWarning")
def test_every_weight_of_a_random_module_keeps_its_share(seed):
    case = Case(seed)
    assert not case.faults(), case.description


def test_the_first_gradient_is_one_that_passed():
    """A few rows are quiet, and a constant makes them loud again behind a layer. No rule knows of that."""
    scale = torch.where(torch.arange(128)[:, None] > 120, 1e-3, 1.0)
    inverse = 1 / scale

    def function(s, x):
        return s.c(F.gelu(F.linear(F.linear(x, s.a.weight).relu(), s.b.weight) * inverse))

    with pytest.warns(comet_graph.CometWarning, match="done again") as caught:
        net, plain = first_step(function, torch.randn(128, 32) * scale)
    assert len(caught) == 1 and worst_error(net, plain) < 0.2
    assert 0 < len(manager_of(net).audits.limits) < sum(edge.action == "compress" for edge in comet_graph.report(net))


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda x: x / 0])
def test_a_gradient_that_is_zero_or_infinite_under_any_dither_fails(monkeypatch, spoil):
    write = Coded.write
    monkeypatch.setattr(
        Coded, "write", lambda code, part, x, _: write(code, part, spoil(x) if "b/" in code.name else x)
    )
    with pytest.warns(comet_graph.CometWarning, match="done again"):
        net, plain = first_step(layers)
    assert worst_error(net, plain) < 0.1 and manager_of(net).given_up == {"b/linear"}


@pytest.mark.filterwarnings("error::comet_graph.CometWarning")
def test_a_gradient_that_is_rightly_zero_or_infinite_costs_nothing():
    for function in (lambda s, x: layers(s, x) + s.norm(x).clamp(min=99), lambda s, x: (0 * layers(s, x)).sqrt()):
        manager = manager_of(first_step(function, loss=torch.sum)[0])
        assert not manager.given_up and not manager.audits.limits


def test_an_audit_leaves_no_trace(monkeypatch):
    def function(s, x, count):
        hidden = F.dropout(s.norm(s.a(x)).relu(), 0.3) * count.add_(1)
        return hidden, s.b(F.gelu(hidden + torch.randn_like(x))).exp()[:, 1:], s.c(hidden).mT

    def story(module):
        torch.manual_seed(0)
        net, seen, count = comet_graph.wrap(module), [], torch.zeros(128, 32)
        module.a.weight.register_hook(lambda grad: seen.append(grad.clone()))
        module.b.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
        for _ in range(3):
            x = torch.randn(128, 32, requires_grad=True)
            hidden, first, second = net(x, count)
            loss = hidden.mean() + first.clamp(max=3).mean() + second.mul_(2).square().mean()
            seen += [*torch.autograd.grad(loss, [hidden, x], retain_graph=True), torch.rand(1)]
            loss.backward()
        return seen, count, module.state_dict(), [weight.grad for weight in module.parameters()], manager_of(net)

    module = Function(function)
    *with_audits, manager = story(copy.deepcopy(module))
    monkeypatch.setattr(audited, "_may_wait", lambda arguments: False)
    assert_close(with_audits, story(module)[:4], rtol=1e-5, atol=1e-7)
    assert manager.audits.due


def test_audits_become_rare_and_start_over_with_other_data(monkeypatch):
    net, steps, audit = comet_graph.wrap(Function(layers)), [], audited._Audit._audit
    monkeypatch.setattr(audited._Audit, "_audit", lambda *given: steps.append(step) or audit(*given))
    for step in range(30):
        net(torch.randn(64, 32) * (1 if step < 22 else 0.1)).square().mean().backward()
    assert steps == [0, 2, 5, 19, 22, 24, 27]


@torch.library.custom_op("comet_tests::shaken", mutates_args=())
def shaken(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.random.rand(*x.shape)).float()


shaken.register_fake(torch.empty_like)


def test_a_graph_that_does_not_repeat_itself_is_kept_exact():
    plain = Function(lambda s, x: layers(s, x) * shaken(x))
    net, x = comet_graph.wrap(copy.deepcopy(plain)), torch.randn(128, 32)
    for _ in range(2):
        for side in (net, plain):
            np.random.seed(0)
            side.zero_grad()
            side(x).square().mean().backward()
    assert worst_error(net, plain) < 1e-4


@pytest.mark.parametrize("policy", ["noise", "lossless"])
def test_an_input_may_change_where_plain_pytorch_does_not_save_it(policy):
    plain = Function(lambda s, x: layers(s, x.relu() + 1))
    net = comet_graph.wrap(copy.deepcopy(plain), policy=policy)
    for seed, side in itertools.product(range(3), (net, plain)):
        x = torch.randn(128, 32, generator=torch.Generator().manual_seed(seed))
        x += side(x)
        x.square().mean().backward()
    assert worst_error(net, plain) < 0.1
    assert policy == "lossless" or max(manager_of(net).audits.due.values()) == 5


def test_two_threads_train_one_module():
    net, errors = comet_graph.wrap(Function(lambda s, x: F.dropout(layers(s, x), 0.1))), []

    def train(seed):
        draw = torch.Generator().manual_seed(seed)
        try:
            for _ in range(25):
                net(torch.randn(64, 32, generator=draw)).square().mean().backward()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=train, args=(seed,)) for seed in range(2)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert not errors and all(w.grad.isfinite().all() for w in net.a.parameters())


def test_other_code_gets_gradients_in_plain_pytorchs_layout():
    module, layouts = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3)), []
    for x in (torch.randn(1, 4, 9, 9, requires_grad=True), module[2].weight):
        x.register_hook(lambda grad: layouts.append(grad.is_contiguous()))
        comet_graph.wrap(module)(x if len(x) == 1 else torch.randn(2, 4, 9, 9)).mean().backward()
    assert layouts == [True, True]


def test_a_batch_of_gradients_needs_exact():
    def by_channel(net):
        return torch.autograd.grad(net(x).mean((0, 2, 3)), list(net.parameters()), torch.eye(4), is_grads_batched=True)

    module, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)),
        torch.randn(2, 3, 9, 9),
    )
    net = comet_graph.wrap(module)
    with pytest.raises(comet_graph.CometError, match="exact"):
        by_channel(net)
    with comet_graph.exact(net):
        assert_close(by_channel(net), by_channel(module))
