"""What one bfloat16 training step asks of a GPU and of its host, beside plain channels-last PyTorch. Needs no GPU.

    python benchmarks/host_work.py [MODEL:BATCH...] [--calls]

Launches are PyTorch's calls and the codec's kernels together. Bytes count each tensor of a launch once. Host time is
CPU time outside PyTorch's operators, with the cost of intercepting them. These are counts from shapes, and replace no
measurement on a GPU. Exits 1 if ResNet-50 at batch 256 misses a target.
"""

import argparse
import sys
import time
from collections import Counter
from typing import NamedTuple

import torch
from stand_in_gpu import autocast, stand_in_gpu
from torch import nn

import comet_graph
from comet_graph.measure.plain import Plain
from comet_graph.measure.workload import Workload

MOST_LAUNCHES, MOST_BYTES = 2000, 1.4  # for ResNet-50 at batch 256; the bytes are over plain's
_STEPS = 4  # the first learns the sizes


class Work(NamedTuple):
    launches: Counter[str]
    bytes: int
    waits: int
    seconds: float

    def cells(self) -> list[str]:
        return [f"{self.launches.total():,}", f"{self.bytes / 1e9:.1f}", str(self.waits), f"{self.seconds * 1e3:.0f}"]


def steady_step(module: nn.Module, inputs: list[torch.Tensor]) -> Work:
    steps = []
    with stand_in_gpu() as gpu:
        for _ in range(_STEPS):
            module.zero_grad()
            gpu.end_step()
            start = time.process_time()
            with autocast():
                y = module(*inputs)
            y.backward(torch.empty_like(y))
            steps.append(Work(gpu.launches, gpu.bytes, gpu.waits, time.process_time() - start - gpu.seconds_left_out))
    return steps[-1]._replace(seconds=min(step.seconds for step in steps))


def measure(model: str, batch: int) -> tuple[Work, Work]:
    net = comet_graph.rewrite(model, batch=batch)
    inputs = [x.new_empty((batch, *x.shape[1:]), device="meta") for x in Workload(net).batch(1).inputs]
    plain = Plain(net).in_channels_last()
    return steady_step(plain.to("meta"), inputs), steady_step(net.to("meta"), inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL:BATCH", default=["resnet50:256", "small_gpt:16"])
    parser.add_argument("--calls", action="store_true", help="also list the launches by name")
    args = parser.parse_args()
    print("| Network | Batch | Launches | GB touched | Waits | Host, ms |\n|---|---|---|---|---|---|")
    missed = False
    for entry in args.models:
        name, _, rows = entry.rpartition(":")
        plain, ours = measure(name, int(rows))
        cells = [f"{before} → {after}" for before, after in zip(plain.cells(), ours.cells(), strict=True)]
        print("|", " | ".join([name, rows, *cells]), "|", flush=True)
        if args.calls:
            print(*(dict(work.launches.most_common()) for work in (plain, ours)), sep="\n")
        if entry == "resnet50:256":
            missed = ours.launches.total() > MOST_LAUNCHES or ours.bytes > MOST_BYTES * plain.bytes or ours.waits > 0
    sys.exit(missed)


if __name__ == "__main__":
    main()
