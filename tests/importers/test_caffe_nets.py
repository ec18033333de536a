"""Whole nets: inputs, phases, outputs, weights, fillers and the training recipe."""

import math
import warnings

import numpy as np
import onnx_ir as ir
import pytest
import torch
from caffe_helpers import DATA, array, blob, caffemodel, layer, linear, names, read_text, run, source, write

from comet_graph import recipe
from comet_graph.errors import CometError, CometWarning
from comet_graph.importers import caffe
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role

RNG = np.random.default_rng(0)
W, B, X = (RNG.standard_normal(shape, np.float32) for shape in [(3, 4), (3,), (5, 4)])
RELU = layer("ReLU", "out")
TRAINING = DATA / "caffe-training"

pytestmark = pytest.mark.filterwarnings("error::comet_graph.errors.CometWarning")


def weights_file(folder, version=2, **layers):
    return write(folder, caffemodel(layers, version), "net.caffemodel")


@pytest.mark.parametrize(
    "declaration",
    [
        source([10, 3, 5, 5]),
        'input: "data" input_dim: 10 input_dim: 3 input_dim: 5 input_dim: 5\n',
        'input: "data" input_shape { dim: 10 dim: 3 dim: 5 dim: 5 }\n',
        'input: ["other", "data"] input_dim: [10, 1, 1, 1, 10, 3, 5, 5]\n',
        layer("Input", "other", "", 'top: "data" input_param { shape { dim: [10, 3, 5, 5] } }'),
        layer("MemoryData", "data", "", "memory_data_param { batch_size: 10 channels: 3 height: 5 width: 5 }"),
        layer("DummyData", "data", "", "dummy_data_param { num: 10 channels: 3 height: 5 width: 5 }"),
        layer("DummyData", "data", "", "dummy_data_param { shape { dim: [10, 3, 5, 5] } }"),
        layer("ImageData", "data", "", 'top: "label" image_data_param { new_height: 5 new_width: 5 }'),
        layer("Data", "data", "", "transform_param { crop_size: 5 mean_value: [1, 2, 3] }"),
    ],
)
def test_every_way_of_declaring_an_input(declaration, tmp_path):
    [value] = read_text(tmp_path, declaration + RELU).graph.inputs
    assert (value.name, value.shape) == ("data", ir.Shape(["batch", 3, 5, 5]))


@pytest.mark.parametrize(
    ("declaration", "given"),
    [
        (source([1, 1]), {"data": (2, 3, 5, 5)}),
        ('input: "data"\n', {"data": (2, 3, 5, 5)}),
        (layer("HDF5Data", "data", "", 'top: "label"'), {"data": (2, 3, 5, 5), "label": (2,)}),
        (layer("Python", "data", "", 'top: "label" python_param { module: "m" }'), {"data": (2, 3, 5, 5)}),
        (layer("Data", "data", "", "data_param { crop_size: 5 }"), {"*": (1, 3, 8, 8)}),
    ],
)
def test_given_shapes(declaration, given, tmp_path):
    [value] = read_text(tmp_path, declaration + RELU, input_shapes=given).graph.inputs
    assert value.shape == ir.Shape(["batch", 3, 5, 5])


def test_a_batch_that_a_converter_wrote_into_reshape_is_free(tmp_path):
    text = source([1, 2, 2]) + layer("Reshape", "out", fields="reshape_param { shape { dim: 1 dim: -1 } }")
    model = read_text(tmp_path, text, input_shapes={"data": (2, 2, 2)})
    np.testing.assert_array_equal(run(model, X.reshape(5, 2, 2))[0], X)


@pytest.mark.parametrize("version", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_version_of_caffemodel(version, dtype, tmp_path):
    weights = weights_file(tmp_path, version, fc=[W.astype(dtype), B.astype(dtype)], unused=[B])
    model = read_text(tmp_path, source([1, 4]) + linear("fc"), weights=weights)
    np.testing.assert_allclose(run(model, X)[0], X @ W.T + B, atol=1e-5)


def test_v1_layers_with_their_multipliers_and_sharing(tmp_path):
    text = """input: "data" input_shape { dim: [1, 3] }
    layers { name: "a" type: INNER_PRODUCT bottom: "data" top: "a" param: "w" blobs_lr: [3, 0] weight_decay: 2
             inner_product_param { num_output: 3 } }
    layers { name: "b" type: INNER_PRODUCT bottom: "a" top: "b" param: "w" inner_product_param { num_output: 3 } }
    layers { name: "loss" type: EUCLIDEAN_LOSS bottom: "b" bottom: "data" }"""
    w = W[:, :3]
    model = read_text(tmp_path, text, weights=weights_file(tmp_path, 1, a=[w, B], b=[w, -B]))
    np.testing.assert_allclose(run(model, X[:, :3])[0], (X[:, :3] @ w.T + B) @ w.T - B, atol=1e-5)
    roles = {name: annotations.role(value) for name, value in model.graph.initializers.items()}
    assert roles == {"a.weight": Role.PARAMETER, "a.bias": Role.FROZEN, "b.bias": Role.PARAMETER}
    found = recipe.get_recipe(model)
    assert (found.lr_mult, found.decay_mult) == ({"a.weight": 3}, {"a.weight": 2})


def test_lr_mult_0_freezes_only_in_a_net_that_is_meant_for_training(tmp_path):
    text = source([1, 4]) + linear("fc", fields="param { lr_mult: 0 }")
    with pytest.warns(CometWarning, match="despite lr_mult 0.*: fc"):
        assert annotations.role(read_text(tmp_path, text).graph.initializers["fc.weight"]) == Role.PARAMETER
    model = read_text(tmp_path, text, solver=write(tmp_path, "base_lr: 1", "solver.prototxt"))
    assert annotations.role(model.graph.initializers["fc.weight"]) == Role.FROZEN


def test_a_shared_parameter_is_found_under_its_other_layer(tmp_path):
    shared = 'param { name: "w" } param { name: "b" }'
    text = source([1, 4]) + linear("left", fields=shared) + linear("right", fields=shared)
    model = read_text(tmp_path, text, weights=weights_file(tmp_path, left=[W, B]), outputs=["right"])
    np.testing.assert_allclose(run(model, X)[0], X @ W.T + B, atol=1e-5)


def test_a_layer_without_a_name_finds_its_weights(tmp_path):
    text = source([1, 4]) + linear("fc").replace('name: "fc"', "")
    model = read_text(tmp_path, text, weights=weights_file(tmp_path, **{"": [W, B]}))
    assert np.array_equal(array(model, "fc.weight"), W)


def test_weights_spelled_out_in_the_prototxt(tmp_path):
    model = read_text(tmp_path, source([1, 2]) + layer("Bias", "b", fields="blobs { shape { dim: 2 } data: [1, 2] }"))
    assert array(model, "b.bias").tolist() == [1, 2]


def test_fine_tuning_keeps_the_filler_of_a_renamed_layer(tmp_path):
    text = source([1, 4]) + linear("fc") + linear("new", "fc", filler="weight_filler { value: 7 }")
    with pytest.warns(CometWarning, match="no weights for these layers.*: new"):
        model = read_text(tmp_path, text, weights=weights_file(tmp_path, fc=[W, B]))
    assert np.array_equal(array(model, "fc.weight"), W) and (array(model, "new.weight") == 7).all()


def test_outputs_take_the_last_write_and_drop_the_rest(tmp_path):
    text = source([1, 4]) + layer("Input", "rois", "") + layer("TanH", "a") + layer("ReLU", "r", "a", top="a")
    text += layer("AbsVal", "b") + layer("ROIPooling", "pooled", "a rois", "roi_pooling_param { pooled_w: 2 }")
    model = read_text(tmp_path, text, outputs=["b", "a"])
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["data"], ["b", "a"])
    np.testing.assert_allclose(run(model, X), [np.abs(X), np.tanh(X).clip(0)], atol=1e-6)


def test_an_input_keeps_its_name_when_written_in_place(tmp_path):
    model = read_text(tmp_path, source([1, 4]) + layer("ReLU", "r", top="data") + layer("AbsVal", "out"))
    assert names(model.graph.inputs) == ["data"]
    np.testing.assert_array_equal(run(model, X)[0], X.clip(0))


STAGED = (
    source([1, 4])
    + layer("ReLU", "always")
    + layer("ReLU", "test", fields="include { phase: TEST }")
    + layer("ReLU", "staged", fields='include { stage: "a" stage: "b" } include { min_level: 2 max_level: 3 }')
    + layer("ReLU", "unstaged", fields='exclude { stage: "a" not_stage: "b" }')
)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("", ["always", "unstaged"]),
        ("phase: TEST", ["always", "test", "unstaged"]),
        ('stage: "a"', ["always"]),
        ('stage: ["a", "b"]', ["always", "staged", "unstaged"]),
        ("level: 3", ["always", "staged", "unstaged"]),
        ("level: 4", ["always", "unstaged"]),
    ],
)
def test_phases_stages_and_levels(state, expected, tmp_path):
    assert names(read_text(tmp_path, f"state {{ {state} }}\n{STAGED}").graph.outputs) == expected
    solver = write(tmp_path, f"base_lr: 1 train_state {{ {state} }}", "solver.prototxt")
    assert names(read_text(tmp_path, STAGED, solver=solver).graph.outputs) == expected


def test_another_state_is_used_with_a_warning_when_training_is_not_enough(tmp_path):
    with pytest.warns(CometWarning, match="TEST phase"):
        assert names(read_text(tmp_path, STAGED, outputs=["test"]).graph.outputs) == ["test"]
    text = layer("Input", "data", "", 'include { stage: "deploy" } input_param { shape { dim: 1 } }') + RELU
    with pytest.warns(CometWarning, match="stage 'deploy'"):
        assert names(read_text(tmp_path, text).graph.outputs) == ["out"]


NORMALISED = (
    source([1, 4])
    + layer("BatchNorm", "bn", fields="batch_norm_param { use_global_stats: true } param { lr_mult: 0 }")
    + layer("Scale", "scale", "bn", "scale_param { bias_term: true }", top="bn")
)


def test_batch_norm_and_scale_become_one_node(tmp_path):
    weights = weights_file(tmp_path, bn=[X[0], X[1] ** 2, np.float32([4])], scale=[X[2], X[3]])
    model = read_text(tmp_path, NORMALISED, weights=weights)
    [node] = model.graph
    assert names(node.inputs) == ["data", "scale.weight", "scale.bias", "bn.running_mean", "bn.running_var"]
    assert [annotations.role(value) for value in node.inputs[1:]] == [Role.PARAMETER] * 2 + [Role.BUFFER] * 2
    assert annotations.has_frozen_statistics(node) and node.attributes["momentum"].value == pytest.approx(0.999)

    fresh = read_text(tmp_path, NORMALISED, weights=weights, reinit=True)
    assert not annotations.has_frozen_statistics(fresh.graph[0])
    assert fresh.graph[0].attributes["momentum"].value == pytest.approx(0.9)
    np.testing.assert_allclose(run(fresh, X)[0], X, atol=1e-4)


def test_a_net_without_weights_or_fillers_starts_usable_and_says_so(tmp_path):
    with pytest.warns(CometWarning) as caught:
        model = read_text(tmp_path, NORMALISED + linear("fc", "bn", outputs=4000, filler=""))
    assert "--reinit" in str(caught[0].message) and "He initialisation" in str(caught[1].message)
    assert array(model, "fc.weight").std() == pytest.approx(math.sqrt(2 / 4), rel=0.05)
    assert array(model, "bn.running_var").tolist() == [1] * 4


@pytest.mark.parametrize(
    ("filler", "mean", "std"),
    [
        ("value: 2", 2, 0),
        ('type: "gaussian" mean: 1 std: 0.1', 1, 0.1),
        ('type: "gaussian" sparse: 100', 0, 0.5),
        ('type: "uniform" min: 1 max: 3', 2, 3**-0.5),
        ('type: "xavier"', 0, 0.1),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 0.05),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 250) ** 0.5),
        ('type: "positive_unitball"', 0.01, 0.01 * 3**-0.5),
    ],
)
def test_fillers(filler, mean, std, tmp_path):
    text = source([1, 100]) + linear("fc", outputs=400, filler=f"weight_filler {{ {filler} }}")
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(array(read_text(tmp_path, text), "fc.weight"))
    assert np.array_equal(*draws)
    assert draws[0].mean() == pytest.approx(mean, abs=0.03 * std) and draws[0].std() == pytest.approx(std, rel=0.03)


@pytest.mark.parametrize("settings", ['group: 2 weight_filler { type: "bilinear" }', ""])
def test_a_fixed_deconvolution_interpolates(settings, tmp_path):
    fields = f"param {{ lr_mult: 0 }} convolution_param {{ num_output: 2 kernel_size: 4 stride: 2 pad: 1 {settings} }}"
    x = torch.randn(1, 2, 4, 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        [y] = run(read_text(tmp_path, source(x.shape) + layer("Deconvolution", "up", fields=fields)), x.numpy())
    expected = torch.nn.functional.interpolate(x, scale_factor=2, mode="bilinear")
    np.testing.assert_allclose(y[..., 1:-1, 1:-1], expected[..., 1:-1, 1:-1], atol=1e-5)
    assert any("bilinearly" in str(warning.message) for warning in caught) == (not settings)


def test_a_training_net_and_its_solver_give_the_stored_recipe():
    model = caffe.read(TRAINING / "solver.prototxt", input_shapes={"data": (1, 1, 8, 8), "label": (1,)})
    assert (names(model.graph.inputs), names(model.graph.outputs)) == (["data"], ["early", "logits", "penalty"])
    found = recipe.get_recipe(ir.from_proto(ir.to_proto(model)))
    stored = recipe.from_json((TRAINING / "recipe-1.json").read_text())
    assert vars(found) | {"train": stored.train, "test": stored.test} == vars(stored)  # format 1 has no sources
    assert [(loss.type, loss.weight, loss.bottoms, loss.labels) for loss in found.losses] == [
        ("HingeLoss", 0.3, ["early", "label"], ["label"]),
        ("SoftmaxWithLoss", 1, ["logits", "label"], ["label"]),
        ("Sum", 0.01, ["penalty"], []),
    ]
    assert (found.losses[0].norm, found.losses[1].ignore_label) == ("L2", 255)
    for one in (found, stored):
        assert [*vars(one.train).values()][:7] == [["data", "label"], 16, 0.00390625, [33], None, 8, True]
        assert [*vars(one.test).values()][:7] == [["data", "label"], 50, 0.00390625, [33], None, 8, False]
    assert (found.solver.type, found.solver.base_lr, found.solver.stepvalue) == ("Nesterov", 0.01, [100, 150])
    assert (found.lr_mult, found.decay_mult) == ({"conv.bias": 2}, {"conv.bias": 0})


def test_losses_follow_the_chosen_outputs():
    model = caffe.read(TRAINING / "net.prototxt", input_shapes={"*": (1, 1, 9, 9)}, outputs=["logits"])
    assert [loss.name for loss in recipe.get_recipe(model).losses] == ["loss"]


def test_a_solver_may_hold_its_nets_and_name_its_weights(tmp_path):
    weights_file(tmp_path / "job", fc=[W, B])
    test_net = layer("Data", "data", "", "data_param { batch_size: 7 }")
    text = f"""base_lr: 1 solver_type: ADAM weights: "job/net.caffemodel"
    train_net_param {{ {source([1, 4]) + linear("fc")} }} test_net_param {{ {test_net} }}"""
    model = caffe.read(write(tmp_path, text, "job/solver.prototxt"))
    assert np.array_equal(array(model, "fc.weight"), W)
    assert (recipe.get_recipe(model).solver.type, recipe.get_recipe(model).test.batch_size) == ("Adam", 7)


def test_files_that_layers_name_are_found_beside_the_net(tmp_path):
    write(tmp_path, blob(X.reshape(1, 5, 4), legacy=True), "mean.binaryproto")
    write(tmp_path, blob(np.eye(3, dtype=np.float32), legacy=True), "gain.binaryproto")
    text = layer("Data", "data", "", 'top: "label" transform_param { mean_file: "examples/mean.binaryproto" }')
    text += linear("fc") + layer("InfogainLoss", "l", "fc label", 'infogain_loss_param { source: "gain.binaryproto" }')
    found = recipe.get_recipe(read_text(tmp_path, text, input_shapes={"data": (1, 1, 5, 4)}))
    assert np.array_equal(caffe.read_mean(found.train.mean_file), X[None])
    assert found.losses[0].infogain == np.eye(3).tolist()


@pytest.mark.parametrize(("text", "message"), [('{"version": 9}', "format 9"), ("[", "damaged"), ("{}", "damaged")])
def test_a_recipe_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(CometError, match=message):
        recipe.from_json(text)
