"""Draws a run's metrics as one picture."""

from pathlib import Path

from matplotlib.figure import Figure

from comet_graph.files import replacing
from comet_graph.training.metrics import Record

# Each panel's title and scale, and the phase, metric and label of its lines. A panel with no data is left out.
_PANELS = (
    ("Loss", "linear", [("train", "loss", "training"), ("validation", "loss", "validation")]),
    (
        "Validation accuracy",
        "linear",
        [
            ("validation", "accuracy", "accuracy"),
            ("validation", "top5_accuracy", "top 5"),
            ("validation", "mean_iou", "mean IoU"),
        ],
    ),
    ("Validation error", "linear", [("validation", "rmse", "RMSE"), ("validation", "mae", "MAE")]),
    (
        "Error bounds over the edges",
        "log",
        [("train", "bound_max", "loosest"), ("train", "bound_median", "median"), ("train", "bound_min", "tightest")],
    ),
    ("Compression ratio of held memory", "linear", [("train", "ratio", "all edges")]),
)


def draw(records: list[Record], file: Path) -> None:
    panels = []
    for title, scale, lines in _PANELS:
        points = {label: _points(records, phase, name) for phase, name, label in lines}
        if any(points.values()):
            panels.append((title, scale, points))
    if not panels:
        return
    rows = (len(panels) + 1) // 2
    figure = Figure(figsize=(11, 3.6 * rows), layout="constrained")
    for number, (title, scale, points) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, 2, number, title=title, xlabel="step", yscale=scale)
        for label, line in points.items():
            if line:
                axes.plot(*zip(*line, strict=True), label=label, marker="." if len(line) < 40 else None)
        axes.grid(alpha=0.3)
        axes.legend()
    with replacing(file) as partial:
        figure.savefig(partial, dpi=100)


def _points(records: list[Record], phase: str, name: str) -> list[tuple[int, float]]:
    return [(r["step"], r[name]) for r in records if r["phase"] == phase and r.get(name) is not None]
