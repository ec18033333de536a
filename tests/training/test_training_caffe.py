"""Caffe's solvers and losses against its documented formulas, and its nets through the command line."""

from pathlib import Path

import numpy as np
import pytest
import torch
from training_cases import records, run_onnx, saved, stripes, stripes_file

from comet_graph.recipe import Loss, Recipe, Solver
from comet_graph.training.caffe_losses import FUNCTIONS
from comet_graph.training.optimizers import Stepper
from comet_graph.training.regime import settle
from comet_graph.training.settings import Settings

pytestmark = pytest.mark.usefixtures("no_curves")

NET = """
layer { name: "in" type: "Data" top: "data" top: "label" transform_param { scale: 0.0078125 mean_value: 128 %s }
        data_param { source: "gone_lmdb" batch_size: 12 } }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 6 kernel_size: 3 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE global_pooling: true } }
layer { name: "aux" type: "InnerProduct" bottom: "pool" top: "aux"
        inner_product_param { num_output: 3 weight_filler { type: "constant" } } }
layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" param { lr_mult: 1 } param { lr_mult: 0 }
        inner_product_param { num_output: 3 weight_filler { type: "constant" } } }
layer { name: "aux_loss" type: "SoftmaxWithLoss" bottom: "aux" bottom: "label" top: "aux_loss" loss_weight: 0.5 }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }
"""
SOLVER = 'base_lr: 0.2 momentum: 0.9 lr_policy: "step" gamma: 0.5 stepsize: 20 max_iter: 30 display: 10'


def test_a_net_trains_by_its_solver_losses_and_transform(cli):
    Path("net.prototxt").write_text(NET % "crop_size: 12 mirror: true")
    Path("solver.prototxt").write_text(SOLVER)
    assert "of 12" in cli("train", "net.prototxt", "--solver", "solver.prototxt", "--data", stripes_file())
    steps = records("runs/net", "train")
    assert [(r["step"], r["lr"]) for r in steps] == [(1, 0.2), (10, 0.2), (20, 0.2), (30, 0.1)]
    assert steps[0]["loss"] == pytest.approx(1.5 * np.log(3))
    assert records("runs/net", "validation")[-1]["accuracy"] == 1
    held_still = [tensor for name, tensor in saved("runs/net").weights.items() if name.startswith("fc")][:2]
    assert sorted(bool(tensor.any()) for tensor in held_still) == [False, True]

    x, y = stripes(9, seed=5)
    scores = run_onnx("runs/net/trained.onnx", (x[:, None, 2:14, 2:14] - np.float32(128)) / 128)
    assert (scores.argmax(1) == y).all()


def test_a_missing_mean_file_is_made_up_for_and_wrong_labels_are_refused(cli):
    Path("net.prototxt").write_text((NET % "").replace("mean_value: 128", 'mean_file: "gone.binaryproto"'))
    assert "gone.binaryproto" in cli("train", "net.prototxt", "--data", stripes_file(), "--steps", 1)
    assert "--classes 5" in cli("train", "net.prototxt", "--data", stripes_file(classes=5), "-o", "other", code=1)


def test_a_declared_shape_is_not_bent_to_the_data(cli):
    layers = NET[NET.index('layer { name: "conv"') : NET.index('layer { name: "aux_loss"')]
    Path("net.prototxt").write_text('input: "data" input_shape { dim: [1, 1, 8, 8] }' + layers)
    assert "takes (1, 8, 8)" in cli("train", "net.prototxt", "--data", stripes_file(), code=1)


def caffe_update(solver, rate, gradient, history):
    """From Caffe's solver tutorial. `history` holds two accumulators and the step count."""
    m, first, second = solver.momentum, *history[:2]
    history[2] += 1
    if solver.type in ("SGD", "Nesterov"):
        history[0] = m * first + rate * gradient
        return history[0] if solver.type == "SGD" else (1 + m) * history[0] - m * first
    if solver.type == "Adam":
        history[:2] = m * first + (1 - m) * gradient, solver.momentum2 * second + (1 - solver.momentum2) * gradient**2
        correction = np.sqrt(1 - solver.momentum2 ** history[2]) / (1 - m ** history[2])
        return rate * correction * history[0] / (np.sqrt(history[1]) + solver.delta)
    if solver.type == "AdaDelta":
        history[0] = m * first + (1 - m) * gradient**2
        update = gradient * np.sqrt((second + solver.delta) / (history[0] + solver.delta))
        history[1] = m * second + (1 - m) * update**2
        return rate * update
    decay = solver.rms_decay
    history[0] = first + gradient**2 if solver.type == "AdaGrad" else decay * first + (1 - decay) * gradient**2
    return rate * gradient / (np.sqrt(history[0]) + solver.delta)


@pytest.mark.parametrize("kind", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"])
@pytest.mark.parametrize("norm", ["L1", "L2"])
def test_solvers_step_as_caffe_does(kind, norm):
    solver = Solver(kind, 0.1, "step", gamma=0.3, stepsize=2, max_iter=6, momentum=0.9, weight_decay=0.1)
    solver.regularization_type, solver.clip_gradients, solver.delta = norm, 2.0, 0.01
    net, random = torch.nn.Linear(5, 1, bias=False).double(), np.random.default_rng(0)
    recipe = Recipe(solver, lr_mult={"weight": 2}, decay_mult={"weight": 3})
    stepper = Stepper(net, settle(Settings("data"), solver, 1, 1), recipe, torch.amp.GradScaler(enabled=False))
    weight, history = net.weight.detach().numpy().copy(), [0, 0, 0]
    for step in range(6):
        gradient = random.normal(size=(1, 5))
        net.weight.grad = torch.tensor(gradient)
        stepper.step(step)
        gradient *= min(1, 2 / np.linalg.norm(gradient))
        gradient += 0.3 * (weight if norm == "L2" else np.sign(weight))
        weight -= caffe_update(solver, 0.2 * 0.3 ** (step // 2), gradient, history)
    np.testing.assert_allclose(net.weight.detach(), weight, rtol=1e-4)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fixed", 1),
        ("step", 0.5**2),
        ("multistep", 0.5),
        ("exp", 0.5**6),
        ("inv", 4**-2),
        ("poly", 0.4**2),
        ("sigmoid", 1 / (1 + np.exp(-1.5))),
    ],
)
def test_rate_policies(policy, expected):
    solver = Solver("SGD", 1, policy, gamma=0.5, power=2, stepsize=3, stepvalue=[6, 7], max_iter=10)
    assert settle(Settings("data"), solver, 1, 1).rate(6) == pytest.approx(expected)


SCORES = np.array([[1.0, -2.0, 0.5], [0.0, 3.0, -1.0]])
OTHER = np.array([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]])
LOGS = SCORES - np.log(np.exp(SCORES).sum(1, keepdims=True))
SQUARED = ((SCORES - OTHER) ** 2).sum(1)


@pytest.mark.parametrize(
    ("kind", "fields", "bottoms", "expected"),
    [
        ("SoftmaxWithLoss", {}, [[2, 1]], -(LOGS[0, 2] + LOGS[1, 1]) / 2),
        ("SoftmaxWithLoss", {"ignore_label": 255}, [[2, 255]], -LOGS[0, 2]),
        ("SoftmaxWithLoss", {"ignore_label": 255, "normalization": "FULL"}, [[2, 255]], -LOGS[0, 2] / 2),
        ("InfogainLoss", {"infogain": np.ones((3, 3)).tolist()}, [[2, 1]], -LOGS.sum() / 2),
        ("EuclideanLoss", {}, [OTHER], SQUARED.sum() / 4),
        (
            "SigmoidCrossEntropyLoss",
            {"normalization": "BATCH_SIZE"},
            [OTHER],
            (np.log1p(np.exp(SCORES)) - SCORES * OTHER).sum() / 2,
        ),
        ("HingeLoss", {}, [[2, 1]], (2 + 0.5 + 1) / 2),
        ("HingeLoss", {"norm": "L2"}, [[2, 1]], (4 + 0.25 + 1) / 2),
        ("ContrastiveLoss", {"margin": 9}, [OTHER, [1, 0]], (SQUARED[0] + (9 - SQUARED[1] ** 0.5) ** 2) / 4),
        ("ContrastiveLoss", {"margin": 9, "legacy_version": True}, [OTHER, [1, 0]], (SQUARED[0] + 9 - SQUARED[1]) / 4),
        ("MultinomialLogisticLoss", {}, [[2, 1]], -np.log(0.5 * 3) / 2),
        ("Sum", {}, [], 1.5),
    ],
)
def test_losses(kind, fields, bottoms, expected):
    tensors = [torch.tensor(bottom, dtype=torch.float64) for bottom in (SCORES, *bottoms)]
    assert float(FUNCTIONS[kind](Loss("loss", kind, 1, [], **fields), *tensors)) == pytest.approx(expected)
