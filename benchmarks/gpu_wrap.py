"""The sections of gpu.py that measure `wrap` on the jobs that gpu_model.py models."""

import gc
import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from gpu_jobs import JOBS, Draw, Job, in_channels_last
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

import comet_graph
from comet_graph.measure.meters import CudaMeter, TensorMeter

_SETTLING_STEPS, _TIMED_STEPS = 10, 7  # the first steps plan, compile and set the bounds


def measure_wrap(name: str, session: Any) -> None:
    job = JOBS[name]
    if importlib.util.find_spec(job.package.replace("-", "_")) is None:
        session.record(job=name, skipped=f"needs {job.package}")
        return print(f"Skipped. To measure {name}, run: pip install {job.package}")
    for side in ("plain", "remedy", "wrapped"):
        try:
            figures = _measure_side(job, side, session)
        except torch.OutOfMemoryError:
            figures = {"out_of_memory": True}
        session.record(job=name, side=side, **figures)
        print(f"{name}, {side}:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True)
        gc.collect()
        torch.cuda.empty_cache()


def _measure_side(job: Job, side: str, session: Any) -> dict[str, float]:
    device, toy = session.device, session.dry_run

    def place(x: Tensor) -> Tensor:
        return x.to(device) if side == "wrapped" else in_channels_last(x.to(device))

    torch.manual_seed(0)
    with device:
        module = job.build(toy).train()
    for weight in module.parameters():
        weight.data = place(weight.data)
    batches = [tree_map_only(Tensor, place, job.batch(Draw(number, toy, session.data))) for number in range(3)]
    call: Any = job.remedy(module) if side == "remedy" else module
    if side == "wrapped":
        call = comet_graph.wrap(module, **job.options)

    def forward(number: int) -> Tensor:
        module.zero_grad(set_to_none=False)
        with torch.autocast(device.type, session.half):
            return job.loss(call, batches[number % len(batches)])

    for number in range(1 if toy else _SETTLING_STEPS):
        forward(number).backward()
    held, peak = (TensorMeter() if toy else CudaMeter(device)).read(lambda: forward(0))
    times = [_seconds(forward, number, device) for number in range(1 if toy else _TIMED_STEPS)]
    host, step = map(statistics.median, zip(*times, strict=True))
    figures = {"step_seconds": step, "host_seconds": host, "held_bytes": held, "peak_bytes": peak}
    if side == "wrapped":
        try:
            figures["worst_noise_share"] = _worst_noise_share(module, call, forward)
        except torch.OutOfMemoryError:
            print("The exact gradient doesn't fit, so the noise is not measured.")
    return figures


def _seconds(forward: Callable[[int], Tensor], number: int, device: torch.device) -> tuple[float, float]:
    """Until the host has queued the step, and until the device has run it."""
    driver = torch.get_device_module(device)
    driver.synchronize()
    start = time.perf_counter()
    forward(number).backward()
    queued = time.perf_counter()
    driver.synchronize()
    return queued - start, time.perf_counter() - start


def _worst_noise_share(module: nn.Module, net: nn.Module, forward: Callable[[int], Tensor]) -> float:
    """Over the matrices and filters: the squared error that compression adds, over the variance between two batches."""

    def gradients(number: int) -> list[Tensor]:
        torch.manual_seed(number)
        forward(number).backward()
        return [w.grad.to("cpu", torch.float64, copy=True) for w in module.parameters() if w.grad is not None]

    lossy = gradients(0)
    with comet_graph.exact(net):
        exact, other = gradients(0), gradients(1)
    triples = [(a, b, c) for a, b, c in zip(lossy, exact, other, strict=True) if b.dim() > 1 and not b.equal(c)]
    return float(torch.stack([2 * (a - b).square().sum() / (c - b).square().sum() for a, b, c in triples]).max())
