"""benchmarks/gpu.py stays runnable, although CI has no GPU to run it on."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from comet_graph import codec
from comet_graph.measure import measure
from comet_graph.measure.meters import PageMeter

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the script in this process, and returns what it has recorded."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # A child process for each measurement would only make the figures exact, and slowly.
    monkeypatch.setattr(measure, "call_in_child", lambda environment, function, *arguments: function(*arguments))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return recorded()

    return run


def recorded():
    return [json.loads(line) for line in Path("runs/gpu.jsonl").read_text().splitlines()]


def test_the_gpu_tests_are_found(run, capfd):
    assert [result["passed"] for result in run("--dry-run", "--only", "tests")] == [True]
    printed = capfd.readouterr().out
    assert "DRY RUN" in printed and re.search(r"test_cuda_hardware\.py: \d+", printed)
    found = set(re.findall(r"(test_\w+\.py): \d+", printed))
    assert {"test_fused_norms.py", "test_cuda_networks.py", "test_operators_on_cuda.py"} <= found


def test_the_codec_is_timed(run):
    calls = [result["call"] for result in run("--dry-run", "--only", "codec")]
    for call in ("copy", *(f"{way} {coder}" for way in ("encode", "decode") for coder in codec.CODERS)):
        assert calls.count(call) == 2


def test_a_unet_is_measured_beside_checkpoints_inside_its_skips(run, monkeypatch):
    monkeypatch.setattr(PageMeter, "is_available", lambda: False)
    plain, checkpoint, ours = run("--dry-run", "--only", "unet3d")[-1]["bench"]["contenders"].values()
    assert ours["step_seconds"] > 0 and checkpoint["peak_bytes"] < 0.9 * plain["peak_bytes"]


def test_wrap_is_measured_beside_plain_pytorch_and_the_remedy(run):
    pytest.importorskip("transformers")
    plain, remedy, wrapped = run("--dry-run", "--only", "wrap-gpt2")
    assert remedy["held_bytes"] < plain["held_bytes"] and wrapped["step_seconds"] > 0
    assert wrapped["worst_noise_share"] < 1


def test_the_model_counts_a_products_operations_bytes_and_memory(monkeypatch):
    pytest.importorskip("comet_graph.codec.cuda", exc_type=ImportError)
    monkeypatch.syspath_prepend(SCRIPT.parent)
    from gpu_model import metered_gpu

    x = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    with metered_gpu(False) as meter:
        (x @ x).t().relu_()
    step = meter.step()
    assert (step.launches, step.bytes, step.peak) == ({"mm": 1, "relu_": 1}, 5 * x.nbytes, x.nbytes)
    assert step.seconds == pytest.approx(2 * 2e-6 + 2 * 8192**3 / 450e12 + 2 * x.nbytes / 2.4e12)


def test_results_survive_a_later_failure(run, monkeypatch):
    def fault(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(measure, "_time", fault)
    with pytest.raises(RuntimeError, match="illegal"):
        run("--dry-run", "--only", "resnet50")
    assert [result["contender"] for result in recorded()] == ["plain", "checkpoint", "comet-graph"]


def test_a_failed_section_does_not_stop_the_others(run, monkeypatch):
    started = []

    def start(words):
        started.append(words[3])
        return subprocess.CompletedProcess(words, words[3] == "codec")

    monkeypatch.setattr(subprocess, "run", start)
    with pytest.raises(SystemExit, match=r"failed: codec\.$"):
        run("--dry-run")
    assert started[:3] == ["tests", "codec", "wrap-resnet50"]


def test_says_so_when_there_is_no_gpu(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--dry-run"):
        run()
