"""The table and the plot of the training runs."""

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accuracy_training import STEPS_PER_POINT
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

Run = dict[str, Any]


def by_seed(runs: Sequence[Run], network: str, variant: str) -> dict[int, Run]:
    found = {run["seed"]: run for run in runs if (run["network"], run["variant"]) == (network, variant)}
    return dict(sorted(found.items()))


def table(runs: Sequence[Run], variants: Sequence[str]) -> str:
    rows = [["Network", "Variant", "Test accuracy by seed, %", "Mean", "Against plain", "Codec ratio"], ["---"] * 6]
    for network, variant in itertools.product(dict.fromkeys(run["network"] for run in runs), variants):
        if own := by_seed(runs, network, variant):
            accuracies = [run["accuracy"] for run in own.values()]
            ratios = [run["ratio"] for run in own.values() if run["ratio"]]
            listed = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
            change = "" if variant == "plain" else paired_change(own, by_seed(runs, network, "plain"))
            ratio = f"{statistics.mean(ratios):.1f}×" if ratios else ""
            rows.append([f"`{network}`", f"`{variant}`", listed, f"{statistics.mean(accuracies):.2f}", change, ratio])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def paired_change(own: dict[int, Run], plain: dict[int, Run]) -> str:
    """The mean difference within pairs, and its standard error."""
    changes = [run["accuracy"] - plain[seed]["accuracy"] for seed, run in own.items() if seed in plain]
    if len(changes) < 2:
        return f"{changes[0]:+.2f}" if changes else ""
    return f"{statistics.mean(changes):+.2f} ± {statistics.stdev(changes) / math.sqrt(len(changes)):.2f}"


def plot(runs: Sequence[Run], panels: Sequence[tuple[str, Sequence[str]]], file: Path) -> None:
    """A column for each network and its variants."""
    figure = Figure(figsize=(4 * len(panels), 6), layout="constrained")
    axes = figure.subplots(2, len(panels), sharex=True, squeeze=False)
    names = list(dict.fromkeys(variant for _, variants in panels for variant in variants))
    for (losses, ratios), (network, variants) in zip(axes.T, panels, strict=True):
        for variant in variants:
            own = list(by_seed(runs, network, variant).values())
            style = {"label": variant, "color": f"C{names.index(variant)}", "linewidth": 1.2}
            draw_mean(losses, [run["loss_curve"] for run in own], style)
            draw_mean(ratios, [run["ratio_curve"] for run in own], style)
        losses.set(title=network, ylabel="training loss, mean of seeds", yscale="log")
        losses.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=ScalarFormatter())
        ratios.set(xlabel="step", ylabel="codec ratio on compressed edges", ylim=(0, None))
        if losses.lines:
            losses.legend()
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=90)


def draw_mean(axes: Axes, curves: Sequence[list[float]], style: dict[str, Any]) -> None:
    """Ends with the shortest curve, where a run overflowed."""
    if means := [statistics.mean(points) for points in zip(*curves, strict=False)]:
        axes.plot([(index + 0.5) * STEPS_PER_POINT for index in range(len(means))], means, **style)
