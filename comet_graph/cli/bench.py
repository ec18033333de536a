"""`comet-graph bench`."""

from pathlib import Path
from typing import Any

import click

from comet_graph.cli.options import model_options, open_model
from comet_graph.cli.reporting import data_option, device_option, json_option, show, show_json, tell
from comet_graph.sizes import parse_size
from comet_graph.training.settings import PRECISIONS

_DEFAULT_BATCH = 32
_BATCHES_READ = 4  # from --data; further steps see them again


@click.command("bench")
@click.argument("model", metavar="MODEL_OR_FOLDER")
@model_options
@data_option
@device_option
@click.option("--precision", type=click.Choice(PRECISIONS), help="Autocast's type. Default: float32.")
@click.option(
    "--contender",
    "contenders",
    type=click.Choice(["plain", "checkpoint", "offload", "compile", "comet-graph"]),
    multiple=True,
    help="Measure only this one. Repeatable. Default: all but compile.",
)
@click.option(
    "--steps",
    type=click.IntRange(min=0),
    default=5,
    metavar="N",
    help="Timed steps for each contender; 0 measures only memory. Default: 5.",
)
@click.option(
    "--memory-cap",
    metavar="SIZE",
    help="Find the largest batch whose peak stays within this. Default: the first contender's peak at --batch.",
)
@click.option("--no-search", is_flag=True, help="Don't look for the largest batch, which takes the longest.")
@json_option
def command(
    model: str,
    data: Path | None,
    device: str | None,
    precision: str | None,
    contenders: tuple[str, ...],
    steps: int,
    memory_cap: str | None,
    no_search: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure held memory, peak, step time and the largest batch on this machine.

    The same graph also runs in plain PyTorch, with checkpointing and with offloading.
    """
    if memory_cap is not None and no_search:
        raise click.UsageError("--memory-cap is for the search that --no-search turns off. Drop one of them.")
    cap = None if memory_cap is None else parse_size(memory_cap)

    import torch

    from comet_graph.api import settings_of
    from comet_graph.measure.bench import bench
    from comet_graph.measure.samples import workload_for
    from comet_graph.measure.workload import choose_batch, choose_device
    from comet_graph.reports.bench_text import bench_lines

    place = choose_device(device)
    if options["memory_budget"] and not options["batch"]:
        options["batch"] = _DEFAULT_BATCH  # or the plan would be for the largest batch that fits
    net = open_model(model, **options)
    batch = choose_batch(net, options["batch"], settings_of(net).batch or _DEFAULT_BATCH)
    autocast = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision or "float32")
    work = workload_for(net, data, _BATCHES_READ * batch, autocast)
    results = {"model": model} | bench(
        net, work, batch, place, contenders=contenders, steps=steps, search=not no_search, cap=cap, tell=tell
    )
    if as_json:
        show_json(results)
    else:
        show(bench_lines(results))
