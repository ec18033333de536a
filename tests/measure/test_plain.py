"""The plain, checkpointing and offloading baselines."""

import pytest
import torch
from lowering_helpers import parse, run_onnxruntime
from report_cases import residual, saved
from torch import nn

import comet_graph
from comet_graph.measure.meters import TensorMeter
from comet_graph.measure.plain import Checkpointed, Offloaded, Plain
from comet_graph.measure.workload import Workload, gradients, loss_of, step


class ByHand(nn.Module):
    """report_cases.RESIDUAL as a PyTorch user would write it."""

    def __init__(self, weights):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(inputs, 8, 3, padding=1, bias=False) for inputs in (3, 8, 8))
        self.norm, self.classifier = nn.BatchNorm2d(8), nn.Linear(8, 5, bias=False)
        self.named = {f"w{number}": layer.weight for number, layer in enumerate([*self.convs, self.classifier], 1)}
        self.named |= {"scale": self.norm.weight, "shift": self.norm.bias}
        for name, parameter in self.named.items():
            parameter.data.copy_(weights[name])

    def tensors(self):
        return self.named

    def forward(self, x):
        x = torch.max_pool2d(self.norm(self.convs[0](x)).relu_(), 2)
        x = self.convs[2](self.convs[1](x).relu_()).add_(x).relu_()
        return self.classifier(x.mean((2, 3)))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return comet_graph.rewrite(residual(tmp_path_factory.mktemp("plain") / "m.onnx"))


def reading(module, batch):
    step(module, batch)
    return TensorMeter().read(lambda: loss_of(module, batch))


@pytest.mark.parametrize("variant", [Plain, Checkpointed, Offloaded])
def test_gradients_match_a_hand_written_module(net, variant):
    batch = Workload(net).batch(32)
    expected = gradients(ByHand(net.tensors()), batch)
    torch.testing.assert_close(gradients(variant(net), batch), expected, rtol=1e-4, atol=1e-6)


def test_plain_takes_the_memory_of_a_hand_written_module_and_the_others_hold_less(net):
    batch = Workload(net).batch(64)
    by_hand = reading(ByHand(net.tensors()), batch)
    assert reading(Plain(net), batch) == pytest.approx(by_hand, rel=0.02)
    assert reading(Checkpointed(net), batch).held < by_hand.held / 2
    assert reading(Offloaded(net), batch).held < by_hand.held / 10


def test_checkpoints_are_cut_at_blocks():
    segments = Plain(comet_graph.rewrite("fashion_resnet")).segments
    assert [sum(call.operator == "add" for call in segment) for segment in segments] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("c = Conv <pads=[0,1,2,0], group=2> (x, w)  y = PRelu (c, s)", {"w": (4, 2, 2, 3), "s": (4, 1, 1)}),
        ("c = ConvTranspose <pads=[1,1,0,1], strides=[2,2]> (x, w)  y = PRelu (c, s)", {"w": (4, 2, 3, 3), "s": (15,)}),
        ("y = MaxPool <kernel_shape=[3,2], pads=[0,0,1,1], strides=[2,3], ceil_mode=1> (x)", {}),
        ("p = AveragePool <kernel_shape=[3,3], pads=[1,1,1,1]> (x)  y = LRN <size=3, alpha=0.5> (p)", {}),
        ("n = InstanceNormalization (x, s, b)  h = HardSigmoid <alpha=0.3> (n)  y = Elu (h)", {"s": (4,), "b": (4,)}),
        ("n = LayerNormalization (x, s)  g = HardSwish (n)  y = LeakyRelu (g)", {"s": (8,)}),
        ("t = Transpose <perm=[0,1,3,2]> (x)  m = MatMul (x, t)  y = Softmax (m)", {}),
        ("a, b = Split <axis=1, num_outputs=2> (x)  c = Softplus (a)  y = Concat <axis=2> (c, b)", {}),
        ('s = Constant <value_floats=[1.0,1.0,2.0,2.0]> ()  y = Resize <mode="linear"> (x, , s)', {}),
    ],
)
def test_outputs_match_onnxruntime(tmp_path, body, weights):
    model = parse(f"g (float[N,4,7,8] x) => (float[?,?,?,?] y) {{ {body} }}", **weights)
    x = torch.randn(3, 4, 7, 8, generator=torch.Generator().manual_seed(0))
    y = Plain(comet_graph.rewrite(saved(model, tmp_path / "m.onnx"))).eval()(x)
    torch.testing.assert_close(y, run_onnxruntime(model, [x])[0], rtol=1e-4, atol=1e-4)
