"""`comet-graph verify`."""

from pathlib import Path

import click

from comet_graph.cli.options import POSITIVE
from comet_graph.cli.reporting import data_option, device_option, json_option, show, show_json

_DEFAULT_BATCH = 8


@click.command("verify")
@click.argument("folder", type=click.Path(path_type=Path))
@data_option
@click.option("--batch", type=POSITIVE, metavar="N", help=f"The batch size to check at. Default: {_DEFAULT_BATCH}.")
@device_option
@json_option
def command(folder: Path, data: Path | None, batch: int | None, device: str | None, as_json: bool) -> None:
    """Check an exported folder against onnxruntime, its error bounds and exact gradients.

    Exits with 1 if a check fails. The folder is only read.
    """
    from comet_graph.api import load
    from comet_graph.measure.check_compression import CHECKED_STEPS
    from comet_graph.measure.measure import SETTLING_STEPS
    from comet_graph.measure.samples import workload_for
    from comet_graph.measure.verify import verify
    from comet_graph.measure.workload import choose_batch, choose_device
    from comet_graph.reports.verify_text import verify_lines

    place = choose_device(device)
    net = load(folder)
    size = choose_batch(net, batch, _DEFAULT_BATCH)
    results = verify(net, folder, workload_for(net, data, (SETTLING_STEPS + CHECKED_STEPS) * size), size, place)
    if as_json:
        show_json(results)
    else:
        show(verify_lines(results))
    if not results["passed"]:
        raise SystemExit(1)
