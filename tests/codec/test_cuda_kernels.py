"""The CUDA kernels against the reference and CPU back ends: in the warp emulator, and on a GPU if there is one."""

# ruff: noqa: F811  (the `device` fixture)
import math

import codec_cases as cases
import pytest
import torch
from cuda_places import device, emulator  # noqa: F401

from comet_graph import codec
from comet_graph.codec import Grid, Symbols, backends, cpu, reference
from comet_graph.codec.packed import Buffer

KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def moved(packed, device):
    """The same bytes on another device."""
    like = torch.empty(packed.shape, device=device)
    buffer = Buffer(packed.buffer.settle().to(device))
    return codec.Packed(buffer, packed.layout, packed.dtype, packed.grid.fitted(like)[0], packed.coder)


def chunks_of(packed):
    """Each chunk's bytes, in the order of the directory, and then the buffer's end."""
    data = packed.buffer.settle().cpu()
    starts = (4 * data[: 4 * packed.layout.chunks].view(torch.int32)).tolist()
    bounds = [*sorted(starts), len(data) - 32]
    assert bounds[0] == 4 * len(starts)
    ends = dict(zip(bounds, [*bounds[1:], len(data)], strict=True))
    return [data[start : ends[start]].numpy().tobytes() for start in (*starts, bounds[-1])]


def assert_agrees(case, coder, device, other):
    """The same chunks as `other` writes, and each side decodes the other's buffer to the same values."""
    with cases.using(other):
        theirs = codec.encode(case.x, case.grid, coder)
        expected = [codec.decode(theirs, **options) for options in case.decodings()]
    ours = codec.encode(case.x.to(device), case.grid, coder)
    name = f"{case.name}, {coder}"
    cases.assert_same(codec.decode(ours), expected[0], f"{name}, before its size is known")
    if ours.layout.strides == theirs.layout.strides:  # moving a tensor with gaps may change its order in memory
        assert chunks_of(ours) == chunks_of(theirs), name
    for options, values in zip(case.decodings(), expected, strict=True):
        cases.assert_same(codec.decode(moved(theirs, device), **options), values, f"{name}, with {list(options)}")
    on_cpu = moved(ours, "cpu")
    with cases.using(other):
        cases.assert_same(codec.decode(on_cpu), expected[0], f"{name}, read by {other.__name__}")


def case_of(x, grid, rows=None):
    scale, offset = torch.randn(2, x.shape[1] if x.dim() > 1 else 1, generator=torch.Generator().manual_seed(0))
    return cases.Case(f"{tuple(x.shape)} {x.stride()} {x.dtype}", x, grid, rows, scale, offset)


def values(kind, shape, dtype=torch.float32, layout="channels_last"):
    return cases.with_layout(cases.make_values(kind, shape, torch.Generator().manual_seed(1)).to(dtype), layout)


@pytest.mark.parametrize("coder", codec.CODERS)
def test_agrees_with_the_reference(device, coder):
    for case in cases.lossy_cases(108, KERNEL_TYPES, first_seed=1000 * codec.CODERS.index(coder)):
        assert_agrees(case, coder, device, reference)


def test_agrees_with_the_cpu_back_end(device):
    for case in cases.lossy_cases(9, [torch.float32], first_seed=5000):
        for coder in codec.CODERS:
            assert_agrees(case, coder, device, cpu)


def test_keeps_the_promises(device):
    for number, case in enumerate(cases.lossy_cases(48, first_seed=6000)):
        cases.assert_promises(case.to(device), codec.CODERS[number // 12 % 3])


def test_the_paths_for_older_gpus():
    with emulator(capability=75):
        for case in cases.lossy_cases(30, [torch.bfloat16], first_seed=7000):
            assert_agrees(case, "entropy", "cpu", reference)


@pytest.mark.parametrize("dtype", KERNEL_TYPES)
@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
def test_slices_of_activations(device, dtype, layout):
    """Whole chunks take the 16-byte paths, and these rows begin and end inside a chunk."""
    step = torch.linspace(0.05, 0.8, 24) * torch.tensor([1, -1]).repeat(12)
    for kind, shape in (("normal", (5, 24, 8, 8)), ("sparse", (5, 24, 14, 7))):
        grid = Grid(step, torch.linspace(-1, 1, 24), Symbols.SPLIT, 3.0, seed=7)
        assert_agrees(case_of(values(kind, shape, dtype, layout), grid, (1, 4)), "entropy", device, reference)


@pytest.mark.parametrize("dtype", KERNEL_TYPES)
def test_tensors_that_are_not_aligned_to_16_bytes(device, dtype):
    x = values("normal", (4100,), dtype)
    shifted, expected = x.to(device)[1:], x[1:].clone()
    restored = codec.decompress(codec.compress(shifted, 0.05))
    assert (restored.cpu().double() - expected.double()).abs().max() <= 0.05
    cases.assert_same(codec.apply_mask(codec.pack_mask(shifted), shifted, out=shifted), expected.relu())
    torch.testing.assert_close(codec.statistics(shifted).cpu(), reference.statistics(expected.relu()))


def test_the_longest_unary_codes_and_the_widest_blocks(device):
    x = torch.zeros(96, 32)
    for block in range(96):
        x[block, block % 32] = (30 + block // 2) * 2.0 ** (block % 18)
    x[64:72] = torch.tensor([1 - 2.0**23, 2.0**23 - 1]).repeat(16)
    for coder in codec.CODERS:
        assert_agrees(case_of(x.flatten(), Grid(1.0)), coder, device, reference)


def test_masks(device):
    large = values("spikes", (3, 7, 19, 23))
    for x, grad, rows in (*cases.mask_cases(60), (large, large[1:], (1, 3))):
        mask, bits = x > 0, codec.pack_mask(x.to(device))
        cases.assert_same(codec.unpack_mask(bits, rows), cases.take(mask, rows))
        expected = torch.where(cases.take(mask, rows), grad * 1.25, 0)
        cases.assert_same(codec.apply_mask(bits, grad.to(device), rows, scale=1.25), expected)
        leaked = torch.where(cases.take(x > 0, rows), grad, grad * 0.25)
        cases.assert_same(codec.apply_mask(bits, grad.to(device), rows, leak=0.25), leaked)
        with cases.using(reference):
            cases.assert_same(bits.words, codec.pack_mask(x.to(device)).words)


def test_pooling_offsets(device):
    for indices, window, rows in cases.pooling_cases(24):
        with cases.using(reference):
            theirs = codec.pack_offsets(indices, window)
            expected = codec.unpack_offsets(theirs, window)
        ours = codec.pack_offsets(indices.to(device), window)
        cases.assert_same(ours.words, theirs.words)
        cases.assert_same(codec.unpack_offsets(ours, window), expected)
        cases.assert_same(codec.unpack_offsets(ours, window, rows), cases.take(expected, rows))


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_statistics(device, dtype):
    inputs = [values(kind, shape, dtype) for kind in cases.VALUES for shape in ((33,), (3, 5, 301))]
    for x in (*inputs, torch.full((7,), math.nan, dtype=dtype)):
        finite = x.double()[x.isfinite()].abs()
        facts = [finite.square().mean().sqrt(), (finite != 0).double().mean(), finite.max()] if len(finite) else [0] * 3
        found = codec.statistics(x.to(device)).cpu()
        torch.testing.assert_close(found, torch.tensor(facts).float(), rtol=1e-5, atol=1e-44)


def test_statistics_when_each_warp_takes_several_turns(device, monkeypatch):
    x = values("relu", (40_000,))
    monkeypatch.setattr(backends.backend_for(x.to(device)).backend, "_STATISTICS_WARPS", 35)
    found = codec.statistics(x.to(device))
    torch.testing.assert_close(found.cpu(), reference.statistics(x))
    assert torch.equal(found, codec.statistics(x.to(device)))
