"""Nothing is lost to a signal, a crash, a full disk or a damaged file, alone or under torchrun."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from training_cases import SIDE, assert_same_weights, class_folders, network, records, run_onnx, saved, stripes_file

from comet_graph.training import checkpoint, session
from comet_graph.training.data import images
from comet_graph.training.optimizers import Stepper

HERE = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("no_curves")


def command(*flags, steps=12):
    model, data = network(dropout=0.2), stripes_file()
    return ["train", model, "--data", data, "--batch", 16, "--steps", steps, "--augment", "shift", *flags]


def signal_during(step, number, monkeypatch):
    original = Stepper.step

    def interrupted(self, taken):
        if taken + 2 == step:  # the update before it, so that the step itself sees the request
            signal.raise_signal(number)
        original(self, taken)

    monkeypatch.setattr(Stepper, "step", interrupted)


def assert_same_run(first, second):
    assert_same_weights(first, second)
    assert saved(first).state == saved(second).state  # the bounds are in here
    assert records(first, "validation") == records(second, "validation")


@pytest.mark.parametrize(
    ("step", "number", "flags"),
    [
        (2, signal.SIGINT, ()),  # while the bounds are still settling
        (6, signal.SIGTERM, ("--policy", "comet", "--optimizer", "adamw", "--accumulate", 2)),  # before a validation
        (8, signal.SIGINT, ("--precision", "float16", "--channels-last")),
    ],
)
def test_a_signal_saves_and_resuming_is_exact(cli, monkeypatch, step, number, flags):
    cli(*command(*flags), "-o", "unbroken")
    signal_during(step, number, monkeypatch)
    assert "--resume" in cli(*command(*flags), "-o", "broken", code=128 + number)
    assert saved("broken").step == step
    cli("train", "net.onnx", "-o", "broken", "--resume")
    assert_same_run("unbroken", "broken")


KILLED_WHILE_SAVING = """
import os, signal, safetensors.torch
from comet_graph.cli import main

def save_half(tensors, file, metadata=None, save=safetensors.torch.save_file):
    save(tensors, file, metadata)
    if os.path.exists("broken/checkpoint.safetensors"):
        os.truncate(file, 100)
        signal.raise_signal(signal.SIGKILL)

safetensors.torch.save_file = save_half
main()
"""


def test_resuming_after_kill_9(cli):
    words = command("--checkpoint-every", 3, "--log-every", 1)
    cli(*words, "-o", "unbroken")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *map(str, words), "-o", "broken"])
    assert killed.returncode == -signal.SIGKILL and saved("broken").step == 3
    with Path("broken/metrics.jsonl").open("a") as log:
        log.write('{"version": 1, "pha')
    cli(*words, "-o", "broken", "--resume")
    assert_same_run("unbroken", "broken")
    assert [record["step"] for record in records("broken", "train")] == list(range(1, 13))


def test_a_full_disk_keeps_the_checkpoint_before(cli, monkeypatch):
    words, save_file = command("--checkpoint-every", 2), safetensors.torch.save_file

    def fill_up(tensors, file, metadata=None):
        save_file(tensors, file, metadata)
        if Path("broken/checkpoint.safetensors").exists():
            os.truncate(file, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    cli(*words, "-o", "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", fill_up)
        assert "The one before is intact" in cli(*words, "-o", "broken", code=1)
    assert saved("broken").step == 2 and not list(Path("broken").glob(".partial*"))
    cli(*words, "-o", "broken", "--resume")
    assert_same_run("unbroken", "broken")


def test_an_image_found_damaged_midway_is_named_and_costs_nothing(cli, monkeypatch):
    monkeypatch.setattr(images, "_CHECKED_AHEAD", 0)
    class_folders("photos/train")
    Path(class_folders("photos/val"), "eel", "2.png").write_text("gone")
    printed = cli("train", network(), "--data", "photos", "--batch", 4, "--epochs", 2, code=1)
    assert "2.png is not a readable image" in printed and saved("runs/net").step == 3
    Path("photos/val/eel/2.png").unlink()
    cli("train", "net.onnx", "--resume")
    assert [record["step"] for record in records("runs/net", "validation")] == [3, 6]


def test_a_run_is_never_overwritten_or_changed_by_mistake(cli):
    words = command(steps=2)
    assert "starts anew" in cli(*words, "--resume")
    before = Path("runs/net/checkpoint.safetensors").read_bytes()
    assert "Add --resume" in cli(*words, code=1)
    assert "can't resume with 0.5" in cli(*words, "--resume", "--lr", 0.5, code=1)
    assert "not other.onnx" in cli("train", "other.onnx", "-o", "runs/net", "--resume", code=1)
    assert "not an empty folder" in cli(*words, "-o", ".", code=1)
    assert Path("runs/net/checkpoint.safetensors").read_bytes() == before
    cli("train", "net.onnx", "--resume", "--epochs", 1)
    assert saved("runs/net").step == 6

    Path("runs/net/checkpoint.safetensors").write_bytes(before[:-10])
    assert "is damaged" in cli("train", "net.onnx", "--resume", code=1)


@pytest.mark.parametrize("resuming", [False, True])
def test_a_slow_start_spares_a_run_that_finished_meanwhile(cli, monkeypatch, resuming):
    if resuming:
        cli(*command(steps=1))
    trainer = session.Trainer.restore if resuming else session.Trainer.__init__

    def overtaken(*arguments):
        trainer(*arguments)
        monkeypatch.setattr(session.Trainer, trainer.__name__, trainer)
        cli(*command("--resume", steps=4))

    monkeypatch.setattr(session.Trainer, trainer.__name__, overtaken)
    assert "its work is kept" in cli(*command(*["--resume"] * resuming, steps=2), code=1)
    assert saved("runs/net").step == records("runs/net", "train")[-1]["step"] == 4


def test_divergence_between_log_lines_is_named_by_its_step_and_not_saved(cli):
    printed = cli(*command("--lr", 1e30, "--log-every", 100), code=1)
    assert re.search("The loss is .* at step [23]", printed) and not list(Path("runs/net").glob("*.safetensors"))


def test_divergence_stops_the_run_and_keeps_finite_weights(cli):
    printed = cli(*command("--lr", 1e30, "--checkpoint-every", 1), code=1)
    assert "Lower --lr" in printed
    assert not any(weight.isnan().any() for weight in saved("runs/net").weights.values())


def test_a_run_of_format_1_resumes(cli):
    shutil.copytree(HERE / "fixtures" / "run_v1", "run")
    cli("rewrite", network(), "-o", "run/model")  # that folder is a format of its own
    assert saved("run").step == 2 and saved("run").optimizer
    cli("train", "net.onnx", "-o", "run", "--resume", "--data", stripes_file(), "--steps", 3)
    assert [record["step"] for record in records("run", "validation")] == [2, 3]
    assert np.isfinite(run_onnx("run/trained.onnx", np.ones((1, 1, SIDE, SIDE), np.float32))).all()


def test_a_newer_checkpoint_is_refused(cli, monkeypatch):
    cli("rewrite", network())
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 99)
        checkpoint.save(checkpoint.Checkpoint(1, {}), Path("new.safetensors"))
    assert "Upgrade" in cli("export-onnx", "net_comet", "--checkpoint", "new.safetensors", "-o", "a.onnx", code=1)


def test_two_processes(cli):
    """The script stops one rank with a signal, resumes, and stores what each rank ends with."""
    words = map(str, command("--accumulate", 2, "--device", "cpu", steps=6))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", HERE / "training_ranks.py"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*launch, *words], capture_output=True, text=True, timeout=400, env=os.environ | loopback)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Stopped after step 2") == 1
    assert_same_run("unbroken", "broken")

    first, second = (torch.load(f"rank{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], saved("broken").weights, rtol=0, atol=0)
    assert first["error"].any() and second["error"].any()
    assert abs(torch.cosine_similarity(first["error"], second["error"], dim=0)) < 0.7
