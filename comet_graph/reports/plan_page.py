"""A plan's summary as one web page that loads nothing else. All of a model's text goes through `_text`."""

import html
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import resources
from pathlib import Path
from string import Template

from comet_graph.errors import CometError
from comet_graph.files import replacing
from comet_graph.reports import plan_text
from comet_graph.reports.plan_text import Summary
from comet_graph.reports.text import printable, times
from comet_graph.sizes import format_size

_SIDES = {"baseline": "plain PyTorch", "planned": "comet-graph"}
_WIDTH, _HEIGHT = 1000, 240  # the timeline's own units; the style sheet stretches it
_LISTED_AT_PEAK = 8


def write_page(summary: Summary, file: Path) -> None:
    try:
        with replacing(file) as partial:
            partial.write_text(render(summary), encoding="utf-8")
    except OSError as error:
        raise CometError(f"Can't write {file}: {error.strerror}. Choose another place.") from error


def render(summary: Summary) -> str:
    used = {edge["action"] for edge in summary["edges"]}
    return Template(_resource("html")).substitute(
        style=_resource("css"),
        script=_resource("js"),
        title=_text(plan_text.title(summary)),
        cards=_card(summary, "Held for backward", "held_bytes") + _card(summary, "Peak of a step", "peak_bytes"),
        notes=_text(" ".join(plan_text.notes(summary))),
        fit=_fit(summary) if "device_memory" in summary else "",
        tiles=_text(plan_text.tiles_note(summary["regions"])),
        regions="".join(map(_region, summary["regions"])),
        curve=_curve(summary["curve"]) if summary.get("curve") else "",
        timeline=_timeline(summary),
        at_peak="".join(_at_peak(summary, side) for side in _SIDES),
        actions="".join(_key(action, f"{action}: {plan_text.ACTIONS.get(action, '')}") for action in sorted(used)),
        edges="".join(_edge(edge, summary["planned"]["steps"]) for edge in summary["edges"]),
        bounds=_text(plan_text.bounds_note(summary)),
        weights="".join(_weights(summary["weights"])),
    )


def _resource(suffix: str) -> str:
    return resources.files("comet_graph.reports").joinpath(f"plan_page.{suffix}").read_text(encoding="utf-8")


def _text(text: object) -> str:
    return html.escape(printable(text))


def _key(colour: str, label: str) -> str:
    return f'<span class="key"><i class="{_text(colour)}"></i>{_text(label)}</span>'


def _card(summary: Summary, label: str, key: str) -> str:
    plain, planned = summary["baseline"][key], summary["planned"][key]
    return (
        f'<div class="card">{label}<b>{format_size(plain)} → {format_size(planned)}</b>'
        f"{times(plain, planned)} smaller than in plain PyTorch</div>"
    )


def _fit(summary: Summary) -> str:
    peaks = ("peak of a step", *(f"~{format_size(summary[side]['peak_bytes'])}" for side in _SIDES))
    rows = [
        f'<tr><td>{_text(label)}</td><td class="number">{plain}</td><td class="number">{planned}</td></tr>'
        for label, plain, planned in (peaks, *plan_text.fit_rows(summary))
    ]
    head = "".join(f'<th class="number">{label}</th>' for label in _SIDES.values())
    return f'<h2>Does it fit?</h2><table class="fit"><tr><th></th>{head}</tr>{"".join(rows)}</table>'


def _region(region: Summary) -> str:
    return (
        f'<tr><td class="name">{_text(region["name"])}</td><td class="why">{_text(" ".join(region["kernels"]))}</td>'
        f'<td class="number">{region["slices"]}</td><td>{plan_text.tiles_text(region)}</td></tr>'
    )


def _timeline(summary: Summary) -> str:
    """The two sides have different numbers of steps, so each is stretched over the whole width."""
    budget = summary["settings"]["memory_budget"]
    top = 1.05 * max(*(summary[side]["peak_bytes"] for side in _SIDES), 1)
    shapes = [f'<path class="{side}" d="{_staircase(summary[side]["timeline"], top)}"/>' for side in _SIDES]
    levels = [("grid", format_size(level), level) for level in _ticks(top)]
    if isinstance(budget, int) and budget <= top:
        levels.append(("budget", f"budget, {format_size(budget)}", budget))
    lines = [
        f'<div class="{kind}" style="bottom:{level / top:.2%}"><span>{label}</span></div>'
        for kind, label, level in levels
    ]
    return f'{"".join(lines)}<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none">{"".join(shapes)}</svg>'


def _curve(curve: Summary) -> str:
    """Time against peak, which is on a logarithmic axis."""
    points = [*curve["points"], *(curve[key] for key in plan_text.MARKS)]
    peaks, ratios = [max(point["peak_bytes"], 1) for point in points], [point["time"] for point in points]
    left, right = math.log2(min(peaks)) - 0.3, math.log2(max(peaks)) + 0.3
    bottom, top = min(ratios) - 0.1, max(ratios) + 0.1

    def place(peak: float, time: float) -> tuple[float, float]:
        return (math.log2(max(peak, 1)) - left) / (right - left), (time - bottom) / (top - bottom)

    line = (place(point["peak_bytes"], point["time"]) for point in curve["points"])
    drawn = " ".join(f"{_WIDTH * x:.1f},{_HEIGHT * (1 - y):.1f}" for x, y in line)
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" preserveAspectRatio="none"><polyline points="{drawn}"/></svg>']
    spacing = math.ceil(2 * (top - bottom))  # in tenths
    for tenths in range(math.ceil(10 * bottom / spacing) * spacing, math.ceil(10 * top), spacing):
        level = place(1, tenths / 10)[1]
        parts.append(f'<div class="grid" style="bottom:{level:.2%}"><span>{tenths / 10:.1f}x</span></div>')
    for power in range(max(math.ceil(left), 0), math.ceil(right)):
        parts.append(f'<span class="tick" style="--x:{place(2**power, 1)[0]:.2%}">{format_size(2**power)}</span>')
    for key, label in plan_text.MARKS.items():
        x, y = place(curve[key]["peak_bytes"], curve[key]["time"])
        text = f"{label}: {format_size(curve[key]['peak_bytes'])}, {curve[key]['time']:.2f}x"
        parts.append(
            f'<div class="mark {key}{" late" * (x > 0.7)}" style="--x:{x:.2%};--y:{y:.2%}"><span>{text}</span></div>'
        )
    chart = f'<div class="curve" role="img" aria-label="Time against peak">{"".join(parts)}</div>'
    return f"<h2>Time against peak</h2>{chart}<p>{_text(plan_text.CURVE_NOTE)}</p>"


def _ticks(top: float) -> range:
    spacing = 1 << max(int(top / 3).bit_length() - 1, 0)
    return range(spacing, int(top), spacing)


def _staircase(timeline: Sequence[int], top: float) -> str:
    moves, done = [f"M0 {_HEIGHT}"], 0
    for height, steps in itertools.groupby(round(_HEIGHT * (1 - count / top), 1) for count in timeline):
        done += len(list(steps))
        moves.append(f"V{height}H{_WIDTH * done / len(timeline):.2f}")
    return "".join(moves) + f"V{_HEIGHT}"


def _at_peak(summary: Summary, side: str) -> str:
    totals = summary[side]
    alive: Counter[tuple[str, str]] = Counter()
    for entry in totals["at_peak"]:
        alive[entry["name"], entry["kind"]] += entry["bytes"]
    listed = [(*key, count) for key, count in alive.most_common(_LISTED_AT_PEAK) if count > 0]
    if (rest := totals["peak_bytes"] - sum(count for *_, count in listed)) >= 1024:
        listed.append(("everything else", "", rest))
    peak = max(totals["peak_bytes"], 1)
    rows = [
        f'<tr><td class="name">{_text(name)}</td><td>{_text(kind)}</td><td class="number">{format_size(count)}</td>'
        f'<td class="share"><i class="{side}" style="width:{min(count / peak, 1):.1%}"></i></td></tr>'
        for name, kind, count in listed
    ]
    step = totals["steps"][totals["peak_step"]] if totals["steps"] else "no step"
    heading = f"{_SIDES[side]}: {format_size(totals['peak_bytes'])} <small>in {_text(step)}</small>"
    return f"<div><h3>{heading}</h3><table>{''.join(rows)}</table></div>"


def _edge(edge: Summary, steps: Sequence[str]) -> str:
    first, last = edge["lifetime"]
    place = f"left:{first / len(steps):.2%};width:{(last + 1 - first) / len(steps):.2%}"
    span = _text(f"from {steps[first]} to {steps[last]}")
    readers = _text(", ".join(reader["operator"] for reader in edge["readers"]))
    nodes = _text(", ".join(str(reader["node"]) for reader in edge["readers"]))
    return (
        f'<tr><td class="name">{_text(edge["name"])}</td>'
        f'<td data-order="{edge["raw_bytes"]}">{plan_text.shape_text(edge)}</td>'
        f'<td class="life" data-order="{last - first}" title="{span}">'
        f'<i class="{_text(edge["action"])}" style="{place}"></i></td>'
        f'<td title="{nodes}">{readers}</td><td>{_text(plan_text.action_text(edge))}</td>'
        f'<td data-order="{edge["error_bound"] or 0}">{_text(plan_text.bound_text(edge))}</td>'
        f"{_size_cell(edge['raw_bytes'])}{_size_cell(edge['bytes'])}"
        f'<td class="why">{_text(edge["reason"])}</td></tr>'
    )


def _size_cell(count: int) -> str:
    return f'<td class="number" data-order="{count}">{format_size(count) if count else "-"}</td>'


def _weights(weights: Sequence[Summary]) -> Iterable[str]:
    for role, heading in plan_text.ROLES.items():
        for reason, names in plan_text.weight_groups(weights, role).items():
            yield (
                f"<details><summary>{heading}: {_text(reason)} ({len(names)})</summary>"
                f'<p class="name">{_text(", ".join(names))}</p></details>'
            )
