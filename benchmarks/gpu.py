"""Everything that needs a GPU, in one command with no downloads.

    python benchmarks/gpu.py [--data PHOTO_FOLDER] [--batch N]

Runs the tests marked `gpu`, times the codec beside a copy, and measures ResNet-50 beside plain PyTorch and
checkpointing. With --dry-run, the same steps run at toy sizes on the CPU, which checks this script and no more.
"""

import argparse
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import comet_graph
from comet_graph import codec
from comet_graph.codec import Grid, Symbols, backends, reference
from comet_graph.measure.bench import bench, bench_lines, hardware
from comet_graph.measure.measure import clock
from comet_graph.measure.samples import workload_for
from comet_graph.reports.text import table

TESTS = Path(__file__).parent.parent / "tests"
MIB = 2**20
ENCODE_TARGET, DECODE_TARGET, STEP_TARGET = 0.5, 0.7, 1.15
PLAIN_BYTES_PER_SAMPLE = 90 * MIB  # a little over ResNet-50's peak in float32


def run_tests(dry_run: bool) -> bool:
    files = sorted(TESTS.glob("test_cuda_*.py"))
    options = ["--collect-only", "-qq"] if dry_run else ["-q", "-rs"]
    return subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu", *options, *files]).returncode == 0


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


def codec_rows(x: Tensor, repeats: int) -> list[list[str]]:
    """The calls that training makes for a BatchNorm and its ReLU."""
    ones = torch.ones(x.shape[1], device=x.device)
    grid, target = Grid(0.4 * ones, 0 * ones, Symbols.SPLIT, below=3.0, seed=0), torch.empty_like(x)
    copy_seconds = seconds(lambda: target.copy_(x), x.device, repeats)
    held: list[codec.Packed] = []

    def encode(coder: str) -> None:
        held[:] = [*held[-8:], codec.encode(x, grid, coder)]  # a tensor that is dropped at once would never be moved

    def row(name: str, taken: float, goal: float | None = None, note: str = "") -> list[str]:
        share = copy_seconds / taken
        verdict = "" if goal is None else f"{goal} {'met' if share >= goal else 'MISSED'}"
        return [name, f"{x.nbytes / taken / 1e9:.1f}", f"{share:.2f}", verdict, note]

    rows = [row("copy", copy_seconds)]
    for coder in codec.CODERS:
        taken, packed = seconds(functools.partial(encode, coder), x.device, repeats), held[-1]
        rows.append(row(f"encode {coder}", taken, ENCODE_TARGET, f"{8 * packed.nbytes / x.numel():.2f}"))
        decode = functools.partial(codec.decode, packed, scale=ones, offset=grid.origin, rectify=True)
        rows.append(row(f"decode {coder}", seconds(decode, x.device, repeats), DECODE_TARGET))
    others = {
        "statistics": functools.partial(codec.statistics, x),
        "pack mask": functools.partial(codec.pack_mask, x),
        "apply mask": functools.partial(codec.apply_mask, codec.pack_mask(x), x),
    }
    return rows + [row(name, seconds(call, x.device, repeats)) for name, call in others.items()]


def time_codec(device: torch.device, half: torch.dtype, dry_run: bool) -> None:
    """32 MiB is the smallest slice in training, where Python's share is largest. It may fit in the GPU's cache."""
    for size in (MIB // 4,) if dry_run else (512 * MIB, 32 * MIB):
        for dtype in (torch.float32, half):
            x = activations(size, dtype, device)
            rows = codec_rows(x, repeats=1 if dry_run else 30)
            print(f"\nCodec: {x.nbytes / MIB:g} MiB of {dtype}, counting the tensor's bytes once")
            print(*table(("", "GB/s", "of copy", "target", "bits per value"), rows), sep="\n", flush=True)


def measure_training(device: torch.device, half: torch.dtype, options: argparse.Namespace) -> None:
    batch = options.batch or (2 if options.dry_run else default_batch(device))
    torch.manual_seed(0)
    model = options.model or ("fashion_cnn" if options.dry_run else "resnet50")
    net = comet_graph.rewrite(model, input_shapes={"*": (2, 3, 32, 32)} if options.dry_run else None)
    for autocast in (None, half):
        work = workload_for(net, options.data, 4 * batch, autocast)
        contenders = ("plain", "checkpoint", "comet-graph")
        results = bench(net, work, batch, device, contenders=contenders, steps=1 if options.dry_run else 7)
        print(f"\n{model}, " + (f"under autocast to {autocast}" if autocast else "in float32"))
        print(*bench_lines(results), sep="\n")
        plain, ours = (results["contenders"][name]["step_seconds"] for name in ("plain", "comet-graph"))
        if plain and ours:
            print(
                f"Target, a step within {STEP_TARGET}x of plain: {'met' if ours <= STEP_TARGET * plain else 'MISSED'}"
            )


def default_batch(device: torch.device) -> int:
    """The largest power of two, up to 256, at which plain PyTorch takes under half of the free memory."""
    torch.cuda.empty_cache()
    fitting = torch.cuda.mem_get_info(device)[0] // (2 * PLAIN_BYTES_PER_SAMPLE)
    return min(1 << (max(fitting, 2).bit_length() - 1), 256)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="real inputs, as for `comet-graph bench`; default: random ones")
    parser.add_argument("--batch", type=int, help="default: what fits in half of the GPU, up to 256")
    parser.add_argument("--model", help="default: resnet50, or fashion_cnn in a dry run")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_args()
    started = time.monotonic()

    if options.dry_run:
        device, half = torch.device("cpu"), torch.bfloat16
        print("DRY RUN on the CPU. The tests are only listed, and the figures mean nothing.")
    elif not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU. To check this script without one, add --dry-run.")
    else:
        device = torch.device("cuda", 0)
        half = torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
        if backends.backend_for(torch.empty(0, device=device)) is reference:
            sys.exit("The CUDA kernels didn't load. The warning above says what to install.")
    print(f"{hardware(device)}, torch {torch.__version__}", flush=True)

    passed = run_tests(options.dry_run)
    time_codec(device, half, options.dry_run)
    measure_training(device, half, options)
    print(f"\nFinished in {time.monotonic() - started:.0f} s.")
    if not passed:
        sys.exit("Tests failed above, so don't rely on these figures.")


if __name__ == "__main__":
    main()
