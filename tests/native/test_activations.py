"""The CPU's smooth activations against PyTorch's in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from comet_graph import native

KINDS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def in_pytorch(kind, x, grad):
    y = KINDS[kind](x := x.detach().requires_grad_())
    return y.detach(), *torch.autograd.grad(y, x, grad)


@pytest.mark.parametrize("kind", KINDS)
def test_they_are_exact_to_float32s_rounding(kind):
    sizes = torch.cat([torch.linspace(0, 20, 40001), torch.logspace(-30, 12, 500)])
    x = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    grad = torch.linspace(0.5, 1, len(x))
    found = native.activate(x, kind), native.activation_gradient(grad, x, kind)
    wanted = in_pytorch(kind, x.double(), grad.double())
    torch.testing.assert_close(found, wanted, rtol=5e-7, atol=5e-7, equal_nan=True, check_dtype=False)


@pytest.mark.parametrize("kind", KINDS)
def test_an_overflow_stays_visible(kind):
    x = torch.tensor([math.inf, -math.inf])
    assert not native.activate(x, kind).isfinite().any()
    assert not native.activation_gradient(x, torch.tensor([1.0, -200.0]), kind).isfinite().any()


def test_any_layout():
    x, grad = torch.randn(2, 3, 5, 4, 7, generator=torch.Generator().manual_seed(0))
    last = x.contiguous(memory_format=torch.channels_last)
    for a, b in ((last, last + 1), (last, grad), (x[:, 1:], grad[:, 1:]), (x, grad[:1].expand_as(x)), (x[:0], x[:0])):
        found = native.activate(a, "gelu"), native.activation_gradient(b, a, "gelu")
        torch.testing.assert_close(found, in_pytorch("gelu", a, b))
