"""Peak memory and step time of jobs with one large sample: plain PyTorch, its remedy, the default and `min`.

    python benchmarks/one_sample.py --data PHOTOS [JOB...] [--min] [--timed STEPS] [--fit]

It needs diffusers, monai, nilearn, peft, segmentation-models-pytorch and transformers, and downloads two models.
Memory is counted by PyTorch's CPU allocator, and the most in the first steps is in brackets. Time is the process's own,
against plain PyTorch in the faster of its two layouts. --fit runs plain PyTorch and the remedy on smaller samples, to
find the largest that stays within the default's peak.
"""

import argparse
import bisect
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from one_sample_jobs import JOBS, Job

import comet_graph
from comet_graph.measure.measure import SETTLING_STEPS
from comet_graph.measure.meters import TensorMeter


class Contender:
    def __init__(self, job: Job, kind: str, size: int, photos: Path) -> None:
        torch.manual_seed(0)
        self.call = module = job.build().train()
        if kind == "channels-last":
            for weight in (weight for weight in module.parameters() if weight.dim() > 3):
                weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        self.first_peak = 0
        self.has_images = any(weight.dim() > 3 for weight in trained)
        if kind == "remedy":
            self.call = job.with_remedy(module)
        elif kind in ("default", "min"):
            self.call = comet_graph.wrap(module, memory_budget="min" if kind == "min" else None, **job.options)
            for number in range(SETTLING_STEPS):
                module.zero_grad(set_to_none=False)
                self.first_peak = max(self.first_peak, self.peak_of(job.sample(number, size, photos)))
        self.module, self.loss = module, job.sample(SETTLING_STEPS, size, photos)
        module.zero_grad(set_to_none=False)
        self.peak = self.peak_of(self.loss)

    def peak_of(self, loss: Callable[[Any], torch.Tensor]) -> int:
        return TensorMeter().read(lambda: loss(self.call)).peak

    def seconds(self) -> float:
        self.module.zero_grad(set_to_none=False)
        start = time.process_time()
        self.loss(self.call).backward()
        return time.process_time() - start


def compare(job: Job, kinds: list[str], photos: Path, timed: int, fit: bool) -> list[str]:
    sides = {kind: Contender(job, kind, job.size, photos) for kind in kinds}
    cells = [f"{x.peak / 2**20:.0f}" + f" ({x.first_peak / 2**20:.0f})" * bool(x.first_peak) for x in sides.values()]
    limit = max(sides["default"].peak, sides["default"].first_peak)
    sizes = [f"{kind} fits {largest_size(job, kind, photos, limit)}" for kind in ("plain", "remedy") if fit]
    if not timed:
        return cells + sizes
    if sides["plain"].has_images:
        sides["channels-last"] = Contender(job, "channels-last", job.size, photos)
    rounds = [[side.seconds() for side in sides.values()] for _ in range(timed)]
    seconds = dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = min(seconds["plain"], seconds.get("channels-last", seconds["plain"]))
    seconds["remedy"] *= best / seconds["plain"]  # it could use the faster layout too
    costs = [f"{best:.1f} s", *(f"{seconds[kind] / best:.2f}×" for kind in kinds[1:])]
    return [f"{peak}, {cost}" for peak, cost in zip(cells, costs, strict=True)] + sizes


def largest_size(job: Job, kind: str, photos: Path, limit: int) -> int:
    stride = 16 if job.axes == 3 else 32
    sizes = range(2 * stride, job.size + 1, stride)
    count = bisect.bisect(sizes, limit, key=lambda size: Contender(job, kind, size, photos).peak)
    return sizes[count - 1] if count else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--min", action="store_true")
    parser.add_argument("--timed", type=int, default=2, metavar="STEPS")
    parser.add_argument("--fit", action="store_true")
    args = parser.parse_args()
    kinds = ["plain", "remedy", "default", *["min"] * args.min]
    print("| Job |", " | ".join(kinds), "|")
    for job in map(JOBS.__getitem__, args.jobs):
        cells = compare(job, kinds, args.data, args.timed, args.fit)
        print("|", " | ".join([job.title, *cells]), "|", flush=True)
