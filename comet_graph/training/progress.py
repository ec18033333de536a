"""What the terminal shows: a bar where it can be redrawn, and plain lines where the output is a log."""

import psutil
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from comet_graph.training.metrics import Record


def memory_bytes(device: torch.device) -> int:
    """A GPU's peak so far, or else the process's resident memory."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


class Display:
    def __init__(self, step: int, steps: int, quiet: bool):
        self._steps = steps
        self._console = Console(quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=steps, completed=step)

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def advance(self, step: int) -> None:
        self._bar.update(self._task, completed=step)

    def logged(self, step: int, values: Record) -> None:
        speed = values["samples_per_second"]
        text = (
            f"loss {values['loss']:.4g}  {speed:,.{1 if speed < 100 else 0}f} samples/s  "
            f"memory {values['memory_bytes'] / 2**20:,.0f} MiB"
        )
        self._bar.update(self._task, description=text)
        if self._bar.disable:
            self.say(f"step {step}/{self._steps}  {text}")

    def validated(self, step: int, values: Record) -> None:
        figures = (
            f"{name} {value:.2%}" if name.endswith(("accuracy", "iou")) else f"{name} {value:.4g}"
            for name, value in values.items()
        )
        self.say(f"step {step}/{self._steps}  validation: " + "  ".join(figures).replace("_", " "))
