"""Lays out a plan's summary for a terminal. The totals come last, so that they stay on the screen."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from comet_graph.estimation.totals import WEIGHTS_ADVICE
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
MARKS = {"planned": "this plan", "checkpointing": "checkpointing each block", "plain": "plain PyTorch"}
CURVE_NOTE = "Times are modelled, over plain PyTorch's. A memory budget takes the fastest point that fits."
_POINTS, _BAR = 6, 20


def plan_lines(summary: Summary, verbose: bool = False) -> list[str]:
    sections = [
        paragraph(title(summary)),
        _weights(summary["weights"], verbose),
        _edges(summary),
        _reasons(summary["edges"], verbose),
        _tiles(summary["regions"], verbose),
        _curve(summary),
        _totals(summary),
        [line for sentence in notes(summary) for line in paragraph(sentence)],
    ]
    return [line for section in sections if section for line in ("", *section)][1:]


def title(summary: Summary) -> str:
    settings = summary["settings"]
    where = settings["device"] + f", {settings['precision']} autocast" * (settings["precision"] != "float32")
    return f"Plan for {summary['model']}: batch {summary['batch']}, policy {settings['policy']}, {where}"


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


def tiles_text(region: Summary) -> str:
    """How a sample is cut."""
    axis = "" if region["axis"] is None else f" along axis {region['axis']}"
    return f"{region['tiles']}{axis}" if region["tiles"] > 1 else "whole"


def tiles_note(regions: Sequence[Summary]) -> str:
    tiled = [region["tiles"] for region in regions if region["tiles"] > 1]
    sliced = sum(region["slices"] > 1 and region["tiles"] == 1 for region in regions)
    parts = [f"{len(tiled)} cut each sample into up to {max(tiled, default=1)} tiles"] * bool(tiled)
    parts += [f"{sliced} take the batch in slices"] * bool(sliced)
    whole = len(regions) - len(tiled) - sliced
    return f"{counted(len(regions), 'region')}: {', '.join(parts + [f'{whole} run whole'] * bool(whole)) or 'none'}."


def fit_rows(summary: Summary) -> list[tuple[str, str, str]]:
    """The parts of the total for both sides, then the verdict."""
    sides = summary["baseline"], summary["planned"]
    rows = [(label, *[format_size(summary["beside"][key])] * 2) for key, label in _parts(summary).items()]
    sums = {"allowance_bytes": "allowance"} if any(side["allowance_bytes"] for side in sides) else {}
    for key, label in (sums | {"total_bytes": "total"}).items():
        rows.append((label, *(f"~{format_size(side[key])}" for side in sides)))
    rows.append(
        (f"fits in {format_size(summary['device_memory'])}", *("yes" if side["fits"] else "no" for side in sides))
    )
    rows.append(
        ("largest batch", *(f"{side['largest_batch']:,}" if side["largest_batch"] else "none" for side in sides))
    )
    return rows  # type: ignore[return-value]


def _parts(summary: Summary) -> dict[str, str]:
    state = f"optimizer state ({summary['optimizer']})"
    return {
        "weight_bytes": "weights",
        "gradient_bytes": "gradients",
        "optimizer_bytes": state,
        "input_bytes": "input batch",
    }


def notes(summary: Summary) -> list[str]:
    if "device_memory" in summary:
        return [*_budget_notes(summary), *_advice(summary)]
    parts = ", ".join(f"{label} {format_size(summary['beside'][key])}" for key, label in _parts(summary).items())
    return [f"Beside these, on both sides: {parts}.", *_budget_notes(summary)]


def _advice(summary: Summary) -> list[str]:
    planned, memory, smallest = summary["planned"], summary["device_memory"], summary.get("min")
    found = ["The allowance for CUDA's context, fragmentation and the optimizer's update is a guess."] * bool(
        summary["baseline"]["allowance_bytes"]
    )
    if planned["fits"]:
        return found
    state = sum(summary["beside"].values()) - summary["beside"]["input_bytes"]
    if smallest is None:
        return [
            *found,
            f"Weights, gradients and optimizer state take {format_size(state)}, and leave no room. {WEIGHTS_ADVICE}",
        ]
    verdict = "which fits" if smallest["fits"] else "which doesn't fit either"
    found.append(f"With a memory budget of 'min', the total is ~{format_size(smallest['total_bytes'])}, {verdict}.")
    if planned["largest_batch"]:
        found.append(f"Batch {planned['largest_batch']} fits as it is; accumulate gradients to make up the rest.")
    elif smallest["largest_batch"] and not smallest["fits"]:
        found.append(f"Batch {smallest['largest_batch']} fits with 'min'; accumulate gradients to make up the rest.")
    elif not smallest["fits"]:
        varying = smallest["peak_bytes"] + summary["beside"]["input_bytes"]
        share = min(max((memory - smallest["total_bytes"] + varying) * summary["batch"] / varying, 0.001), 0.99)
        found.append(f"Use a smaller sample: at batch 1, about {100 * share:.2g}% of its pixels or tokens would fit.")
    if 2 * state > memory:
        found.append(
            f"Weights, gradients and optimizer state take {state / memory:.0%} of the device. {WEIGHTS_ADVICE}"
        )
    return found


def _budget_notes(summary: Summary) -> list[str]:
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


def _tiles(regions: Sequence[Summary], verbose: bool) -> list[str]:
    listed = [region for region in regions if verbose or region["tiles"] > 1]
    rows = [
        (region["name"], str(len(region["kernels"])), str(region["slices"]), tiles_text(region)) for region in listed
    ]
    header = ("region ending in", "kernels", "slices", "tiles per sample")
    return [*(table(header, rows, left=(0, 3)) if rows else ()), *paragraph(tiles_note(regions))]


def _curve(summary: Summary) -> list[str]:
    """A few points at even ratios, with a bar for each one's time."""
    if not (curve := summary.get("curve")):
        return []
    low, high = (max(curve["points"][end]["peak_bytes"], 1) for end in (0, -1))
    wanted = (low * (high / low) ** (step / (_POINTS - 1)) for step in range(_POINTS))
    near = [min(curve["points"], key=lambda point: abs(point["peak_bytes"] - peak)) for peak in wanted]
    others = {point["peak_bytes"]: point["time"] for point in near if point != curve["planned"]}
    points = [(*pair, "") for pair in others.items()]
    points += [(curve[key]["peak_bytes"], curve[key]["time"], label) for key, label in MARKS.items()]
    longest = max(time for _, time, _ in points)
    rows = [
        (f"~{format_size(peak)}", f"{time:.2f}x", "#" * round(_BAR * time / longest), label)
        for peak, time, label in sorted(points)
    ]
    return [*table(("peak", "time", "", ""), rows, left=(2, 3)), *paragraph(CURVE_NOTE)]


def _totals(summary: Summary) -> list[str]:
    rows = []
    for label, key in (("held for backward", "held_bytes"), ("peak of a step", "peak_bytes")):
        plain, planned = summary["baseline"][key], summary["planned"][key]
        rows.append((label, f"~{format_size(plain)}", f"~{format_size(planned)}", times(plain, planned)))
    if "device_memory" in summary:
        rows += [(*row, "") for row in fit_rows(summary)]
    header = (f"batch {summary['batch']}", "plain PyTorch", "comet-graph", "smaller by")
    return [*table(header, rows), "~ marks an estimate. `comet-graph bench` measures."]
