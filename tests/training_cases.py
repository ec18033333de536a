"""Tiny networks and data sets for the tests of `comet-graph train`."""

import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from PIL import Image

from comet_graph.ir.builder import BATCH
from comet_graph.models.layers import Layers
from comet_graph.training import checkpoint

SIDE = 16


def network(file="net.onnx", shape=(1, SIDE, SIDE), outputs=3, dense=False, dropout=0.0, tail=()):
    """Two convolutions and a classifier, followed by the operators in `tail`."""
    torch.manual_seed(0)
    net = Layers("tiny", "tests")
    x = net.input("image", (BATCH, *shape))
    x = net.relu(net.batch_norm("norm", net.conv("first", x, 8, 3)))
    x = net.relu(net.conv("second", x, 8, 3, bias=True))
    if dropout:
        x = net.dropout("drop", x, dropout)
    if dense:
        x = net.conv("head", x, outputs, 1, bias=True)
    else:
        x = net.linear("head", net.flatten(net.global_pool("pool", x)), outputs, last=True)
    for op_type, attributes in tail:
        x = net.node(op_type, op_type.lower(), [x], **attributes)
    net.output(x)
    ir.save(net.model, file)
    return file


def stripes(count, classes=3, side=SIDE, seed=0):
    """Noisy grey pictures: horizontal stripes, vertical stripes or a chequerboard."""
    labels = np.arange(count) % classes
    rows, columns = np.indices((side, side))
    patterns = np.stack([rows % 2, columns % 2, (rows + columns) % 2])
    noise = np.random.default_rng(seed).integers(0, 96, (count, side, side))
    return (patterns[labels % 3] * 150 + noise).astype(np.uint8), labels


def stripes_file(file="data.npz", count=96, classes=3):
    (x, y), (x_val, y_val) = stripes(count, classes), stripes(21, classes, seed=1)
    np.savez(file, x_train=x, y_train=y, x_val=x_val, y_val=y_val)
    return file


def class_folders(root, names=("cat", "dog", "eel"), each=4, suffix=".png"):
    pictures, labels = stripes(each * len(names), len(names), side=20)
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        folder = Path(root, names[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).convert("RGB").save(folder / f"{number}{suffix}")
    return root


def records(run, phase):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["phase"] == phase]


def saved(run):
    return checkpoint.load(Path(run, "checkpoint.safetensors"))


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(saved(first).weights, saved(second).weights, rtol=0, atol=tolerance)


def run_onnx(file, *inputs):
    session = onnxruntime.InferenceSession(str(file), providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})[0]
