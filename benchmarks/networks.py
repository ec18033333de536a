"""Memory and step time of several networks beside plain PyTorch, in fewer steps than `comet-graph bench` takes.

    python benchmarks/networks.py MODEL:BATCH... [--data PHOTOS] [--policy comet] [--timed STEPS]

Memory is counted by PyTorch's CPU allocator. Time is the process's own, against plain PyTorch's faster layout.
The last column counts as the COMET paper does: how much smaller the inputs of convolutions are stored. Where such an
input is rederived, the whole code behind it counts against it.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from torch import nn

import comet_graph
from comet_graph import api
from comet_graph.ir.plan import present, size
from comet_graph.measure.meters import TensorMeter
from comet_graph.measure.plain import Plain
from comet_graph.measure.samples import workload_for
from comet_graph.measure.workload import Batch, loss_of, step
from comet_graph.passes.pipeline import make_plan
from comet_graph.runtime.spec import DERIVED

SETTLING_STEPS = {"noise": 6, "comet": 9}  # the step after the last update chooses the coders


def convolution_ratio(net: nn.Module, batch: int) -> float | None:
    plan = make_plan(api.source_graph(net), api.settings_of(net))
    inputs = {x for node in plan.model.graph if node.op_type == "conv" for x in present(node.inputs[:1])}
    pending = [x for x in inputs if x.name in plan.choices]  # the caller holds the first one
    raw, codes = sum(size(x, batch) for x in pending), set()
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and plan.choices[str(value.name)].edge.action in DERIVED:
            pending += [x for x in present(node.inputs) if x.name in plan.choices]
        else:
            codes.add(value.name)
    stored = sum(edge.bytes for edge in comet_graph.report(net) if edge.name in codes and edge.action != "pack")
    return raw / stored if stored else None


def seconds(module: nn.Module, data: Batch) -> float:
    start = time.process_time()
    step(module, data)
    return time.process_time() - start


def measure(model: str, batch: int, data: Path | None, policy: str, timed: int) -> list[str]:
    torch.manual_seed(0)
    net, count = comet_graph.rewrite(model, policy=policy), SETTLING_STEPS[policy]
    work, plain = workload_for(net, data, (count + 1) * batch), Plain(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    comet_graph.attach(net, optimizer)
    for number in range(count):
        step(net, work.batch(batch, number))
        optimizer.step()
    step(plain, work.batch(2))
    last = work.batch(batch, count)
    before, after = (TensorMeter().read(lambda module=module: loss_of(module, last)) for module in (plain, net))
    memory = [f"{a / 2**20:.0f} → {b / 2**20:.0f} ({a / b:.1f}×)" for a, b in zip(before, after, strict=True)]
    layouts = [plain, plain.in_channels_last()] if plain.has_images and timed else [plain]
    for module in layouts[1:]:
        step(module, last)
    rounds = [[seconds(module, last) for module in (net, *layouts)] for _ in range(timed)]
    ours, *rivals = map(statistics.median, zip(*rounds, strict=True)) if rounds else [0.0]
    time_ratio, inputs_ratio = ours / min(rivals) if rivals else None, convolution_ratio(net, batch)
    return [*memory, f"{time_ratio:.2f}×" if time_ratio else "", f"{inputs_ratio:.1f}×" if inputs_ratio else ""]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL:BATCH")
    parser.add_argument("--data", type=Path, help="without it, inputs are random")
    parser.add_argument("--policy", choices=list(SETTLING_STEPS), default="noise")
    parser.add_argument("--timed", type=int, default=3, metavar="STEPS")
    args = parser.parse_args()
    print("| Network | Batch | Held, MiB | Peak, MiB | Step time | Convolution inputs |")
    for entry in args.models:
        name, _, rows = entry.rpartition(":")
        cells = measure(name, int(rows), args.data, args.policy, args.timed)
        print("|", " | ".join([Path(name).stem, rows, *cells]), "|", flush=True)
