"""PyTorch's tools for averaged weights find a rewritten network's BatchNorms."""

import copy

import onnx_cases as cases
import torch
from torch import nn
from torch.optim import swa_utils

import comet_graph


def test_update_bn_gives_the_statistics_that_it_gives_the_original(tmp_path):
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU(), nn.Flatten(), nn.BatchNorm1d(16)
    )
    net = comet_graph.rewrite(cases.export(module, (torch.randn(2, 2, 4, 4),), tmp_path / "m.onnx", "script"))
    net.load_state_dict(module.state_dict())
    batches = [torch.randn(6, 2, 4, 4) * scale + 1 for scale in (1, 2, 3)]
    averaged = [swa_utils.AveragedModel(copy.deepcopy(model)).eval() for model in (net, module)]
    for model in averaged:
        swa_utils.update_bn(batches, model)
    for _ in range(2):  # the second time, each layer has had a step at its own momentum
        ours, theirs = (model.state_dict() for model in averaged)
        torch.testing.assert_close(ours, {name: x for name, x in theirs.items() if "tracked" not in name})
        for model in averaged:
            model.train()(batches[0])
