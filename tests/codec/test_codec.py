"""The lossy codec: its promises, its rounding, and agreement between back ends."""

import dataclasses
import math
import pickle

import pytest
import torch
from codec_cases import Case, assert_matches_reference, assert_promises, assert_same, lossy_cases, using, with_layout
from torch._subclasses.fake_tensor import FakeTensorMode

import comet_graph
from comet_graph import codec
from comet_graph.codec import CODERS, Grid, Symbols, backends, cpu, reference
from comet_graph.errors import CometError, CometWarning

both_backends = pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bits_per_value(x, grid, coder="blocks"):
    return 8 * codec.encode(x, grid, coder).nbytes / x.numel()


@pytest.mark.parametrize("coder", CODERS)
def test_promises_hold(coder):
    for case in lossy_cases(240, first_seed=1000 * CODERS.index(coder)):
        assert_promises(case, coder)


@pytest.mark.parametrize("coder", CODERS)
def test_cpu_writes_and_reads_the_reference_bytes(coder):
    for case in lossy_cases(72, first_seed=5000 + 1000 * CODERS.index(coder)):
        assert_matches_reference(case, cpu, coder)


def test_coders_decode_to_the_same_values():
    for case in lossy_cases(48):
        first, *others = (codec.decode(codec.encode(case.x, case.grid, coder)) for coder in CODERS)
        for other in others:
            assert_same(other, first, case.name)


@pytest.mark.parametrize("step", [0.3, 1e-4, 0.0])
def test_a_tensor_that_outgrows_the_first_scratch_piece(step):
    x = with_layout(normal(5, 24, 49, 49), "channels_last")
    case = Case(f"step {step}", x, Grid(step, seed=1), (1, 4), normal(24), normal(24))
    assert_matches_reference(case, cpu, "entropy", same_bytes=False)


@both_backends
@pytest.mark.parametrize(
    ("symbols", "expected"),
    [
        (Symbols.PLAIN, [-2.0, 0.0, 0.0, 0.0, 1.0, 3.0]),
        (Symbols.SIGNED, [-2.5, -0.5, 0.0, 0.5, 0.5, 3.5]),
        (Symbols.SPLIT, [-3.0, -1.0, -1.0, 0.5, 0.5, 3.5]),
    ],
)
def test_nearest_rounding_lands_on_the_documented_grid(backend, symbols, expected):
    x = torch.tensor([-2.2, -0.1, 0.0, 0.1, 0.7, 3.2]).repeat(100)
    with using(backend):
        assert codec.decode(codec.encode(x, Grid(1.0, None, symbols, below=2.0)))[:6].tolist() == expected


@pytest.mark.parametrize("shape", [(4, 6, 9, 9), (64, 6), (2, 32, 16)])
@pytest.mark.parametrize("origin_given", [False, True])
def test_scale_and_offset_apply_to_the_distance_from_the_origin(shape, origin_given):
    x, channels, along = normal(*shape), shape[1], (-1, *[1] * (len(shape) - 2))
    x.view(-1)[17] = 1e9  # stored as it is
    origin = normal(channels, seed=1) if origin_given else None
    scale, offset = normal(channels, seed=2), normal(channels, seed=3)
    packed = codec.encode(x, Grid(0.1, origin, Symbols.SPLIT, 2.0, seed=4))
    distance = codec.decode(packed) - (origin.view(along) if origin_given else 0)
    torch.testing.assert_close(codec.decode(packed, scale=scale), distance * scale.view(along))
    torch.testing.assert_close(codec.decode(packed, offset=offset), distance + offset.view(along))


def test_one_code_gives_relu_after_batch_norm():
    x, gamma, beta = normal(8, 4, 6, 6), torch.tensor([1.5, -0.7, 0.2, -2.0]), torch.tensor([0.3, 0.1, -0.2, -1.0])
    wanted = (x * gamma.view(-1, 1, 1) + beta.view(-1, 1, 1)).relu()
    packed = codec.encode(x, Grid(0.1 * gamma.sign(), -beta / gamma, Symbols.SPLIT, 4.0, seed=1))
    found = codec.decode(packed, scale=gamma, rectify=True)
    assert torch.equal(found != 0, wanted > 0)
    assert ((found - wanted).abs() <= 0.0501 * gamma.abs().view(-1, 1, 1)).all()


@pytest.mark.parametrize("symbols", Symbols)
@pytest.mark.parametrize("value", [0.003, 0.5, -1.27])
def test_dither_is_unbiased_and_uniform_for_any_value(symbols, value):
    x = torch.full((2**17,), value)
    error = codec.decode(codec.encode(x, Grid(1.0, None, symbols, seed=3))) - x
    assert abs(error.mean()) < 0.004
    assert error.var() == pytest.approx(1 / 12, rel=0.02)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_dither_is_uncorrelated_across_places_and_seeds(layout):
    x = with_layout(torch.zeros(4, 32, 16, 16), layout)
    errors = torch.stack([codec.decode(codec.encode(x, Grid(1.0, seed=seed))).flatten() for seed in range(6)])
    spectra = torch.fft.rfft(errors.double() * math.sqrt(12))
    # Every pair of seeds at every circular shift, in units of the standard error.
    correlations = torch.fft.irfft(spectra[:, None] * spectra.conj()) / math.sqrt(x.numel())
    correlations[:, :, 0].fill_diagonal_(0)
    assert correlations.abs().max() < 6


def test_encoding_leaves_torchs_generator_alone():
    x, before = normal(2000), torch.get_rng_state()
    codec.decode(codec.encode(x, Grid(0.1, seed=1)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("coder", CODERS)
def test_zeros_are_nearly_free(coder):
    assert bits_per_value(torch.zeros(8, 64, 14, 14), Grid(0.1, None, Symbols.SIGNED, seed=1), coder) < 0.07
    assert bits_per_value(torch.zeros(8, 64, 14, 14), Grid(0.0), coder) < 0.07


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_channels_with_far_origins_stay_cheap(layout):
    x, origin = with_layout(normal(4, 32, 16, 16), layout), torch.zeros(32)
    usual = bits_per_value(x, Grid(0.4, origin, Symbols.SPLIT, seed=1))
    origin[[3, 20]] = torch.tensor([1e4, -1e4])
    assert bits_per_value(x, Grid(0.4, origin, Symbols.SPLIT, seed=1)) < usual + 0.15


def test_lorenzo_wins_on_smooth_values():
    x, grid = torch.linspace(0, 300, 2**15).sin(), Grid(2e-3)
    assert bits_per_value(x, grid, "lorenzo") < 0.65 * bits_per_value(x, grid)


@pytest.mark.parametrize("threshold", [-5.0, 0.0, 1.0, 2.0])
def test_the_entropy_coder_comes_near_the_entropy(threshold):
    """Independent values are its worst case: there is nothing to predict, and block headers buy nothing."""
    x, grid = (normal(2**16) - threshold).relu(), Grid(0.4, None, Symbols.SIGNED)
    shares = (x / 0.4).ceil().unique(return_counts=True)[1] / x.numel()
    entropy = -(shares * shares.log2()).sum()
    assert bits_per_value(x, grid, "entropy") < min(entropy + 0.6, bits_per_value(x, grid))


@both_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_statistics_skip_non_finite_values_and_do_not_overflow(backend, dtype):
    x = (normal(40_001).relu() * (1e4 if dtype == torch.float16 else 1e30)).to(dtype)
    x[[5, 77, 40_000]] = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    finite = x[x.isfinite()].double()
    expected = torch.stack([finite.square().mean().sqrt(), (finite != 0).double().mean(), finite.abs().max()])
    with using(backend):
        torch.testing.assert_close(codec.statistics(x), expected.float(), rtol=1e-5, atol=0)
        for nothing in (x[:0], x[5:6], torch.zeros_like(x)):
            assert codec.statistics(nothing).tolist() == [0, 0, 0]


@pytest.mark.parametrize("bound", [0, 1e-300, 0.1, 1e39, math.inf])
def test_compress_takes_any_bound_and_detaches(bound):
    x = normal(3, 700).requires_grad_()
    restored = comet_graph.decompress(pickle.loads(pickle.dumps(comet_graph.compress(x, bound))))
    assert not restored.requires_grad
    assert (restored.double() - x.double()).abs().max() <= bound


def test_a_lazily_negated_view_is_read_with_its_sign():
    x = torch.tensor([1 + 2j]).conj().imag
    assert comet_graph.decompress(comet_graph.compress(x, 0.25)).tolist() == [-2]


def test_the_buffer_owns_exactly_its_bytes():
    packed = comet_graph.compress(normal(100_000), 0.1)
    assert packed.buffer.data.untyped_storage().nbytes() == packed.nbytes


@pytest.mark.parametrize("fake", [False, True])
def test_tensors_without_values_pass_through(fake):
    with FakeTensorMode() if fake else torch.device("meta"):
        x = torch.empty(4, 8, 6, 6).contiguous(memory_format=torch.channels_last)
        out = codec.decode(codec.encode(x, Grid(torch.ones(8), None, Symbols.SPLIT)), (1, 3), rectify=True)
        assert (out.shape, out.stride(), out.device) == ((2, 8, 6, 6), x.stride(), x.device)
        assert codec.statistics(x).shape == (3,)
        assert codec.apply_mask(codec.pack_mask(x), x).shape == x.shape
        window = codec.Window((12, 12), (2, 2), (2, 2), (0, 0), (1, 1))
        assert codec.unpack_offsets(codec.pack_offsets(x.long(), window), window).shape == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: comet_graph.compress(x, -1), "0 or more"),
        (lambda x: comet_graph.compress(x, math.nan), "0 or more"),
        (lambda x: comet_graph.compress(x.long(), 1), "torch.int64"),
        (lambda x: comet_graph.compress(x.numpy(), 1), "ndarray"),
        (lambda x: comet_graph.compress(x.to_sparse(), 1), "to_dense"),
        (lambda x: comet_graph.compress(torch.empty(2**33, device="meta"), 1), "slices"),
        (lambda x: comet_graph.decompress(x), "not a Tensor"),
        (lambda x: codec.encode(x, Grid(1.0), "zip"), "blocks, lorenzo, entropy"),
        (lambda x: codec.encode(x, Grid(torch.ones(4))), "`step` has 4 entries"),
        (lambda x: codec.encode(x, Grid(1.0, below=0.5)), "at least 1"),
        (lambda x: codec.decode(codec.encode(x, Grid(1.0)), scale=torch.ones(2)), "`scale` has 2 entries"),
        (lambda x: codec.decode(codec.encode(x, Grid(1.0)), (2, 5)), "Rows 2 to 5"),
        (lambda x: codec.decode(codec.encode(x, Grid(1.0)), rectify=True), "SIGNED or SPLIT"),
        (lambda x: codec.decode(dataclasses.replace(codec.encode(x, Grid(1.0)), version=2)), "format 2"),
    ],
)
def test_refusals_say_what_is_wrong(call, message):
    with pytest.raises(CometError, match=message):
        call(torch.ones(4, 3))


def test_cuda_without_cupy_warns_once_and_names_the_extra(monkeypatch):
    def missing(name):
        raise ImportError("No module named 'cupy'")

    backends._device_backend.cache_clear()
    with monkeypatch.context() as patch, pytest.warns(CometWarning, match=r"comet-graph\[cuda1[23]\]") as warned:
        patch.setattr(backends.importlib, "import_module", missing)
        chosen = [backends._device_backend("cuda") for _ in range(2)]
    backends._device_backend.cache_clear()
    assert chosen == [reference, reference]
    assert len(warned) == 1
