"""The folder that a training run writes, and the flags that it was started with."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch

import comet_graph
from comet_graph.errors import CometError
from comet_graph.files import replacing
from comet_graph.training import checkpoint
from comet_graph.training.settings import Settings

VERSION = 1
_FORMAT = "comet-graph run"
_LOCK_SECONDS = 10  # the loader processes of a killed run hold its lock for a few seconds
# The flags that may differ when a run is resumed.
_CHANGEABLE = {"data", "val_data", "epochs", "steps", "device", "device_memory", "workers"}
_CHANGEABLE |= {"log_every", "validate_every", "checkpoint_every"}
_ADDABLE = {"fill_missing", "ignore_label", "task"}  # the need of them may show only midway

Stamp = list[tuple[int, int, int]]


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def description(self) -> Path:
        return self.folder / "run.json"

    @property
    def model(self) -> Path:
        """The rewritten model, with its starting weights."""
        return self.folder / "model"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint.safetensors"

    @property
    def best(self) -> Path:
        return self.folder / "best.safetensors"

    @property
    def trained(self) -> Path:
        return self.folder / "trained.onnx"

    def check_free(self) -> None:
        """A run that has saved nothing yet may be started again. Anything else is left alone."""
        if self.checkpoint.exists():
            raise CometError(
                f"{self.folder} holds a run already. Add --resume to continue it, or choose another --out."
            )
        if self.description.exists() and not (self.trained.exists() or self.best.exists()):
            self.read()
        elif self.folder.exists() and (
            not self.folder.is_dir() or any(not child.name.startswith(".") for child in self.folder.iterdir())
        ):
            raise CometError(f"{self.folder} is not an empty folder. Choose another --out.")

    def read(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.description.read_bytes())
            if stored["format"] != _FORMAT:
                raise ValueError(f"its format is {stored['format']!r}")
            if stored["version"] != VERSION:
                raise CometError(
                    f"{self.description} has format {stored['version']}, and this release reads {VERSION}. "
                    "Upgrade comet-graph."
                )
            return {**stored, "model": str(stored["model"]), "flags": dict(stored["flags"])}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise CometError(
                f"{self.description} doesn't describe a training run ({error}). Choose another --out."
            ) from error

    def describe(self, model: str, flags: dict[str, Any], **facts: Any) -> None:
        stored = {"format": _FORMAT, "version": VERSION, "model": model, "flags": _as_json(flags), **facts}
        with replacing(self.description) as partial:
            partial.write_text(json.dumps(stored, indent=2) + "\n")

    def resumed_flags(self, model: str, given: dict[str, Any]) -> dict[str, Any]:
        """The run's own flags, with those of `given` that may change."""
        stored = self.read()
        if Path(stored["model"]).name != Path(model).name:
            raise CometError(f"{self.folder} is a run of {stored['model']}, not {model}. Choose another --out.")
        flags = stored["flags"]
        given = {name: value for name, value in given.items() if (name, value) != ("batch", "auto")}  # chosen by now
        defaults = _as_json({field.name: field.default for field in dataclasses.fields(Settings)})
        for name, value in _as_json(given).items():
            before = flags.get(name, defaults.get(name))
            if name in ("weights", "solver") and before and Path(before).name == Path(value).name:
                continue  # they are inside the run's model by now, so they may have moved
            if name not in _CHANGEABLE and value != before and not (name in _ADDABLE and before is None):
                raise CometError(
                    f"{self.folder} was started with {name} = {before}, and can't resume with {value}. "
                    "Leave that flag out, or start a new run with another --out."
                )
        if given.keys() & {"epochs", "steps"}:
            flags = {name: value for name, value in flags.items() if name not in ("epochs", "steps")}
        return {**flags, **given}

    def stamp(self) -> Stamp:
        """Differs once another process has written the run, since each write makes a new file."""
        found = [file.stat() for file in (self.description, self.checkpoint) if file.exists()]
        return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in found]

    @contextlib.contextmanager
    def locked(self, seen: Stamp) -> Iterator[None]:
        """`seen` is the stamp from before anything was read from the folder or decided about it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.folder / ".lock").acquire(timeout=_LOCK_SECONDS)
        except filelock.Timeout as error:
            raise CometError(
                f"Another process is training in {self.folder}. Stop it, or choose another --out."
            ) from error
        with held:
            if self.stamp() != seen:
                raise CometError(
                    f"Another process trained in {self.folder} while this one was starting, and its work is kept. "
                    "Run the command with --resume to continue from there, or choose another --out."
                )
            yield


def _as_json(flags: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(flags, default=str))


def load_trained(folder: Path, file: Path | None = None) -> torch.nn.Module:
    """A rewritten folder or a run, with the weights of checkpoint `file`. A run's default is its last one."""
    run = Run(folder)
    if run.description.exists():
        folder, file = run.model, file or run.checkpoint
        if not file.exists():
            raise CometError(f"{run.folder} has no checkpoint yet. Train it further with --resume.")
    net = comet_graph.load(folder)
    if file is not None:
        checkpoint.load_weights(net, checkpoint.load(file), file)
    return net
