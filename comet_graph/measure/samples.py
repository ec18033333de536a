"""Turns `--data` into a workload. Unlike training, measuring can do without labels."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.datasets.folder import IMG_EXTENSIONS

from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.measure.workload import Workload
from comet_graph.recipe import Feed, get_recipe
from comet_graph.runtime.network import networks_in
from comet_graph.training import data, network
from comet_graph.training.data import fitting
from comet_graph.training.data.batches import Batches
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Split, length, select
from comet_graph.training.data.stored import Array
from comet_graph.training.settings import Settings


def workload_for(net: nn.Module, path: Path | None, count: int, autocast: torch.dtype | None = None) -> Workload:
    """Up to `count` samples from all over the data, prepared as for validation. With no path, random inputs."""
    if path is None:
        return Workload(net, autocast=autocast)
    split = _loose_images(path) or data.read(path, validation_share=0).train
    split = select(split, np.random.default_rng(0).permutation(length(split))[:count])
    recipe = get_recipe(api.source_graph(net))
    inputs = network.inputs(networks_in(net)[0])
    arrays = {TARGETS: split[TARGETS]} if TARGETS in split else {}
    transforms = {}
    for position, wanted in enumerate(inputs):
        key = f"input {position}"
        samples = _array_for(wanted, split, position == 0, path)
        arrays[key] = samples if fitting.is_picture(samples, wanted) else fitting.arrange(samples, wanted)
        feed = (recipe.train if recipe else None) if position == 0 else Feed()  # side inputs go in as stored
        transforms[key] = fitting.fit(arrays[key], wanted, Settings(str(path)), (), feed, False)
    batch: dict[str, Tensor] = Batches(arrays, transforms).make(np.arange(length(split)))
    return Workload(net, [batch[key] for key in transforms], batch.get(TARGETS), autocast)


def _loose_images(path: Path) -> Split | None:
    """A folder that holds images and nothing to label them by."""
    children = [child for child in sorted(path.iterdir()) if not child.name.startswith(".")] if path.is_dir() else []
    files = [str(child) for child in children if child.suffix.lower() in IMG_EXTENSIONS]
    return {SAMPLES: np.array(files)} if files and not any(child.is_dir() for child in children) else None


def _array_for(wanted: fitting.Input, split: Split, is_first: bool, path: Path) -> Array:
    key = wanted.name if wanted.name in split or not is_first else SAMPLES
    if key not in split:
        raise CometError(
            f"{path} has no array for the model's input {wanted.name!r}; it has {', '.join(split)}. "
            "In an .npz file, name each further input as the model does. Or leave out --data."
        )
    return split[key]
