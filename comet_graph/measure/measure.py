"""Measures a training step's memory and time, on a CPU or a GPU. The modules given are left as they are.

Held is what forward leaves allocated for backward, and peak is the highest point of both passes. Both are counted
above weights, existing gradients and the input batch.
"""

import copy
import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

import comet_graph
from comet_graph.errors import CometError
from comet_graph.measure.child import call_in_child
from comet_graph.measure.largest_batch import largest_batch
from comet_graph.measure.meters import CudaMeter, Meter, PageMeter, Reading, TensorMeter
from comet_graph.measure.workload import Workload, loss_of, step
from comet_graph.runtime.network import Network, manager_of

Key = TypeVar("Key")

SETTLING_STEPS = 6  # adaptive bounds need this many, and they probe meanwhile
_CPU = torch.device("cpu")
# The heap keeps freed memory, as a GPU's allocator does. Page faults would otherwise slow plain PyTorch most.
_WITHOUT_PAGE_FAULTS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclass(frozen=True)
class Memory:
    held_bytes: int
    peak_bytes: int
    first_peak_bytes: int  # the highest while the bounds settle
    method: str
    largest_batch: int | None = None  # whose peak is within the cap, if one was given


def measure_memory(
    module: nn.Module, work: Workload, batch: int, device: torch.device = _CPU, cap: int | None = None
) -> Memory:
    """With `cap`, also looks for the largest batch whose peak stays within that many bytes."""
    if device.type == "cuda":
        return _memory(CudaMeter(device), copy.deepcopy(module), work, batch, device, cap)
    meter = PageMeter() if PageMeter.is_available() else TensorMeter()
    return call_in_child(dict(PageMeter.ENVIRONMENT), _memory, meter, module, work, batch, device, cap)


def measure_time(
    modules: Mapping[Key, nn.Module], work: Workload, batch: int, device: torch.device = _CPU, steps: int = 5
) -> dict[Key, float]:
    """Each module's median seconds for forward and backward. They take turns, so that a busy spell slows all alike."""
    if device.type == "cpu":
        return call_in_child(_WITHOUT_PAGE_FAULTS, _time, modules, work, batch, device, steps)
    try:
        return _time(copy.deepcopy(modules), work, batch, device, steps)
    except torch.OutOfMemoryError as error:
        raise CometError(f"{device} can't hold all contenders at once. Lower --batch, or name fewer.") from error


def warm_up(module: nn.Module) -> tuple[int, Callable[[], None]]:
    """How many steps the module needs to settle, and a function to call after each.

    The paper's policy reads momentum, so it gets an optimizer: one that leaves the weights where they are.
    """
    policy = manager_of(module).policy.name if isinstance(module, Network) else "lossless"
    if policy != "comet":
        return 1 if policy == "lossless" else SETTLING_STEPS, lambda: None
    optimizer = torch.optim.SGD(module.parameters(), lr=0.0, momentum=0.9)
    comet_graph.attach(module, optimizer)
    return SETTLING_STEPS, optimizer.step


def _memory(
    meter: Meter, module: nn.Module, work: Workload, batch: int, device: torch.device, cap: int | None
) -> Memory:
    module.to(device).train()
    count, after_step = warm_up(module)
    # A tiny step makes the gradients and loads the libraries. What larger ones leave behind is scratch space.
    step(module, work.batch(work.fixed_batch or 2).to(device))
    after_step()
    gc.collect()
    floor = meter.level()

    def read(size: int, number: int) -> Reading:
        module.zero_grad(set_to_none=False)
        gc.collect()
        scratch = max(meter.level() - floor - meter.code_allowance, 0)
        data = work.batch(size, number).to(device)
        held, peak = meter.read(lambda: loss_of(module, data))
        after_step()
        return Reading(held + scratch, peak + scratch)

    def peak_at(size: int) -> float:
        try:
            return read(size, 0).peak
        except torch.OutOfMemoryError:
            return math.inf

    *first, last = (read(batch, number) for number in range(count + 1))
    first_peak = max(reading.peak for reading in (first if count > 1 else [last]))
    largest = None
    if cap is not None and work.fixed_batch is None:
        _stop_probing(module)
        largest = largest_batch(peak_at, cap, batch, last.peak)
    return Memory(last.held, last.peak, first_peak, meter.method, largest)


def _stop_probing(module: nn.Module) -> None:
    """A probe would move the bounds between one trial and the next."""
    if isinstance(module, Network):
        manager_of(module).noise.stop()


def _time(
    modules: Mapping[Key, nn.Module], work: Workload, batch: int, device: torch.device, steps: int
) -> dict[Key, float]:
    for module in modules.values():
        count, after_step = warm_up(module.to(device).train())
        for number in range(count):
            step(module, work.batch(batch, number).to(device))
            after_step()
    seconds: dict[Key, list[float]] = {name: [] for name in modules}
    for number in range(steps):
        data = work.batch(batch, SETTLING_STEPS + number).to(device)
        for name, module in modules.items():
            start = clock(device)
            step(module, data)
            seconds[name].append(clock(device) - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def clock(device: torch.device) -> float:
    """Seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
