"""A norm's fused operations: each back end against the reference, and the whole against PyTorch's BatchNorm."""

# ruff: noqa: F811  (the `device` fixture)
import itertools
import random
from unittest import mock

import codec_cases as cases
import pytest
import torch
import torch.nn.functional as F
from cuda_places import device  # noqa: F401

from comet_graph import codec
from comet_graph.codec import Grid, Moments, NormSettings, Symbols, Vector, cpu, reference

SHAPES = ((4, 3, 7, 7), (3, 40, 7, 5), (2, 64, 4, 4), (70, 9), (2, 5, 3, 6, 5), (1, 2, 33, 33), (3, 100, 1, 1))


def run_layer(seed, dtype, device):
    """Forward and backward of one seeded layer. Returns what must be exact, and what depends on an order of summing."""
    pick, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, kind = SHAPES[seed % len(SHAPES)], pick.choice(["normal", "normal", "spikes", "mostly_nan", "offset"])

    def tensor(kind="normal"):
        return cases.with_layout(cases.make_values(kind, shape, generator).to(dtype), "channels_last").to(device)

    x, grad, addend, extra = tensor(kind), tensor(), tensor() if seed % 2 else None, tensor() if seed % 3 else None
    weight, bias, mean, variance = torch.randn(4, shape[1], generator=generator).to(device)
    weight[0], leak = 0, pick.choice([0.0, 0.0, 0.2, 1.0])
    found = Moments(mean + 1e4 * (kind == "offset"), variance.abs())
    running = Moments(bias.clone(), weight.abs())
    split, count = addend is None and leak != 1, x.numel() // shape[1]
    settings = NormSettings(1e-5, count, 0.1, 0.2, seed % 5 > 0, split)
    own_table = codec.norm_table(found, found, weight, bias, running, settings)
    on_host = Moments(*(vector.cpu() for vector in found))  # torch's square root may differ in its last bit
    table = reference.norm_table(on_host, on_host, weight.cpu(), bias.cpu(), None, settings).to(device)
    rest = [row for row in Vector if kind != "offset" or not row.name.endswith("AT_ORIGIN")]
    torch.testing.assert_close(own_table[rest], table[rest])
    grid = Grid(table[Vector.STEP], table[Vector.ORIGIN], Symbols.SPLIT if split else Symbols.PLAIN, 3.0, seed)
    assert codec.fuses(x, grad, addend, extra)

    alone, y = torch.empty_like(x), x.clone()
    codec.normalise(x, table, addend, leak, alone)
    packed = codec.normalise_and_encode(y, table, addend, leak, y, grid, pick.choice(codec.CODERS))
    gate = None if split or leak == 1 else codec.pack_mask(y) if leak or seed % 4 == 1 else y
    sums = codec.norm_sums(packed, table, grad, extra, gate, leak, None, None)
    sums = codec.norm_sums(packed, table, grad, extra, gate, leak, grad, sums)
    exact = [*running, alone, y, codec.decode(packed), grad.clone()]
    summed = [*codec.norm_correction(sums, table, count), table[Vector.SLOPE :].clone()]
    table[Vector.SLOPE :] = torch.stack([weight, bias])
    codec.norm_gradient(packed, table, grad, grad)
    return [*exact, grad], summed if kind in ("normal", "offset") else []


def assert_agrees_with_the_reference(dtype, device):
    for seed in range(28):
        with cases.using(reference):
            expected = run_layer(seed, dtype, "cpu")
        found = run_layer(seed, dtype, device)
        for number, (ours, theirs) in enumerate(zip(found[0], expected[0], strict=True)):
            torch.testing.assert_close(
                ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True, msg=f"{seed}, {number}: {{}}".format
            )
        for ours, theirs in zip(found[1], expected[1], strict=True):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5 * float(theirs.abs().max()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_cpu_kernels(dtype):
    assert_agrees_with_the_reference(dtype, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_cuda_kernels(device, dtype, monkeypatch):
    monkeypatch.setattr("comet_graph.codec.cuda.norms._SUMS_WARPS", 3)  # so that a warp takes several chunks
    assert_agrees_with_the_reference(dtype, device)


def assert_silu_is_pytorchs(dtype, device):
    torch.manual_seed(0)
    x, grad = (cases.with_layout(torch.randn(3, 40, 7, 5).to(dtype), "channels_last") for _ in range(2))
    x[0, 1, 2, 3] = 300  # stored as it is
    weight, bias = 3 * torch.randn(2, 40)
    before = torch.nn.functional.batch_norm(x.float(), None, None, weight, bias, training=True).requires_grad_()
    expected = torch.nn.functional.silu(before)
    (gated,) = torch.autograd.grad(expected, before, grad.float())

    x, grad, weight, bias = (each.to(device) for each in (x, grad, weight, bias))
    table = codec.measured_table(x, weight, bias, None, NormSettings(1e-5, 105, step=2e-4))
    grid, alone = Grid(table[Vector.STEP], table[Vector.ORIGIN], Symbols.PLAIN, 1.0, 0), torch.empty_like(x)
    codec.normalise(x, table, None, codec.SILU, alone)
    packed = codec.normalise_and_encode(x, table, None, codec.SILU, x, grid, "blocks")
    decoded = codec.decode(packed, scale=table[Vector.GAIN], offset=table[Vector.OUTPUT_AT_ORIGIN], silu=True)
    codec.norm_sums(packed, table, grad, None, None, codec.SILU, grad, None)
    close = 2e-3 if dtype is torch.float32 else 4e-2
    for found, wanted in ((alone, expected), (x, expected), (decoded, expected), (grad, gated)):
        torch.testing.assert_close(found.cpu().float(), wanted.detach(), rtol=close, atol=close)


@pytest.mark.parametrize("backend", [cpu, reference])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_silu_on_the_cpu(backend, dtype):
    with cases.using(backend):
        assert_silu_is_pytorchs(dtype, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_silu_on_cuda(device, dtype):
    assert_silu_is_pytorchs(dtype, device)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("leak", [0.0, 0.1])
def test_a_layer_equals_batch_norm(threads, leak):
    """The step is so fine that the code outgrows the encoder's first piece of scratch, while x is being overwritten."""
    x = (torch.randn(6, 40, 24, 24) * 3 + 2).contiguous(memory_format=torch.channels_last).requires_grad_()
    grad, (weight, bias) = torch.randn_like(x), (v.requires_grad_() for v in torch.randn(2, 40))
    running, expected_running = (Moments(torch.zeros(40), torch.ones(40)) for _ in range(2))
    expected = F.leaky_relu(F.batch_norm(x, *expected_running, weight, bias, True), leak)
    gradients = torch.autograd.grad(expected, (x, weight, bias), grad)

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        y, count = x.detach().clone(), x.numel() // 40
        found = codec.moments(y)
        table = codec.norm_table(found, found, weight, bias, running, NormSettings(1e-5, count, 0.1, 1e-4, True, True))
        grid = Grid(table[Vector.STEP], table[Vector.ORIGIN], Symbols.SPLIT)
        packed = codec.normalise_and_encode(y, table, None, leak, y, grid, "blocks")
        sums = codec.norm_sums(packed, table, grad, None, None, leak, grad, None)
        weight_grad, bias_grad = codec.norm_correction(sums, table, count)
        codec.norm_gradient(packed, table, grad, grad)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close((y, *running), (expected, *expected_running), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close((grad, weight_grad, bias_grad), gradients, rtol=1e-3, atol=1e-2)


def check_groups(device):
    generator = torch.Generator().manual_seed(0)
    for channels, groups in ((12, 4), (70, 1), (40, 20)):
        x, grad = torch.randn(2, 1, 6, 6, channels, generator=generator).movedim(-1, 2).to(device)
        weight, bias, shift = torch.randn(3, channels, generator=generator).to(device)
        leaves = [leaf.requires_grad_() for leaf in (x + 3 * shift.view(-1, 1, 1), weight, bias)]
        expected = F.group_norm(leaves[0], groups, weight, bias)
        gradients = torch.autograd.grad(expected, leaves, grad)
        y, group = leaves[0].detach().clone(), channels // groups
        table = codec.measured_table(y, weight, bias, None, NormSettings(1e-5, 36, step=1e-4, group=group))
        grid = Grid(table[Vector.STEP], table[Vector.ORIGIN])
        packed = codec.normalise_and_encode(y, table, None, 1.0, y, grid, "blocks")
        sums = codec.norm_sums(packed, table, grad, None, None, 1.0, None, None)
        found = codec.norm_correction(sums, table, 36, group=group)
        codec.norm_gradient(packed, table, grad, grad)
        torch.testing.assert_close((y, grad, *found), (expected, *gradients), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", [cpu, reference], ids=["cpu", "reference"])
def test_groups_of_channels_equal_group_norm(backend):
    with cases.using(backend):
        check_groups("cpu")


def test_groups_of_channels_on_cuda(device):
    check_groups(device)


def check_narrow_vectors(dtype, device):
    x = (torch.randn(4, 40, 5, 5, generator=torch.Generator().manual_seed(0)) + 2).to(dtype)
    x, settings = x.contiguous(memory_format=torch.channels_last).to(device), NormSettings(1e-5, 100, 0.3, 0.01)
    for types in ((dtype, dtype), (dtype, torch.float32), (torch.float32, dtype)):
        weight, bias, mean, variance = (torch.linspace(n, 5, 40).to(device, types[n // 2]) for n in range(4))
        wide = [vector.float().clone() for vector in (mean, variance, weight, bias)]
        with mock.patch("comet_graph.codec.norms.reference", None):  # the slow way is not taken
            frozen = codec.norm_table(*[Moments(mean, variance)] * 2, weight, bias, None, settings)
            table = codec.measured_table(x, weight, bias, Moments(mean, variance), settings)
        torch.testing.assert_close(
            frozen[[Vector.MEAN, Vector.VARIANCE, Vector.WEIGHT, Vector.BIAS]], torch.stack(wide)
        )
        expected, y = F.batch_norm(x.float(), *wide, True, 0.3), torch.empty_like(x)
        grid = Grid(table[Vector.STEP], table[Vector.ORIGIN])
        packed = codec.normalise_and_encode(x, table, None, 1.0, y, grid, "blocks")
        torch.testing.assert_close((y, mean, variance), (expected.to(dtype), *(v.to(types[1]) for v in wide[:2])))
        sums = codec.norm_sums(packed, table, y, None, None, 1.0, None, None)
        rounded = tuple(grad.to(dtype) for grad in codec.norm_correction(sums, table, 100))
        torch.testing.assert_close(codec.norm_correction(sums, table, 100, dtype), rounded, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_and_buffers_on_the_cpu(dtype):
    check_narrow_vectors(dtype, "cpu")


def test_narrow_weights_and_buffers_on_cuda(device):
    check_narrow_vectors(torch.bfloat16, device)


def test_moments_far_from_zero_and_of_constants():
    for shape, kind in itertools.product(SHAPES, ("offset", "constant", "sparse")):
        x = cases.with_layout(cases.make_values(kind, shape, torch.Generator().manual_seed(0)).float(), "channels_last")
        variance, mean = torch.var_mean(x.double(), [0, *range(2, x.dim())], correction=0)
        torch.testing.assert_close(tuple(codec.moments(x)), (mean.float(), variance.float()), rtol=1e-6, atol=1e-12)


def test_what_fuses():
    x = torch.zeros(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert codec.fuses(x, x[:], None) and codec.fuses(x[1:]) and codec.fuses(x[:1, :, 1:])
    for other in (x.contiguous(), x[:, :2], x[:, :, 1:], x.double(), x[:0], x[:1].expand_as(x)):
        assert not codec.fuses(other) and not codec.fuses(x, other)
    assert not codec.fuses(x, x.half()) and not codec.fuses(x, x[:1])
