"""What `plan`, `verify`, `bench` and `study` share: results go to stdout, and progress to stderr."""

import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from comet_graph.errors import printable_lines

json_option = click.option("--json", "as_json", is_flag=True, help="Print the results as JSON instead.")
data_option = click.option(
    "--data",
    type=click.Path(exists=True, path_type=Path),
    help="Samples in any format that `train` reads, or a folder of images. Default: random inputs.",
)
device_option = click.option("--device", help="cpu, cuda or cuda:N. Default: cuda where there is one.")


def show(lines: Iterable[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows can't spell every name
    click.echo(printable_lines("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding))


def show_json(results: Any) -> None:
    click.echo(json.dumps(_finite(results), indent=1))


def tell(message: str) -> None:
    click.echo(printable_lines(message), err=True)


def _finite(data: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
