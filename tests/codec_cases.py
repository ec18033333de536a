"""Seeded inputs for the codec's property tests, and checks that any back end must pass."""

import contextlib
import itertools
import math
import random
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F

from comet_graph import codec
from comet_graph.codec import Grid, Symbols, Window, backends, reference

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
SHAPES = (
    *((n,) for n in (1, 31, 32, 33, 1023, 1024, 1025)),
    *((), (5, 37), (64, 10), (93, 8), (2, 48, 16), (3, 5, 41), (4, 1, 9, 9), (40, 9, 1, 1)),
    *((4, 3, 7, 7), (3, 40, 7, 7), (2, 13, 14, 14), (2, 64, 4, 4), (2, 5, 3, 6, 5), (1, 2, 33, 33)),
)
VALUES = ("normal", "relu", "sparse", "smooth", "zeros", "constant", "spikes", "mostly_nan", "offset", "tiny", "ties")
LAYOUTS = ("contiguous", "channels_last", "channels_last", "reversed", "strided")


@contextlib.contextmanager
def using(backend):
    """Send every tensor to one back end."""
    with mock.patch.object(backends, "backend_for", lambda x: backend):
        yield


def make_values(kind, shape, generator):
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    pick = torch.rand(shape, generator=generator)
    if kind == "spikes":
        spikes = torch.tensor([3e38, math.inf, -math.inf, math.nan, -1e12, 900.0, -0.0], dtype=x.dtype)
        return torch.where(pick < 0.02, spikes[(pick * 1e4).long() % len(spikes)], x)
    return {
        "normal": x,
        "relu": x.relu(),
        "sparse": (x - 1.7).relu() * 3,
        "smooth": x.flatten().cumsum(0).view(shape) / 8,
        "zeros": x * 0,
        "constant": x * 0 + 7.3,
        "mostly_nan": torch.where(pick < 0.25, math.nan, x),
        "offset": x + 1e4,
        "tiny": x * torch.where(pick < 0.5, 1e-41, 1e-7),
        "ties": (x * 8).round() / 4,
    }[kind]


def with_layout(x, layout):
    if layout == "channels_last" and x.dim() > 2:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "reversed":
        order = tuple(reversed(range(x.dim())))
        return x.permute(order).contiguous().permute(order)
    if layout == "strided" and x.dim():
        return x.repeat_interleave(2, -1)[..., 1::2]
    return x.contiguous()


@dataclass
class Case:
    name: str
    x: torch.Tensor
    grid: Grid
    rows: tuple[int, int] | None
    scale: torch.Tensor
    offset: torch.Tensor

    def to(self, device):
        """The same case on another device. `encode` and `decode` move the per-channel tensors themselves."""
        return Case(self.name, self.x.to(device), self.grid, self.rows, self.scale, self.offset)

    def decodings(self):
        """Keyword arguments for each way in which the runtime decodes."""
        rectify = self.grid.symbols is not Symbols.PLAIN
        yield {}
        yield {"rows": self.rows, "rectify": rectify}
        yield {"rows": self.rows, "scale": self.scale, "offset": self.offset, "rectify": rectify}


def make_case(seed, dtype, symbols):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, kind, layout = rng.choice(SHAPES), rng.choice(VALUES), rng.choice(LAYOUTS)
    x = with_layout(make_values(kind, shape, generator).to(dtype), layout)
    channels = shape[1] if len(shape) > 1 else 1

    def per_channel():
        return torch.randn(channels, generator=generator)

    size = rng.choice([1e-9, 1e-4, 0.02, 0.4, 0.4, 0.5, 0.5, 2.0, 200.0])
    step, origin = size, None
    form = rng.choice(["float", "tensor", "channels", "channels", "far", "broken"])
    if form == "tensor":
        step = torch.tensor(size)
    elif form != "float":
        step = size * (per_channel().abs() + 0.5) * per_channel().sign()
        origin = None if symbols is Symbols.SIGNED and rng.random() < 0.7 else per_channel()
    if form == "far" and origin is not None:
        origin[rng.randrange(channels)] = rng.choice([-1e4, 300.0, 1e4])
    if form == "broken":
        step[rng.randrange(channels)] = rng.choice([0.0, math.nan, math.inf, 1e-42])
    grid = Grid(step, origin, symbols, rng.choice([1.0, 2.7]), rng.choice([None, seed, seed + 2**40]))
    rows = tuple(sorted(rng.randint(0, shape[0]) for _ in range(2))) if shape else None
    name = f"seed {seed}: {kind} {shape} {layout} {dtype} {symbols.name}, {form} step {size}"
    return Case(name, x, grid, rows, per_channel(), per_channel())


def lossy_cases(count, dtypes=DTYPES, first_seed=0):
    """`count` cases that take turns over `dtypes` and the kinds of symbols."""
    turns = itertools.cycle(itertools.product(dtypes, Symbols))
    return [make_case(seed, *next(turns)) for seed in range(first_seed, first_seed + count)]


def mask_cases(count, dtypes=(torch.bool, *DTYPES)):
    """(x, a gradient for `rows` in some layout, rows)."""
    for seed in range(count):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        shape, dtype, layout = rng.choice(SHAPES), dtypes[seed % len(dtypes)], rng.choice(LAYOUTS)
        x = make_values(rng.choice(["normal", "relu", "spikes", "tiny"]), shape, generator)
        x = with_layout(x > 0 if dtype == torch.bool else x.to(dtype), layout)
        rows = tuple(sorted(rng.randint(0, shape[0]) for _ in range(2))) if shape and seed % 3 else None
        grad = take(make_values("spikes", shape, generator), rows).to(torch.float32 if dtype == torch.bool else dtype)
        yield x, with_layout(grad, rng.choice([layout, layout, "contiguous"])), rows


def pooling_cases(count):
    """(indices from torch's max-pool, their window, rows), with NaN and -inf among the inputs."""
    for seed in range(count):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        spatial = 1 + seed % 3
        kernel = [rng.choice([1, 2, 3, 3, 5] if spatial > 2 else [1, 2, 3, 3, 19]) for _ in range(spatial)]
        stride, dilation = ([rng.randint(1, most) for _ in kernel] for most in (3, 2))
        padding = [rng.randint(0, k // 2) for k in kernel]
        size = [d * (k - 1) + rng.randint(1, 9) for k, d in zip(kernel, dilation, strict=True)]
        x = make_values(rng.choice(["normal", "relu", "mostly_nan"]), (3, rng.choice([1, 5, 16]), *size), generator)
        if spatial < 3:  # in 3-D and channels-last, torch's own index for such a window lies outside it
            x[0, 0] = -math.inf
        x = with_layout(x.float(), rng.choice(["contiguous", "channels_last"]))
        pool = (F.max_pool1d, F.max_pool2d, F.max_pool3d)[spatial - 1]
        _, indices = pool(x, kernel, stride, padding, dilation, ceil_mode=rng.random() < 0.5, return_indices=True)
        yield indices, Window(size, kernel, stride, padding, dilation), rng.choice([(1, 3), (0, 1), (2, 2)])


def take(x, rows):
    return x if rows is None else x[rows[0] : rows[1]]


def assert_same(actual, expected, name=""):
    torch.testing.assert_close(
        actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{name}\n{m}"
    )


def along_channels(values, x):
    values = torch.as_tensor(0.0 if values is None else values, dtype=torch.float64)
    return values.view(-1, *[1] * (x.dim() - 2)) if values.numel() > 1 else values.reshape(())


def assert_promises(case, coder="blocks"):
    """What the codec promises, worked out in float64 without any of its code."""
    grid, packed = case.grid, codec.encode(case.x, case.grid, coder)
    decoded = codec.decode(packed)
    assert (decoded.shape, decoded.dtype, decoded.device) == (case.x.shape, case.x.dtype, case.x.device), case.name
    if "strided" not in case.name:
        assert decoded.stride() == case.x.stride(), case.name
    assert packed.nbytes <= 1.01 * case.x.numel() * case.x.element_size() + 64, case.name

    x, y = case.x.cpu().double(), decoded.cpu().double()
    step, origin = along_channels(grid.step, x), along_channels(grid.origin, x)
    side = torch.where(step < 0, origin - x, x - origin)
    bound = step.abs() / 2
    if grid.symbols is Symbols.SPLIT:
        bound = torch.where(side > 0, bound, bound * grid.below * (1 + 2e-7))
    assert (((x - y).abs() <= bound) | (x == y) | (x.isnan() & y.isnan())).all(), case.name
    assert_same(y[~x.isfinite()], x[~x.isfinite()], case.name)
    assert_same(codec.decode(packed, case.rows), take(decoded, case.rows), case.name)

    if grid.origin is None and grid.symbols is Symbols.SIGNED:
        assert_same(y == 0, x == 0, case.name)
    if grid.origin is None and grid.symbols is Symbols.PLAIN and grid.seed is None:
        assert (y[x == 0] == 0).all(), case.name
    if grid.symbols is not Symbols.PLAIN:
        for options in ({}, {"scale": case.scale * 1e-9}):
            rectified = codec.decode(packed, rectify=True, **options).cpu()
            assert_same(rectified == 0, side <= 0, case.name)
            assert rectified[x.isnan()].isnan().all(), case.name


def assert_matches_reference(case, backend, coder, same_bytes=True):
    """Each back end decodes either one's bytes to the same values."""
    with using(reference):
        theirs = codec.encode(case.x, case.grid, coder)
        expected = [codec.decode(theirs, **options) for options in case.decodings()]
    with using(backend):
        ours = codec.encode(case.x, case.grid, coder)
        for options, values in zip(case.decodings(), expected, strict=True):
            assert_same(codec.decode(theirs, **options), values, f"{case.name}, {coder}, decoding {list(options)}")
    assert ours.nbytes == theirs.nbytes, f"{case.name}, {coder}"
    if same_bytes:
        assert_same(ours.buffer.settle(), theirs.buffer.settle(), f"{case.name}, {coder}, bytes")
        return
    for reader in (reference, backend):
        with using(reader):
            assert_same(codec.decode(ours), expected[0], f"{case.name}, {coder}, read by {reader.__name__}")
