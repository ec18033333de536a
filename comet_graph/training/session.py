"""One `comet-graph train` command, from its flags to the trained ONNX file."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import comet_graph
from comet_graph import api
from comet_graph.errors import CometError, CometWarning
from comet_graph.recipe import Feed
from comet_graph.training import data as datasets
from comet_graph.training import network, processes, signals
from comet_graph.training.data.dataset import Data
from comet_graph.training.data.named import Choice
from comet_graph.training.job import Job, assemble
from comet_graph.training.loop import Trainer
from comet_graph.training.run import Run, load_trained
from comet_graph.training.settings import Settings


def train(model: str, out: Path, flags: dict[str, Any], resume: bool, say: Callable[[str], None]) -> int:
    """`flags` holds those that were given: Settings' fields and `rewrite`'s keywords.

    Returns 0, or the number of the signal that stopped the run.
    """
    run = Run(out)
    seen = run.stamp()
    if resume and run.description.exists():
        flags = run.resumed_flags(model, flags)
    resuming = resume and run.checkpoint.exists()
    if not resuming:
        run.check_free()
    settings, options = _divide(flags)

    with processes.join(settings.device) as group, contextlib.ExitStack() as stack:
        if not group.leads:
            say = _stay_silent
            stack.enter_context(warnings.catch_warnings(action="ignore", category=CometWarning))
        data, feed = _read_data(settings, run.model if resuming else Path(model), flags)
        torch.manual_seed(settings.seed or 0)
        net = comet_graph.load(run.model) if resuming else network.open_network(model, options, data, feed)
        job = assemble(net, data, settings, options.get("classes"), group)
        trainer = Trainer(job, settings, run, group)
        if resuming:
            _check_classes(run, data.class_names)
            trainer.restore()

        group.gather(None)  # nothing is written until every process has looked at the folder
        if group.leads:
            stack.enter_context(run.locked(seen))
            if not resuming:
                run.check_free()  # reading the data may have taken long
            preprocessing = {name: transform.describe() for name, transform in job.evaluation_transforms.items()}
            run.describe(model, flags | {"batch": job.regime.batch}, classes=data.class_names, inputs=preprocessing)
            if not resuming:
                api.save(net, run.model)
        del net  # the job may have its own copy

        if feed:
            say(f"Reading {' and '.join(str(layer.found_at or layer.source) for layer in (feed, *feed.others))}.")
        say(_summary(job, group))
        if resume:
            say(f"Resuming after step {trainer.step}." if resuming else f"{out} has no checkpoint, so it starts anew.")
        stop = stack.enter_context(signals.deferred(impatient=group.count == 1))
        finished = trainer.train(stop)
        signal_number = max(group.gather(stop.number))  # torchrun ends all processes when one leaves with a signal
        if not finished:
            say(f"Stopped after step {trainer.step}, and saved. Add --resume to continue.")
            return signal_number
        if group.leads:
            comet_graph.export_onnx(load_trained(run.folder), run.trained)
        say(f"Wrote {run.trained}. The checkpoint, metrics and curves are beside it.")
    return 0


def _stay_silent(text: str) -> None:
    pass


def _divide(flags: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    if "epochs" in flags and "steps" in flags:
        raise CometError("Give either --epochs or --steps, not both.")
    is_auto = flags.get("batch") == "auto"
    if (is_auto or "device_memory" in flags) and (other := flags.keys() & {"memory_budget", "no_compression"}):
        ours = "--batch auto" if is_auto else "--device-memory"
        raise CometError(f"{ours} sets the memory budget. Leave out --{min(other).replace('_', '-')}.")
    flags = flags | {"batch": None, "largest_batch": True} if is_auto else flags
    names = {field.name for field in dataclasses.fields(Settings)}
    settings = Settings(**{name: value for name, value in flags.items() if name in names})
    options = {name: value for name, value in flags.items() if name not in names}
    if "memory_budget" in options and settings.batch:
        options["batch"] = settings.batch
    return settings, options


def _read_data(settings: Settings, model: Path, flags: dict[str, Any]) -> tuple[Data, Feed | None]:
    """With the data layers that named it, if --data didn't."""
    validation_path = Path(settings.val_data) if settings.val_data else None
    choice = Choice(settings.samples, settings.targets, settings.fill_missing, settings.ignore_label)
    if settings.data:
        return datasets.read(Path(settings.data), validation_path, settings.val_share, choice), None
    train, test = network.data_layers(model, flags.get("solver"))
    if train is None or settings.samples or settings.targets:
        raise CometError("Say what to train on with --data.")
    if test and test.source == train.source and "val_share" in flags:
        test = None
    return datasets.read_layers(train, test, validation_path, settings.val_share, choice), train


def _check_classes(run: Run, names: list[str] | None) -> None:
    before = run.read().get("classes")
    if before != names:
        changed = sorted(set(before or ()) ^ set(names or ()))
        raise CometError(
            f"The data's classes are not those that {run.folder} was started with ({', '.join(changed[:10])}). "
            "Restore them, or start a new run with another --out."
        )


def _summary(job: Job, group: processes.Processes) -> str:
    regime = job.regime
    checked = f"validating on {len(job.validation):,}" if job.validation else "with no validation"
    batch = " × ".join(str(n) for n in (regime.batch, *(n for n in (regime.accumulate, group.count) if n > 1)))
    return (
        f"Training on {len(job.train):,} samples, {checked}: {regime.steps:,} steps "
        f"({regime.steps / regime.steps_per_epoch:.3g} epochs) of {batch} on {group.device}, "
        f"{regime.optimizer} at rate {regime.lr:g}, minimising {job.objective.name}."
    )
