"""What the audits add to the peak and to a run of 1,000 steps.

    python benchmarks/audit_cost.py --data PHOTOS dynunet:64 smollm_lora:256

Each job runs seven steps with audits and seven without, from one seed. Time is the process's, and is scaled from the
audits of those steps to as many as 1,000 steps have.
"""

import argparse
import time
from pathlib import Path
from unittest import mock

import torch
from one_sample_jobs import JOBS

import comet_graph
from comet_graph.measure.meters import TensorMeter
from comet_graph.runtime.bounds.audit import Audits

STEPS, RUN = 7, 1000


def audited_steps(count: int) -> list[int]:
    audits, found = Audits(), []
    for step in range(count):
        if audits.begin_run("graph"):
            audits.finish("graph")
            found.append(step)
    return found


def steps(name: str, size: int, photos: Path) -> tuple[list[int], list[float]]:
    """Each step's peak and seconds."""
    torch.manual_seed(0)
    job, peaks, seconds = JOBS[name], [], []
    module = job.build().train()
    net = comet_graph.wrap(module, **job.options)
    for weight in (weight for weight in module.parameters() if weight.requires_grad):
        weight.grad = torch.zeros_like(weight)
    for number in range(STEPS):
        loss = job.sample(number, size, photos)
        module.zero_grad(set_to_none=False)
        start = time.process_time()
        peaks.append(TensorMeter().read(lambda loss=loss: loss(net)).peak)
        seconds.append(time.process_time() - start)
    return peaks, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="+", metavar="JOB:SIZE", help=", ".join(JOBS))
    parser.add_argument("--data", type=Path, required=True, help="a folder of photographs")
    args = parser.parse_args()
    print("| Job | Most MiB in a step: without audits, with | An audit, in steps | Added to 1,000 steps |")
    for name, size in (job.split(":") for job in args.jobs):
        peaks, seconds = steps(name, int(size), args.data)
        with mock.patch.object(Audits, "begin_run", return_value=False):
            bare_peaks, bare = steps(name, int(size), args.data)
        later = audited_steps(STEPS)[1:]  # the first also captures
        audit = sum(seconds[step] - bare[step] for step in later) / len(later) / bare[-1]
        sizes, added = f"{max(bare_peaks) / 2**20:.1f}, {max(peaks) / 2**20:.1f}", audit * len(audited_steps(RUN)) / RUN
        print(f"| `{name}:{size}` | {sizes} | {audit:.1f} | {added:.1%} |", flush=True)
