"""The typical size: what it must ignore, and that the back ends agree on it."""

# ruff: noqa: F811  (the `device` fixture)
import math

import pytest
import torch
from cuda_places import device  # noqa: F401

from comet_graph import codec
from comet_graph.codec import reference
from comet_graph.errors import CometError


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e30])
@pytest.mark.parametrize("share", [0.0, 0.01, 0.7])
def test_sentinels_leave_the_rms_of_the_rest(size, share):
    x = normal(64, 4096) * size
    for sentinel in (-9999 * size, torch.finfo(x.dtype).min, -math.inf, math.nan):
        x[:, : int(4096 * share)] = sentinel
        assert codec.typical_step(x, 0.5) == pytest.approx(0.5 * size, rel=0.15, abs=0)


@pytest.mark.parametrize("channels", [2, 3, 64, 1024])
def test_no_channel_is_favoured(channels):
    x = torch.zeros(1024, channels)
    x[:, 1::2] = 1
    assert codec.typical_step(x, 1.0) == pytest.approx(x.square().mean().sqrt().item(), rel=0.06)


def test_scales_and_limits():
    scales = torch.tensor([1e-3, 1.0, 4.0, 100.0])
    x = normal(8, 4, 9, 9).sign() * 2 * scales.view(4, 1, 1)
    for laid_out in (x, x.contiguous(memory_format=torch.channels_last)):
        step = codec.typical_step(laid_out, 0.5, scales, torch.tensor([1.5]), 10.0)
        torch.testing.assert_close(step, torch.tensor([1e-3, 1.0, 10 / 8, 10 / 200]))
    assert codec.typical_step(torch.tensor([3.0, -4.0, 0.0, 0.0]), 2.0) == 5
    assert 0 < codec.typical_step(torch.zeros(5), 0.2) < 1e-29
    assert codec.typical_step(x.to("meta"), 0.5, scales.to("meta")).shape == (4,)
    with pytest.raises(CometError, match="one float32"):
        codec.typical_step(x, 0.5, most=scales)


def check_against_the_reference(dtype, device):
    for shape in [(1, 1), (5, 3), (31, 33), (7, 40, 9, 5), (3, 2, 5000)]:
        for kind in ("normal", "wide", "zeros", "nan", "largest"):
            x = normal(*shape)
            x = {"wide": (6 * x).exp(), "zeros": x * 0, "nan": x.log()}.get(kind, x).to(dtype)
            x = x.fill_(torch.finfo(dtype).max) if kind == "largest" else x
            x = x.movedim(1, -1).contiguous().movedim(-1, 1) if len(shape) == 4 else x
            for scales, *limits in [(None, math.inf, math.inf), (normal(shape[1]).relu(), torch.tensor([0.7]), 2.0)]:
                arguments = [a.to(device) if torch.is_tensor(a) else a for a in (x, 3.0, scales, *limits)]
                found = torch.as_tensor(codec.typical_step(*arguments)).flatten().cpu()
                assert found.isfinite().all()
                torch.testing.assert_close(found, reference.typical_step(x, 3.0, scales, *limits), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_the_cpu_agrees_with_the_reference(dtype):
    check_against_the_reference(dtype, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cuda_agrees_with_the_reference(dtype, device):
    check_against_the_reference(dtype, device)
