"""`comet-graph train` from end to end, on tiny networks."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from lowering_helpers import parse
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from training_cases import (
    SIDE,
    assert_same_weights,
    class_folders,
    network,
    records,
    run_onnx,
    saved,
    stripes,
    stripes_file,
)

import comet_graph
from comet_graph.training import curves
from comet_graph.training.optimizers import Stepper

QUICK = ("--batch", 16, "--steps", 30, "--optimizer", "adamw", "--lr", 0.02)
RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.usefixtures("no_curves")


def final(run="runs/net"):
    return records(run, "validation")[-1]


def test_a_run_learns_and_leaves_its_records(cli, no_curves, monkeypatch):
    monkeypatch.setattr(curves, "draw", no_curves)
    printed = cli("train", network(), "--data", stripes_file(), *QUICK)
    assert "samples/s" in printed and "memory" in printed and "accuracy 100.00%" in printed
    last = records("runs/net", "train")[-1]
    assert last["step"] == 30 and last["ratio"] > 2 and 0 < last["bound_min"] <= last["bound_max"]
    events = EventAccumulator("runs/net/tensorboard").Reload()
    assert events.Scalars("validation/accuracy")[-1].value == final()["accuracy"] == 1
    assert np.asarray(Image.open("runs/net/curves.png")).std() > 0

    # run.json says enough to use the trained file elsewhere.
    facts = json.loads(Path("runs/net/run.json").read_text())["inputs"]["image"]
    x, y = stripes(9, seed=7)
    x = ((x[:, None] - facts["mean"]) / facts["std"]).astype(np.float32)
    scores = run_onnx("runs/net/trained.onnx", x)
    assert (scores.argmax(1) == y).all()
    net = comet_graph.load("runs/net/model").eval()
    net.load_state_dict(saved("runs/net").weights)
    np.testing.assert_allclose(net(torch.tensor(x)).detach(), scores, atol=1e-4)
    cli("export-onnx", "runs/net/model", "--checkpoint", "runs/net/checkpoint.safetensors", "-o", "again.onnx")
    assert (run_onnx("again.onnx", x) == scores).all()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_without_compression_it_is_plain_pytorch(cli, optimizer):
    x, y = RANDOM.normal(size=(12, 1, SIDE, SIDE)).astype(np.float32), np.arange(12) % 3
    np.savez("data.npz", x=x, y=y)
    flags = ("--steps", 4, "--lr", 0.05, "--weight-decay", 0.1, "--optimizer", optimizer, "--val-share", 0)
    cli("train", network(), "--data", "data.npz", "--no-compression", *flags)

    plain = nn.ModuleDict({"first": nn.Conv2d(1, 8, 3, padding=1, bias=False), "norm": nn.BatchNorm2d(8)})
    plain.update({"second": nn.Conv2d(8, 8, 3, padding=1), "head": nn.Linear(8, 3)})
    plain.load_state_dict(comet_graph.load("runs/net-uncompressed/model").state_dict(), strict=False)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in plain.parameters()]
    theirs = torch.optim.SGD(groups, 0.05, 0.9) if optimizer == "sgd" else torch.optim.AdamW(groups, 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 4)
    for _ in range(4):
        features = plain["second"](plain["norm"](plain["first"](torch.tensor(x))).relu()).relu().mean((2, 3))
        theirs.zero_grad()
        nn.functional.cross_entropy(plain["head"](features), torch.tensor(y)).backward()
        theirs.step()
        schedule.step()
    for name, weight in saved("runs/net-uncompressed").weights.items():
        torch.testing.assert_close(weight, plain.state_dict()[name], atol=1e-3, rtol=1e-3)


def test_a_folder_of_images_with_a_new_classifier(cli):
    model, photos = network(shape=(3, SIDE, SIDE), outputs=10), class_folders("photos")
    assert "--classes 3" in cli("train", model, "--data", photos, code=1)
    assert not Path("runs").exists()
    cli("train", model, "--data", photos, "--classes", 3, "--steps", 2, "--workers", 1)
    assert json.loads(Path("runs/net/run.json").read_text())["classes"] == ["cat", "dog", "eel"]
    assert run_onnx("runs/net/trained.onnx", np.zeros((2, 3, SIDE, SIDE), np.float32)).shape == (2, 3)


def test_a_rewritten_folder_under_another_policy(cli):
    cli("rewrite", network(), "--policy", "lossless")
    cli("train", "net_comet", "--data", stripes_file(), *QUICK, "--policy", "comet")
    assert final("runs/net_comet-comet")["accuracy"] == 1
    assert records("runs/net_comet-comet", "train")[-1]["bound_max"] > 0


@pytest.mark.parametrize("tail", [["Softmax"], ["Softmax", "Identity"], ["Softmax", "Abs"]], ids="-".join)
def test_a_trailing_softmax_is_not_applied_twice(cli, tail):
    flags = ("--data", stripes_file(), "--steps", 5, "--lr", 0.1, "--no-compression")
    cli("train", network(), "-o", "scores", *flags)
    cli("train", network(tail=[(op_type, {}) for op_type in tail]), "-o", "probabilities", *flags)
    assert_same_weights("scores", "probabilities", tolerance=1e-5)
    assert run_onnx("probabilities/trained.onnx", np.ones((1, 1, SIDE, SIDE), np.float32)).sum() == pytest.approx(1)


def test_segmentation_with_unlabelled_pixels(cli):
    x = RANDOM.normal(size=(40, 2, SIDE, SIDE)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.where(RANDOM.random(x[:, 0].shape) < 0.2, 255, x[:, 0] > 0).astype(np.uint8))
    words = ("train", network(shape=(2, SIDE, SIDE), outputs=2, dense=True), "--data", "data.npz", *QUICK)
    assert "--ignore-label 255" in cli(*words, code=1)
    cli(*words, "--ignore-label", 255, "--augment", "flip")
    assert final()["mean_iou"] > 0.8


def test_regression_on_volumes(cli):
    level = RANDOM.normal(size=48)
    np.savez("data.npz", x=level[:, None, None, None] + RANDOM.normal(size=(48, 6, 6, 6)) / 10, y=level)
    cli("train", network(shape=(1, 6, 6, 6), outputs=1), "--data", "data.npz", *QUICK, "--channels-last")
    assert final()["rmse"] < 0.4


@pytest.mark.parametrize("kind", ["one-hot", "yes or no"])
def test_other_ways_to_store_labels(cli, kind):
    x, y = stripes(64, classes=2)
    np.savez("data.npz", x=x, y=np.eye(2)[y] if kind == "one-hot" else y)
    model = network(outputs=2) if kind == "one-hot" else network(outputs=1, tail=[("Sigmoid", {})])
    cli("train", model, "--data", "data.npz", *QUICK)
    assert final()["accuracy"] == 1 and final()["loss"] < 0.25


def smoothed(labels, on, off):
    return np.where(np.eye(3, dtype=bool)[labels], on, off)


@pytest.mark.parametrize(
    ("shares", "dense"),
    [
        (smoothed(np.arange(6) % 3, 0.9 + 0.1 / 3, 0.1 / 3).astype(np.float16), False),
        (smoothed(np.arange(6) % 3, 0.9, 0.01), False),
        (RANDOM.dirichlet([1, 1, 1], 6), False),
        (np.moveaxis(smoothed(RANDOM.integers(0, 3, (6, SIDE, SIDE)), 0.8, 0.1), -1, 1), True),
    ],
    ids=["smoothed", "by hand", "mixed", "by pixel"],
)
def test_soft_labels_are_classes(cli, shares, dense):
    x = RANDOM.normal(size=(6, 1, SIDE, SIDE)).astype(np.float32)
    np.savez("data.npz", x=x, y=shares, x_val=x, y_val=shares)
    assert "minimising cross-entropy" in cli("train", network(dense=dense), "--data", "data.npz", "--steps", 1)
    scores = torch.tensor(run_onnx("runs/net/trained.onnx", x))
    expected = nn.functional.cross_entropy(scores, torch.tensor(shares / shares.sum(1, keepdims=True)).float())
    assert final()["loss"] == pytest.approx(float(expected), rel=1e-3)
    assert final()["accuracy"] == pytest.approx((scores.numpy().argmax(1) == shares.argmax(1)).mean())


@pytest.mark.parametrize(
    ("y", "flags", "loss"),
    [
        (RANDOM.choice([0.05, 0.95], (8, 3)), (), "binary cross-entropy"),
        (RANDOM.random((8, 3)), (), "mean squared error"),
        (RANDOM.dirichlet([1, 1, 1], 8), ("--task", "regression"), "mean squared error"),
    ],
)
def test_other_fractions(cli, y, flags, loss):
    np.savez("data.npz", x=stripes(8)[0], y=y)
    assert f"minimising {loss}" in cli("train", network(), "--data", "data.npz", "--steps", 1, *flags)


def test_regression_leaves_out_missing_targets(cli):
    x, y = RANDOM.normal(size=(8, 1, SIDE, SIDE)).astype(np.float32), RANDOM.normal(size=(8, 3))
    y[::2, 1] = np.nan
    np.savez("data.npz", x=x, y=y, x_val=x, y_val=y)
    cli("train", network(), "--data", "data.npz", "--steps", 1, "--ignore-label", -9999)
    assert final()["mae"] == pytest.approx(np.nanmean(abs(run_onnx("runs/net/trained.onnx", x) - y)), rel=1e-4)


def test_inputs_are_matched_by_name(cli):
    text = """<ir_version: 9, opset_import: ["": 18]>
        pair (float[N, 2] left, float[N, 2] right) => (float[N, 1] out) <float[2, 1] w = {0.3, -0.1}> {
            difference = Sub(left, right)
            out = MatMul(difference, w)
        }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    left, right = RANDOM.normal(size=(2, 64, 2))
    np.savez("data.npz", right=right, left=left, y=(left - right) @ [1, 2])
    cli("train", "net.onnx", "--data", "data.npz", "--steps", 30, "--lr", 0.1, "--momentum", 0.5, "--accumulate", 2)
    np.testing.assert_allclose(saved("runs/net").weights["w"].ravel(), [1, 2], atol=0.05)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_and_channels_last(cli, precision):
    cli("train", network(), "--data", stripes_file(), *QUICK, "--precision", precision, "--channels-last")
    assert final()["accuracy"] == 1 and records("runs/net", "train")[-1]["ratio"] > 1.5
    assert ("scale" in saved("runs/net").state["scaler"]) == (precision == "float16")


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"x": stripes(8, side=20)[0]}, (), "--resize"),
        ({"x": np.zeros((8, 5, SIDE, SIDE))}, (), "(5, 16, 16)"),
        ({"y": np.arange(8)}, (), "--classes 8"),
        ({"y": np.arange(8) % 2}, (), "--classes 2"),
        ({"y": np.arange(8) % 4 - 1}, (), "--ignore-label=-1"),
        ({"y": np.arange(8) / 3}, (), "--classes 1"),
        ({"y": np.zeros((8, 5))}, (), "the targets have (5,)"),
        ({}, ("--batch", 64), "Lower --batch"),
        ({}, ("--mean", "0.5,0.5"), "2 values for 1 channels"),
        ({}, ("--device", "abacus"), "--device cpu"),
        ({}, ("--freeze", "*"), "no weights to train"),
        ({}, ("--epochs", 1, "--steps", 1), "not both"),
    ],
)
def test_misfits_are_refused_before_anything_is_written(cli, arrays, flags, message):
    np.savez("data.npz", **(dict(zip("xy", stripes(8), strict=True)) | arrays))
    assert message in cli("train", network(), "--data", "data.npz", *flags, code=1)
    assert not Path("runs").exists()


@pytest.mark.parametrize("flag", ["--lr", "--momentum", "--weight-decay", "--clip", "--val-share", "--mean", "--std"])
@pytest.mark.parametrize("number", ["nan", "inf", "1e39"])
def test_numbers_must_be_finite(cli, flag, number):
    assert flag in cli("train", "net.onnx", "--data", ".", flag, number, code=2)


@pytest.mark.parametrize("outputs", [1, 2], ids=["yes or no", "classes"])
def test_a_step_reads_nothing_from_the_device_between_log_lines(cli, monkeypatch, outputs):
    reads, take_step = [[]], Stepper.step

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            name, caller = function.__name__, Path(sys._getframe(1).f_code.co_filename)
            masks = name == "__getitem__" and getattr(arguments[1], "dtype", None) == torch.bool
            waits = name in ("item", "tolist", "cpu", "numpy", "new_tensor", "__bool__", "__float__", "__int__")
            if (masks or waits) and caller.parent.name == "training":
                reads[-1].append(name)
            return function(*arguments, **keywords or {})

    monkeypatch.setattr(Stepper, "step", lambda *arguments: (take_step(*arguments), reads.append([])))
    flags = ("--steps", 6, "--batch", 8, "--log-every", 4, "--clip", 1, "--no-compression")
    words = ("train", network(outputs=outputs), "--data", stripes_file(classes=2), *flags)
    with Reads():
        cli(*words)
    assert reads[1:6] == [["tolist"], [], [], ["tolist"], []]


def test_a_network_that_returns_its_loss_gets_tokens_and_labels(cli):
    text = """g (int64[N,4] ids, int64[N,4] labels) => (float loss) {
        h = Gather(table, ids) s = Transpose<perm=[0,2,1]>(h) loss = SoftmaxCrossEntropyLoss(s, labels) }"""
    onnx.save(parse(text, table=(5, 5)), "net.onnx")
    ids = np.random.default_rng(0).integers(0, 5, (64, 4), np.uint16)
    np.savez("data.npz", ids=ids, labels=(ids + 1) % 5)
    assert "own loss" in cli("train", "net.onnx", "--data", "data.npz", "--steps", 30, "--lr", 2, "-o", "run")
    assert saved("run").weights["table"].argmax(1).tolist() == [1, 2, 3, 4, 0]
    ids[40] = 5
    np.savez("data.npz", ids=ids, labels=ids % 5)
    assert "knows the ids 0 to 4" in cli("train", "net.onnx", "--data", "data.npz", code=1)


def test_the_batch_and_the_budget_follow_the_device(cli):
    words = ("train", network(), "--data", stripes_file(count=600), "--steps", 2, "--batch", "auto")
    batches = []
    for out, memory in (("small", "8MiB"), ("large", "1GiB")):
        cli(*words, "--device-memory", memory, "-o", out)
        batches.append(json.loads(Path(out, "run.json").read_text())["flags"]["batch"])
    assert 1 < batches[0] < batches[1] == 600
    plan = cli("plan", words[1], "--device-memory", "8MiB", "--optimizer", "sgd", "--json")
    assert batches[0] <= json.loads(plan)["planned"]["largest_batch"]
    assert f"of {batches[0]} on" in cli(*words[:4], "--steps", 3, "--batch", "auto", "-o", "small", "--resume")
    assert "Add --device-memory" in cli(*words, "--device", "cpu", code=1)
    assert "Leave out --memory-budget" in cli(*words, "--memory-budget", "1GiB", code=1)
    assert "Before any activation" in cli(*words, "--device-memory", "2KiB", code=1)
