"""Measuring memory and time, the data that it uses, and `comet-graph bench`."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from lowering_helpers import parse
from PIL import Image
from report_cases import pictures, residual, saved

import comet_graph
from comet_graph.measure import bench, measure
from comet_graph.measure.child import call_in_child
from comet_graph.measure.largest_batch import largest_batch
from comet_graph.measure.meters import PageMeter
from comet_graph.measure.plain import Plain
from comet_graph.measure.samples import workload_for
from comet_graph.measure.workload import Workload, gradients
from comet_graph.sizes import parse_size

MIB = 2**20


class Hungry(torch.nn.Module):
    """Saves 16 MiB of tensors, and briefly takes 48 MiB that PyTorch doesn't know of."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        assert np.ones(48 * MIB, np.uint8).all()
        return (self.weight * torch.ones(4 * MIB)).mean() * x.flatten(1)[:, :5]


@pytest.fixture
def in_process(monkeypatch):
    """Counts as on macOS and Windows, and saves starting a process for each measurement."""
    monkeypatch.setattr(PageMeter, "is_available", lambda: False)
    monkeypatch.setattr(measure, "call_in_child", lambda _, function, *arguments: function(*copy.deepcopy(arguments)))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return comet_graph.rewrite(residual(tmp_path_factory.mktemp("bench") / "m.onnx"))


@pytest.mark.skipif(not PageMeter.is_available(), reason="needs Linux with glibc")
def test_pages_count_memory_that_pytorch_does_not_allocate(net):
    module = Hungry()
    memory = measure.measure_memory(module, Workload(net), 4)
    assert memory.held_bytes == pytest.approx(16 * MIB, abs=MIB)
    assert memory.peak_bytes >= 47 * MIB
    assert module.weight.grad is None


def test_a_refusal_in_the_child_reaches_the_caller():
    with pytest.raises(comet_graph.CometError, match="not a memory size"):
        call_in_child({}, parse_size, "plenty")


@pytest.mark.parametrize("cap", [5, 120, 1_000, 40_000])
@pytest.mark.parametrize(
    "peak", [lambda n: 10 * n, lambda n: 100 + n, lambda n: n * n, lambda n: 3 * n if n < 200 else math.inf]
)
def test_largest_batch_is_found_in_few_trials(peak, cap):
    tried = []
    found = largest_batch(lambda size: tried.append(size) or peak(size), cap, 32, peak(32))
    best = max((size for size in range(2, 50_000) if peak(size) <= cap), default=0)
    assert best / 1.03 <= found <= best
    assert len(tried) <= 14


def test_bench_compares_all_contenders(cli, in_process):
    words = ("bench", residual("m.onnx"), "--data", pictures("d.npz"), "--batch", 32, "--steps", 1, "--json")
    output = cli(*words, "--device", "cpu")
    results = json.loads(output[output.index("{") :])
    plain, checkpoint, offload, ours = results["contenders"].values()
    assert results["data"] == "40 real samples" and results["memory_cap"] == plain["peak_bytes"]
    assert plain["held_bytes"] > 32 * 8 * 16 * 16 * 4 * 2  # the stem's convolution and ReLU alone
    assert ours["held_bytes"] < plain["held_bytes"] / 4
    assert plain["largest_batch"] == 32
    for row in (checkpoint, offload, ours):
        assert row["held_bytes"] < plain["held_bytes"] and row["held_bytes"] <= row["peak_bytes"]
        assert row["step_seconds"] > 0 and row["largest_batch"] > 8


@pytest.mark.filterwarnings("error::comet_graph.errors.CometWarning")
def test_bench_of_one_contender_under_the_papers_policy(cli, in_process):
    text = cli(
        "bench", residual("m.onnx"), "--contender", "comet-graph", "--policy", "comet", "--steps", 0, "--no-search"
    )
    assert [line.split()[0] for line in text.splitlines() if "KiB  " in line] == ["comet-graph"]
    assert "random inputs" in text and "Warning" not in text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--memory-cap", "lots"), "not a memory size"),
        (("--memory-cap", "900TiB", "--device", "cpu"), "can spare"),
        (("--device", "abacus"), "Give cpu, cuda"),
        (("--device", "cuda:99"), "There is no cuda:99"),
        (("--freeze", "*"), "--unfreeze"),
    ],
)
def test_bench_refusals(cli, in_process, words, complaint):
    assert complaint in cli("bench", residual("m.onnx"), *words, code=1)


def test_autocast_lowers_what_plain_pytorch_holds(net, in_process):
    full, half = (measure.measure_memory(Plain(net), Workload(net, autocast=low), 8) for low in (None, torch.bfloat16))
    assert 0.5 < half.held_bytes / full.held_bytes < 0.8  # pooling indices stay as they are


def test_a_rival_is_timed_in_its_faster_layout(net, monkeypatch):
    def times(modules, *_):
        return {key: 1.0 if getattr(module, "channels_last", False) else 2.0 for key, module in modules.items()}

    monkeypatch.setattr(bench, "measure_time", times)
    found = bench.fastest_times({"plain": Plain(net), "ours": net}, Workload(net), 4, torch.device("cpu"), 1)
    assert found == {"plain": (1.0, True), "ours": (2.0, False)}


def test_channels_last_changes_only_the_layout(net):
    plain, batch, layouts = Plain(net), Workload(net).batch(4), []
    twin = plain.in_channels_last()
    twin.observer = lambda step, inputs, outputs: layouts.append(outputs[0].stride(1))
    torch.testing.assert_close(gradients(twin, batch), gradients(plain, batch), rtol=1e-3, atol=1e-4)
    assert layouts[0] == 1 and all(weight.is_contiguous() for weight in plain.parameters())


def test_samples_keep_their_labels(net, tmp_path):
    np.savez(tmp_path / "d.npz", x=np.arange(5.0)[:, None, None, None] * np.ones((3, 16, 16)), y=np.arange(5))
    (x,), (y,), _ = workload_for(net, tmp_path / "d.npz", 5).batch(7, 1)
    assert x.shape == (7, 3, 16, 16)
    assert x[:, 0, 0, 0].argsort(stable=True).tolist() == y.argsort(stable=True).tolist()


def test_loose_images_get_random_targets(net, tmp_path):
    for number in range(3):
        Image.new("RGB", (20, 30), (number, 0, 0)).save(tmp_path / f"{number}.png")
    work = workload_for(net, tmp_path, 8)
    assert work.description == "3 real samples with random targets"
    assert work.batch(4).inputs[0].shape == (4, 3, 16, 16)


def test_random_tokens_cover_their_table(tmp_path):
    model = parse("g (int64[N,64] ids) => (float[N,64,4] y) { y = Gather (table, ids) }", table=(9, 4))
    (ids,) = Workload(comet_graph.rewrite(saved(model, Path(tmp_path, "m.onnx")))).batch(4).inputs
    assert ids.unique().tolist() == list(range(9))
