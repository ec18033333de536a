"""Each fast route for a convolution on a CPU gives what PyTorch's own call gives in float64."""

import random

import pytest
import torch

from comet_graph import native
from comet_graph.runtime.kernels import cpu_convolution
from comet_graph.runtime.kernels.base import channels_last


@pytest.mark.parametrize("route", ["planes", "transposed planes", "weight by planes", "channels first", "unfolded"])
@pytest.mark.parametrize("large", [False, True])
def test_routes(monkeypatch, route, large):
    monkeypatch.setattr(cpu_convolution, "_HAS_AVX2_ONLY", True)
    if route == "weight by planes":
        monkeypatch.setattr(cpu_convolution, "_SMALL_SECTION", 0)
    if route != "unfolded":
        monkeypatch.setattr(cpu_convolution, "_is_tiny", lambda *arguments: False)
    if large:
        monkeypatch.setattr(cpu_convolution, "_LARGE_IMAGE", 0)
        monkeypatch.setattr(cpu_convolution, "_MANY_CHANNELS", 0)
    torch.manual_seed(0)
    draw, rank, transposed = (
        random.Random(0),
        2 if route in ("channels first", "unfolded") else 3,
        route.startswith("transposed"),
    )
    for _ in range(25):
        size, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
        padding, extra = [draw.randrange(k) for k in size], [draw.randrange(s) * transposed for s in stride]
        geometry = cpu_convolution.Geometry(*map(tuple, (stride, padding, dilation)), transposed, tuple(extra), 1)
        x, weight = torch.randn(4 - rank, 4, *[7, 6, 5][:rank]), torch.randn(4, 4, *size)
        inputs = [each.contiguous(memory_format=channels_last(each)) for each in (x, weight)] + [torch.randn(4)]
        wide = [each.double().requires_grad_() for each in inputs]
        wanted = torch.convolution(*wide, *geometry)
        y = cpu_convolution.convolve(*inputs, geometry)
        grad, needs = torch.randn_like(y), [draw.random() < 0.8 for _ in inputs]
        grads = cpu_convolution.gradients(grad, *inputs[:2], geometry, needs)
        pairs = zip(grads, torch.autograd.grad(wanted, wide, grad.double()), needs, strict=True)
        for found, expected in [(y, wanted), *((a, b) for a, b, need in pairs if need)]:
            torch.testing.assert_close(found.double(), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("shape", [(5, 3, 6, 6), (5, 4, 6, 6, 6), (1, 4, 6, 6, 6)])
def test_a_strided_pointwise_convolution_on_few_channels(monkeypatch, shape):
    monkeypatch.setattr(cpu_convolution, "_is_tiny", lambda *arguments: False)
    rank = len(shape) - 2
    geometry = cpu_convolution.Geometry([2] * rank, [0] * rank, [1] * rank, False, [0] * rank, 1)
    x, weight, grad = torch.randn(shape), torch.randn(16, shape[1], *[1] * rank), torch.randn(shape[0], 16, *[3] * rank)
    wanted = torch.einsum("no...,ni...->oi", grad, x[(..., *[slice(None, None, 2)] * rank)])
    arranged = [each.clone(memory_format=channels_last(each)) for each in (grad, x, weight)]
    torch.testing.assert_close(
        cpu_convolution.gradients(*arranged, geometry, [True] * 3)[1].flatten(1), wanted, atol=1e-4, rtol=1e-4
    )


def test_a_tiny_convolution_in_any_mixture_of_layouts():
    """Axes of length 1 leave the layout open, and PyTorch's own kernel then has to guess."""
    draw = random.Random(0)

    def tensor(*shape):
        x = torch.randn(shape)
        return draw.choice([x, x.clone(memory_format=torch.channels_last)])

    for _ in range(600):
        size, stride = (tuple(draw.choice(choices) for _ in range(2)) for choices in ([1, 3], [1, 2]))
        geometry = cpu_convolution.Geometry(stride, tuple(k // 2 for k in size), (1, 1), False, (0, 0), 1)
        rows, inputs, outputs, *image = (draw.choice([1, 4]) for _ in range(5))
        x, weight = tensor(rows, inputs, *image), tensor(outputs, inputs, *size)
        wide = [each.double().contiguous().requires_grad_() for each in (x, weight)]
        wanted = torch.convolution(*wide, None, *geometry)
        grad = tensor(*wanted.shape)
        found = cpu_convolution.gradients(grad, x, weight, geometry, [True, True, False])[:2]
        expected = wanted, *torch.autograd.grad(wanted, wide, grad.double())
        found = cpu_convolution.convolve(x, weight, None, geometry), *found
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_dtype=False)


def test_depthwise_weight_gradients(monkeypatch):
    calls, real = [], native.depthwise_gradient
    monkeypatch.setattr(native, "depthwise_gradient", lambda *arguments: calls.append(real(*arguments)) or calls[-1])
    draw = random.Random(0)
    for _ in range(60):
        channels, size = draw.choice([8, 12, 40]), (draw.randint(1, 5), draw.choice([4, 7]))
        stride, padding = (draw.randint(1, 3), draw.randint(1, 2)), tuple(draw.randrange(k) for k in size)
        geometry = cpu_convolution.Geometry(stride, padding, (1, 1), False, (0, 0), channels)
        x = torch.randn(draw.randint(1, 3), draw.randint(5, 9), draw.randint(7, 12), channels).movedim(-1, 1)
        inputs = x, torch.randn(channels, 1, *size), torch.randn(channels)
        wide = [each.double().requires_grad_() for each in inputs]
        y = torch.convolution(*wide, *geometry)
        grad = torch.randn_like(y)
        found = cpu_convolution.gradients(grad.float(), *inputs[:2], geometry, [True] * 3)
        torch.testing.assert_close(found, torch.autograd.grad(y, wide, grad), atol=1e-4, rtol=1e-4, check_dtype=False)
    assert sum(dw is not None for dw in calls) >= 30


def test_a_pointwise_convolution_on_one_thread(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x, weight, grad = torch.randn(2, 24, 40, 40), torch.randn(8, 24, 1, 1), torch.randn(2, 8, 40, 40)
    arranged = [each.contiguous(memory_format=torch.channels_last) for each in (grad, x, weight)]
    y = cpu_convolution.convolve(*arranged[1:], None, cpu_convolution.POINTWISE)
    dx, dw, _ = cpu_convolution.gradients(*arranged, cpu_convolution.POINTWISE, [True, True, False])
    terms = {"nihw,oikl->nohw": (x, weight), "nohw,oikl->nihw": (grad, weight), "nohw,nihw->oi": (grad, x)}
    wanted = [torch.einsum(formula, *pair) for formula, pair in terms.items()]
    torch.testing.assert_close([y, dx, dw.flatten(1)], wanted, atol=1e-3, rtol=1e-4)
