"""A tied table's gradient, which is added straight into `.grad` where that is safe."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import comet_graph
from comet_graph.wrapping import ties


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(20_000, 256, padding_idx=0), nn.Linear(256, 256)

    def forward(self, ids, labels):
        logits = F.linear(self.layer(self.table(ids)).tanh() / 16, self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.fixture(scope="module")
def twins():
    torch.manual_seed(0)
    plain, ids = Tied(), torch.randint(50, (2, 12))
    net = comet_graph.wrap(copy.deepcopy(plain), policy="lossless", memory_budget="min")
    return net, plain, (ids, ids.masked_fill(ids < 5, -100))


@pytest.fixture
def straight(twins, monkeypatch):
    """Each table starts with a gradient. Returns what was decided about adding to it."""
    for each in twins[:2]:
        each.table.weight.grad = torch.ones_like(each.table.weight)
    found, decide = [], ties._may_add_to_grad
    monkeypatch.setattr(ties, "_may_add_to_grad", lambda *given: found.append(decide(*given)) or found[-1])
    return found


def test_it_accumulates_and_the_hooks_after_it_fire(twins, straight):
    net, plain, batch = twins
    table, seen = net.table.weight, []
    node = torch.autograd.graph.get_gradient_edge(table).node
    hooks = [
        table.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone())),
        node.register_hook(lambda *_: seen.append(table.grad.clone())),  # as DDP does
    ]
    for each in (net, plain):
        (3 * each(*batch) + each(*batch)).backward()
    for hook in hooks:
        hook.remove()
    assert straight == [True, True] and len(seen) == 2
    for grad in (table.grad, *seen):
        assert_close(grad, plain.table.weight.grad)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_every_step_of_a_lossy_run_is_right(twins, straight, precision):
    """The first steps are audited, and the later ones run from lists."""
    plain, batch = twins[1:]
    net = comet_graph.wrap(copy.deepcopy(plain), memory_budget="min")
    for _ in range(7):
        for each in (net, plain):
            each.table.weight.grad = torch.zeros_like(each.table.weight)
            with torch.autocast("cpu", torch.bfloat16, enabled=precision != torch.float32):
                loss = each(*batch)
            loss.backward()
        assert (net.table.weight.grad - plain.table.weight.grad).norm() < 0.05 * plain.table.weight.grad.norm()
    assert straight == [True] * 7


def test_a_tensor_hook_sees_the_gradient(twins, straight):
    net, plain, batch = twins
    for each in (net, plain):
        with each.table.weight.register_hook(lambda grad: 2 * grad):
            each(*batch).backward()
    assert straight == [False]
    assert_close(net.table.weight.grad, plain.table.weight.grad)


def test_other_kinds_of_backward_leave_grad_alone(twins, straight):
    net, plain, batch = twins
    loss, wanted = net(*batch), torch.autograd.grad(plain(*batch), plain.table.weight)
    loss.backward(inputs=[net.layer.weight], retain_graph=True)
    assert_close(torch.autograd.grad(loss, net.table.weight), wanted)
    assert straight == [False] and (net.table.weight.grad == 1).all()


def test_without_a_gradient_the_head_makes_it(twins, straight):
    net, plain, batch = twins
    for each in (net, plain):
        each.zero_grad()
        each(*batch).backward()
    assert not any(straight)
    assert_close(net.table.weight.grad, plain.table.weight.grad)
