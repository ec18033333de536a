"""Heads: chains from a projection onto many classes to a few numbers for each token."""

import pytest
import torch
import torch.nn.functional as F
from captured_cases import Planned, assert_same, check, observe
from region_cases import tiny_slices  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet_graph
from comet_graph.ir import annotations
from comet_graph.runtime.kernels import vocabulary_loss

pytestmark = pytest.mark.usefixtures("tiny_slices")

WORDS = 23


class Scored(nn.Module):
    def __init__(self, score):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.down, self.up = nn.Linear(6, WORDS), nn.Linear(6, 2), nn.Linear(2, WORDS, bias=False)
        self.heat, self.prior, self.score = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(WORDS)), score

    def forward(self, x, labels):
        return self.score(self, x.tanh(), labels)


def batch(rows=3, length=13):
    return torch.randn(rows, length, 6, requires_grad=True), torch.randint(WORDS, (rows, length))


def has_logits(planned):
    shapes = [annotations.shape_at(node.outputs[0], 1) or () for node in planned.plans[-1].model.graph]
    return any(WORDS in shape and torch.Size(shape).numel() > 6 * WORDS for shape in shapes)


def loss(logits, labels, **options):
    return F.cross_entropy(logits.float().reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def soft_cap(s, h, y):
    return loss((s.head(h) / 0.5).tanh() * 0.5, y, ignore_index=3, label_smoothing=0.1, weight=s.prior.detach().abs())


def adapter_with_dropout(s, h, y):
    return loss(s.head(h) + s.up(s.down(F.dropout(h, 0.3))) * 2, y, reduction="sum")


def learnt_temperature_and_prior(s, h, y):
    return loss((s.head(h) * s.heat + s.prior)[:, :-1], y[:, 1:], reduction="none")


def chosen_tokens(s, h, y):
    return s.head(h)[:, :-1].log_softmax(-1).gather(-1, y[:, 1:, None]).squeeze(-1).sum(1)


def logsumexp_less_the_chosen(s, h, y):
    logits = s.head(h)
    z = torch.logsumexp(logits, dim=-1).square()
    return torch.gather(logits, 2, index=y.unsqueeze(2)), z


def z_loss_entropy_and_accuracy(s, h, y):
    logits = s.head(h)
    entropy = -(logits.softmax(-1) * F.log_softmax(logits, dim=-1)).sum(-1)
    total = loss(logits, y) + logits.logsumexp(-1).square().mean()
    with torch.no_grad():
        accuracy = (logits.argmax(-1) == y).float().mean()
    return total, entropy, accuracy


def written_out_softmax(s, h, y):
    logits = h @ s.head.weight.t()
    shifted = logits - logits.max(-1, keepdim=True)[0]
    logs = (shifted - shifted.exp().sum(-1).log()[..., None]).flatten(0, 1)
    return logs[torch.arange(len(logs)), y.flatten()], logs.mean()


def classes_in_the_middle(s, h, y):
    return F.nll_loss(F.log_softmax(s.head(h).permute(1, 2, 0), 1), y.t(), reduction="none")


def transposed_for_the_loss(s, h, y):
    return F.cross_entropy(s.head(h)[:, 1:].transpose(1, 2), y[:, :-1])


def scaled_in_place(s, h, y):
    logits = s.head(h)[:, -h.shape[1] + 2 :]
    logits /= 0.7
    labels = y[:, 2:].clone()
    labels[:, :3] = -100
    return loss(logits, labels)


def padded_and_banned_words(s, h, y):
    logits = s.head(h).masked_fill(torch.arange(WORDS) == 19, -torch.inf) / (1 + y[:, :1, None])
    return loss(logits[..., :20], y % 19)


def distilled(s, h, y):
    with torch.no_grad():
        teacher = s.up(h[..., :2]).softmax(-1)
    student = s.head(h)
    return F.kl_div(student.log_softmax(-1), teacher, reduction="batchmean"), F.cross_entropy(
        student.flatten(0, 1), teacher.flatten(0, 1)
    )


def a_row_at_a_time(s, h, y):
    logits = s.head(h)
    return logits.gather(-1, y[..., None])[..., 0] - torch.stack([logits[row].logsumexp(-1) for row in range(2)]).sum(0)


def many_labels_and_the_top_few(s, h, y):
    logits = s.head(h)
    loss = F.binary_cross_entropy_with_logits(logits, s.up(h[..., :2]).sigmoid(), pos_weight=s.prior.detach().abs())
    return loss, *logits.topk(3)


def in_the_users_own_chunks(s, h, y):
    return sum(loss(s.head(part), labels) for part, labels in zip(h.chunk(3, 1), y.chunk(3, 1), strict=True))


def every_label_ignored(s, h, y):
    return loss(s.head(h) * 2, y * 0 - 100)


def fed_by_its_own_mean(s, h, y):
    logits = s.head(h)
    return (logits * logits.logsumexp(-1).mean()).logsumexp(-1)


HEADS = [
    soft_cap, adapter_with_dropout, learnt_temperature_and_prior, chosen_tokens, logsumexp_less_the_chosen,
    z_loss_entropy_and_accuracy, written_out_softmax, classes_in_the_middle, transposed_for_the_loss, scaled_in_place,
    padded_and_banned_words, distilled, a_row_at_a_time, every_label_ignored, fed_by_its_own_mean,
    many_labels_and_the_top_few,
]  # fmt: skip


@pytest.mark.parametrize("score", HEADS)
def test_the_logits_never_exist(score):
    assert not has_logits(check(Scored(score), *batch()))


@pytest.mark.parametrize("score", [soft_cap, adapter_with_dropout, chosen_tokens])
def test_a_head_follows_autocast(score):
    assert not has_logits(check(Scored(score), *batch(), autocast=torch.bfloat16))


@pytest.mark.parametrize("score", [chosen_tokens, scaled_in_place, soft_cap])
def test_one_plan_serves_every_size(score):
    module = Scored(score)
    planned, weights = Planned(module, dynamic=True), list(module.parameters())
    for inputs in (batch(), batch(4, 9)):
        assert_same(observe(planned, inputs, weights), observe(module, inputs, weights), 1e-4)
    assert len(planned.plans) == 1 and not has_logits(planned)


@pytest.mark.parametrize("score", [chosen_tokens, scaled_in_place])
def test_nor_do_they_exist_without_gradients(score):
    module, inputs = Scored(score), batch()
    with torch.no_grad():
        planned = Planned(module)
        torch.testing.assert_close(planned(*inputs), module(*inputs))
    assert not has_logits(planned)


def test_exits_share_a_sweep_and_the_usual_head_has_its_kernel():
    assert check(Scored(logsumexp_less_the_chosen), *batch()).opaque.count("head") == 1
    assert "linear_cross_entropy" in check(Scored(transposed_for_the_loss), *batch()).kernels


def test_only_a_weights_last_head_holds_its_gradient_until_backward():
    steps = [region.steps[0] for region in check(Scored(in_the_users_own_chunks), *batch()).plans[0].regions]
    assert [step.attributes["early"] for step in steps if step.kernel == "linear_cross_entropy"] == [0, 0, 1]


def test_a_head_runs_inside_a_checkpoint():
    module, (x, labels) = Scored(soft_cap), batch()
    results = checkpoint(comet_graph.wrap(module, policy="lossless"), x, labels, use_reentrant=False), module(x, labels)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, module.head.weight]) for y in results))


def test_a_sum_over_very_many_classes_needs_no_softmax():
    x, weight = torch.randn(40, 3, requires_grad=True), torch.randn(1024, 3, requires_grad=True)
    assert "head" in check(lambda x, weight: F.linear(x, weight).tanh().square().mean(-1), x, weight).opaque


def returned(s, h, y):
    logits = (s.head(h) + s.up(h[..., :2])).tanh()
    return loss(logits[:, :-1] * s.heat, y[:, 1:]), logits


def changed_afterwards(s, h, y):
    prior = s.prior * 1
    logits = s.head(h) + prior
    prior.mul_(3)
    return loss(logits, y), prior


def dropped_out(s, h, y):
    return loss(F.dropout(s.head(h), 0.2), y)


def normalised_over_tokens(s, h, y):
    return s.head(h).log_softmax(1).logsumexp(-1)


def fewer_labels(s, h, y):
    return s.head(h).log_softmax(-1).gather(-1, y[:2, :5, None])


@pytest.mark.parametrize("score", [returned, changed_afterwards, dropped_out, normalised_over_tokens, fewer_labels])
def test_what_is_no_whole_head_still_gives_the_same(score):
    check(Scored(score), *batch())


def test_returned_logits_get_their_gradient_but_are_not_held():
    module, inputs = Scored(lambda s, h, y: (loss(logits := s.head(h), y), logits)), batch()
    results = [module(*inputs), Planned(module)(*inputs)]
    torch.testing.assert_close(*(torch.autograd.grad(*each, retain_graph=True) for each in results))
    node = results[1][0].grad_fn
    while not hasattr(node, "plan"):
        node = next(parent for parent, _ in node.next_functions if parent)
    assert all(x is None or x.numel() < results[1][1].numel() for x in node.saved_tensors)


@pytest.mark.parametrize("score", [soft_cap, returned])
def test_a_head_has_a_second_derivative(score):
    module, (x, labels) = Scored(score), batch()
    net, found = comet_graph.wrap(module), []
    with comet_graph.exact(net):
        results = net(x, labels), module(x, labels)
    for result in results:
        (slope,) = torch.autograd.grad(result[0] if score is returned else result, x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, module.head.weight]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("trains", [False, True])
def test_a_softmax_in_bfloat16_is_as_near_as_pytorchs_own(monkeypatch, trains):
    monkeypatch.setattr(vocabulary_loss, "_NARROW_DEVICES", ("cpu",))
    torch.manual_seed(0)
    x, weight = torch.randn(200, 16).bfloat16(), torch.randn(300, 16).bfloat16()
    labels = (x @ weight.t()).argmax(1).where(torch.arange(200) > 5, 0)  # most are nearly certain

    def head(x, weight):
        return loss(F.linear(x, weight), labels)

    seen = []
    for run in (head, Planned(head)):
        leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_(trains)]
        seen.append((y := run(*leaves), *torch.autograd.grad(y, leaves[: 1 + trains])))
    torch.testing.assert_close(seen[1][0], seen[0][0], rtol=3e-4, atol=0)
    for want, got in zip(seen[0][1:], seen[1][1:], strict=True):
        assert ((got - want).float().norm(dim=1) <= 0.03 * want.float().norm(dim=1)).all()
