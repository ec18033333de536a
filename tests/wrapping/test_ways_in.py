"""The savings reach whoever calls into the model, and whatever it is called with. The module says what it saved."""

import copy
import functools
import io
import logging
import pickle
import sys
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from wrap_cases import Around, assert_same_as_plain, captures, convolutions, gradients, loss_of, memory

import comet_graph


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.first, self.last = convolutions(), nn.Conv2d(3, 8, 1), nn.Conv2d(8, 3, 1)

    def encode(self, x):
        return self.encoder(x)

    def decode(self, z):
        return self.last(self.first(z).relu())

    def forward(self, x):
        return self.decode(self.encode(x))


def steps(net):
    return comet_graph.compression_state(net)["steps"]


def compressed(net):
    return {
        edge.name.partition("/")[0].partition(".")[0] for edge in comet_graph.report(net) if edge.action == "compress"
    }


def test_methods_and_submodules_save_but_the_plain_module_does_not():
    module, x = Coder(), torch.randn(4, 3, 32, 32)
    net, want = comet_graph.wrap(module), gradients(module, x)
    slopes = torch.autograd.grad(module(x).square().sum(), list(module.parameters()))
    assert "not been entered" in str(comet_graph.report(net))
    module.zero_grad()
    net.decode(net.encode(x)).square().sum().backward()
    assert "encoder" in compressed(net) and len(compressed(net)) > 1 and not comet_graph.report(net).uncaptured
    for weight, slope in zip(module.parameters(), slopes, strict=True):
        assert (weight.grad - slope).norm() < 0.1 * slope.norm()
    before = steps(net)
    loss_of(net.encoder(x)).backward()
    assert steps(net) == before + 1 and net.encoder is module.encoder and type(net.encoder) is nn.Sequential
    for plain in (module, module.encode, copy.deepcopy(module).encoder, pickle.loads(pickle.dumps(module.encoder))):
        loss_of(plain(x)).backward()
    assert_close(gradients(module, x), want, rtol=0, atol=0)
    assert steps(net) == before + 1
    del net
    assert "_compiled_call_impl" not in vars(module.encoder)


def test_a_replaced_forward_that_calls_the_backbone():
    net = comet_graph.wrap(Coder())
    net.forward = types.MethodType(functools.wraps(type(net).forward)(lambda s, x: s.encoder(x).tanh()), net)
    loss_of(net.forward(torch.randn(4, 3, 32, 32))).backward()
    assert compressed(net) == {"encoder"}


def test_a_part_that_its_caller_differentiates_twice_runs_as_it_is():
    net, x = comet_graph.wrap(Coder()), torch.randn(4, 3, 16, 16, requires_grad=True) * 2
    torch.autograd.grad(net.encoder(x).square().sum(), x, create_graph=True)[0].sum().backward()
    assert net.encoder[0].weight.grad.any() and "create_graph" in str(comet_graph.report(net))


class Stack(nn.Module):
    def __init__(self, middle, reentrant=False):
        super().__init__()
        self.table, self.reentrant, self.inside = nn.Embedding(9, 64).requires_grad_(False), reentrant, None
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 512), middle, nn.Linear(512, 64)) for _ in range(2))

    def residual(self, block, x):
        self.inside = x
        try:
            return x + F.dropout(block(x), 0.1)
        finally:
            self.inside = None

    def forward(self, ids):
        x = self.table(ids)
        x.requires_grad_(True)
        for block in self.blocks:
            x = checkpoint(self.residual, block, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_planned_through(reentrant):
    module, ids = Stack(nn.GELU(), reentrant), torch.randint(9, (16, 256))
    net, want = comet_graph.wrap(module), gradients(module, ids)
    for name, got in gradients(net, ids).items():
        assert (got - want[name]).norm() < 0.1 * want[name].norm()
    assert not comet_graph.report(net).uncaptured and captures(net) == 1
    assert not any("checkpoint" in edge.name for edge in comet_graph.report(net))
    with comet_graph.exact(net):
        assert memory(net, ids)[1] <= 1.05 * memory(module, ids)[1]


class Waves(nn.Module):
    def forward(self, x):
        return x.cumsum(1).erfinv().nan_to_num().sinc().atan()


def test_a_checkpoint_stays_around_calls_that_no_kernel_covers():
    module, ids = Stack(Waves()), torch.randint(9, (4, 256))
    net = comet_graph.wrap(module)
    gradients(net, ids)
    assert memory(net, ids)[1] <= 1.02 * memory(module, ids)[1] and "checkpoints stay" in str(comet_graph.report(net))


class Tagged(torch.Tensor):
    tag = None

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Tagged):
            result.tag = cls.next_tag(function, next(x.tag for x in args if isinstance(x, Tagged)))
        return result

    next_tag = staticmethod(lambda function, tag: tag)


class Numbered(Tagged):
    next_tag = staticmethod(lambda function, tag: tag + (function is torch.conv2d))


class Halving(Tagged):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result / 2 if function is torch.conv2d else result


class Curious(nn.Sequential):
    def forward(self, x):
        return super().forward(x) * (2 if isinstance(x, Tagged) else 1)


@pytest.mark.parametrize(
    ("cls", "kind", "saves"),
    [
        (Tagged, nn.Sequential, True),
        (Numbered, nn.Sequential, False),
        (Halving, nn.Sequential, False),
        (Tagged, Curious, False),
    ],
)
def test_a_subclass_is_left_at_the_door_only_if_nothing_can_tell(cls, kind, saves):
    module = kind(*convolutions())
    net = comet_graph.wrap(module)
    for tag in (3, 5):
        x = torch.randn(4, 3, 24, 24).as_subclass(cls)
        x.tag = tag
        got, want = net(x), module(x)
        assert (type(got), got.tag) == (cls, want.tag)
        assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))
    assert saves == (not comet_graph.report(net).uncaptured) and (not saves or comet_graph.report(net).ratio > 2)


def test_a_subclass_is_taken_off_for_each_block_if_the_graph_breaks():
    module = Around(lambda s, h, d: s.body(d["image"] * h.sum().item()), body=convolutions())
    x = torch.randn(4, 3, 24, 24).as_subclass(Tagged)
    x.tag, net, rows = 7, comet_graph.wrap(module), torch.randn(1, 8)
    got, want = net(rows, {"image": x}), module(rows, {"image": x})
    assert got.tag == 7 and compressed(net) == {"body"} and "_compiled_call_impl" not in vars(module.body)
    assert_close(got.as_subclass(torch.Tensor), want.as_subclass(torch.Tensor))


def test_a_small_loss_is_not_captured_for_each_size():
    def loss(h, boxes):
        return sum((h[: len(box)] - box).abs().sum() for box in boxes if len(box) > boxes[0].sum().item())

    module = Around(lambda s, h, boxes: loss(h, boxes))
    calls = [
        (torch.randn(8, 8), [-torch.rand(n, 8) for n in sizes]) for sizes in ((2, 3), (1, 4), (5, 1), (3, 3, 2), (6,))
    ]
    assert captures(assert_same_as_plain(module, *calls)[0]) <= 3


def test_lengths_that_are_bound_to_vary_are_captured_once():
    module = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.ReLU())
    calls = [torch.randint(9, (2, length)) for length in (37, 41, 64)]
    net, _ = assert_same_as_plain(module, *calls)
    net(calls[0])
    assert captures(net) == 1 and not vars(calls[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_makes_no_logits(mode):
    module = Around(
        lambda s, h, y: {"loss": F.cross_entropy(s.head(h.tanh()), y), "hidden": h}, head=nn.Linear(8, 8000)
    )
    net, inputs = comet_graph.wrap(module, outputs=["loss"]), (torch.randn(1536, 8), torch.randint(8000, (1536,)))
    with mode():
        assert_close(net(*inputs)["loss"], module(*inputs)["loss"])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            net(*inputs)
    assert max(event.nbytes() for event in profile.profiler.kineto_results.events()) < 1536 * 8000 * 4 / 2


def test_a_result_without_a_loss_comes_back_whole():
    module, x = Around(lambda s, h: {"loss": None, "logits": h}), torch.randn(4, 8)
    assert_close(comet_graph.wrap(module, outputs=["loss"])(x), module(x))


def test_code_that_dynamo_fails_on_runs_as_it_is(monkeypatch):
    def fail(*_, **__):
        raise torch._dynamo.exc.ResumePrologueTracingError("a fault in Dynamo")

    module = Around(lambda s, h: s.last(h.relu()))
    net, x = comet_graph.wrap(module), torch.randn(4, 8)
    monkeypatch.setattr(torch._dynamo.convert_frame.ConvertFrameAssert, "__call__", fail)
    assert_close(net(x), module(x))
    assert "Dynamo failed: a fault in Dynamo" in str(comet_graph.report(net))


class Hoarding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def test_it_says_once_what_it_holds_and_why(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    lines, log = [], logging.getLogger("comet_graph")
    monkeypatch.setattr(log, "info", lambda _, line: lines.append(line))
    monkeypatch.setattr("comet_graph.wrapping.summary._A_LOT", 2**16)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    nets = [comet_graph.wrap(Around(lambda s, h: Hoarding.apply(h))), comet_graph.wrap(convolutions())]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            gradients(nets[0], torch.randn(4096, 8))
            gradients(nets[1], torch.randn(8, 3, 48, 48))
    (said,) = [str(each.message) for each in seen if each.category is comet_graph.CometWarning]
    assert "function Hoarding" in said and __file__ in said
    assert lines[0] == "Around holds 256.0 KiB for backward, where plain PyTorch holds about 256.0 KiB"
    assert len(lines) == 2 and lines[1].endswith("about 1013.0 KiB") and "capturing Around" in sys.stderr.getvalue()
