"""Measures comet-graph beside the other ways to train the same graph."""

import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn

from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.measure.measure import measure_memory, measure_time
from comet_graph.measure.plain import Checkpointed, Compiled, Offloaded, Plain
from comet_graph.measure.workload import Workload
from comet_graph.sizes import format_size

CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain": Plain,
    "checkpoint": Checkpointed,
    "offload": Offloaded,
    "compile": Compiled,
    "comet-graph": lambda net: net,
}
_USUAL = ("plain", "checkpoint", "offload", "comet-graph")  # compiling takes minutes
_SAFE_SHARE = 0.6  # of free main memory; a trial can overshoot the cap, and then the system ends processes


def bench(
    net: nn.Module,
    work: Workload,
    batch: int,
    device: torch.device,
    *,
    contenders: Sequence[str] = (),
    steps: int = 5,
    search: bool = True,
    cap: int | None = None,
    tell: Callable[[str], None] = lambda message: None,
    found: Callable[[str, Mapping[str, Any]], None] = lambda name, row: None,
) -> dict[str, Any]:
    """The results as plain data. With no `cap`, the search uses the first contender's peak at `batch`.

    `found` gets each contender's memory as soon as it is measured.
    """
    modules = {name: make(net) for name, make in CONTENDERS.items() if name in (contenders or _USUAL)}
    search = search and work.fixed_batch is None
    if search and cap is not None:
        _check_cap(cap, device)
    rows: dict[str, dict[str, Any]] = {}
    for name, module in modules.items():
        tell(f"Measuring memory: {name}")
        searches = search and not isinstance(module, Compiled)  # it would compile again for every size
        rows[name] = _memory_row(module, work, batch, device, cap if searches else None)
        if search and cap is None and rows[name]["peak_bytes"]:
            cap, rows[name]["largest_batch"] = rows[name]["peak_bytes"], batch
        found(name, rows[name])
    fitting = {name: module for name, module in modules.items() if rows[name]["peak_bytes"] is not None}
    if steps and fitting:
        tell("Timing steps")
        for name, (seconds, channels_last) in fastest_times(fitting, work, batch, device, steps).items():
            rows[name] |= {"step_seconds": seconds, "samples_per_second": batch / seconds}
            rows[name]["timed_channels_last"] = channels_last
    return {
        "batch": batch,
        "policy": api.settings_of(net).policy,
        "hardware": hardware(device),
        "torch": str(torch.__version__),
        "data": work.description,
        "precision": str(work.autocast or torch.float32).removeprefix("torch."),
        "steps": steps,
        "memory_cap": cap if search else None,
        "contenders": rows,
    }


def fastest_times(
    modules: Mapping[str, nn.Module], work: Workload, batch: int, device: torch.device, steps: int
) -> dict[str, tuple[float, bool]]:
    """Each module's seconds a step in its faster layout, and whether that is channels-last.

    Regions choose their own layout, so a rival held to the file's would flatter them.
    """
    entries = {(name, False): module for name, module in modules.items()}
    for name, module in modules.items():
        if isinstance(module, Plain) and module.has_images:
            entries[name, True] = module.in_channels_last()
    seconds = measure_time(entries, work, batch, device, steps)
    return {name: min((taken, key[1]) for key, taken in seconds.items() if key[0] == name) for name in modules}


def _memory_row(module: nn.Module, work: Workload, batch: int, device: torch.device, cap: int | None) -> dict[str, Any]:
    untimed = {"step_seconds": None, "samples_per_second": None, "timed_channels_last": None}
    try:
        return asdict(measure_memory(module, work, batch, device, cap)) | untimed
    except torch.OutOfMemoryError:
        return dict.fromkeys(("held_bytes", "peak_bytes", "first_peak_bytes", "method", "largest_batch")) | untimed


def _check_cap(cap: int, device: torch.device) -> None:
    most = int(_SAFE_SHARE * psutil.virtual_memory().available)
    if device.type == "cpu" and cap > most:
        raise CometError(
            f"Finding the largest batch under {format_size(cap)} takes real steps of that size, and this machine "
            f"can spare {format_size(most)}. Lower --memory-cap, or estimate with `comet-graph plan --memory-budget`."
        )


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    facts = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", facts.read_text()) if facts.is_file() else []
    name = names[0] if names else platform.processor() or platform.machine()
    threads = torch.get_num_threads()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {threads} thread{'s' * (threads > 1)}"
