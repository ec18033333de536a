"""A settled step never blocks on the device, however far behind that is."""

from pathlib import Path

import codec_cases
import onnx
import pytest
import torch
from cuda_emulator import cuda, emulated_gpu
from region_cases import distance, gradients, resnet, tiny_slices, vgg  # noqa: F401
from torch import nn

import comet_graph
from comet_graph.codec import reference
from comet_graph.runtime.network import manager_of

pytestmark = [pytest.mark.usefixtures("tiny_slices"), pytest.mark.filterwarnings("ignore:.*folded")]


@pytest.mark.parametrize("make", [resnet, vgg])
def test_nor_when_the_data_outgrows_its_room(tmp_path, monkeypatch, make):
    """The emulator counts waits for an event as well as for a stream."""
    monkeypatch.setattr(cuda.scratch, "BACKLOG_BYTES", 0)
    twin = make((3, 24, 24))
    net, x = twin.rewrite(tmp_path, error_bounds={"*": 0.05}), twin.batch(size=3)
    manager = manager_of(net)
    manager.noise.stop()
    with codec_cases.using(reference):
        expected = gradients(net, 100 * x)
    with emulated_gpu() as gpu:
        gradients(net, torch.zeros_like(x))
        assert gpu.waits, "the first step knows no sizes"
        gpu.catch_up()
        gradients(net, torch.zeros_like(x))
        gpu.waits.clear()
        copies, manager.forwards = [], 0  # the same dither
        monkeypatch.setattr(cuda.overflow, "guard", lambda block, place: copies.append(len(block)))
        assert distance(gradients(net, 100 * x), expected) < 1e-5
        output = net(100 * x)
        gpu.catch_up()
        output.sum().backward()
    assert not gpu.waits
    assert copies, "some code must have overflowed"


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from stand_in_gpu import stand_in_gpu

    return stand_in_gpu


def third_step(stand_in, net, x):
    with stand_in() as gpu:
        for _ in range(3):
            gpu.end_step()
            net(x).sum().backward()
    return gpu


def test_the_stand_in_counts_every_kind_of_wait(stand_in):
    x = torch.ones(8, device="meta")
    with stand_in() as gpu:
        x.sum().item()
        torch.ones(2).to("meta")
        x[torch.tensor([1, 2])]
        assert comet_graph.compress(x, 0.1).nbytes
        torch.ones(2).to("meta", non_blocking=True)
    assert gpu.waits == 4


def test_nor_for_shapes_and_small_constants(tmp_path, stand_in):
    """`one` is both a step to count in and data, as in a Transformer's positions and mask."""
    text = """<ir_version: 10, opset_import: ["": 20]>
    net (float[2, 4, n] x) => (float[2, 4, m] y)
    <int64 zero = {0}, int64 one = {1}, int64 last = {2}, float[3] scales = {1, 1, 1.5}> {
        shape = Shape(x)
        length = Gather(shape, last)
        places = Range(zero, length, one)
        later = Greater(places, one)
        product = Mul(x, w)
        masked = Where(later, product, x)
        picked = Gather<axis = 2>(masked, places)
        y = Resize<mode = "cubic">(picked, , scales)
    }"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(4, 1).numpy(), "w"))
    onnx.save(model, tmp_path / "net.onnx")
    net = comet_graph.rewrite(tmp_path / "net.onnx", input_shapes={"x": (2, 4, 8)}, unfreeze=["w"]).to("meta")
    assert third_step(stand_in, net, torch.empty(2, 4, 10, device="meta")).waits == 0


def test_nor_in_a_wrapped_module(stand_in):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Upsample(scale_factor=1.5)]
    net = comet_graph.wrap(nn.Sequential(*layers, nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.GELU()).to("meta"))
    gpu = third_step(stand_in, net, torch.empty(2, 3, 32, 32, device="meta"))
    assert gpu.waits == 0 and gpu.launches["codec.norm_gradient"], gpu.launches


@pytest.mark.parametrize("training", [True, False])
def test_norms_in_bfloat16_take_the_launches_of_those_in_float32(stand_in, training):
    launches = []
    for dtype in (torch.float32, torch.bfloat16):
        layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3))
        layers.to("meta", torch.bfloat16).train(training)[1].to(dtype)
        x = torch.empty(2, 3, 32, 32, device="meta", dtype=torch.bfloat16)
        launches.append(third_step(stand_in, comet_graph.wrap(layers), x).launches)
    assert launches[0] == launches[1] and launches[0]["codec.norm_table"]
