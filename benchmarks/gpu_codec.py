"""The section of gpu.py that times the codec beside a device-to-device copy."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from comet_graph import codec
from comet_graph.codec import Grid, Symbols
from comet_graph.measure.measure import clock
from comet_graph.reports.text import table

MIB = 2**20
ENCODE_TARGET, DECODE_TARGET = 0.5, 0.7


def activations(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`size` bytes of channels-last noise, blurred so that neighbouring pixels are alike, with unit variance."""
    rows = max(size // (64 * 32 * 32 * dtype.itemsize), 1)
    noise = torch.randn(rows, 64, 33, 33, device=device)
    return (2 * F.avg_pool2d(noise, 2, 1)).to(dtype, memory_format=torch.channels_last)


def seconds(call: Callable[[], object], device: torch.device, repeats: int) -> float:
    """By the wall clock, so that Python's share and the move out of scratch count too."""
    call()
    rounds = []
    for _ in range(3):
        start = clock(device)
        for _ in range(repeats):
            call()
        rounds.append((clock(device) - start) / repeats)
    return statistics.median(rounds)


def codec_rows(x: Tensor, repeats: int, session: Any) -> list[list[str]]:
    """The calls that training makes for a BatchNorm and its ReLU."""
    ones = torch.ones(x.shape[1], device=x.device)
    grid, target = Grid(0.4 * ones, 0 * ones, Symbols.SPLIT, below=3.0, seed=0), torch.empty_like(x)
    copy_seconds = seconds(lambda: target.copy_(x), x.device, repeats)
    held: list[codec.Packed] = []

    def encode(coder: str) -> None:
        held[:] = [*held[-8:], codec.encode(x, grid, coder)]  # a tensor that is dropped at once would never be moved

    def row(name: str, taken: float, goal: float | None = None, note: str = "") -> list[str]:
        share = copy_seconds / taken
        session.record(call=name, bytes=x.nbytes, dtype=str(x.dtype), seconds=taken, share_of_copy=share, bits=note)
        verdict = "" if goal is None else f"{goal} {'met' if share >= goal else 'MISSED'}"
        return [name, f"{x.nbytes / taken / 1e9:.1f}", f"{share:.2f}", verdict, note]

    rows = [row("copy", copy_seconds)]
    for coder in codec.CODERS:
        taken, packed = seconds(functools.partial(encode, coder), x.device, repeats), held[-1]
        rows.append(row(f"encode {coder}", taken, ENCODE_TARGET, f"{8 * packed.nbytes / x.numel():.2f}"))
        decode = functools.partial(codec.decode, packed, scale=ones, offset=grid.origin, rectify=True)
        rows.append(row(f"decode {coder}", seconds(decode, x.device, repeats), DECODE_TARGET))
    settings = codec.NormSettings(1e-5, x.numel() // len(ones), step=0.4, split=True)
    vectors = codec.measured_table(x, ones, 0 * ones, None, settings)
    own = Grid(vectors[codec.Vector.STEP], vectors[codec.Vector.ORIGIN], Symbols.SPLIT, below=3.0, seed=0)
    fused = functools.partial(
        codec.normalise_and_encode, x, vectors, None, 0.0, target, own, "blocks", (x.shape, x.dtype)
    )
    others = {
        "normalise and encode": fused,
        "norm sums": functools.partial(codec.norm_sums, fused(), vectors, x, None, None, 0.0, target, None),
        "norm gradient": functools.partial(codec.norm_gradient, fused(), vectors, x, target),
        "statistics": functools.partial(codec.statistics, x),
        "pack mask": functools.partial(codec.pack_mask, x),
        "apply mask": functools.partial(codec.apply_mask, codec.pack_mask(x), x),
    }
    return rows + [row(name, seconds(call, x.device, repeats)) for name, call in others.items()]


def time_codec(session: Any) -> None:
    """32 MiB is the smallest slice in training, where Python's share is largest. It may fit in the GPU's cache."""
    for size in (MIB // 4,) if session.dry_run else (512 * MIB, 32 * MIB):
        for dtype in (torch.float32, session.half):
            x = activations(size, dtype, session.device)
            rows = codec_rows(x, 1 if session.dry_run else 30, session)
            print(f"\nCodec: {x.nbytes / MIB:g} MiB of {dtype}, counting the tensor's bytes once")
            print(*table(("", "GB/s", "of copy", "target", "bits per value"), rows), sep="\n", flush=True)
