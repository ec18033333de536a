"""Which of PyTorch's attention back ends the kernel reaches, and that a replay stays with forward's."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from comet_graph.runtime.kernels import attention
from comet_graph.runtime.tiles import WHOLE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def operands(device="cpu", count=4):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    values = torch.randn(count, 2, 3, 16, 8, generator=torch.Generator().manual_seed(0))
    return list(values.to(device, torch.float16 if device == "cuda" else torch.float32))


def with_dropout():
    kernel = attention.Attention(0.3, 0, 0.4)
    kernel.training, kernel.has_backward, kernel.needs = True, True, (True,) * 3
    return kernel


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("later", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
def test_dropout_is_replayed_whatever_is_enabled_later(device, later):
    *inputs, grad = operands(device)
    leaves = [x.clone().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    expected = F.scaled_dot_product_attention(*leaves, dropout_p=0.4, scale=0.3)
    kernel = with_dropout()
    torch.manual_seed(1)
    with torch.no_grad():
        torch.testing.assert_close(kernel.forward(WHOLE, inputs), expected)
    with sdpa_kernel(later):
        found = kernel.backward(WHOLE, grad, inputs, None, kernel.needs)
    torch.testing.assert_close(found, torch.autograd.grad(expected, leaves, grad))


def test_forward_takes_the_back_end_that_gradients_need():
    def choose(query, *rest, **options):  # as CUDA does for heads that are too wide for flash's backward
        needs_gradient = query.requires_grad and torch.is_grad_enabled()
        return int(SDPBackend.MATH if needs_gradient else SDPBackend.FLASH_ATTENTION)

    def attend(query, *rest, **options):
        assert torch.backends.cuda.math_sdp_enabled() and not torch.backends.cuda.flash_sdp_enabled()
        return query

    with (
        mock.patch.object(torch, "_fused_sdp_choice", choose),
        mock.patch.object(F, "scaled_dot_product_attention", attend),
        torch.no_grad(),
    ):
        with_dropout().forward(WHOLE, operands(count=3))
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize("device", DEVICES)
def test_transposed_inputs_reach_a_fused_kernel(device):
    inputs = [x.mT for x in operands(device, 3)]
    expected = F.scaled_dot_product_attention(*inputs, scale=0.3)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        found = attention.Attention(0.3, 0, 0.0).forward(WHOLE, inputs)
    torch.testing.assert_close(found, expected, atol=3e-3 if device == "cuda" else 1e-5, rtol=1e-3)


def test_a_causal_tile_has_a_bias_without_memory():
    assert attention._lower_right(2**20, 2**21).untyped_storage().nbytes() == 0
    query, key, value = operands(count=3)
    found = attention.Attention(0.3, 1, 0.0)._attend(
        query[..., 10:, :], key, value, attention._lower_right(6, 16), False
    )
    expected = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.3)
    torch.testing.assert_close(found, expected[..., 10:, :])


def test_a_replay_serves_the_backward_of_the_same_inputs_only():
    *inputs, grad = operands()
    kernel, other = attention.Attention(0.3, 1, 0.0), [x + 1 for x in inputs]
    kernel.needs = (True,) * 3
    expected = kernel.backward(WHOLE, grad, inputs, None, kernel.needs)
    for replayed, calls in ((inputs, 0), (other, 1)):
        kernel.replay(WHOLE, replayed)
        with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
            torch.testing.assert_close(kernel.backward(WHOLE, grad, inputs, None, kernel.needs), expected)
        assert attend.call_count == calls
    kernel.replay(WHOLE, [x + 1 for x in inputs])
    assert kernel.replayed is None  # it holds nothing once its inputs are let go
