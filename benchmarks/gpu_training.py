"""The sections of gpu.py that measure training steps beside what a user could do without comet-graph."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import nn

import comet_graph
from comet_graph.ir.annotations import Role
from comet_graph.ir.builder import BATCH
from comet_graph.measure.bench import bench
from comet_graph.measure.samples import workload_for
from comet_graph.models.layers import Layers
from comet_graph.reports.bench_text import bench_lines

STEP_TARGET = 1.15


def unet3d(toy: bool) -> nn.Module:
    """Two convolutions with instance norms at each level, and concatenated skips, as in medical segmentation."""
    size, widths = (8, (4, 8)) if toy else (128, (32, 64, 128, 256, 320))
    net = Layers("unet3d", "comet-graph benchmarks")

    def block(x: ir.Value, width: int) -> ir.Value:
        for _ in range(2):
            x = net.conv(net.unique("conv"), x, width, 3)
            affine = [
                net.initializer(f"{x.name}.{name}", fill(width).numpy(), Role.PARAMETER, "a norm's weight")
                for name, fill in (("scale", torch.ones), ("shift", torch.zeros))
            ]
            x = net.node("LeakyRelu", "activation", [net.node("InstanceNormalization", "norm", [x, *affine])])
        return x

    x, skips = net.input("input", (BATCH, 1, size, size, size)), []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = net.max_pool("pool", skips[-1], 2, 2)
    x = block(x, widths[-1])
    for skip in reversed(skips):
        grown = net.upconv(net.unique("up"), x, net.channels(skip), net.shape(skip)[2:])
        x = block(net.concat("joined", [grown, skip]), net.channels(skip))
    net.output(net.conv("classifier", x, 3, 1, bias=True))
    with tempfile.TemporaryDirectory() as folder:
        ir.save(net.model, Path(folder, "unet3d.onnx"))
        return comet_graph.rewrite(Path(folder, "unet3d.onnx"))


def small_gpt(toy: bool) -> nn.Module:
    return comet_graph.rewrite("small_gpt", **({"input_shapes": {"*": (2, 16)}, "classes": 64} if toy else {}))


class Job(NamedTuple):
    make: Callable[[bool], nn.Module]  # given whether a toy will do
    batch: int  # where the GPU has room


JOBS = {
    "resnet50": Job(lambda toy: comet_graph.rewrite("fashion_resnet" if toy else "resnet50"), 256),
    "unet3d": Job(unet3d, 2),
    "small_gpt": Job(small_gpt, 16),
}


def fitting_batch(net: nn.Module, most: int, device: torch.device) -> int:
    """Halves `most` until plain PyTorch's estimated peak takes under half of the free memory."""
    summary = comet_graph.estimate(net).to_dict()
    per_sample = summary["baseline"]["peak_bytes"] / summary["batch"]
    while most > 1 and most * per_sample > torch.cuda.mem_get_info(device)[0] / 2:
        most //= 2
    return most


def compare(name: str, session: Any, rivals: Sequence[str], autocast: torch.dtype | None, search: bool = False) -> None:
    torch.manual_seed(0)
    net = JOBS[name].make(session.dry_run)
    batch = session.batch or (2 if session.dry_run else fitting_batch(net, JOBS[name].batch, session.device))
    work = workload_for(net, session.data if name == "resnet50" else None, 4 * batch, autocast)
    setting = {"model": name, "batch": batch, "precision": str(autocast or torch.float32).removeprefix("torch.")}
    print(f"\n{name}, {setting['precision']}", flush=True)
    results = bench(
        net,
        work,
        batch,
        session.device,
        contenders=(*rivals, "comet-graph"),
        steps=0 if search else 1 if session.dry_run else 7,
        search=search,
        found=lambda contender, row: session.record(**setting, contender=contender, **row),
    )
    session.record(model=name, bench=results)
    print(*bench_lines(results), sep="\n", flush=True)
    plain, ours = (results["contenders"][contender]["step_seconds"] for contender in ("plain", "comet-graph"))
    if plain and ours:
        verdict = "met" if ours <= STEP_TARGET * plain else "MISSED"
        print(f"Target, a step within {STEP_TARGET}x of plain: {verdict}", flush=True)


def measure_training(name: str, session: Any) -> None:
    for autocast in (session.half, None):
        compare(name, session, ("plain", "checkpoint"), autocast)


def find_largest_batch(session: Any) -> None:
    compare("resnet50", session, ("plain", "checkpoint"), session.half, search=True)


def measure_beside_compile(name: str, session: Any) -> None:
    compare(name, session, ("plain", "compile"), session.half)
