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
from comet_graph.measure.plain import Checkpointed, Offloaded, Plain
from comet_graph.measure.workload import Workload
from comet_graph.reports.text import counted, paragraph, table, times
from comet_graph.sizes import format_size

CONTENDERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "plain": Plain,
    "checkpoint": Checkpointed,
    "offload": Offloaded,
    "comet-graph": lambda net: net,
}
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
) -> dict[str, Any]:
    """The results as plain data. With no `cap`, the search uses the first contender's peak at `batch`."""
    modules = {name: make(net) for name, make in CONTENDERS.items() if name in (contenders or CONTENDERS)}
    search = search and work.fixed_batch is None
    if search and cap is not None:
        _check_cap(cap, device)
    rows: dict[str, dict[str, Any]] = {}
    for name, module in modules.items():
        tell(f"Measuring memory: {name}")
        rows[name] = _memory_row(module, work, batch, device, cap if search else None)
        if search and cap is None and rows[name]["peak_bytes"]:
            cap, rows[name]["largest_batch"] = rows[name]["peak_bytes"], batch
    fitting = {name: module for name, module in modules.items() if rows[name]["peak_bytes"] is not None}
    if steps and fitting:
        tell(f"Timing {counted(steps, 'step')} each")
        for name, seconds in measure_time(fitting, work, batch, device, steps).items():
            rows[name] |= {"step_seconds": seconds, "samples_per_second": batch / seconds}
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


def _memory_row(module: nn.Module, work: Workload, batch: int, device: torch.device, cap: int | None) -> dict[str, Any]:
    untimed = {"step_seconds": None, "samples_per_second": None}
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
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {counted(torch.get_num_threads(), 'thread')}"


def bench_lines(results: Mapping[str, Any]) -> list[str]:
    rows, cap = results["contenders"], results["memory_cap"]
    plain = rows.get("plain", {})
    header = ("", "held", "less", "peak", "less", "step", "time", "largest")
    lines = paragraph(
        f"Batch {results['batch']} of {results['data']}, policy {results['policy']}, {results['precision']}, "
        f"on {results['hardware']}"
    )
    lines += ["", *table(header, [_cells(name, row, plain) for name, row in rows.items()]), ""]
    notes = ["Held and peak are above weights, gradients and the input. Ratios are to plain PyTorch."]
    notes += [f"Memory is counted by {method}." for method in {row["method"] for row in rows.values()} - {None}]
    if results["steps"]:
        notes.append(f"A step is forward and backward, the median of {results['steps']}.")
    if cap:
        notes.append(f"The largest batch is the one whose peak stays within {format_size(cap)}, found to 3%.")
    if first := rows.get("comet-graph", {}).get("first_peak_bytes"):
        notes.append(f"While its bounds settled, comet-graph peaked at {format_size(first)}.")
    if "offload" in rows:
        notes.append("Offloaded bytes are not counted; from a CPU they go to a file, which the system may cache.")
    if results["data"] == "random inputs":
        notes.append("Random inputs compress differently from real ones: give --data.")
    return lines + paragraph(" ".join(notes))


def _cells(name: str, row: Mapping[str, Any], plain: Mapping[str, Any]) -> Sequence[str]:
    if row["peak_bytes"] is None:
        return (name, "-", "-", "no room", "-", "-", "-", "-")
    seconds = row["step_seconds"]
    return (
        name,
        format_size(row["held_bytes"]),
        times(plain.get("held_bytes"), row["held_bytes"]),
        format_size(row["peak_bytes"]),
        times(plain.get("peak_bytes"), row["peak_bytes"]),
        "-" if seconds is None else f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms",
        times(seconds, plain.get("step_seconds"), 2),
        "-" if row["largest_batch"] is None else str(row["largest_batch"]),
    )
