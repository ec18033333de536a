import math
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import comet_graph
from comet_graph import api, models
from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.passes.pipeline import lower

SMALL = [name for name in models.NAMES if models.NETWORKS[name].classes < 1000]


def run(model, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return session.run(None, {"input": x.numpy()})[0]


def state(model):
    values = model.graph.initializers.items()
    return {name: value for name, value in values if annotations.role(value) != annotations.Role.CONSTANT}


def torchvision_shapes(name):
    torchvision = pytest.importorskip("torchvision")
    with torch.device("meta"):
        reference = torchvision.models.get_model(name)
    shapes = {key: tuple(tensor.shape) for key, tensor in reference.state_dict().items() if tensor.is_floating_point()}
    return reference, shapes


@pytest.mark.parametrize("name", ["alexnet", "vgg16", "resnet18", "resnet50", "efficientnet_b0"])
def test_imagenet_networks_compute_what_torchvision_does(name, monkeypatch):
    reference, shapes = torchvision_shapes(name)
    with monkeypatch.context() as patch:  # drawing VGG's 138 M weights only to read their shapes would be slow
        patch.setattr(torch.Tensor, "normal_", lambda tensor, **_: tensor)
        assert {key: tuple(value.shape) for key, value in state(models.build(name)).items()} == shapes

    torch.manual_seed(0)
    size = 32 if name == "vgg16" else 64
    model = models.build(name, input_shapes={"input": (1, 3, size, size)})
    tensors = {key: torch.from_numpy(value.const_value.numpy()) for key, value in state(model).items()}
    for tensor in tensors.values():
        if tensor.ndim == 1:  # so that exchanging two biases or statistics would show
            tensor += 0.1 * torch.rand_like(tensor)
    if name in ("alexnet", "vgg16"):
        reference.avgpool = torch.nn.Identity()  # ours size the first linear layer to the input instead
    x = torch.randn(2, 3, size, size)
    expected = torch.func.functional_call(reference.eval(), tensors, x).numpy()
    assert np.linalg.norm(run(model, x) - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", SMALL)
def test_small_networks_take_other_shapes_and_class_counts(name):
    sizes = (13, 18, 9)[: len(models.NETWORKS[name].input_shape) - 1]
    model = models.build(name, input_shapes={"input": (1, 2, *sizes)}, classes=7)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    logits = run(model, torch.randn(3, 2, *sizes))
    assert logits.shape == ((3, 7, *sizes) if name == "climate_segmenter" else (3, 7))
    assert list(model.graph.outputs[0].shape)[1:] == list(logits.shape[1:])
    assert np.isfinite(logits).all() and logits.std() > 0


def gpt_logits(w, tokens):
    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, [384], w[f"{name}.weight"], w[f"{name}.bias"])

    x = w["embedding.weight"][tokens] + w["positions.weight"]
    for name in (f"blocks.{number}" for number in range(6)):
        h = norm(f"{name}.attention_norm", x)
        heads = [
            linear(f"{name}.{part}", h).unflatten(2, (6, 64)).transpose(1, 2) for part in ("query", "key", "value")
        ]
        x = x + linear(f"{name}.out", F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        x = x + linear(f"{name}.down", F.gelu(linear(f"{name}.up", norm(f"{name}.mlp_norm", x))))
    return norm("norm", x) @ w["embedding.weight"].T


def test_small_gpt_predicts_the_next_token_without_making_its_logits():
    options, tokens = {"input_shapes": {"input": (1, 9)}, "classes": 500}, torch.randint(500, (3, 9))
    net = comet_graph.rewrite("small_gpt", policy="lossless", **options)
    graph, weights = api.source_graph(net), dict(net.named_parameters())
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    assert [node.op_type for node in lower(graph).graph][-1] == "linear_cross_entropy"

    logits = gpt_logits(weights, tokens)
    loss, expected = net(tokens), F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert [loss.item(), run(graph, tokens)] == pytest.approx([expected.item()] * 2, rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(y, list(weights.values())) for y in (loss, expected)))
    scorer = comet_graph.rewrite("small_gpt", outputs=["logits"], **options)
    scorer.load_state_dict(net.state_dict())
    torch.testing.assert_close(scorer(tokens), logits)


def test_efficientnet_drops_more_paths_with_depth():
    ratios = [n.attributes["ratio"].value for n in models.build("efficientnet_b0").graph if n.op_type == "DropPath"]
    reference, _ = torchvision_shapes("efficientnet_b0")
    blocks = [module for module in reference.modules() if getattr(module, "use_res_connect", False)]
    assert ratios == pytest.approx([block.stochastic_depth.p for block in blocks])


def test_the_seed_decides_the_weights():
    def first_weight(seed):
        torch.manual_seed(seed)
        return models.build("fashion_cnn").graph.initializers["conv1.weight"].const_value.numpy()

    assert np.array_equal(first_weight(1), first_weight(1))
    assert not np.array_equal(first_weight(1), first_weight(2))


def test_the_first_loss_is_near_a_uniform_guess():
    torch.manual_seed(0)
    logits = torch.from_numpy(run(models.build("fashion_cnn"), torch.randn(64, 1, 28, 28)))
    assert torch.nn.functional.cross_entropy(logits, torch.arange(64) % 10) < 1.3 * math.log(10)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet19", {}, "resnet18"),
        ("alexnet", {"input_shapes": {"input": (1, 3, 28, 28)}}, "too small"),
        ("resnet18", {"input_shapes": {"data": (1, 3, 28, 28)}}, "only input is 'input'"),
        ("resnet18", {"input_shapes": {"input": (3, 28, 28)}}, "input=1,3,224,224"),
        ("fashion_cnn", {"classes": 0}, "at least 1"),
        ("small_gpt", {"input_shapes": {"input": (1, 1)}}, "at least 2 tokens"),
    ],
)
def test_refusals(name, options, message):
    with pytest.raises(CometError, match=message):
        models.build(name, **options)


def test_the_docs_list_every_network():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    for name, network in models.NETWORKS.items():
        assert f"| `{name}` | {'×'.join(map(str, network.input_shape))} | {network.classes} |" in page
