"""What `comet-graph bench` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.reports.text import paragraph, table, times
from comet_graph.sizes import format_size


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
    if faster := [name for name, row in rows.items() if row["timed_channels_last"]]:
        notes.append(f"Timed in channels-last, which was faster than the file's layout: {', '.join(faster)}.")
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
