"""`comet-graph plan`."""

from pathlib import Path
from typing import Any

import click

from comet_graph.cli.options import device_memory_option, given, model_options
from comet_graph.cli.reporting import json_option, show, show_json, tell
from comet_graph.training.settings import PRECISIONS


@click.command("plan")
@click.argument("model", metavar="MODEL_OR_FOLDER")
@model_options
@device_memory_option
@click.option(
    "--optimizer",
    metavar="NAME",
    help="Whose state to count, such as sgd, adamw or adamw8bit. Default: sgd, or adamw with --device-memory.",
)
@click.option("--precision", type=click.Choice(PRECISIONS), help="Autocast's type. Default: float32.")
@click.option("--device", help="The kind of device to plan for: cpu or cuda. Default: a GPU if there is one.")
@json_option
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Also write the plan as one self-contained web page.",
)
@click.option("-v", "--verbose", is_flag=True, help="Name every weight, and give the reason for every edge's action.")
def command(model: str, as_json: bool, page: Path | None, verbose: bool, **options: Any) -> None:
    """Show what happens to each value that backward reads, the memory that saves, and whether the job fits.

    Nothing is run, so all sizes are estimates.
    """
    from comet_graph.estimate_api import estimate
    from comet_graph.reports.plan_text import plan_lines

    found = estimate(model, **given(options))
    summary = found.to_dict()
    if page is not None:
        found.to_html(page)
    if as_json:
        show_json(summary)
    else:
        show(plan_lines(summary, verbose))
    if page is not None:
        tell(f"Wrote {page}.")
