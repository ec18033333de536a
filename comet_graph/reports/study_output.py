"""A study's results as tables and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from comet_graph.errors import printable
from comet_graph.files import replacing
from comet_graph.measure.study_codecs import CODECS
from comet_graph.reports.text import paragraph, table
from comet_graph.sizes import format_size

Row = Mapping[str, Any]
_GB = 1e9


def study_lines(results: Row) -> list[str]:
    rows, focus = results["results"], _focus(results["results"])
    raw = sum(layer["raw_bytes"] for layer in rows[0]["layers"])
    head = (
        f"{results['model']}: the inputs of convolutions and linear layers ({format_size(raw)}), at batch "
        f"{results['batch']} of {results['data']}, on {results['hardware']}"
    )
    header = ("codec", "bound", "ratio", "encode", "decode", "largest error", "noise", "worst")
    note = (
        "Speeds are GB/s of float32. A relative bound (rms) is a multiple of each tensor's RMS. Noise is a weight "
        "gradient's squared error over its variance between batches, in the median and the worst layer."
    )
    return [
        *paragraph(head),
        "",
        *paragraph(f"By layer{_at(focus)}: ratios, then the largest error and noise of {focus[0]['codec']}"),
        *_by_layer(focus),
        "",
        *table(header, [_cells(row) for row in rows], left=(0, 1)),
        *paragraph(note),
    ]


def _focus(rows: Sequence[Row]) -> list[Row]:
    """The rows shown by layer: those at the middle bound, relative if there is one."""
    for mode in ("relative", "absolute"):
        if bounds := sorted({row["bound"] for row in rows if row["mode"] == mode}):
            return [row for row in rows if (row["mode"], row["bound"]) == (mode, bounds[len(bounds) // 2])]
    return list(rows)


def _bound(row: Row) -> str:
    return "" if row["mode"] is None else f"{row['bound']:g} {'rms' if row['mode'] == 'relative' else 'abs'}"


def _at(focus: Sequence[Row]) -> str:
    return f", at bound {_bound(focus[0])}" if focus[0]["mode"] else ""


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.2g}"


def _cells(row: Row) -> Sequence[str]:
    return (
        row["codec"],
        _bound(row),
        f"{row['ratio']:.2f}x",
        f"{row['encode_bytes_per_second'] / _GB:.2f}",
        f"{row['decode_bytes_per_second'] / _GB:.2f}",
        f"{row['largest_error']:.3g}",
        _share(row["median_noise_share"]),
        _share(row["worst_noise_share"]),
    )


def _by_layer(focus: Sequence[Row]) -> list[str]:
    rows = [
        (
            first["name"],
            *(f"{layer['ratio']:.1f}x" for layer in (first, *others)),
            f"{first['largest_error']:.3g}",
            _share(first["noise_share"]),
        )
        for first, *others in zip(*(row["layers"] for row in focus), strict=True)
    ]
    return table(("layer input", *(row["codec"] for row in focus), "error", "noise"), rows)


def draw(results: Row, file: Path) -> None:
    rows, focus = results["results"], _focus(results["results"])
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    title = f"{Path(results['model']).name}, batch {results['batch']}, {results['hardware']}"
    figure.suptitle(printable(title), parse_math=False)
    speed, noise, layer_ratio, layer_noise = figure.subplots(2, 2).flat
    _sweep(speed, rows, "round_trip_bytes_per_second", 1 / _GB)
    speed.set(title="Speed against size", ylabel="GB/s, encoding and decoding")
    _sweep(noise, rows, "median_noise_share", 1.0)
    noise.set(title="Gradient noise against size", ylabel="noise share, median layer")
    _layers(layer_ratio, focus, "ratio")
    layer_ratio.set(title=f"Size by layer{_at(focus)}", ylabel="smaller by")
    _layers(layer_noise, focus, "noise_share")
    layer_noise.set(title=f"Gradient noise by layer{_at(focus)}", ylabel="noise share")
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.legend(*speed.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    with replacing(file) as partial:
        figure.savefig(partial, dpi=90, format="png")


def _colour(codec: str) -> str:
    return f"C{list(CODECS).index(codec)}"


def _sweep(axes: Axes, rows: Sequence[Row], key: str, scale: float) -> None:
    """One line for each codec and mode, through its bounds."""
    for codec, mode in dict.fromkeys((row["codec"], row["mode"]) for row in rows):
        line = [row for row in rows if (row["codec"], row["mode"]) == (codec, mode) and row[key]]
        style = {"relative": "o-", "absolute": "s:", None: "D"}[mode]
        label = f"{codec}, {mode}" if mode else codec
        ratios, values = [row["ratio"] for row in line], [row[key] * scale for row in line]
        axes.plot(ratios, values, style, color=_colour(codec), label=label, markersize=4)
    axes.set(xscale="log", yscale="log" if any(row[key] for row in rows) else "linear", xlabel="smaller by")
    axes.xaxis.set_major_locator(LogLocator(base=2))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _layers(axes: Axes, rows: Sequence[Row], key: str) -> None:
    for row in rows:
        points = {number: layer[key] for number, layer in enumerate(row["layers"], 1) if layer[key]}
        axes.plot(list(points), list(points.values()), ".-", color=_colour(row["codec"]))
    has_points = any(layer[key] for row in rows for layer in row["layers"])
    axes.set(xlabel="layer, in forward order", yscale="log" if key == "noise_share" and has_points else "linear")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
