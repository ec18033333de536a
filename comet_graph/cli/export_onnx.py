"""`comet-graph export-onnx`."""

from pathlib import Path

import click

import comet_graph
from comet_graph.cli.options import EXISTING_FILE


@click.command("export-onnx")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The ONNX file to write.",
)
@click.option("--checkpoint", type=EXISTING_FILE, help="Take the weights from this checkpoint of `train`.")
def command(folder: Path, out: Path, checkpoint: Path | None) -> None:
    """Write a model's weights back into its source graph, as plain ONNX.

    FOLDER is one that `rewrite` wrote, or a run of `train`, which gives its last checkpoint.
    """
    from comet_graph.training.run import load_trained

    comet_graph.export_onnx(load_trained(folder, checkpoint), out)
    click.echo(f"Wrote {out}.")
