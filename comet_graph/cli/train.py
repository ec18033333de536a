"""`comet-graph train`."""

import math
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from comet_graph.cli.options import (
    POSITIVE,
    budget_option,
    combine,
    device_memory_option,
    import_options,
    policy_options,
)
from comet_graph.errors import printable_lines
from comet_graph.training import settings

_FLOAT32_MAX = 3.4e38
_ABOVE_ZERO = click.FloatRange(min=0, min_open=True)
_SHARE = click.FloatRange(0, 1, max_open=True)
_DATA = click.Path(exists=True, resolve_path=True)


def _numbers(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, text.split(","))) if text is not None else ()
    except ValueError:
        numbers = (math.nan,)
    if not all(abs(n) < _FLOAT32_MAX for n in numbers) or (option.name == "std" and 0 in numbers):
        raise click.BadParameter(f"{text!r} should be one number, or one for each channel, such as 0.5,0.4,0.3")
    return numbers


def _names(ctx: click.Context, option: click.Parameter, text: str | None) -> tuple[str, ...]:
    return tuple(name.strip() for name in (text or "").split(",") if name.strip())


def _batch(ctx: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    return text if text in (None, "auto") else POSITIVE(text, option, ctx)


def _check_finite(flags: dict[str, Any]) -> None:
    """A range lets NaN through, since no comparison with it holds."""
    for name, value in flags.items():
        if isinstance(value, float) and not abs(value) < _FLOAT32_MAX:
            raise click.BadParameter(
                f"{value} is not a finite float32 number", param_hint="--" + name.replace("_", "-")
            )


_data_options = combine(
    click.option(
        "--data",
        type=_DATA,
        help="Class folders, an LMDB, HDF5 or NetCDF-4 files, NumPy arrays, idx files or CIFAR batches. "
        "Default: what a Caffe net's data layers name.",
    ),
    click.option("--val-data", type=_DATA, help="Data to validate on, instead of --data's own validation part."),
    click.option(
        "--val-share", type=_SHARE, metavar="SHARE", help="Held out if the data has no such part. Default: 0.1."
    ),
    click.option(
        "--samples",
        metavar="NAMES",
        callback=_names,
        help="The array to train on, or several as its channels: u,v,t. Default: x, data or the like.",
    ),
    click.option("--targets", metavar="NAMES", callback=_names, help="Likewise. Default: y, label or the like."),
    click.option(
        "--fill-missing",
        type=float,
        metavar="VALUE",
        help="Stands in for NaN and NetCDF's missing values in the samples' arrays.",
    ),
    click.option("--task", type=click.Choice(settings.TASKS), help="Default: told from the targets and the output."),
    click.option("--ignore-label", type=int, metavar="N", help="A label that counts for nothing, such as 255."),
    click.option("--resize", is_flag=True, help="Fit pictures stored as arrays to the network's size and channels."),
    click.option(
        "--augment",
        type=click.Choice(settings.AUGMENTATIONS),
        multiple=True,
        help="Repeatable. Default: what is usual for the data.",
    ),
    click.option("--mean", metavar="LIST", callback=_numbers, help="Subtracted, by channel. Pixels run from 0 to 1."),
    click.option("--std", metavar="LIST", callback=_numbers, help="Divided by, after --mean."),
)

_optimizer_options = combine(
    click.option(
        "--batch",
        metavar="N",
        callback=_batch,
        help="Samples at once in each process, or 'auto' for the most that fit the device. Default: 32.",
    ),
    click.option("--accumulate", type=POSITIVE, metavar="N", help="Batches averaged into one step. Default: 1."),
    click.option("--epochs", type=POSITIVE, metavar="N", help="Passes over the data. Default: 10."),
    click.option("--steps", type=POSITIVE, metavar="N", help="Steps to take, instead of --epochs."),
    click.option("--optimizer", type=click.Choice(settings.OPTIMIZERS), help="Default: sgd."),
    click.option("--lr", type=_ABOVE_ZERO, metavar="RATE", help="Default: 0.01 for sgd, 0.001 for adamw."),
    click.option("--momentum", type=_SHARE, metavar="SHARE", help="For adamw, the first beta. Default: 0.9."),
    click.option(
        "--weight-decay",
        type=click.FloatRange(min=0),
        metavar="RATE",
        help="Default: 0.0001 for sgd, 0.01 for adamw.",
    ),
    click.option("--schedule", type=click.Choice(settings.SCHEDULES), help="How the rate falls. Default: cosine."),
    click.option("--warmup", type=click.IntRange(min=0), metavar="STEPS", help="Raise the rate linearly at first."),
    click.option("--clip", type=_ABOVE_ZERO, metavar="NORM", help="Limit the L2 norm of all gradients together."),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), metavar="N", help="Default: 0."),
)

_machine_options = combine(
    click.option("--no-compression", is_flag=True, help="Keep every activation exact, for comparison."),
    click.option("--precision", type=click.Choice(settings.PRECISIONS), help="Autocast's type. Default: float32."),
    click.option("--channels-last", is_flag=True, help="Use the channels-last memory layout."),
    click.option("--device", help="Such as cpu or cuda:1. Default: a GPU if there is one."),
    click.option(
        "--workers",
        type=click.IntRange(min=0),
        metavar="N",
        help="Processes that load data. Default: up to 8 with a GPU, else 0.",
    ),
)

_interval_options = combine(
    click.option("--log-every", type=POSITIVE, metavar="STEPS", help="Default: 50, or less in a short run."),
    click.option("--validate-every", type=POSITIVE, metavar="STEPS", help="Default: once an epoch."),
    click.option("--checkpoint-every", type=POSITIVE, metavar="STEPS", help="Default: 1000, and at each validation."),
)


@click.command("train")
@click.argument("model", metavar="MODEL_OR_FOLDER")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Where the run goes. Default: runs/ and the model's name, with any --policy added.",
)
@click.option("--resume", is_flag=True, help="Continue the run in --out, with the flags it was started with.")
@combine(_data_options, _optimizer_options, policy_options, budget_option, device_memory_option)
@combine(_machine_options, _interval_options, import_options)
@click.pass_context
def command(ctx: click.Context, model: str, out: Path | None, resume: bool, **flags: Any) -> None:
    """Train a model, and write it back as ONNX.

    A Caffe net's data layers and solver take the place of the defaults. Ctrl-C saves a checkpoint.
    """
    _check_finite(flags)
    from comet_graph.training.session import train

    given = {name: flags[name] for name in flags if ctx.get_parameter_source(name) is not ParameterSource.DEFAULT}
    variant = "uncompressed" if flags["no_compression"] else flags["policy"]
    out = out or Path("runs", Path(model).absolute().stem + (f"-{variant}" if variant else ""))
    if signal_number := train(model, out, given, resume, lambda text: click.echo(printable_lines(text))):
        ctx.exit(128 + signal_number)
