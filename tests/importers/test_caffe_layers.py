"""Each layer against answers recorded from Caffe, or against its formula where Caffe 1.0 lacks it."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from caffe_helpers import DATA, layer, read_text, recorded_nets, run, source, write

import comet_graph
from comet_graph.importers import caffe
from comet_graph.importers.caffe.layers import LAYER_TYPES
from comet_graph.ir import annotations

NETS = recorded_nets()
ANSWERS = np.load(DATA / "caffe-layers" / "answers.npz")
RULES = [entry["file"] for entry in json.loads((DATA / "caffe-rules" / "manifest.json").read_text())]
F = torch.nn.functional

X = torch.randn(2, 6, 6, 6, generator=torch.Generator().manual_seed(0))
FORMULAS = [
    (layer("Clip", "out", fields="clip_param { min: -0.5 max: 1 }"), X.clamp(-0.5, 1)),
    (layer("Swish", "out"), F.silu(X)),
    (layer("Swish", "out", fields="swish_param { beta: 2 }"), X * torch.sigmoid(2 * X)),
    (layer("ShuffleChannel", "out", fields="shuffle_channel_param { group: 2 }"), F.channel_shuffle(X, 2)),
    (layer("Dropout", "out", fields="dropout_param { dropout_ratio: 0.25 scale_train: false }"), 0.75 * X),
    *[
        (layer("Pooling", "out", fields=f"pooling_param {{ kernel_size: 3 stride: 2 {mode} }}"), F.max_pool2d(X, 3, 2))
        for mode in ("round_mode: FLOOR", "ceil_mode: false")
    ],
    (
        layer("Pooling", "gate", fields="pooling_param { global_pooling: true }")
        + layer("TanH", "y")
        + layer("Axpy", "out", "gate data y"),
        X.amax((2, 3), keepdim=True) * X + X.tanh(),
    ),
    (layer("Power", "large", fields="power_param { scale: 5 }") + layer("ReLU6", "out", "large"), F.relu6(5 * X)),
    (layer("Permute", "out", fields="permute_param { order: [0, 2, 3, 1] }"), X.permute(0, 2, 3, 1)),
    (layer("Permute", "out", fields="permute_param { order: 2 }"), X.permute(2, 0, 1, 3)),
    (layer("Normalize", "out"), F.normalize(X.flatten(1)).view_as(X)),
    (
        layer("Normalize", "out", fields="norm_param { across_spatial: false eps: 2 scale_filler { value: 20 } }"),
        20 * X / (X.square().sum(1, keepdim=True) + 2).sqrt(),
    ),
    *[
        (
            layer(kind, "out", fields="convolution_param { num_output: 6 kernel_size: 2 weight_filler { value: 1 } }"),
            4 * F.avg_pool2d(X, 2, 1),
        )
        for kind in ("DepthwiseConvolution", "ConvolutionDepthwise")
    ],
    *[
        (
            layer("Interp", "out", fields=f"interp_param {{ {fields} }}"),
            F.interpolate(x, size, mode="bilinear", align_corners=True),
        )
        for fields, x, size in [
            ("zoom_factor: 4", X, 21),
            ("shrink_factor: 2", X, 3),
            ("shrink_factor: 2 zoom_factor: 3", X, 7),
            ("height: 12 width: 1", X, (12, 1)),
            ("zoom_factor: 2 pad_beg: -1 pad_end: -2", X[..., 1:4, 1:4], 5),
        ]
    ],
    (
        layer("Pooling", "small", fields="pooling_param { kernel_size: 2 stride: 2 }")
        + layer("Interp", "out", "small data"),
        F.interpolate(F.max_pool2d(X, 2), 6, mode="bilinear", align_corners=True),
    ),
    (layer("Upsample", "out", fields="upsample_param { scale: 3 }"), F.interpolate(X, 18)),
    (layer("Upsample", "out", fields="upsample_param { stride: 2 scale: 0.5 }"), F.interpolate(X, 12) / 2),
    (
        layer("Pooling", "small", fields='top: "mask" pooling_param { kernel_size: 2 stride: 2 }')
        + layer("Upsample", "out", "small mask"),
        F.max_unpool2d(*F.max_pool2d(X, 2, return_indices=True), 2),
    ),
]


def check_module(net, known):
    """`known` maps data, out and perhaps dout and din to Caffe's arrays."""
    x = torch.tensor(known["data"], requires_grad=True)
    with comet_graph.exact(net.eval()):
        y = net(x)
        np.testing.assert_allclose(y.detach(), known["out"], rtol=1e-4, atol=1e-4)
        if "dout" in known:
            y.backward(torch.tensor(known["dout"]))
            np.testing.assert_allclose(x.grad, known["din"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NETS)
def test_layers_match_caffe(name, tmp_path):
    text, marks = NETS[name]
    known = {key.split(":")[1]: ANSWERS[key] for key in ANSWERS if key.startswith(f"{name}:")}
    path, weights = write(tmp_path, text), None
    if re.search(r'layer { name: "(?!data)', text):
        weights = write(tmp_path, known["weights"].tobytes(), "net.caffemodel")

    model = caffe.read(path, weights=weights)
    [y] = run(model, known["data"])
    np.testing.assert_allclose(y, known["out"], rtol=1e-4, atol=1e-4)
    assert tuple(model.graph.outputs[0].shape[1:]) == y.shape[1:]
    assert (annotations.fixed_batch(model) is not None) == ("fixed" in marks)

    net = comet_graph.rewrite(path, weights=weights)
    check_module(net, known)
    if "fixed" in marks:
        with pytest.raises(comet_graph.CometError, match="depends on the batch size"):
            net(torch.tensor(known["data"][:1]))
    elif name != "batch_reindex":
        check_module(net, {"data": known["data"][:1], "out": known["out"][:1]})


@pytest.mark.parametrize("file", RULES)
def test_rules_match_caffe(file):
    path = DATA / "caffe-rules" / file
    stored = np.load(path.with_suffix(".npz"))
    known = {"data": stored["in:data"], "out": stored["out:out"], "dout": stored["dout:out"], "din": stored["din:data"]}
    weights = path.with_suffix(".caffemodel")
    np.testing.assert_allclose(run(caffe.read(path, weights=weights), known["data"])[0], known["out"], atol=1e-4)
    check_module(comet_graph.rewrite(path, weights=weights), known)


@pytest.mark.parametrize(("layers", "expected"), FORMULAS, ids=range(len(FORMULAS)))
def test_newer_layers_match_their_formulas(layers, expected, tmp_path):
    [y] = run(read_text(tmp_path, source([1, 6, 6, 6]) + layers), X.numpy())
    np.testing.assert_allclose(y, expected, atol=1e-5)
    check_module(comet_graph.rewrite(tmp_path / "net.prototxt"), {"data": X.numpy(), "out": expected})


def test_every_layer_type_has_a_case():
    rules = [(DATA / "caffe-rules" / file).read_text() for file in RULES]
    texts = [text for text, _ in [*NETS.values(), *FORMULAS]] + rules
    assert set(LAYER_TYPES) - {"PriorBox"} <= set(re.findall(r'type: "(\w+)"', "".join(texts)))  # see test_caffe_forks


def test_the_docs_name_every_layer():
    page = (Path(__file__).parents[2] / "docs" / "caffe.md").read_text()
    assert [name for name in LAYER_TYPES if f"`{name}`" not in page] == []
