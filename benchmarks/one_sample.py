"""Peak memory and step time of jobs with one large sample: plain PyTorch, its remedy, the default and `min`.

    python benchmarks/one_sample.py --data PHOTOS [JOB...] [--min] [--timed STEPS]
    python benchmarks/one_sample.py --data PHOTOS dynunet --min --fit 4GiB --other-size 96

It needs diffusers, monai, nilearn, peft, segmentation-models-pytorch and transformers, and downloads two models.
Memory is counted by PyTorch's CPU allocator. Time is against plain PyTorch in the faster of its two layouts.
--fit measures at two sizes, and extends the line through them to the size at which the total reaches the limit.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from one_sample_jobs import JOBS, Job

import comet_graph
from comet_graph.measure.measure import SETTLING_STEPS
from comet_graph.measure.meters import TensorMeter
from comet_graph.sizes import parse_size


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
        # The weights, and a gradient and AdamW's two moments for those that train.
        self.fixed_bytes = sum(x.nbytes for x in module.parameters()) + 3 * sum(x.nbytes for x in trained)
        self.has_images = any(weight.dim() > 3 for weight in trained)
        if kind == "remedy":
            self.call = job.with_remedy(module)
        elif kind in ("default", "min"):
            self.call = comet_graph.wrap(module, memory_budget="min" if kind == "min" else None, **job.options)
            for number in range(SETTLING_STEPS):
                module.zero_grad(set_to_none=False)
                job.sample(number, size, photos)(self.call).backward()
        self.module, self.loss = module, job.sample(SETTLING_STEPS, size, photos)
        module.zero_grad(set_to_none=False)
        self.peak = TensorMeter().read(lambda: self.loss(self.call)).peak

    def seconds(self) -> float:
        self.module.zero_grad(set_to_none=False)
        start = time.perf_counter()
        self.loss(self.call).backward()
        return time.perf_counter() - start


def compare(job: Job, kinds: list[str], photos: Path, timed: int) -> list[str]:
    sides = {kind: Contender(job, kind, job.size, photos) for kind in kinds}
    cells = [f"{side.peak / 2**20:.0f}" for side in sides.values()]
    if not timed:
        return cells
    if sides["plain"].has_images:
        sides["channels-last"] = Contender(job, "channels-last", job.size, photos)
    rounds = [[side.seconds() for side in sides.values()] for _ in range(timed)]
    seconds = dict(zip(sides, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    best = min(seconds["plain"], seconds.get("channels-last", seconds["plain"]))
    seconds["remedy"] *= best / seconds["plain"]  # it could use the faster layout too
    costs = [f"{best:.1f} s", *(f"{seconds[kind] / best:.2f}×" for kind in kinds[1:])]
    return [f"{peak}, {cost}" for peak, cost in zip(cells, costs, strict=True)]


def largest_size(job: Job, kind: str, photos: Path, other_size: int, limit: int) -> str:
    usual, other = (Contender(job, kind, size, photos) for size in (job.size, other_size))
    per_element = (usual.peak - other.peak) / (job.size**job.axes - other_size**job.axes)
    elements = job.size**job.axes + (limit - usual.fixed_bytes - usual.peak) / per_element
    return f"{elements ** (1 / job.axes):.0f} (from {usual.peak / 2**20:.0f} and {other.peak / 2**20:.0f} MiB)"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, required=True, help="a folder of photographs")
    parser.add_argument("--min", action="store_true")
    parser.add_argument("--timed", type=int, default=2, metavar="STEPS")
    parser.add_argument("--fit", type=parse_size, metavar="SIZE")
    parser.add_argument("--other-size", type=int, default=96)
    args = parser.parse_args()
    kinds = ["plain", "remedy", "default", *["min"] * args.min]
    print("| Job |", " | ".join(kinds), "|")
    for job in map(JOBS.__getitem__, args.jobs):
        if args.fit:
            cells = [largest_size(job, kind, args.data, args.other_size, args.fit) for kind in kinds]
        else:
            cells = compare(job, kinds, args.data, args.timed)
        print("|", " | ".join([job.title, *cells]), "|", flush=True)
