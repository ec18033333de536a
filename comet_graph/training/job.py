"""Puts a network and its data together, and refuses whatever doesn't fit before the first step."""

import dataclasses
import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch

from comet_graph import api
from comet_graph.errors import CometError, CometWarning
from comet_graph.ir import annotations
from comet_graph.recipe import Feed, Recipe, get_recipe
from comet_graph.runtime.network import Network
from comet_graph.training import caffe_losses, network, objectives
from comet_graph.training.data import fitting
from comet_graph.training.data.batches import Batch, Batches
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, check_alike, holds_files, is_dense, length
from comet_graph.training.data.transforms import Transform
from comet_graph.training.objectives import Classes, Objective, Outputs, Regression
from comet_graph.training.processes import Processes
from comet_graph.training.regime import Regime, choose_batch, optimizer_name, settle
from comet_graph.training.settings import Settings

_LABEL_INPUTS = ("labels", "label", "targets", "target")  # of a network that holds its loss


@dataclass
class Job:
    net: Network
    recipe: Recipe | None
    train: Batches
    validation: Batches | None
    evaluation_transforms: dict[str, Transform]
    objective: Objective
    regime: Regime
    seed: int
    fixed_batch: bool  # the network refuses a smaller last batch
    unused_outputs: bool


def assemble(net: Network, data: Data, settings: Settings, classes: int | None, processes: Processes) -> Job:
    graph = api.source_graph(net)
    recipe, fixed = get_recipe(graph), annotations.fixed_batch(graph)
    solver = recipe.solver if recipe else None
    if fixed and settings.batch not in (None, fixed[0]):
        raise CometError(f"This network works only with --batch {fixed[0]}: {fixed[1]}")
    settings = dataclasses.replace(settings, batch=fixed[0]) if fixed else settings
    batch = choose_batch(settings, recipe, api.settings_of(net).batch, length(data.train), processes.count)

    inputs = network.inputs(net)
    sources = _name_arrays(data, inputs, recipe)
    # The samples come first. A Caffe net may take its labels as an input too.
    leading = recipe.train.blobs[:1] if recipe and recipe.train else []
    inputs.sort(key=lambda wanted: (sources[wanted.name] == TARGETS, wanted.name not in leading))
    for name, key in sources.items():
        if all(wanted.name != name for wanted in inputs):
            _transform_labels(data, name, key, recipe)
    for wanted_input in inputs:
        fitting.check_indices(data, wanted_input)
    transforms, evaluation = (_transforms(data, inputs, settings, recipe, training) for training in (True, False))
    example = Batches(data.train, evaluation).make(np.arange(batch if fixed else min(2, batch)))
    outputs = network.probe(net, example)

    objective: Objective
    if recipe and recipe.losses and _has_loss_inputs(recipe, outputs):
        unbound = caffe_losses.CaffeObjective(recipe.losses, sources)
        objective = caffe_losses.bind(unbound, outputs, example, data, classes, settings.ignore_label)
        wanted, used = list(outputs), {name for loss in recipe.losses for name in loss.bottoms}
    else:
        objective = _objective(net, outputs, example, data, settings, classes)
        wanted, used = list(dict.fromkeys([objective.output, *list(outputs)[1:]])), {objective.output}
    net = network.rebuilt(net, wanted, batch, processes.device, settings.precision)
    if settings.device_memory or settings.largest_batch:
        most = length(data.train) // processes.count if settings.largest_batch and not fixed else None
        net, batch = network.fitted(net, settings, optimizer_name(settings, solver), batch, most, processes)
    return Job(
        net=net,
        recipe=recipe,
        train=Batches(data.train, transforms),
        validation=Batches(data.validation, evaluation) if data.validation else None,
        evaluation_transforms=evaluation,
        objective=objective,
        regime=settle(settings, solver, batch, length(data.train) // (batch * processes.count)),
        seed=next(seed for seed in (settings.seed, solver and solver.random_seed, 0) if isinstance(seed, int)),
        fixed_batch=fixed is not None,
        unused_outputs=bool(set(wanted) - used),
    )


def _has_loss_inputs(recipe: Recipe, outputs: Outputs) -> bool:
    """False when --output chose other blobs than those that the net's losses read."""
    return all(name in outputs or name in loss.labels for loss in recipe.losses for name in loss.bottoms)


def _name_arrays(data: Data, inputs: list[fitting.Input], recipe: Recipe | None) -> dict[str, str]:
    """Key each input's array by the input's name. Returns the key in a batch of every input and label blob."""
    blobs = recipe.train.blobs if recipe and recipe.train else []
    names = [wanted.name for wanted in inputs]
    labels = [name for loss in (recipe.losses if recipe else ()) for name in loss.labels if name not in names]
    if TARGETS not in data.train and (label := next((n for n in labels + blobs[1:] if n in data.train), None)):
        for split in data.splits:
            split |= {TARGETS: split.pop(label)} if label in split else {}
    spare = [key for key in (SAMPLES, TARGETS) if key in data.train]
    stored = {}
    for name in dict.fromkeys(names + labels):
        is_label = name in labels or name in blobs[1:] or (name != names[0] and name.lower() in _LABEL_INPUTS)
        role = TARGETS if is_label else SAMPLES
        if name in data.train and name not in (SAMPLES, TARGETS):
            stored[name] = name
        elif role in spare:
            stored[name] = role
            spare.remove(role)
        else:
            raise CometError(
                f"The data has no array for the network's {name!r}; it has {_listed(data)}. Choose the "
                f"{'targets with --targets' if is_label else 'samples with --samples'}, or call the samples x, the "
                "targets y, and any further inputs as the network does."
            )
    if TARGETS in names:
        raise CometError(f"The network has an input called {TARGETS!r}, which is the targets' name. Rename it.")
    for key in (*stored.values(), TARGETS):
        check_alike(data, key, "The data is mismatched")
    for split in data.splits:
        named = {name: split[key] for name, key in stored.items() if key != TARGETS or name in names}
        named |= {TARGETS: split[TARGETS]} if TARGETS in split else {}
        split.clear()
        split.update(named)
    return {name: TARGETS if stored[name] == TARGETS else name for name in stored}


def _listed(data: Data) -> str:
    return ", ".join(f"{name} {array.shape}" for name, array in list(data.train.items())[:40])


def _transform_labels(data: Data, blob: str, key: str, recipe: Recipe | None) -> None:
    """Targets that have a data layer to themselves, such as label maps, get that layer's transform."""
    if data.from_layers and recipe and recipe.train and (layer := recipe.train.layer_of(blob)):
        for split in data.splits:
            split[key] = fitting.as_numbers(split[key], layer)


def _transforms(
    data: Data, inputs: list[fitting.Input], settings: Settings, recipe: Recipe | None, training: bool
) -> dict[str, Transform]:
    feed = (recipe.train if training else recipe.test or _unmirrored(recipe.train)) if recipe else None
    transforms = {}
    for wanted in inputs:
        if not fitting.is_picture(data.train[wanted.name], wanted):
            for split in data.splits:
                split[wanted.name] = fitting.arrange(split[wanted.name], wanted)
        samples = data.train[wanted.name]
        if wanted is inputs[0]:
            transforms[wanted.name] = fitting.fit(samples, wanted, settings, data.augment, feed, training)
            if recipe and not feed and holds_files(samples):
                _feed_as_caffe(transforms[wanted.name], settings)
            _check_alignment(transforms[wanted.name], wanted.name, data, feed if data.from_layers else None)
        else:  # a mask or a side input goes in as it is stored, unless it has a data layer of its own
            own = feed.layer_of(wanted.name) if feed and data.from_layers else None
            transforms[wanted.name] = fitting.fit(samples, wanted, Settings(), (), own or Feed(), training)
    return transforms


def _unmirrored(feed: Feed | None) -> Feed | None:
    """The TRAIN layers, to stand in for TEST ones that the net lacks."""
    return feed and replace(feed, mirror=False, others=[replace(other, mirror=False) for other in feed.others])


def _feed_as_caffe(transform: Transform, settings: Settings) -> None:
    """A deploy net doesn't say how its images were prepared, but Caffe always reads them as BGR."""
    if transform.geometry and transform.geometry.channels == 3:
        transform.geometry.bgr = True
        transform.mean = transform.mean if settings.mean else transform.mean[::-1]
        transform.std = transform.std if settings.std else transform.std[::-1]
    if not (settings.mean or settings.std):
        message = "This Caffe net has no data layer. If it is pretrained, give its --mean and --std, in BGR order."
        warnings.warn(message, CometWarning, stacklevel=1)


def _check_alignment(transform: Transform, name: str, data: Data, feed: Feed | None) -> None:
    """Cropping or flipping a picture must not part it from what belongs to its pixels."""
    if transform.geometry is None or not transform.geometry.moves_pixels:
        return
    size = fitting.sample_shape(data.train[name])[-2:]
    for other, array in data.train.items():
        independent = other == name or (feed is not None and feed.layer_of(other) is not None)
        if not independent and is_dense(array.shape) and (other != TARGETS or array.shape[-2:] != size):
            raise CometError(
                f"The array {other!r}, of shape {array.shape[1:]}, can't follow a resize, crop or flip of the samples. "
                "Only targets that end in the samples' height and width can. Store the data at the network's size, "
                "and add --augment none."
            )


def _objective(
    net: Network, outputs: Outputs, example: Batch, data: Data, settings: Settings, classes: int | None
) -> Classes | objectives.YesOrNo | Regression | objectives.OwnLoss:
    name, output = next(iter(outputs.items()))
    if output.ndim == 0 and output.is_floating_point():
        return objectives.OwnLoss(name)
    if TARGETS not in data.train:
        raise CometError(f"{settings.data or 'The data'} has no targets. Call them y, or name them with --targets.")
    if not output.is_floating_point():
        raise CometError(f"Output {name!r} is {output.dtype} and has no gradient. Name the scores with --output.")
    if len(outputs) > 1:
        message = f"Only the first output, {name!r}, is trained. --output chooses another."
        warnings.warn(message, CometWarning, stacklevel=1)
    objective = objectives.choose(name, output, example[TARGETS], data, settings, classes)
    if not isinstance(objective, Regression):
        objective.output = network.scores_behind(net, name)
    if isinstance(objective, Classes) and objective.output == name:
        objective.probabilities = _sums_to_one(output, objective)
    return objective


def _sums_to_one(output: torch.Tensor, objective: Classes) -> bool:
    """Finds a softmax that the graph spells out, or follows with a transpose or resize."""
    shape = (-1, objective.count, 1) if objective.classes_last else (len(output), objective.count, -1)
    return bool((output >= 0).all() and ((output.float().reshape(shape).sum(1) - 1).abs() < 1e-3).all())
