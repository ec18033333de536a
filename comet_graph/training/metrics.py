"""The record of a run: one JSON object a line, and the same numbers as TensorBoard events."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

import torch

import comet_graph
from comet_graph.errors import CometError
from comet_graph.files import replacing

VERSION = 1
Record = dict[str, Any]
_NOT_PLOTTED = ("version", "step", "phase")


def read(file: Path) -> list[Record]:
    """Skips a line that a crash cut short."""
    records = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if not isinstance(record, dict) or record.get("version") != VERSION:
            raise CometError(f"{file} is not a metrics log of format {VERSION}. Upgrade comet-graph, or remove it.")
        records.append(record)
    return records


class MetricsLog:
    def __init__(self, file: Path, events: Path, step: int):
        """Forgets what came after `step`, since a resumed run goes over that again."""
        from torch.utils.tensorboard import SummaryWriter

        self.file = file
        self.records = [record for record in read(file) if record["step"] <= step]
        with replacing(file) as partial:
            partial.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        self._events = SummaryWriter(str(events), purge_step=step + 1, flush_secs=10)

    def add(self, phase: str, step: int, values: Record) -> None:
        # JSON has no NaN or infinity.
        values = {name: v for name, v in values.items() if not isinstance(v, float) or math.isfinite(v)}
        record = {"version": VERSION, "phase": phase, "step": step, **values}
        self.records.append(record)
        try:
            with self.file.open("a") as stream:
                stream.write(json.dumps(record) + "\n")
        except OSError as error:
            raise CometError(f"{self.file} could not be written ({error}). Make room, and add --resume.") from error
        for name, value in record.items():
            if name not in _NOT_PLOTTED and isinstance(value, int | float):
                self._events.add_scalar(f"{phase}/{name}", value, step)

    def close(self) -> None:
        self._events.close()


def compression(net: torch.nn.Module) -> Record:
    """How the last step was compressed: the overall ratio, and the spread of the edges' bounds."""
    report = comet_graph.report(net)
    values: Record = {"held_bytes": report.held_bytes, "ratio": report.ratio}
    if bounds := [edge.bound for edge in report.edges if edge.bound]:
        values |= {"bound_min": min(bounds), "bound_median": statistics.median(bounds), "bound_max": max(bounds)}
    return values
