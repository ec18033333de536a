"""benchmarks/gpu.py stays runnable, although CI has no GPU to run it on."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from comet_graph import codec
from comet_graph.measure import measure

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *arguments])
    runpy.run_path(str(SCRIPT), run_name="__main__")


def test_dry_run(monkeypatch, capfd):
    # A child process for each measurement would only make the figures exact, and slowly.
    monkeypatch.setattr(measure, "call_in_child", lambda environment, function, *arguments: function(*arguments))
    run(monkeypatch, "--dry-run")
    printed = capfd.readouterr().out
    assert "DRY RUN" in printed and re.search(r"test_cuda_hardware\.py: \d+", printed)
    for row in ("copy", *(f"{way} {coder}" for way in ("encode", "decode") for coder in codec.CODERS)):
        assert len(re.findall(rf"^\s*{row} +\d", printed, re.MULTILINE)) == 2, printed
    assert len(re.findall(r"^\s*checkpoint +\d", printed, re.MULTILINE)) == 2, printed


def test_says_so_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--dry-run"):
        run(monkeypatch)
