"""What compression did in the last training step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from comet_graph.errors import printable
from comet_graph.runtime.bounds.manager import Manager, Moment
from comet_graph.runtime.parts import Part
from comet_graph.runtime.steps.saved import UNCAPTURED
from comet_graph.sizes import format_size


@dataclass(frozen=True)
class EdgeReport:
    name: str
    action: str
    bound: float | None  # None where nothing is lost
    relative_to: str | None  # "rms", "std" or "absolute"
    bytes: int
    ratio: float | None
    predicted_noise: float | None  # the largest noise share among the weights that the edge affects
    coder: str | None
    history: Sequence[Moment]
    measured_noise: float | None = None  # the same share as the last audit measured it


@dataclass(frozen=True)
class Report:
    """Only lists what was saved, so it is empty until a forward pass with gradients has run."""

    edges: Sequence[EdgeReport]
    held_bytes: int  # codes, kept values and masks
    ratio: float | None  # over the compressed edges
    uncaptured_bytes: int = 0  # the share of `held_bytes` that a wrapped module's code saved outside any graph
    uncaptured: Sequence[str] = ()  # why it ran outside

    def __iter__(self) -> Iterator[EdgeReport]:
        return iter(self.edges)

    def __len__(self) -> int:
        return len(self.edges)

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("edge", "action", "bound", "bytes", "ratio", "noise", "measured", "coder", "bound history")
        ]
        rows += [_cells(edge) for edge in self.edges]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.append(f"held for backward: {format_size(self.held_bytes)}")
        if self.uncaptured or self.uncaptured_bytes:
            lines.append(f"of that, by code that isn't captured: {format_size(self.uncaptured_bytes)}")
        return "\n".join([*lines, *(f"  {printable(reason)}" for reason in self.uncaptured)])


def _cells(edge: EdgeReport) -> tuple[str, ...]:
    unit = "" if edge.relative_to == "absolute" else f" {edge.relative_to}"
    return (
        printable(edge.name),
        edge.action,
        "" if edge.bound is None else f"{edge.bound:.3g}{unit}",
        format_size(edge.bytes),
        "" if edge.ratio is None else f"{edge.ratio:.1f}x",
        "" if edge.predicted_noise is None else f"{edge.predicted_noise:.2g}",
        "" if edge.measured_noise is None else f"{edge.measured_noise:.2g}",
        edge.coder or "",
        " ".join(f"{moment.bound:.2g}" for moment in edge.history[-5:]),
    )


def report_of(parts: Mapping[str, Part]) -> Report:
    """With several parts, each edge's name starts with the path of its part."""
    edges = [
        replace(edge, name=f"{path}.{edge.name}") if path and len(parts) > 1 else edge
        for path, part in parts.items()
        for edge in _edges_of(part.manager)
    ]
    coded = [edge for edge in edges if edge.action == "compress"]
    stored = sum(edge.bytes for edge in coded)
    return Report(
        edges,
        sum(edge.bytes for edge in edges),
        sum(edge.bytes * (edge.ratio or 0) for edge in coded) / stored if stored else None,
        sum(edge.bytes for edge in edges if UNCAPTURED in edge.name),
        tuple(dict.fromkeys(reason for part in parts.values() for reason in part.uncaptured)),
    )


def _edges_of(manager: Manager) -> list[EdgeReport]:
    predicted, measured = manager.noise.predicted(manager.bounds), manager.noise.by_edge(manager.audits.measured)
    edges = []
    for name, (raw, stored) in manager.usage.items():
        edge, bound = manager.edges.get(name), manager.bounds.get(name)
        if edge is None:
            continue
        if bound is None:
            edges.append(
                EdgeReport(name, "offload" if edge.offload else "keep", None, None, stored, 1.0, None, None, ())
            )
            continue
        scale = "absolute" if not bound.relative else "rms" if edge.grid == "rms" else "std"
        history = tuple(manager.history.get(name, ()))
        ratio = raw / max(stored, 1)
        edges.append(
            EdgeReport(
                name,
                "compress",
                bound.value,
                scale,
                stored,
                ratio,
                predicted.get(name),
                bound.coder,
                history,
                measured.get(name),
            )
        )
    edges += [
        EdgeReport(name, "pack", None, None, count, None, None, None, ()) for name, count in manager.mask_bytes.items()
    ]
    return edges + [
        EdgeReport(name, "keep", None, None, count, 1.0, None, None, ()) for name, count in manager.kept_bytes.items()
    ]
