"""`comet-graph verify` passes a sound folder, and catches each kind of fault that it looks for."""

import dataclasses
import json
import statistics
from pathlib import Path

import pytest
import safetensors.torch
from lowering_helpers import parse
from report_cases import pictures, residual, saved

import comet_graph
from comet_graph import codec
from comet_graph.runtime.kernels.weighted import Linear
from comet_graph.runtime.storage.sources import Coded


def folder(model=None, **options):
    comet_graph.rewrite(model or residual("m.onnx"), "out", **options)
    return "out"


def contents():
    return {path: path.read_bytes() for path in Path("out").iterdir()}


def test_sound_folder_passes_and_is_left_alone(cli):
    folder()
    before = contents()
    results = json.loads(cli("verify", "out", "--data", pictures("d.npz", 72), "--json"))
    assert contents() == before
    assert results["passed"] and results["data"] == "72 real samples"
    assert {"c1", "r2"} <= {edge["name"] for edge in results["edges"]}
    assert all(0.5 < edge["share_of_bound"] <= 1.000001 for edge in results["edges"])
    direct = [weight for weight in results["weights"] if weight["name"] in ("w2", "w3", "w4")]
    assert statistics.median(weight["measured"] / weight["predicted"] for weight in direct) == pytest.approx(1, abs=0.4)


@pytest.mark.parametrize("options", [{"policy": "comet"}, {"policy": "lossless"}, {"error_bounds": {"r2": 0.01}}])
def test_other_policies_pass_on_synthetic_inputs(cli, options):
    text = cli("verify", folder(**options))
    assert "synthetic" in text and "All checks passed." in text and "Warning" not in text


def test_leads_with_the_noise_share(cli):
    first = " ".join(cli("verify", folder(noise_share=0.05)).split("\n\n")[1].split())
    assert "from one batch to the next" in first and "The target is 5.0%." in first


def test_catches_replaced_weights(cli):
    file = Path(folder(policy="lossless"), "weights.safetensors")
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(weights | {"w4": weights["w4"] * 1.01}, file)
    assert "1 output failed, first 'y'" in cli("verify", "out", code=1)


def test_catches_a_codec_that_breaks_its_bound(cli, monkeypatch):
    encode = codec.encode
    monkeypatch.setattr(
        codec, "encode", lambda x, grid, *rest: encode(x, dataclasses.replace(grid, step=grid.step * 1.1), *rest)
    )
    results = json.loads(cli("verify", folder(policy="fixed"), "--json", code=1))
    # A norm's input goes through the fused encoder instead.
    assert {edge["passed"] for edge in results["edges"] if edge["relative_to"] == "rms"} == {False}


def test_catches_a_wrong_backward(cli, monkeypatch):
    backward = Linear.backward
    monkeypatch.setattr(Linear, "backward", lambda self, rows, grad, *rest: backward(self, rows, 1.2 * grad, *rest))
    assert "1 uncompressed gradient failed" in cli("verify", folder(policy="lossless"), code=1)


def test_catches_gradient_error_that_was_not_predicted(cli, monkeypatch):
    read = Coded.read
    monkeypatch.setattr(Coded, "read", lambda self, *where: read(self, *where) * (4 if self.name == "r2" else 1))
    results = json.loads(cli("verify", folder(policy="fixed"), "--json", code=1))
    assert [weight["name"] for weight in results["weights"] if not weight["passed"]] == ["w3"]


def test_says_what_it_skips(cli):
    model = parse("g (float[N,4] x) => (float[N,4] y) { r = RandomNormalLike (x)  y = Add (x, r) }")
    text = " ".join(cli("verify", folder(saved(model, "m.onnx"))).split())
    assert "draws random numbers" in text and "no weight trains" in text


def test_refuses_what_is_not_a_folder_of_ours(cli):
    assert "comet-graph rewrite" in cli("verify", residual("m.onnx"), code=1)
