"""Lays out `api.plan_summary` for a terminal. The totals come last, so that they stay on the screen."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.reports.text import counted, paragraph, table, times
from comet_graph.sizes import format_size

Summary = Mapping[str, Any]

ROLES = {
    "parameter": "Trained",
    "frozen": "Frozen",
    "buffer": "Not trained, but updated or saved",
    "constant": "Constant",
}
ACTIONS = {
    "compress": "stored within its bound",
    "pack": "only a mask or pooling offsets are stored, exactly",
    "rederive": "rebuilt cheaply from another edge",
    "recompute": "its layer runs again",
    "offload": "moved to host memory or a scratch file",
    "keep": "stored as it is",
}
_EXAMPLES = 2  # names shown for a group of like tensors
_MOST_LISTED = 8


def plan_lines(summary: Summary, verbose: bool = False) -> list[str]:
    sections = [
        paragraph(title(summary)),
        _weights(summary["weights"], verbose),
        _edges(summary),
        _reasons(summary["edges"], verbose),
        _totals(summary),
        [line for sentence in (beside(summary), *budget_notes(summary)) for line in paragraph(sentence)],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def title(summary: Summary) -> str:
    settings = summary["settings"]
    return f"Plan for {summary['model']}: batch {summary['batch']}, policy {settings['policy']}, {settings['device']}"


def shape_text(edge: Summary) -> str:
    return "unknown" if edge["shape"] is None else "x".join(map(str, edge["shape"])) or "scalar"


def bound_text(edge: Summary) -> str:
    if edge["error_bound"] is None:
        return ""
    unit = "abs" if edge["bound_relative_to"] == "absolute" else edge["bound_relative_to"]
    return f"{edge['error_bound']:.3g} {unit}"


def action_text(edge: Summary) -> str:
    return str(edge["action"]) + ("+offload" if edge["offloaded"] and edge["action"] != "offload" else "")


def weight_groups(weights: Sequence[Summary], role: str) -> dict[str, list[str]]:
    """The names that have this role, by the reason for it."""
    groups = defaultdict(list)
    for weight in weights:
        if weight["role"] == role:
            groups[weight["reason"] or "no reason recorded"].append(weight["name"])
    return groups


def bounds_note(summary: Summary) -> str:
    moving = summary["settings"]["policy"] in ("noise", "comet")
    return (
        "A bound is a multiple of the value's RMS (rms) or of each channel's standard deviation (std), "
        "or absolute (abs)." + " Training starts from the relative ones and then adapts them." * moving
    )


def beside(summary: Summary) -> str:
    sizes = {name: format_size(count) for name, count in summary["beside"].items()}
    return (
        f"Beside these, on both sides: weights {sizes['weight_bytes']}, gradients {sizes['gradient_bytes']}, "
        f"optimizer state {sizes['optimizer_bytes']} (SGD with momentum; twice that for Adam), "
        f"input batch {sizes['input_bytes']}."
    )


def budget_notes(summary: Summary) -> list[str]:
    notes = []
    if isinstance(budget := summary["settings"]["memory_budget"], int):
        share = summary["planned"]["peak_bytes"] / budget
        notes.append(f"Memory budget: {format_size(budget)}, of which the peak takes ~{share:.0%}.")
    if (largest := summary["largest_batch"]) is not None:
        resident = summary["largest_batch_without_offload"]
        notes.append(
            f"Largest batch that fits: {largest}" + f" ({resident} without offloading)" * (resident < largest) + "."
        )
    if offloaded := summary["planned"]["offloaded_bytes"]:
        place = "a scratch file" if summary["settings"]["device"] == "cpu" else "pinned host memory"
        notes.append(f"Offloaded to {place}: ~{format_size(offloaded)} a step.")
    if summary["fixed_batch"]:
        notes.append(f"The model works only at batch {summary['batch']}: {summary['fixed_batch']}")
    if unknown := sum(edge["shape"] is None for edge in summary["edges"]):
        notes.append(f"The totals leave out {counted(unknown, 'edge')} whose size depends on the data.")
    return notes


def _weights(weights: Sequence[Summary], verbose: bool) -> list[str]:
    lines = []
    for role, heading in ROLES.items():
        sizes = [math.prod(weight["shape"]) for weight in weights if weight["role"] == role]
        if sizes:
            lines.append(f"{heading}: {counted(len(sizes), 'tensor')}, {counted(sum(sizes), 'value')}")
        for reason, names in weight_groups(weights, role).items():
            lines += _group(reason, names, verbose or role == "frozen")
    return lines


def _group(reason: str, names: Sequence[str], in_full: bool) -> list[str]:
    hidden = 0 if in_full or len(names) <= _EXAMPLES + 1 else len(names) - _EXAMPLES
    listed = ", ".join(names[: len(names) - hidden]) + f" and {hidden} more" * bool(hidden)
    return paragraph(f"{reason}: {listed}", indent=2, hanging=2)


def _edges(summary: Summary) -> list[str]:
    edges = summary["edges"]
    if not edges:
        return ["The backward pass reads no activation."]
    header = ("edge", "shape", "lifetime", "readers", "action", "bound", "~bytes")
    rows = [
        (
            edge["name"],
            shape_text(edge),
            "{}-{}".format(*edge["lifetime"]),
            _readers(edge),
            action_text(edge),
            bound_text(edge),
            format_size(edge["bytes"]) if edge["bytes"] else "-",
        )
        for edge in edges
    ]
    steps, used = len(summary["planned"]["steps"]), {edge["action"] for edge in edges}
    legend = f"Lifetimes count steps: 0-{steps // 2 - 1} are forward, {steps // 2}-{steps - 1} backward. "
    legend += " ".join(f"{action}: {meaning}." for action, meaning in ACTIONS.items() if action in used)
    if "compress" in used:
        legend += f" {bounds_note(summary)} --error-bound takes these names, or patterns of them."
    return [*table(header, rows, left=(0, 1, 3, 4, 5)), "", *paragraph(legend)]


def _readers(edge: Summary) -> str:
    first, *others = (reader["operator"] for reader in edge["readers"])
    return str(first) + f" +{len(others)}" * bool(others)


def _reasons(edges: Sequence[Summary], verbose: bool) -> list[str]:
    groups = defaultdict(list)
    for edge in edges:
        if edge["action"] == "keep":
            groups[edge["reason"]].append(edge["name"])
    lines = ["Not compressed, and why:"] if groups else []
    for reason, names in groups.items():
        lines += _group(reason, names, verbose or len(names) <= _MOST_LISTED)
    if verbose:
        lines.append("Each edge's action, and the nodes whose backward reads it:")
        for edge in edges:
            readers = ", ".join(str(reader["node"]) for reader in edge["readers"])
            reason = f" ({edge['reason']})" if edge["reason"] else ""
            lines += paragraph(f"{edge['name']}: {edge['action']}{reason}. Read by {readers}", 2, 2)
    return lines


def _totals(summary: Summary) -> list[str]:
    rows = []
    for label, key in (("held for backward", "held_bytes"), ("peak of a step", "peak_bytes")):
        plain, planned = summary["baseline"][key], summary["planned"][key]
        rows.append((label, f"~{format_size(plain)}", f"~{format_size(planned)}", times(plain, planned)))
    header = (f"batch {summary['batch']}", "plain PyTorch", "comet-graph", "smaller by")
    return [*table(header, rows), "~ marks an estimate. `comet-graph bench` measures."]
