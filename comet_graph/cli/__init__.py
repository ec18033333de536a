"""The `comet-graph` command. Commands import torch inside their bodies, so that `--help` is quick."""

import warnings
from typing import Any

import click

from comet_graph.cli import bench, export_onnx, models, plan, rewrite, study, train, verify
from comet_graph.errors import CometError, CometWarning


class _Commands(click.Group):
    """Shows refusals and warnings as plain sentences, since a traceback is no help with a bad file."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            show_other = warnings.showwarning

            def show(message: Warning | str, category: type[Warning], *place: Any, **keywords: Any) -> None:
                if issubclass(category, CometWarning):
                    click.echo(f"Warning: {message}", err=True)
                else:
                    show_other(message, category, *place, **keywords)

            warnings.showwarning = show
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # click leaves quietly when the output is piped to `head`
            except (CometError, OSError) as error:
                raise click.ClickException(str(error)) from error

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use, not of the alphabet


@click.group(
    "comet-graph",
    cls=_Commands,
    commands=[
        rewrite.command,
        plan.command,
        train.command,
        verify.command,
        bench.command,
        study.command,
        export_onnx.command,
        models.command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="comet-graph")
def main() -> None:
    """Train ONNX and Caffe models in less memory, by compressing what the backward pass needs."""
