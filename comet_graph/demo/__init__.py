"""`python -m comet_graph.demo`: the main job from end to end, on a bundled sample of Fashion-MNIST."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

from comet_graph import cli
from comet_graph.measure.measure import measure_memory
from comet_graph.measure.plain import Plain
from comet_graph.measure.workload import Workload
from comet_graph.reports import text
from comet_graph.sizes import format_size
from comet_graph.training.run import load_trained

SAMPLE = Path(__file__).with_name("fashion_mnist_sample.npz")


def run(epochs: int = 5, measured_batch: int = 512) -> None:
    """Works in a temporary folder, and leaves nothing behind."""
    click.echo("The data is 2,500 images from Fashion-MNIST, by Zalando Research (MIT licence).")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copy(SAMPLE, "sample.npz")
        _command("rewrite fashion_resnet -o fashion")
        _command(f"plan fashion --batch {measured_batch}")
        _command(f"train fashion --data sample.npz --epochs {epochs} --lr 0.1 --log-every 62 --device cpu -o run")
        _compare(load_trained(Path("run")), measured_batch)
    click.echo("\nThose files were temporary. docs/tutorial.md does the same with models and data of your own.")


def _command(line: str) -> None:
    click.secho(f"\n$ comet-graph {line}", bold=True)
    if status := cli.main(line.split(), standalone_mode=False):
        raise SystemExit(status)


def _compare(net: torch.nn.Module, batch: int) -> None:
    click.secho(f"\nMeasuring a training step of the trained network at batch {batch}", bold=True)
    with np.load(SAMPLE) as sample:
        images, labels = torch.tensor(sample["x_train"])[:, None].float(), torch.tensor(sample["y_train"])
    work = Workload(net, [(images - images.mean()) / images.std()], labels)
    plain, ours = (measure_memory(module, work, batch) for module in (Plain(net), net))
    figures = {
        "held for backward": (plain.held_bytes, ours.held_bytes),
        "peak of a step": (plain.peak_bytes, ours.peak_bytes),
    }
    rows = [(name, *map(format_size, pair), text.times(*pair)) for name, pair in figures.items()]
    click.echo("\n".join(text.table(("measured", "plain PyTorch", "comet-graph", "smaller by"), rows)))
    click.echo(f"Method: {ours.method}.")
