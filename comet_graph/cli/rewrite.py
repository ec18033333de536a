"""`comet-graph rewrite`."""

from pathlib import Path
from typing import Any

import click

import comet_graph
from comet_graph.cli.options import given, model_options
from comet_graph.cli.reporting import show


@click.command("rewrite")
@click.argument("model")
@click.option(
    "-o",
    "--out",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Where to write. Default: the model's name with _comet added.",
)
@model_options
def command(model: str, out: Path | None, **options: Any) -> None:
    """Rewrite a model into a folder that trains in less memory.

    MODEL is an .onnx file, a Caffe .prototxt or the name of a built-in network.
    """
    out = out or Path(f"{Path(model).stem}_comet")
    net = comet_graph.rewrite(model, out=out, **given(options))
    trained = sum(p.numel() for p in net.parameters() if p.requires_grad)
    ends = f"Inputs: {', '.join(net.input_names)}. Outputs: {', '.join(net.output_names)}."
    show([f"Wrote {out}: {trained:,} trainable weights.", ends])
