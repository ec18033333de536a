"""Whatever a module's code does, it does the same when wrapped."""

import logging
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from wrap_cases import Around, assert_same_as_plain, captures, convolutions, distance, gradients, loss_of

import comet_graph


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def hooked(s, h):
    h.register_hook(torch.neg)
    return s.last(h)


def counted(s, h):
    s.calls += 1
    s.seen.add_(h.detach().mean())
    return s.last(h) * s.calls


def without_autocast(s, h):
    with torch.autocast("cpu", torch.bfloat16):
        low = s.last(h)
        with torch.autocast("cpu", enabled=False):
            return low, s.last(h)


def caught(s, h):
    try:
        return s.last(h.view(3, -1))
    except RuntimeError:
        return s.last(h.relu())


def broken_loop(s, h):
    for _ in range(2):
        h = s.last(h).tanh()
        h = h / h.abs().max().item()
    return h


def forces(s, h):
    energy = s.last(h.tanh()).sin()
    return slope(energy.sum() / energy.abs().max().item(), h)


def slope(y, x):
    return torch.autograd.grad(y, x, create_graph=True)[0]


def balanced(s, h):
    y = s.last(h.relu())
    return y / torch.autograd.grad(y.sum(), s.last.weight, retain_graph=True)[0].norm()


def checkpointed(reentrant):
    return lambda s, h: checkpoint(lambda x: s.last(F.dropout(x.tanh())), h, use_reentrant=reentrant)


CODE = {
    "label smoothing": lambda s, h: F.cross_entropy(s.last(h), torch.tensor([0, 3, 5, 7]), label_smoothing=0.1),
    "saturated loss": lambda s, h: F.binary_cross_entropy((200 * h).sigmoid(), torch.ones_like(h)),
    "branch on data": lambda s, h: s.last(h.relu()) if h.mean() > 0 else s.last(-h).tanh(),
    "shape from data": lambda s, h: s.last(h[h[:, 0] > h[:, 0].min()].relu()),
    "detach": lambda s, h: s.last(h + (h.round() - h).detach()),
    "no_grad": lambda s, h: s.last(h * torch.no_grad()(torch.sin)(h)),
    "custom backward": lambda s, h: s.last(Reversed.apply(h.relu())),
    "python's random": lambda s, h: s.last(h * random.random()),
    "numpy's random": lambda s, h: s.last(h * float(np.random.rand())),
    "torch's random": lambda s, h: s.last(F.dropout(h) + torch.randn_like(h)),
    "result changed in place": lambda s, h: s.last(h.relu()).mul_(2),
    "inner vmap": lambda s, h: torch.vmap(lambda row: s.last(row.relu()))(h),
    "tensor hook": hooked,
    "counters": counted,
    "autocast blocks": without_autocast,
    "caught error": caught,
    "break in a loop": broken_loop,
    "gradient in forward": balanced,
    "second derivative": forces,
    "checkpoint with dropout": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
}


@pytest.mark.parametrize("name", CODE)
def test_code(name):
    torch.manual_seed(0)
    module = Around(CODE[name], calls=0, seen=nn.Buffer(torch.zeros(())))
    net, plain = assert_same_as_plain(module, *(torch.randn(4, 8) + shift for shift in (0, 9, -9)))
    assert net.calls == plain.calls


CHANGES = {
    "attribute": lambda m: setattr(m, "head", "last"),
    "ratio": lambda m: setattr(m.drop, "p", 0.7),
    "mode": lambda m: m.norm.eval(),
    "forward hook": lambda m: m.first.register_forward_hook(lambda layer, inputs, output: output / 2),
    "backward hook": lambda m: m.first.register_full_backward_pre_hook(lambda layer, grads: (-grads[0],)),
    "hook on the root": lambda m: m.register_forward_pre_hook(lambda module, inputs: (inputs[0].sin(),)),
    "frozen": lambda m: m.norm.requires_grad_(False),
    "replaced layer": lambda m: setattr(m, "drop", nn.Tanh()),
    "parametrized": lambda m: nn.utils.parametrizations.weight_norm(m.first),
    "patched forward": lambda m: setattr(m.drop, "forward", torch.cos),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change(name):
    parts = {"head": "first", "drop": nn.Dropout(0.2), "norm": nn.BatchNorm1d(8, momentum=None)}
    module = Around(lambda s, h: getattr(s, s.head)(s.drop(s.norm(h).relu())), **parts)
    assert_same_as_plain(module, torch.randn(6, 8), torch.randn(6, 8), change=CHANGES[name])


def test_side_effects_happen_once_for_each_call(capsys):
    log = logging.Logger("wrapped")
    log.addHandler(logging.StreamHandler())

    def chatty(s, h):
        s.history.append(len(h))
        s.penalty = h.square().mean()
        print("rows", len(h))
        log.warning("width %d", 8)
        return s.last(h)

    module = Around(chatty, history=[], penalty=0.0)
    net, plain = assert_same_as_plain(module, torch.randn(4, 8), loss=lambda net, y: y.mean() + net.penalty)
    assert module.history == plain.history == [4]
    assert capsys.readouterr() == ("rows 4\n" * 2, "width 8\n" * 2)
    assert not comet_graph.report(net).uncaptured or torch.__version__ < "2.14"  # a logger breaks an older one's graph


def test_a_global_hook_added_later():
    module, x = convolutions(), torch.randn(2, 3, 9, 9)
    net = comet_graph.wrap(module, x)
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: output * 2):
        assert_close(net(x), module(x))
    assert_close(net(x), module(x))
    assert captures(net) == 2


def test_a_class_patched_later(monkeypatch):
    module, x = convolutions(), torch.randn(2, 3, 9, 9)
    net = comet_graph.wrap(module, x)
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.tanh())
    assert_close(net(x), module(x))


def test_a_bad_input_or_a_dispatch_mode_does_not_end_the_capturing():
    net, x = comet_graph.wrap(convolutions()), torch.randn(2, 3, 9, 9)
    with pytest.raises(RuntimeError, match="3 channels"):
        net(x[:, :2])
    with Watching():
        net(x)
    gradients(net, x)
    assert comet_graph.report(net).ratio > 1 and not comet_graph.report(net).uncaptured


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_submodule():
    module = Around(lambda s, h: s.last(s.inner(h)), inner=torch.jit.script(nn.BatchNorm1d(8, affine=False)))
    assert_same_as_plain(module, torch.randn(4, 8))


def test_an_input_changed_in_place():
    module = Around(lambda s, h, other: s.last(h * other.mul_(2)))
    assert_same_as_plain(module, (torch.randn(4, 8), torch.randn(4, 8)))


def test_spectral_norm():
    module = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 8, 4, 2)), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 3))
    assert_same_as_plain(module, *torch.randn(2, 2, 3, 16, 16))


def test_lazy_layers():
    net = comet_graph.wrap(nn.Sequential(nn.LazyLinear(4), nn.ReLU(), nn.LazyLinear(2)), torch.randn(3, 5))
    assert gradients(net, torch.randn(3, 5))["0.weight"].shape == (4, 5)


def test_the_result_has_plain_strides_and_may_be_changed_in_place():
    module, x = convolutions(), torch.randn(2, 3, 12, 12)
    net = comet_graph.wrap(module)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        assert net(given).stride() == module(given).stride()
        net(given).mul_(2).sum().backward()


def test_an_error_leaves_the_modes_as_they_were():
    def lookup(s, h, rows):
        with torch.no_grad(), torch.autocast("cpu"):
            picked = h[rows]
        return s.last(h + picked)

    with pytest.raises(IndexError):
        comet_graph.wrap(Around(lookup))(torch.randn(1, 8), torch.tensor([5]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


class Recurrent(nn.Module):
    def __init__(self, layer, packed):
        super().__init__()
        self.layer, self.packed = layer, packed

    def forward(self, x):
        if not self.packed:
            return self.layer(x)
        y, state = self.layer(nn.utils.rnn.pack_padded_sequence(x, range(len(x), len(x) - x.shape[1], -1)))
        return y.data, state


@pytest.mark.parametrize(
    ("kind", "settings", "packed"),
    [
        (nn.LSTM, {"num_layers": 2, "batch_first": True}, False),
        (nn.LSTM, {"bidirectional": True}, False),
        (nn.LSTM, {"num_layers": 2, "dropout": 0.5}, False),
        (nn.GRU, {"bidirectional": True, "batch_first": True}, False),
        (nn.RNN, {}, True),
    ],
)
def test_recurrent_layers_are_replayed(kind, settings, packed):
    torch.manual_seed(0)
    x = torch.randn(9, 7, 128)
    net, _ = assert_same_as_plain(Recurrent(kind(128, 128, **settings), packed), x)
    assert packed or comet_graph.report(net).held_bytes < 3 * x.nbytes


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, padding_idx=-1)

    def forward(self, ids):
        hidden = self.table(ids).sin() + self.table(ids[:, :1]).cos()
        return hidden, F.linear(hidden, self.table.weight)


@pytest.mark.parametrize("used", [slice(1), slice(2)])
def test_a_tied_table(used):
    ids = torch.tensor([[1, 19, 1], [19, 4, 5]], dtype=torch.int32)
    assert_same_as_plain(Tied(), ids, loss=lambda net, output: loss_of(output[used]))


class Quiet(torch.Tensor):
    pass


class Counting(torch.Tensor):
    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.convolutions += function is torch.conv2d
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("cls", [Quiet, Counting])
def test_tensor_subclasses_pass_through(cls):
    module, x = convolutions(), torch.randn(4, 3, 24, 24)
    net, Counting.convolutions = comet_graph.wrap(module), 0
    y = net(x.as_subclass(cls))
    assert type(y) is cls and Counting.convolutions == 3 * (cls is Counting)
    assert_close(y.as_subclass(torch.Tensor), module(x))
    assert distance(gradients(net, x.as_subclass(cls)), gradients(module, x)) < 0.2
    assert cls is Counting or comet_graph.report(net).ratio > 2


def test_functional_transforms_get_the_plain_module():
    module, x = convolutions(), torch.randn(2, 3, 9, 9)
    weights = {name: weight.detach() * 2 for name, weight in module.named_parameters()}

    def results(net):
        def total(weights, sample):
            return torch.func.functional_call(net, weights, sample[None]).sum()

        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(net(torch.autograd.forward_ad.make_dual(x, x))).tangent
        return torch.func.vmap(torch.func.grad(total), (None, 0))(weights, x), tangent, total(weights, x[0])

    assert_close(results(comet_graph.wrap(module)), results(module))


def test_double_backward_under_exact():
    module = Around(lambda s, h: s.last(h.tanh()))
    net, x = comet_graph.wrap(module), torch.randn(4, 8, requires_grad=True)

    def penalty_gradient(runner):
        slope = torch.autograd.grad(runner(x).square().sum(), x, create_graph=True)[0]
        return torch.autograd.grad(slope.square().sum(), module.first.weight)

    with comet_graph.exact(net):
        assert_close(penalty_gradient(net), penalty_gradient(module))
    with pytest.raises(comet_graph.CometError, match=r"comet_graph\.exact"):
        penalty_gradient(net)


def test_sizes_settle_into_one_capture():
    net, _ = assert_same_as_plain(convolutions(), *(torch.randn(n, 3, n + 8, 2 * n + 8) for n in (2, 3, 5, 4, 15, 6)))
    assert captures(net) == 2


def test_a_float_that_keeps_changing_stops_being_a_constant():
    module = Around(lambda s, h: s.last(h.relu()) / s.temperature, temperature=1.0)
    net, x = comet_graph.wrap(module), torch.randn(4, 8)
    for step in range(12):
        module.temperature = 1 + step / 7
        assert_close(net(x), module(x))
    assert captures(net) <= 6


def test_endless_captures_end_with_a_warning(monkeypatch):
    monkeypatch.setattr("comet_graph.wrapping.session._MOST_CAPTURES", 3)
    module = Around(lambda s, h: s.last(h) * len(s.word), word="")
    net, x = comet_graph.wrap(module), torch.randn(4, 8)
    with pytest.warns(comet_graph.CometWarning, match="new capture"):
        for _ in range(6):
            module.word += "a"
            assert_close(net(x), module(x))
    assert captures(net) == 3 and comet_graph.report(net).uncaptured
