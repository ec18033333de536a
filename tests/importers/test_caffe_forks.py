"""What forks of Caffe add that takes more than a formula, and gradients that a net stops."""

import warnings

import numpy as np
import pytest
import torch
from caffe_helpers import caffemodel, layer, linear, names, read_text, run, source, write

import comet_graph
from comet_graph import CometError, CometWarning, recipe

F = torch.nn.functional


def convolution(name, bottom, fields, kind="Convolution", outputs=1):
    settings = f'num_output: {outputs} weight_filler {{ type: "xavier" }} {fields}'
    return layer(kind, name, bottom, f"convolution_param {{ {settings} }}")


def pooling(name, bottom, fields=""):
    return layer("Pooling", name, bottom, f"{fields} pooling_param {{ kernel_size: 2 stride: 2 }}")


def test_an_ssd_head_trains_at_any_batch(tmp_path):
    text = source([1, 3, 10, 20]) + convolution("features", "data", "kernel_size: 10 stride: 10", outputs=4)
    text += layer("Normalize", "unit", "features", "norm_param { across_spatial: false channel_shared: false }")
    text += layer("Permute", "last", "unit", "permute_param { order: [0, 2, 3, 1] }") + layer("Flatten", "loc", "last")
    boxes = "min_size: 6 max_size: 9 aspect_ratio: 2 clip: true variance: [0.1, 0.1, 0.2, 0.2]"
    text += layer("PriorBox", "boxes", "unit data", f"prior_box_param {{ {boxes} }}")
    text += layer("Concat", "priors", "boxes boxes", "concat_param { axis: 2 }")
    weight, bias, scale, x = torch.randn(4, 3, 10, 10), torch.randn(4), torch.randn(4), torch.randn(3, 3, 10, 20)
    weights = write(tmp_path, caffemodel({"features": [weight, bias], "unit": [scale]}), "net.caffemodel")
    net = comet_graph.rewrite(write(tmp_path, text), weights=weights)
    loc, priors = net(x)
    torch.testing.assert_close(loc, (F.normalize(F.conv2d(x, weight, bias, 10)).movedim(1, 3) * scale).flatten(1))
    # The first cell's corners, as OpenCV 4.14 gives them.
    cell = [[0.1, 0.2, 0.4, 0.8], [0.0663, 0.1326, 0.4337, 0.8674], [0.0379, 0.2879, 0.4621, 0.7121]]
    cell += [[0.1439, 0.0757, 0.3561, 0.9243]]
    corners = np.array([cell, np.add(cell, [0.5, 0, 0.5, 0])] * 2).ravel()
    np.testing.assert_allclose(priors, [[corners, [0.1, 0.1, 0.2, 0.2] * 16]], atol=1e-4)
    loc.sum().backward()
    assert all(parameter.grad.any() for parameter in net.parameters())


def test_segnet_unpools_an_odd_size_with_its_gradient(tmp_path):
    text = source([1, 2, 5, 6]) + pooling("small", "data", 'top: "mask"')
    text += layer("Upsample", "out", "small mask", "upsample_param { scale: 2 pad_out_h: true }")
    x = torch.randn(3, 2, 5, 6, requires_grad=True)
    got = comet_graph.rewrite(write(tmp_path, text))(x)
    want = F.max_unpool2d(*F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), 2, output_size=(5, 6))
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


def side_output(pad, crop):
    """HED's second side output."""
    text = source([1, 1, 8, 8]) + convolution("first", "data", f"kernel_size: 3 pad: {pad}")
    text += layer("ReLU", "relu", "first", top="first") + pooling("small", "first")
    return text + convolution("up", "small", "kernel_size: 4 stride: 2", "Deconvolution") + crop


@pytest.mark.parametrize(
    ("pad", "fields", "offset"), [(35, "", 35), (1, "", 1), (35, "crop_param { axis: 2 }", None)], ids=str
)
def test_a_bare_crop_warns_where_the_forks_would_align_it(pad, fields, offset, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        read_text(tmp_path, side_output(pad, layer("Crop", "out", "up data", fields)))
    assert [
        f"'out' is shifted until you add `crop_param {{ offset: {offset} }}`" in str(w.message) for w in caught
    ] == [True] * bool(offset)


def test_a_bare_crop_that_is_aligned_already_is_quiet(tmp_path):
    text = source([1, 1, 7, 7]) + pooling("small", "data")
    text += convolution("up", "small", "kernel_size: 2 stride: 2", "Deconvolution") + layer("Crop", "out", "up data")
    with warnings.catch_warnings(action="error", category=CometWarning):
        assert read_text(tmp_path, text).graph.outputs[0].shape[2:] == (7, 7)


def test_a_crop_in_the_old_format_is_aligned(tmp_path):
    text = side_output(35, 'layers { name: "out" type: CROP bottom: "up" bottom: "data" top: "out" }')
    up, out = run(read_text(tmp_path, text, outputs=["up", "out"]), np.random.rand(1, 1, 8, 8).astype(np.float32))
    np.testing.assert_array_equal(out, up[..., 35:43, 35:43])


def test_propagate_down_stops_one_path(tmp_path):
    text = source([1, 4]) + linear("shared") + linear("stopped", "shared") + linear("open", "shared")
    text += layer("Eltwise", "out", "stopped open", "propagate_down: [false, true]")
    comet_graph.export_onnx(comet_graph.rewrite(write(tmp_path, text), tmp_path / "out"), tmp_path / "again.onnx")
    for net in (comet_graph.load(tmp_path / "out"), comet_graph.rewrite(tmp_path / "again.onnx")):
        w, x = dict(net.named_parameters()), torch.randn(5, 4, requires_grad=True)
        with comet_graph.exact(net):
            net(x).sum().backward()
        torch.testing.assert_close(x.grad, torch.ones(5, 3) @ w["open.weight"] @ w["shared.weight"])
        assert [name for name, p in w.items() if not p.requires_grad] == ["stopped.weight", "stopped.bias"]


@pytest.mark.parametrize("has_other_loss", [False, True])
def test_propagate_down_stops_a_loss(has_other_loss, tmp_path):
    text = source([1, 4]) + linear("student") + linear("teacher")
    text += layer("EuclideanLoss", "copy", "student teacher", "propagate_down: [true, false]")
    text += layer("EuclideanLoss", "other", "teacher student") * has_other_loss
    model = read_text(tmp_path, text)
    assert names(model.graph.outputs)[:2] == ["student", "teacher"]
    net = comet_graph.rewrite(tmp_path / "net.prototxt")
    outputs = dict(zip(net.output_names, net(torch.randn(2, 4)), strict=True))
    flows = [[outputs[name].requires_grad for name in loss.bottoms] for loss in recipe.get_recipe(model).losses]
    assert flows == [[True, False]] + [[True, True]] * has_other_loss


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        ("ReLU", "propagate_down: [true, false]", "one propagate_down for each"),
        ("Permute", "permute_param { order: [1, 1] }", "at most once"),
        ("Upsample", "", "default scale"),
        ("Upsample", "upsample_param { scale: 1.5 }", "whole number"),
        ("Upsample", "upsample_param { scale: 100000 }", "limit"),
        ("Interp", "", "zoom_factor"),
        ("Interp", "interp_param { zoom_factor: 2 pad_beg: 1 }", "0 or negative"),
        ("PriorBox", "prior_box_param { min_size: 3 }", "image's size"),
        ("PriorBox", "prior_box_param { img_size: 9 min_size: 3 max_size: 2 }", "larger max_size"),
        ("ReLU6", "relu6_param { negative_slope: 0.1 }", "negative_slope"),
    ],
)
def test_bad_settings_are_refused_with_their_place(kind, fields, message, tmp_path):
    with pytest.raises(CometError, match=f"line 2, layer 'out'.*{message}"):
        read_text(tmp_path, source([1, 2, 4, 4]) + layer(kind, "out", fields=fields))
