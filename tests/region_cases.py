"""Small networks written twice: as an ONNX graph for comet-graph, and as plain PyTorch calls to check it against."""

import random
from dataclasses import replace

import onnx
import pytest
import torch
import torch.nn.functional as F
from gradient_error import distance as distance

import comet_graph
from comet_graph.estimation import costs
from comet_graph.passes.schedule import candidates, fit_budget
from comet_graph.runtime import tiles as tile_sizes


class Twin:
    opset = 20

    def __init__(self, shape, seed=0):
        self.shape = shape
        self.generator = torch.Generator().manual_seed(seed)
        self.nodes, self.calls, self.weights, self.buffers, self.constants = [], [], {}, set(), set()
        self.examples = {"x": torch.zeros(2, *shape)}
        self.outputs = []

    def weight(self, *shape, scale=1.0, shift=0.0):
        name = f"w{len(self.weights)}"
        self.weights[name] = torch.randn(shape, generator=self.generator) * scale + shift
        return name

    def constant(self, values):
        name = f"w{len(self.weights)}"
        self.weights[name] = torch.tensor(values)
        self.constants.add(name)
        return name

    def add(self, op, inputs, function, **attributes):
        name = f"{op.lower()}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        self.calls.append((name, inputs, function))
        known = self.examples | {key: w.clone() for key, w in self.weights.items()}
        self.examples[name] = function(False, *(known.get(key) for key in inputs))
        return name

    def conv(self, x, channels, size=3, stride=1, groups=1, bias=False, pads=None):
        rank, fan = self.examples[x].dim() - 2, self.examples[x].shape[1] // groups
        pads = pads or [size // 2] * 2 * rank
        names = [self.weight(channels, fan, *[size] * rank, scale=(2 / fan / size**rank) ** 0.5)]
        names += [self.weight(channels, scale=0.1)] if bias else []
        torch_pads = [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]

        def function(_, x, w, b=None):
            return getattr(F, f"conv{rank}d")(F.pad(x, torch_pads), w, b, stride, groups=groups)

        return self.add("Conv", [x, *names], function, strides=[stride] * rank, pads=pads, group=groups)

    def norm(self, x):
        count = self.examples[x].shape[1]
        names = [self.weight(count, shift=0.5), self.weight(count, scale=0.5), self.weight(count, scale=0.1)]
        names.append(self.weight(count, scale=0.1, shift=1.0))
        self.buffers.update(names[2:])
        return self.add("BatchNormalization", [x, *names], lambda t, x, w, b, m, v: F.batch_norm(x, m, v, w, b, t))

    def linear(self, x, count):
        fan = self.examples[x].shape[1]
        names = [self.weight(count, fan, scale=fan**-0.5), self.weight(count, scale=0.1)]
        return self.add("Gemm", [x, *names], lambda _, x, w, b: F.linear(x, w, b), transB=1)

    def unary(self, op, x, function, **attributes):
        return self.add(op, [x], lambda _, x: function(x), **attributes)

    def relu(self, x):
        return self.unary("Relu", x, torch.relu)

    def pool(self, x, size=3, stride=2):
        rank = self.examples[x].dim() - 2
        pool, pad = getattr(F, f"max_pool{rank}d"), (size - 1) // 2
        geometry = {"kernel_shape": [size] * rank, "strides": [stride] * rank, "pads": [pad] * 2 * rank}
        return self.unary("MaxPool", x, lambda x: pool(x, size, stride, pad), **geometry)

    def mean(self, x):
        return self.unary("GlobalAveragePool", x, lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True))

    def binary(self, op, a, b):
        return self.add(op, [a, b], lambda _, a, b: getattr(torch, op.lower())(a, b))

    def dropout(self, x):
        return self.add("Dropout", [x, self.constant(0.25)], lambda t, x, _: F.dropout(x.contiguous(), 0.25, t))

    def head(self, x, classes=5):
        self.outputs.append(self.linear(self.unary("Flatten", self.mean(x), lambda x: x.flatten(1)), classes))
        return self

    def rewrite(self, folder, **options):
        info, kind = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
        outputs = [info(name, kind, ["n", *self.examples[name].shape[1:]]) for name in self.outputs]
        weights = [onnx.numpy_helper.from_array(w.numpy(), name) for name, w in self.weights.items()]
        graph = onnx.helper.make_graph(self.nodes, "twin", [info("x", kind, ["n", *self.shape])], outputs, weights)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", self.opset)], ir_version=10)
        onnx.save(model, folder / "twin.onnx")
        # By its place alone, a factor near an output can look like a fixed table.
        factors = [node.input[1] for node in self.nodes if node.op_type == "Mul" and node.input[1] in self.weights]
        return comet_graph.rewrite(folder / "twin.onnx", unfreeze=factors, **options)

    def plain(self):
        return Plain(self)

    def batch(self, seed=0, size=6):
        return torch.randn(size, *self.shape, generator=torch.Generator().manual_seed(100 + seed))


class Plain(torch.nn.Module):
    def __init__(self, twin):
        super().__init__()
        self.twin = twin
        for name, w in twin.weights.items():
            if name in twin.buffers or name in twin.constants:
                self.register_buffer(name, w.clone(), persistent=name in twin.buffers)
            else:
                self.register_parameter(name, torch.nn.Parameter(w.clone()))

    def forward(self, x):
        values = {"x": x, **dict(self.named_parameters()), **dict(self.named_buffers())}
        for name, inputs, function in self.twin.calls:
            values[name] = function(self.training, *(values.get(key) for key in inputs))
        outputs = tuple(values[name] for name in self.twin.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def resnet(shape=(3, 12, 12)):
    twin = Twin(shape)
    stem = twin.pool(twin.relu(twin.norm(twin.conv("x", 8))))
    inner = twin.norm(twin.conv(twin.relu(twin.norm(twin.conv(stem, 8))), 8))
    block = twin.relu(twin.binary("Add", inner, stem))
    return twin.head(twin.relu(twin.conv(block, 8, bias=True)))


def vgg(shape=(3, 12, 12)):
    twin = Twin(shape)
    x = twin.relu(twin.conv(twin.relu(twin.conv("x", 8, bias=True)), 8, bias=True))
    return twin.head(twin.relu(twin.conv(twin.pool(x, 2), 8, bias=True)))


def squeeze_excite(shape=(3, 12, 12)):
    twin = Twin(shape)
    x = _silu(twin, twin.norm(twin.conv("x", 8)))
    x = _excite(twin, _silu(twin, twin.norm(twin.conv(x, 8, groups=8))))
    return twin.head(_silu(twin, twin.norm(twin.conv(x, 8, 1))))


def _silu(twin, x):
    return twin.binary("Mul", x, twin.unary("Sigmoid", x, torch.sigmoid))


def _excite(twin, x):
    gate = twin.conv(twin.mean(x), twin.examples[x].shape[1], 1, bias=True)
    return twin.binary("Mul", x, twin.unary("Sigmoid", gate, torch.sigmoid))


def random_network(seed):
    """A random graph with branches, several outputs and generic operators between its regions."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 2, 3])
    twin = Twin((4, *[{1: 20, 2: 8, 3: 5}[rank]] * rank), seed)
    values, dropouts = ["x"], []

    def alike(x):
        return draw.choice([y for y in values if twin.examples[y].shape == twin.examples[x].shape])

    def channels(x):
        return twin.examples[x].shape[1]

    def dropout(x):  # one at most, since parallel branches may draw in another order
        dropouts.append(x)
        return twin.dropout(x) if len(dropouts) == 1 else twin.relu(x)

    def transposed(x):
        function = getattr(F, f"conv_transpose{rank}d")
        weight = twin.weight(channels(x), 4, *[2] * rank, scale=0.4)
        return twin.add("ConvTranspose", [x, weight], lambda _, x, w: function(x, w))

    def average(x):
        geometry = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank, "count_include_pad": 1}
        pool = getattr(F, f"avg_pool{rank}d")
        return twin.unary("AveragePool", x, lambda x: pool(F.pad(x, [1] * 2 * rank), 3, 1), **geometry)

    def per_channel(x):
        return twin.weight(channels(x), *[1] * rank, shift=0.5)

    moves = [
        *[lambda x: twin.conv(x, 4, draw.choice([1, 3]), groups=draw.choice([1, 1, 2]), bias=draw.random() < 0.5)] * 3,
        *[lambda x: twin.relu(twin.norm(twin.conv(x, 4)))] * 3,
        *[twin.relu, twin.norm, lambda x: twin.binary(draw.choice(["Add", "Add", "Sub", "Mul"]), x, alike(x))] * 2,
        lambda x: twin.conv(x, 4, pads=[0] * rank + [2] * rank),
        lambda x: twin.pool(x, 3, 1),
        lambda x: twin.pool(twin.relu(x), 3, draw.choice([1, 2])) if twin.examples[x].shape[2] > 4 else twin.relu(x),
        lambda x: twin.add("Concat", [x, alike(x)], lambda _, *parts: torch.cat(parts, 1), axis=1),
        lambda x: twin.unary("LeakyRelu", x, lambda x: F.leaky_relu(x, 0.125), alpha=0.125),
        lambda x: twin.add("Clip", [x, twin.constant(-0.5), twin.constant(1.0)], lambda _, x, *__: x.clamp(-0.5, 1)),
        lambda x: twin.add("PRelu", [x, per_channel(x)], lambda _, x, a: torch.where(x > 0, x, a * x)),
        lambda x: twin.binary("Mul", x, per_channel(x)),
        lambda x: twin.unary("Gelu", x, F.gelu),
        lambda x: twin.unary("Tanh", x, torch.tanh),
        lambda x: twin.unary("Softmax", x, lambda x: x.softmax(1), axis=1),
        lambda x: twin.unary("Sin", x, torch.sin),
        lambda x: twin.unary("Neg", x, torch.neg),
        lambda x: _silu(twin, x),
        lambda x: _excite(twin, x),
        dropout,
        transposed,
        average,
    ]
    values.append(twin.conv("x", 4))
    for _ in range(12):
        values.append(draw.choice(moves)(values[-1] if draw.random() < 0.75 else draw.choice(values[1:])))
    read = {name for _, inputs, _ in twin.calls for name in inputs}
    twin.outputs = list(dict.fromkeys([*(name for name in values if name not in read), draw.choice(values[-4:])]))
    return twin


def loss_of(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return sum((y * (torch.arange(y.numel()) * 1.7).cos().view(y.shape)).sum() / len(y) for y in outputs)


def gradients(net, x):
    net.zero_grad()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        loss_of(net(x)).backward()
    return {name: p.grad for name, p in net.named_parameters() if p.grad is not None}


def force_tiles(monkeypatch, count):
    """The largest value gets `count` tiles, however small it is. As on any small network, nothing replays unasked."""
    monkeypatch.setitem(tile_sizes._SLICING, "cpu", (1, count))
    monkeypatch.setattr(tile_sizes, "_ACCELERATOR_SLICING", (1, count))
    monkeypatch.setattr(tile_sizes, "_WEIGHT_MULTIPLE", 0)
    for name, device in costs.DEVICES.items():
        monkeypatch.setitem(costs.DEVICES, name, replace(device, least_tile=1, most_tiles=count, launch=0, host=0))
    monkeypatch.setattr(candidates, "counts_to_price", lambda finest: [max(round(finest), 1)])
    monkeypatch.setattr(fit_budget, "_NEGLIGIBLE", 2**24)


@pytest.fixture
def tiny_slices(monkeypatch):
    """Makes test-sized tensors run in several slices, of different sizes in different regions."""
    force_tiles(monkeypatch, 5)
