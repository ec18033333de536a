"""Region kernels avoid the CUDA kernels that mishandle channels-last. Meta tensors take the same path as a GPU's."""

import pytest
import torch
import torch.nn.functional as F
from cuda_places import require_gpus
from torch.utils._python_dispatch import TorchDispatchMode

from comet_graph.runtime.kernels import KERNELS
from comet_graph.runtime.tiles import WHOLE

aten = torch.ops.aten
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]


class Calls(TorchDispatchMode):
    def __init__(self, operator):
        super().__init__()
        self.operator, self.arguments = operator, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is self.operator:
            self.arguments.append(args)
        return function(*args, **(kwargs or {}))


def images(device):
    if device == "cuda":
        require_gpus()
    return torch.randn(2, 4, 7, 7).to(device, memory_format=torch.channels_last)


@pytest.mark.parametrize("device", DEVICES)
def test_padded_average_pooling_is_differentiated_channels_first(device):
    x, kernel = images(device), KERNELS["avg_pool"]([3, 3], [1, 1], [1] * 4, 0, 1)
    kernel.shapes = [x.shape]
    with Calls(aten.avg_pool2d_backward) as calls:
        (found,) = kernel.backward(WHOLE, x, [x], None, [True])
    assert [arguments[1].is_contiguous() for arguments in calls.arguments] == [True]
    if device == "cuda":  # with equal weights and stride 1, pooling is its own adjoint
        torch.testing.assert_close(found.cpu(), F.avg_pool2d(x.cpu(), 3, 1, 1))


@pytest.mark.parametrize("device", DEVICES)
def test_a_norms_gradient_stays_channels_last(device):
    x, kernel = images(device), KERNELS["batch_norm"](1e-5, 0.1, 0)
    inputs = [x, *torch.ones(4, 4, device=device)]
    kernel.shapes, kernel.training, kernel.has_backward = [each.shape for each in inputs], True, True
    kernel.begin(inputs, [WHOLE])
    with Calls(aten.native_batch_norm_backward) as calls:
        dx = kernel.backward(WHOLE, x, inputs, None, [True] * 3)[0]
    assert dx.stride() == x.stride()
    assert not any(arguments[-1][0] for arguments in calls.arguments), "CUDA would return that one channels-first"
