"""The kernels' short routes for tiles, on every stretch of a small input, against plain PyTorch."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from comet_graph import codec
from comet_graph.runtime.kernels.gates import LeakyRelu
from comet_graph.runtime.kernels.resize import Resize
from comet_graph.runtime.tiles import Part, take


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("scales", [(2.0,), (3.0, 2.0), (4.0, 1.0, 3.0), (2.4, 2.0), (2.0, 41.0)])
@pytest.mark.parametrize("rows", [1, 2])
def test_repeating_pixels(mode, scales, rows):
    x = normal(rows, 3, *[3] * len(scales)).requires_grad_()
    y, kernel = F.interpolate(x, scale_factor=scales, mode=mode), Resize(scales, mode, 0)
    kernel.shapes = [tuple(x.shape)]
    for span in itertools.combinations(range(y.shape[2] + 1), 2):
        part = Part(None, 2, span)
        reached, grad = Part(None, 2, kernel.reach(part, kernel.shapes)), normal(*take(y, part).shape)
        grad = grad.movedim(1, -1).contiguous().movedim(-1, 1)
        tile, (expected,) = take(x.detach(), reached), torch.autograd.grad(take(y, part), x, grad, retain_graph=True)
        assert kernel.replay(part, [tile]).equal(take(y, part))
        torch.testing.assert_close(kernel.backward(part, grad, [tile], None, [True])[0], take(expected, reached))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_gate_across_the_tiles_that_it_was_packed_in(layout, monkeypatch):
    x, kernel = normal(1, 3, 7, 5).contiguous(memory_format=layout), LeakyRelu(0.1)
    kernel.has_backward = True
    for part in (Part(None, 2, span) for span in ((0, 3), (3, 4), (4, 7))):
        kernel.forward(part, [take(x, part)])
    if layout is torch.channels_last:
        monkeypatch.setattr(codec.exact, "unpack_mask", None)
    for part in (Part(None, 2, span) for span in itertools.combinations(range(8), 2)):
        assert kernel.replay(part, [take(x, part).clone()]).equal(F.leaky_relu(take(x, part), 0.1))
