"""The command line's shell: help, refusals, `rewrite`, `export-onnx` and `models`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from training_cases import SIDE, network, run_onnx

import comet_graph
from comet_graph.models import NAMES


def test_help_does_not_import_torch():
    words = [sys.executable, "-X", "importtime", "-m", "comet_graph", "train", "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "Usage: comet-graph train" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "numba", "onnx"}


def test_models_lists_every_network(cli):
    assert [line.split()[0] for line in cli("models").splitlines()[1:]] == list(NAMES)


def test_rewrite_and_back(cli):
    Path("elsewhere").mkdir()
    model = network("elsewhere/tiny.onnx")
    assert "Wrote tiny_comet" in cli("rewrite", model)
    cli("export-onnx", "tiny_comet", "-o", "back.onnx")
    x = np.random.default_rng(0).random((2, 1, SIDE, SIDE), np.float32)
    np.testing.assert_allclose(run_onnx("back.onnx", x), run_onnx(model, x), atol=1e-6)


def test_rewrite_passes_on_its_flags(cli):
    flags = ("--policy", "fixed", "--error-bound", "*=0.125", "--classes", 7, "--freeze", "first.*", "--reinit")
    cli("rewrite", network(), "-o", "out", *flags, "--input-shape", "image=2,1,16,16", "--batch", 8)
    net = comet_graph.load("out")
    assert not net.get_parameter("first.weight").requires_grad and net.get_parameter("head.weight").shape == (7, 8)
    assert "0.125" in json.dumps(json.loads(Path("out/plan.json").read_text()))


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (("rewrite", "missing.onnx"), 1, "missing.onnx"),
        (("rewrite", "empty.onnx"), 1, "empty.onnx"),
        (("rewrite", "fashion_cnn", "-o", "empty.onnx/inside"), 1, "empty.onnx"),
        (("rewrite", "fashion_cnn", "--input-shape", "1,1,28,28"), 2, "data=2,3,224,224"),
        (("rewrite", "fashion_cnn", "--error-bound", "*=nan"), 2, "*layer1*=0.01"),
        (("rewrite", "fashion_cnn", "--memory-budget", "plenty"), 2, "plenty"),
        (("export-onnx", ".", "-o", "a.onnx"), 1, "Error"),
        (("train", "fashion_cnn"), 1, "--data"),
        (("train", "fashion_cnn", "--data", "."), 1, "holds no data"),
    ],
)
def test_refusals_are_plain_sentences(cli, words, code, message):
    Path("empty.onnx").touch()
    assert message in cli(*words, code=code)
    assert [file.name for file in Path().iterdir()] == ["empty.onnx"]


def test_the_reference_page_is_current():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_cli.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "run: python docs/make_cli.py"
