"""What compression did in the last training step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from comet_graph.errors import printable
from comet_graph.runtime.bounds.manager import Manager, Moment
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


@dataclass(frozen=True)
class Report:
    """Only lists what was saved, so it is empty until a forward pass with gradients has run."""

    edges: Sequence[EdgeReport]
    held_bytes: int  # codes, kept values and masks; not what the caller or PyTorch holds
    ratio: float | None  # over the compressed edges

    def __iter__(self) -> Iterator[EdgeReport]:
        return iter(self.edges)

    def __len__(self) -> int:
        return len(self.edges)

    def __str__(self) -> str:
        rows = [("edge", "action", "bound", "bytes", "ratio", "noise", "coder", "bound history")]
        rows += [_cells(edge) for edge in self.edges]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"held for backward: {format_size(self.held_bytes)}"])


def _cells(edge: EdgeReport) -> tuple[str, str, str, str, str, str, str, str]:
    unit = "" if edge.relative_to == "absolute" else f" {edge.relative_to}"
    return (
        printable(edge.name),
        edge.action,
        "" if edge.bound is None else f"{edge.bound:.3g}{unit}",
        format_size(edge.bytes),
        "" if edge.ratio is None else f"{edge.ratio:.1f}x",
        "" if edge.predicted_noise is None else f"{edge.predicted_noise:.2g}",
        edge.coder or "",
        " ".join(f"{moment.bound:.2g}" for moment in edge.history[-5:]),
    )


def report_of(manager: Manager) -> Report:
    predicted = manager.noise.predicted(manager.bounds)
    edges, raw_total, coded_total = [], 0, 0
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
            EdgeReport(name, "compress", bound.value, scale, stored, ratio, predicted.get(name), bound.coder, history)
        )
        raw_total, coded_total = raw_total + raw, coded_total + stored
    edges += [
        EdgeReport(name, "pack", None, None, count, None, None, None, ()) for name, count in manager.mask_bytes.items()
    ]
    return Report(edges, sum(edge.bytes for edge in edges), raw_total / coded_total if coded_total else None)
