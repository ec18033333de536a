"""`comet-graph plan`."""

from pathlib import Path
from typing import Any

import click

from comet_graph.cli.options import given, model_options
from comet_graph.cli.reporting import json_option, show, show_json, tell


@click.command("plan")
@click.argument("model", metavar="MODEL_OR_FOLDER")
@model_options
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
    """Show what happens to each value that backward reads, and the memory that saves.

    Nothing is run, so all sizes are estimates.
    """
    from comet_graph import api
    from comet_graph.reports.plan_page import write_page
    from comet_graph.reports.plan_text import plan_lines

    summary = api.plan_summary(model, **given(options))
    if page is not None:
        write_page(summary, page)
    if as_json:
        show_json(summary)
    else:
        show(plan_lines(summary, verbose))
    if page is not None:
        tell(f"Wrote {page}.")
