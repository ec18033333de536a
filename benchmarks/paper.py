"""Policy `comet`, counted the paper's way: how much smaller the inputs of convolutions are stored.

    python benchmarks/paper.py MODEL... --data PHOTOS [--batch N]

Where a convolution's input is rederived, the whole code that it comes from counts against it.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import comet_graph
from comet_graph import api
from comet_graph.passes.pipeline import make_plan
from comet_graph.plan import present, size
from comet_graph.reports.meters import TensorMeter
from comet_graph.reports.plain import Plain
from comet_graph.reports.samples import workload_for
from comet_graph.reports.workload import loss_of, step
from comet_graph.runtime.spec import DERIVED

STEPS = 8  # the bounds update after steps 1, 2, 4 and 8


def convolution_ratio(net: nn.Module, batch: int) -> float:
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
    return raw / sum(edge.bytes for edge in comet_graph.report(net) if edge.name in codes and edge.action != "pack")


def measure(model: str, data: Path, batch: int) -> str:
    torch.manual_seed(0)
    net = comet_graph.rewrite(model, policy="comet")
    work, plain = workload_for(net, data, (STEPS + 1) * batch), Plain(net)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3, momentum=0.9)
    comet_graph.attach(net, optimizer)
    for number in range(STEPS):
        step(net, work.batch(batch, number))
        optimizer.step()
    step(plain, work.batch(2))
    last = work.batch(batch, STEPS)
    before, after = (TensorMeter().read(lambda module=module: loss_of(module, last)) for module in (plain, net))
    held, peak = (f"{a / 2**20:.0f} -> {b / 2**20:.0f} MiB ({a / b:.1f}x)" for a, b in zip(before, after, strict=True))
    return f"convolution inputs {convolution_ratio(net, batch):.1f}x smaller; held {held}; peak {peak}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    for name in args.models:
        print(f"{Path(name).stem}, batch {args.batch}: {measure(name, args.data, args.batch)}", flush=True)
