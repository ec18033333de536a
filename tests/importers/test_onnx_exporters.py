"""Real files from both of PyTorch's exporters, and public files from others, through `rewrite`."""

import copy
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_cases as cases
import pytest
import torch
from torch import nn

import comet_graph

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "onnx"


class Mixed(nn.Module):
    """Convolutions, three kinds of norm, a class token, time-first attention and a tied layer, all fresh."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(1, 3, 1, 1))
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, momentum=0.3), nn.ReLU())
        self.body = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8))
        self.token, self.gamma = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.ones(8))
        self.norm, self.attention = nn.LayerNorm(8), nn.MultiheadAttention(8, 2)
        self.twice, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        x = self.body(self.stem(x - self.mean)).flatten(2).transpose(1, 2)
        x = self.norm(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)).transpose(0, 1)
        x = self.attention(x, x, x, need_weights=False)[0][0] * self.gamma
        return self.head(self.twice(self.twice(x).tanh()))


@pytest.mark.parametrize(("style", "batch"), [("script", 1), ("dynamo", 2)])
def test_training_matches_the_original_module(tmp_path, style, batch):
    torch.manual_seed(0)
    plain = Mixed()
    path = cases.export(plain, (torch.randn(batch, 3, 6, 6),), tmp_path / "m.onnx", style)
    with warnings.catch_warnings(action="error", category=comet_graph.CometWarning):
        net = comet_graph.rewrite(path)
    assert dict(net.named_parameters()).keys() == dict(plain.named_parameters()).keys()
    plain.load_state_dict(net.state_dict(), strict=False)
    x = torch.randn(5, 3, 6, 6)
    for mode in (True, False):
        with comet_graph.exact(net):
            for module in (net, plain):
                module.train(mode).zero_grad()
                module(x).square().sum().backward()
        got, want = ({name: p.grad for name, p in module.named_parameters()} for module in (net, plain))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(
        net.state_dict(), {k: v for k, v in plain.state_dict().items() if "num_batches" not in k}
    )


@pytest.mark.parametrize("style", ["script-default", "dynamo-default"])
def test_default_exports_warn_and_still_train(tmp_path, style):
    torch.manual_seed(0)
    plain, x = Mixed().eval(), torch.randn(5, 3, 6, 6)
    path = cases.export(copy.deepcopy(plain), (x[:1],), tmp_path / "m.onnx", style)
    with pytest.warns(comet_graph.CometWarning, match="folded"):
        net = comet_graph.rewrite(path)
    y = net(x)
    torch.testing.assert_close(y, plain(x), atol=1e-5, rtol=1e-4)
    y.sum().backward()
    assert all(p.grad is not None for p in net.parameters())
    matrices = [[p.numel() for p in module.parameters() if p.squeeze().dim() > 1] for module in (net, plain)]
    assert sum(matrices[0]) == sum(matrices[1])


@pytest.mark.parametrize("style", ["script", "dynamo"])
def test_random_layers_follow_the_mode(tmp_path, style):
    depth = pytest.importorskip("torchvision").ops.StochasticDepth(0.5, "row")
    # The TorchScript exporter refuses channel dropout.
    plain = nn.Sequential(depth, nn.Dropout2d(0.5) if style == "dynamo" else nn.Dropout(0.5))
    net = comet_graph.rewrite(cases.export(plain, (torch.ones(1, 16, 2, 2),), tmp_path / "m.onnx", style))
    x = torch.ones(64, 16, 2, 2)
    assert torch.equal(net.eval()(x), x)
    torch.manual_seed(0)
    y = net.train()(x)
    survivors = y[y.flatten(1).any(1)]
    assert set(y.unique().tolist()) == {0, 4} and 16 < len(survivors) < 48
    assert not torch.equal(survivors[0], survivors[1])
    assert torch.equal(y.amin((2, 3)), y.amax((2, 3))) == (style == "dynamo")


def test_an_exported_file_can_be_read_again(tmp_path):
    comet_graph.export_onnx(comet_graph.rewrite("fashion_cnn"), tmp_path / "m.onnx")
    first, fresh = (comet_graph.rewrite(tmp_path / "m.onnx", reinit=flag) for flag in (False, True))
    assert first.state_dict().keys() == fresh.state_dict().keys()
    assert not torch.equal(next(first.parameters()), next(fresh.parameters()))


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public models are not beside the checkout")
@pytest.mark.parametrize("file", ["cntk_mnist.onnx", "paddle_ppocr_cls.onnx", "torch12_ultraface.onnx"])
def test_public_models(file):
    entry = next(entry for entry in json.loads((PUBLIC / "manifest.json").read_text()) if entry["file"] == file)
    ((_, *shape),) = entry["input_shapes"].values()
    net, x = comet_graph.rewrite(PUBLIC / file).eval(), cases.random(2, *shape)
    want = [cases.run(onnx.load(PUBLIC / file), row[None])[-1] for row in x]
    with torch.no_grad():
        got = net(torch.tensor(x))
    np.testing.assert_allclose(got[-1] if isinstance(got, tuple) else got, np.concatenate(want), atol=1e-3, rtol=1e-3)
    assert 1 <= sum(p.numel() for p in net.parameters()) / entry["weight_elements"] < 1.05
