"""Python's generators, caches, attributes and threads behave as they do in the plain module."""

import copy
import functools
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from random import choice, shuffle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from wrap_cases import Around, assert_same_as_plain, loss_of

import comet_graph
from comet_graph.wrapping import dynamo


def assert_same_story(make, steps=3):
    """From one seed, which is not set again between the steps."""
    seen = []
    for is_wrapped in (True, False):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        module, story = make(), []
        net = comet_graph.wrap(module, torch.ones(4, 8), policy="lossless") if is_wrapped else module
        for _ in range(steps):
            y = net(torch.randn(4, 8))
            loss_of(y).backward()
            story.append((y, random.random(), np.random.rand(), torch.rand(1)))
        seen.append((story, [weight.grad for weight in module.parameters()], module.state_dict()))
    assert_close(*seen, rtol=1e-3, atol=1e-4)


def shuffled(s, h):
    order = list(range(8))
    shuffle(order)
    return s.last(h[:, order])[:, random.sample(range(8), 3)]


def reseeded(s, h):
    s.calls += 1
    random.seed(s.calls // 2)
    return s.last(h) * random.gauss(0, 1)


class Dice(random.Random):
    def roll(self):
        return self.randint(1, 6) + self.random()


DRAWS = {
    "sequences": shuffled,
    "seed": reseeded,
    "numbers": lambda s, h: s.last(h * random.uniform(1, 2))[:, random.randrange(8)] * choice([1, 2, 3]),
    "instance": lambda s, h: s.last(h * s.draw.random())[:, s.draw.sample(range(8), 2)] * s.dice.roll(),
    "new instance": lambda s, h: s.last(h * random.Random(random.getrandbits(8)).random()) + random.Random(3).random(),
    "numpy": lambda s, h: s.last(h * s.numpy.random())[:, np.random.permutation(8)[:3].tolist()],
    "iterators": lambda s, h: s.last(h * next(s.count)) + next(s.cycle),
    "torch": lambda s, h: s.last(h * torch.rand(8, generator=s.generator)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws(name):
    def make():
        generators = {"numpy": np.random.default_rng(1), "generator": torch.Generator().manual_seed(1)}
        generators |= {"count": itertools.count(1), "cycle": itertools.cycle([1, 5])}
        return Around(DRAWS[name], calls=0, draw=random.Random(1), dice=Dice(1), **generators)

    assert_same_story(make)


def test_unseeded_generators_do_not_repeat():
    module = Around(lambda s, h: torch.stack([h * s.system.random(), h * random.Random().random()]))
    module.system = random.SystemRandom()
    net, x = comet_graph.wrap(module), torch.randn(4, 8)
    assert (net(x) != net(x)).all()


def test_lazy_layers_between_dropouts():
    assert_same_story(lambda: nn.Sequential(nn.Dropout(), nn.LazyLinear(16), nn.Dropout(), nn.LazyLinear(4)))


def test_a_cached_function_runs_once():
    def make():
        projection = functools.cache(lambda width: torch.randn(width, width))
        return Around(lambda s, h: s.last(h @ projection(8)))

    module, x = make(), torch.randn(4, 8)
    net = comet_graph.wrap(module)
    assert_close([net(x), net(x)], [module(x)] * 2)


def test_an_error_that_the_code_catches():
    def factor(s, h):
        try:
            return s.last(torch.linalg.cholesky(h @ h.T - torch.eye(8)))
        except torch.linalg.LinAlgError:
            return s.last(h)

    assert_same_as_plain(Around(factor), torch.zeros(8, 8))


def is_compiled():
    return torch.compiler.is_compiling()


def test_code_is_not_told_that_it_is_compiled():
    module = Around(lambda s, h: s.last(h + is_compiled()) * (2 if torch.compiler.is_dynamo_compiling() else 1))
    assert_same_as_plain(module, torch.randn(4, 8))


def test_a_printed_tensor_shows_its_value_at_the_time(capsys):
    def chatty(s, h):
        count = torch.zeros(1)
        print(count)
        print(f"{count}")
        return s.last(h + count.add_(1))

    comet_graph.wrap(Around(chatty))(torch.randn(4, 8))
    assert capsys.readouterr().out == "tensor([0.])\n" * 2


class Helped(Around):
    def helper(self, h):
        return h.relu()


@pytest.mark.parametrize(
    "change",
    [
        lambda m: vars(m).update(last=nn.Tanh()),
        lambda m: vars(m.last).update(weight=torch.eye(8)),
        lambda m: vars(m).update(helper=torch.sin),
    ],
    ids=["submodule", "weight", "method"],
)
def test_an_entry_that_hides_another(change):
    assert_same_as_plain(Helped(lambda s, h: s.last(s.helper(h))), *torch.randn(2, 4, 8), change=change)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("through", [0, 1], ids=["wrapped", "plain"])
@pytest.mark.parametrize("normalize", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_the_root_is_parametrized_later(normalize, through):
    module, x = nn.Linear(64, 64), torch.randn(128, 64)
    plain, net = normalize(copy.deepcopy(module)), comet_graph.wrap(module, x, policy="lossless")
    normalize((net, module)[through])
    assert_close(net.weight, plain.weight)
    found = [torch.autograd.grad(loss_of(each(x)), list(each.parameters())) for each in (net, module, plain)]
    assert_close(found[:2], [found[2]] * 2, rtol=1e-3, atol=1e-4)
    if normalize is parametrizations.weight_norm:
        parametrize.remove_parametrizations((module, net)[through], "weight")
        assert_close([net(x), module(x)], [plain(x)] * 2)
        assert type(module) is nn.Linear
    assert not comet_graph.report(net).uncaptured


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("last", [nn.ReLU(), nn.Identity()], ids=["inside", "at the end"])
def test_a_checkpoint_around_a_batch_norm(reentrant, last):
    def make():
        block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), last)
        return Around(lambda s, h: s.last(checkpoint(s.block, h, use_reentrant=reentrant)), block=block)

    assert_same_story(make, steps=2)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_reentrant_checkpoint_passes_no_gradient_where_plain_does_not():
    def cut_off(s, h):
        a = checkpoint(s.last, h.detach(), use_reentrant=True)
        return a + h + checkpoint(lambda x: {"y": F.relu(x)}, h, use_reentrant=True)["y"]

    assert_same_as_plain(Around(cut_off), torch.randn(4, 8))


def test_two_threads_in_one_module():
    module = Around(lambda s, h: s.last(h.relu()), width=64)
    net, batches = comet_graph.wrap(module, policy="lossless"), [torch.randn(128 + n % 3, 64) for n in range(12)]
    before = torch._dynamo.config.get_config_copy()

    def slopes(runner, x):
        return torch.autograd.grad(loss_of(runner(x)), list(module.parameters()))

    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(functools.partial(slopes, net), batches))
    assert_close(got, [slopes(module, x) for x in batches], rtol=1e-3, atol=1e-4)
    assert not comet_graph.report(net).uncaptured and torch._dynamo.config.get_config_copy() == before


def test_dynamo_is_corrected_only_for_us():
    comet_graph.wrap(Around(lambda s, h: h))(torch.randn(4, 8))
    for owner, name in dynamo._CORRECTIONS:
        assert getattr(dynamo.private(owner), name).__module__.startswith("torch")
    assert not torch._dynamo.convert_frame.log.filters


def test_a_name_that_dynamo_has_lost(monkeypatch):
    monkeypatch.setitem(dynamo._CORRECTIONS, ("variables.misc", "renamed"), print)
    with pytest.raises(comet_graph.CometError, match=r"needs torch._dynamo.variables.misc.renamed, which PyTorch"):
        comet_graph.wrap(nn.Linear(8, 8))(torch.randn(4, 8))


SCHEDULE = {"strength": 1.0}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape):
        ctx.save_for_backward(x)
        return x.sin().view(shape), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        return SCHEDULE["strength"] * (first.view_as(second) - second) * ctx.saved_tensors[0], None


def test_a_custom_backward_reads_python_when_it_runs(monkeypatch):
    def loss(net, output):
        monkeypatch.setitem(SCHEDULE, "strength", 1 + float(output[0].detach().abs().sum()))
        return loss_of(output)

    module = Around(lambda s, h: Scaled.apply(s.last(h.relu()), (len(h), 2, 4)))
    net, _ = assert_same_as_plain(module, torch.randn(4, 8), torch.randn(5, 8), loss=loss)
    assert not comet_graph.report(net).uncaptured
