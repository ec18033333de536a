"""Inputs whose batch isn't first: recurrent states and time-major sequences."""

import warnings

import onnx
import onnx_cases as cases
import pytest
import torch
from torch import nn

import comet_graph
from comet_graph.runtime.v1 import op


class Streaming(nn.Module):
    def __init__(self, kind, layers, batch_first):
        super().__init__()
        self.front, self.head = nn.Linear(6, 8), nn.Linear(8, 3)
        self.core = kind(8, 8, layers, batch_first=batch_first)

    def forward(self, x, *states):
        # The states go through layers too, so that regions see them.
        states = [state.tanh() * 2 for state in states]
        y, final = self.core(self.front(x).relu(), tuple(states) if len(states) > 1 else states[0])
        return self.head(y), *(final if len(states) > 1 else [final])

    def sample(self, batch, steps):
        x = torch.randn(batch, steps, 6) if self.core.batch_first else torch.randn(steps, batch, 6)
        return x, *torch.randn(1 + isinstance(self.core, nn.LSTM), self.core.num_layers, batch, 8)


def exported(module, inputs, path, axes=None):
    with warnings.catch_warnings(action="ignore"):
        names = ["x", "h", "c"][: len(inputs)]
        torch.onnx.export(module, inputs, path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path


def check(net, module, inputs):
    results = []
    for model in (net, module):
        given = [x.clone().requires_grad_() for x in inputs]
        with comet_graph.exact(net):
            outputs = model(*given)
        results.append([outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), given)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "layers", "batch", "steps"),
    [(nn.LSTM, 2, 1, 5), (nn.LSTM, 1, 1, 1), (nn.GRU, 2, 2, 2), (nn.GRU, 1, 3, 1), (nn.RNN, 1, 1, 4)],
)
def test_a_baked_batch_is_freed_on_any_axis(kind, layers, batch, steps, batch_first, tmp_path):
    module = Streaming(kind, layers, batch_first)
    net = comet_graph.rewrite(exported(module, module.sample(batch, steps), tmp_path / "m.onnx"))
    assert [spec.shape.index("batch") for spec in net.inputs[:2]] == [1 - batch_first, 1]
    for size in (1, 7):
        check(net, module, module.sample(size, steps))


@pytest.mark.parametrize(
    "axes",
    [
        {"x": {0: "streams", 1: "time"}, "h": {1: "streams"}, "c": {1: "streams"}},
        {"x": {0: "a"}, "h": {1: "u"}, "c": {1: "v"}},
        {"x": {0: "batch"}},
    ],
)
def test_a_state_follows_a_free_batch(axes, tmp_path):
    module = Streaming(nn.LSTM, 2, True)
    net = comet_graph.rewrite(exported(module, module.sample(1, 5), tmp_path / "m.onnx", axes))
    check(net, module, module.sample(3, 5))


@pytest.mark.parametrize("batch_first", [True, False])
def test_input_shapes_may_state_another_batch(batch_first, tmp_path):
    module = Streaming(nn.GRU, 2, batch_first)
    path, inputs = exported(module, module.sample(1, 5), tmp_path / "m.onnx"), module.sample(4, 9)
    check(comet_graph.rewrite(path, input_shapes={"x": inputs[0].shape, "h": inputs[1].shape}), module, inputs)


def test_a_state_that_would_broadcast_can_still_be_fed_back():
    text = "g (float[1,4] x, float[2,1,4] h) => (float[2,1,4] next) { s = Add(x, h) next = Tanh(s) }"
    assert [str(x.shape) for x in cases.prepared(cases.parse(text)).graph.inputs] == ["[batch,4]", "[2,batch,4]"]


@pytest.mark.parametrize("wrong", [(0, 2), (1, 1), (1, 2), (2, 1), (3, 1), (5, 1), (5, 2), (6, 0), (6, 1)])
def test_no_mismatched_shape_reaches_the_fused_kernel(wrong):
    shapes = [[5, 3, 6], [1, 32, 6], [1, 32, 8], [1, 64], None, [1, 3, 8], [1, 3, 8]]
    shapes[wrong[0]][wrong[1]] += 1
    with pytest.raises(comet_graph.CometError, match="recurrent layer needs its"):
        op.LSTM(*(shape and torch.zeros(shape) for shape in shapes))


def test_a_shape_that_is_no_vector_fixes_the_batch(tmp_path):
    onnx.save(
        cases.parse("g (float[1,4] x) => (float[1,2,2] y) { y = Reshape(x, s) }", s=[[1, 2, 2]]), tmp_path / "m.onnx"
    )
    assert "not a vector" in comet_graph.rewrite(tmp_path / "m.onnx").fixed_batch[1]
