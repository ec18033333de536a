"""Masks and pooling offsets, against plain torch."""

import math

import pytest
import torch
from codec_cases import assert_same, mask_cases, pooling_cases, take, using

from comet_graph import codec
from comet_graph.codec import Window, cpu, reference
from comet_graph.errors import CometError

WINDOW = Window((6, 6), (3, 3), (2, 2), (1, 1), (1, 1))


@pytest.fixture(params=[reference, cpu], ids=["reference", "cpu"])
def backend(request):
    with using(request.param):
        yield


def test_masks_come_back_and_apply(backend):
    for x, grad, rows in mask_cases(100):
        bits, mask = codec.pack_mask(x), take(x > 0, rows)
        assert bits.nbytes == 4 * math.ceil(x.numel() / 32)
        assert_same(codec.unpack_mask(bits, rows), mask)
        assert codec.unpack_mask(bits).stride() == x.clone().stride()

        assert_same(codec.apply_mask(bits, grad, rows, leak=0.25), torch.where(mask, grad, grad * 0.25))
        expected = torch.where(mask, grad * 1.3, 0)
        assert_same(codec.apply_mask(bits, grad, rows, scale=1.3), expected)
        assert codec.apply_mask(bits, grad, rows, scale=1.3, out=grad) is grad
        assert_same(grad, expected)


def test_offsets_come_back(backend):
    for indices, window, rows in pooling_cases(60):
        bits = codec.pack_offsets(indices, window)
        assert bits.nbytes == 4 * math.ceil(indices.numel() / 32) * math.ceil(math.log2(math.prod(window.kernel)))
        assert_same(codec.unpack_offsets(bits, window, rows), take(indices, rows), str(window))
        assert codec.unpack_offsets(bits, window).stride() == indices.stride()


def test_back_ends_write_the_same_words():
    def words():
        masks = [codec.pack_mask(x) for x, _, _ in mask_cases(20)]
        return [bits.words for bits in masks + [codec.pack_offsets(i, window) for i, window, _ in pooling_cases(20)]]

    with using(reference):
        expected = words()
    assert_same(torch.cat(words()), torch.cat(expected))


def test_an_index_outside_its_window_comes_back_inside_the_input(backend):
    indices = torch.tensor([-1, 0, 35, 10**12]).view(4, 1, 1, 1).expand(4, 2, 3, 3)
    restored = codec.unpack_offsets(codec.pack_offsets(indices, WINDOW), WINDOW)
    assert 0 <= restored.min() <= restored.max() < 36


def test_offsets_with_their_spatial_axes_swapped_in_memory(backend):
    x = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    indices = torch.nn.functional.max_pool2d(x, 3, 2, 1, return_indices=True)[1]
    assert_same(codec.unpack_offsets(codec.pack_offsets(indices.mT.contiguous().mT, WINDOW), WINDOW), indices)


def test_a_broadcast_gradient_is_masked():
    mask = torch.arange(40).view(4, 10) % 3 == 0
    assert_same(codec.apply_mask(codec.pack_mask(mask), torch.ones(()).expand(4, 10)), mask.float())


def test_masking_is_differentiable():
    bits = codec.pack_mask(torch.tensor([True, False, True]))
    grad = torch.ones(3, requires_grad=True)
    codec.apply_mask(bits, grad, scale=2.0).sum().backward()
    assert grad.grad.tolist() == [2, 0, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bits: codec.apply_mask(bits, torch.ones(4, 4)), r"got \(4, 4\)"),
        (lambda bits: codec.apply_mask(bits, torch.ones(4, 3), out=torch.ones(4, 3).half()), "`out`"),
        (lambda bits: codec.unpack_offsets(bits, WINDOW), "hold a mask"),
        (lambda bits: codec.pack_offsets(torch.ones(1, 1, 3, 3), WINDOW), "int64"),
        (lambda bits: Window((6, 6), (3,), (2, 2), (1, 1), (1, 1)), "one entry per spatial dimension"),
    ],
)
def test_refusals_say_what_is_wrong(call, message):
    with pytest.raises(CometError, match=message):
        call(codec.pack_mask(torch.ones(4, 3)))
