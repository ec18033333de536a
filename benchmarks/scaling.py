"""Throughput against batch size, and with one process against two, on the CPU with random inputs.

python benchmarks/scaling.py [MODEL] [--batch N]...
"""

import argparse
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn.parallel import DistributedDataParallel

import comet_graph
from comet_graph.measure.bench import fastest_times
from comet_graph.measure.measure import SETTLING_STEPS
from comet_graph.measure.plain import Plain
from comet_graph.measure.workload import Workload, step

STEPS = 5


def run_rank(rank: int, ranks: int, model: str, batch: int, meeting_point: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting_point}", rank=rank, world_size=ranks)
    net = comet_graph.rewrite(model)
    work = Workload(net)
    plain = [("plain", Plain(net), 1), ("plain in channels-last", Plain(net).in_channels_last(), 1)]
    for name, module, warm in (*plain, ("comet-graph", net, SETTLING_STEPS)):
        shared = DistributedDataParallel(module)
        for number in range(warm + STEPS):
            if number == warm:
                start = time.perf_counter()
            step(shared, work.batch(batch, number * ranks + rank))
        if rank == 0:
            rate = STEPS * batch * ranks / (time.perf_counter() - start)
            print(f"{ranks} x 1 thread, batch {batch} each, {name}: {rate:.0f} samples/s", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="cifar_resnet")
    parser.add_argument("--batch", type=int, action="append")
    args = parser.parse_args()
    batches = args.batch or [8, 32, 128, 512]
    net = comet_graph.rewrite(args.model)
    for batch in batches:
        seconds = fastest_times({"plain": Plain(net), "comet-graph": net}, Workload(net), batch, torch.device("cpu"), 3)
        rates = [f"{name} {batch / taken:.0f} samples/s" for name, (taken, _) in seconds.items()]
        print(f"batch {batch}:", ", ".join(rates), flush=True)
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(run_rank, (ranks, args.model, batches[-2:][0], f"{folder}/store"), ranks)
