"""`comet-graph study` and the codecs that it compares."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from report_cases import pictures, residual

import comet_graph
from comet_graph.cli.study import CODEC_NAMES
from comet_graph.measure.plain import Plain
from comet_graph.measure.study_capture import capture
from comet_graph.measure.study_codecs import CODECS, Sz3, is_installed
from comet_graph.measure.workload import Workload, gradients

BOUND = 0.01
LARGEST_ERRORS = {"float16": 0.002, "8-bit": 0.01, "jpeg": 0.5, "lossless": 0}


@pytest.mark.parametrize("shape", [(2, 6, 9, 7), (3, 70_000), (2, 40_000, 1, 1), (2, 3, 4, 5, 6)])
@pytest.mark.parametrize("name", CODEC_NAMES)
def test_codec_round_trip(name, shape):
    if not is_installed(name):
        pytest.skip("needs the study extra")
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).relu()
    method = CODECS[name](x, BOUND)
    code, size = method.encode(x)
    torch.testing.assert_close(method.decode(code), x, rtol=0, atol=LARGEST_ERRORS.get(name, BOUND * 1.0001))
    assert size > 0 and (size < x.nbytes or x.numel() < 1000)


def test_the_command_offers_every_codec():
    assert list(CODEC_NAMES) == list(CODECS)


def test_noise_is_the_gradients_error_over_its_variance(tmp_path):
    net = comet_graph.rewrite(residual(tmp_path / "m.onnx"))
    work = Workload(net)
    activations = {activation.name: activation for activation in capture(net, work, 4)}
    assert list(activations) == ["p", "r2", "flat"]
    grads = torch.stack([gradients(Plain(net), work.batch(4, number))["w2"] for number in range(3)])
    # An error of a tenth of the input itself moves the gradient by a tenth of itself.
    expected = float((grads[-1] / 10).square().sum() / grads.var(0).sum())
    assert activations["p"].noise_share(activations["p"].value / 10) == pytest.approx(expected, rel=1e-3)


def test_study_writes_tables_and_a_plot(cli):
    codecs = ("--codec", "blocks", "--codec", "entropy", "--codec", "lossless")
    bounds = ("--absolute", 0.01, "--relative", 0.05, "--relative", 0.2)
    text = cli("study", residual("m.onnx"), "--data", pictures("d.npz"), *codecs, *bounds)
    rows = json.loads(Path("m_study/study.json").read_text())["results"]
    by_setting = {(row["codec"], row["mode"], row["bound"]): row for row in rows}
    assert len(by_setting) == 7
    tight, loose = (by_setting["entropy", "relative", bound] for bound in (0.05, 0.2))
    assert 1 < tight["ratio"] < loose["ratio"] and 0 < tight["median_noise_share"] < loose["median_noise_share"]
    assert all(0 < layer["largest_error"] <= layer["absolute_bound"] for layer in loose["layers"])
    assert by_setting["blocks", "absolute", 0.01]["largest_error"] <= 0.01
    assert by_setting["lossless", None, None]["worst_noise_share"] == 0
    assert f"{loose['ratio']:.2f}x" in text and "By layer, at bound 0.2 rms" in text
    with Image.open("m_study/study.png") as plot:
        assert plot.width > 500


def test_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setattr(Sz3, "package", "comet_graph_absent")
    assert "comet-graph[study]" in cli("study", residual("m.onnx"), "--codec", "sz3", code=1)


@pytest.mark.parametrize("bound", ["0", "-1", "nan", "inf"])
def test_refuses_a_senseless_bound(cli, bound):
    assert "finite number above 0" in cli("study", "fashion_cnn", "--absolute", bound, code=2)
