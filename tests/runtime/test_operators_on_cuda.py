"""Generic operators where CUDA differs from the CPU. Fake CUDA tensors follow autocast's rules without a GPU."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from comet_graph.runtime import operators as op

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def ones(x, *shape):
    return torch.ones(shape or x.shape[1], device=x.device)


def zeros_as_indices(x):
    return torch.zeros(x.shape, dtype=torch.int64, device=x.device)


# Ours, and the call that a PyTorch user would write.
PAIRS = {
    **{
        name: (getattr(op, name), getattr(torch, name.lower()))
        for name in "Acos Asin Cosh Erf Exp Expm1 Log Log1p Reciprocal Sinh Sqrt Tan Tanh".split()  # noqa: SIM905
    },
    "Pow": (lambda x: op.Pow(x, 2 * ones(x, 1)[0]), lambda x: x**2),
    "Softplus": (op.Softplus, F.softplus),
    "Softmax": (op.Softmax, lambda x: x.softmax(-1)),
    "LogSoftmax": (op.LogSoftmax, lambda x: x.log_softmax(-1)),
    "CumSum": (lambda x: op.CumSum(x, 1), lambda x: x.cumsum(1)),
    "CumProd": (lambda x: op.CumProd(x, 1), lambda x: x.cumprod(1)),
    "ReduceSum": (op.ReduceSum, lambda x: x.sum()),
    "ReduceMean": (op.ReduceMean, lambda x: x.mean()),
    "ReduceProd": (lambda x: op.ReduceProd(x, [1]), lambda x: x.prod(1)),
    "ReduceL1": (op.ReduceL1, lambda x: x.norm(1)),
    "ReduceL2": (op.ReduceL2, lambda x: x.norm()),
    "ReduceSumSquare": (op.ReduceSumSquare, lambda x: (x**2).sum()),
    "ReduceSumSquare of nothing": (lambda x: op.ReduceSumSquare(x, noop_with_empty_axes=1), lambda x: x**2),
    "ReduceLogSum": (op.ReduceLogSum, lambda x: x.sum().log()),
    "ReduceLogSumExp": (lambda x: op.ReduceLogSumExp(x, [1]), lambda x: x.logsumexp(1)),
    "LpPool": (lambda x: op.LpPool(x, kernel_shape=[2, 2]), lambda x: F.lp_pool2d(x, 2, 2, 1)),
    "AveragePool in 3-D": (
        lambda x: op.AveragePool(x[None].float(), kernel_shape=[2] * 3),
        lambda x: F.avg_pool3d(x[None].float(), 2, 1),
    ),
    "LRN": (lambda x: op.LRN(x, size=3), lambda x: F.local_response_norm(x.float(), 3)),
    "LpNormalization": (op.LpNormalization, lambda x: F.normalize(x, dim=-1)),
    "LayerNormalization": (lambda x: op.LayerNormalization(x, ones(x)), lambda x: F.layer_norm(x, [4], ones(x))),
    "RMSNormalization": (lambda x: op.RMSNormalization(x, ones(x)), lambda x: F.rms_norm(x, [4]) * ones(x)),
    "InstanceNormalization": (
        lambda x: op.InstanceNormalization(x, ones(x), ones(x)),
        lambda x: F.group_norm(x, 4, ones(x), ones(x)),
    ),
    "ScatterElements": (
        lambda x: op.ScatterElements(x, zeros_as_indices(x), x.float(), reduction="add"),
        lambda x: x.scatter_add(0, zeros_as_indices(x), x.float()),
    ),
    "MatMul": (lambda x: op.MatMul(x, ones(x, 4, 4)), lambda x: x @ ones(x, 4, 4)),
    "Conv": (lambda x: op.Conv(x, ones(x, 1, 4, 1, 1)), lambda x: F.conv2d(x, ones(x, 1, 4, 1, 1))),
}


@contextlib.contextmanager
def fake_cuda_autocast():
    """`torch.autocast` would switch itself off without a GPU."""
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("name", PAIRS)
def test_types_under_autocast_are_pytorchs(name):
    ours, plain = PAIRS[name]
    with fake_cuda_autocast():
        x = torch.empty(2, 4, 4, 4, dtype=torch.float16, device="cuda")
        assert (x**2).dtype == torch.float32, "autocast is off"
        assert ours(x).dtype == plain(x).dtype


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", PAIRS)
def test_large_values_under_autocast_are_pytorchs(name):
    ours, plain = PAIRS[name]
    x = (300 + 100 * torch.rand(2, 4, 4, 4, device="cuda")).half()
    with torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(ours(x).flatten(), plain(x).flatten(), rtol=1e-2, atol=1e-2, equal_nan=True)


def channels_innermost(shape, device):
    return torch.randn(shape[0], *shape[2:], shape[1], device=device).movedim(-1, 1)


def padded_average(x):
    return op.AveragePool(x, kernel_shape=[3] * (x.ndim - 2), pads=[1, 1] * (x.ndim - 2), strides=[2] * (x.ndim - 2))


POOLED_SHAPES = [(2, 4, 7, 7), (2, 1, 7, 7), (2, 4, 7)]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("shape", POOLED_SHAPES)
def test_padded_average_pooling_avoids_the_channels_last_kernel(shape):
    strides = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (F.avg_pool1d, F.avg_pool2d):
                strides.append(args[0].stride())
            return function(*args, **kwargs or {})

    wanted = torch.empty(shape).stride()
    with FakeTensorMode(), Spy():
        padded_average(channels_innermost(shape, "cuda"))
    assert strides == [wanted]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("shape", POOLED_SHAPES)
def test_padded_average_pooling_has_the_cpus_gradient(shape):
    x = channels_innermost(shape, "cuda").requires_grad_()
    on_cpu = x.detach().cpu().requires_grad_()
    for leaf in (x, on_cpu):
        padded_average(leaf).square().sum().backward()
    torch.testing.assert_close(x.grad.cpu(), on_cpu.grad)
