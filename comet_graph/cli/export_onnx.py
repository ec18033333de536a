"""`comet-graph export-onnx`."""

from pathlib import Path

import click

import comet_graph


@click.command("export-onnx")
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-o",
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    help="The ONNX file to write.",
)
def command(folder: Path, out: Path) -> None:
    """Write trained weights back into the source graph, as plain ONNX."""
    comet_graph.export_onnx(comet_graph.load(folder), out)
    click.echo(f"Wrote {out}.")
