"""What a Caffe training net and its solver say about training. Names and defaults are Caffe's.

The recipe travels as JSON in the model's `metadata_props`, so it is part of `rewritten.onnx`'s format.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from comet_graph.errors import CometError

VERSION = 2  # format 1 lacks a Feed's source, and what follows it
_KEY = "comet.recipe"

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
LR_POLICIES = ("fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid")


@dataclass
class Solver:
    type: str = "SGD"  # one of SOLVER_TYPES
    base_lr: float = 0.0
    lr_policy: str = "fixed"  # one of LR_POLICIES
    gamma: float = 0.0
    power: float = 0.0
    stepsize: int = 0
    stepvalue: list[int] = field(default_factory=list)
    max_iter: int = 0
    iter_size: int = 1  # batches whose gradients are averaged into one step
    momentum: float = 0.0  # also Adam's first beta and AdaDelta's rho
    momentum2: float = 0.999
    rms_decay: float = 0.99
    delta: float = 1e-8
    weight_decay: float = 0.0
    regularization_type: str = "L2"  # or "L1"
    clip_gradients: float | None = None  # on the L2 norm of all gradients together
    test_interval: int = 0
    test_iter: int = 0
    display: int = 0
    snapshot: int = 0
    random_seed: int | None = None


@dataclass
class Feed:
    """One phase's data layer. A sample becomes (pixel - mean) * scale, with pixels 0 to 255 in BGR order."""

    blobs: list[str] = field(default_factory=list)  # the samples first, then labels
    batch_size: int | None = None
    scale: float = 1.0
    mean_values: list[float] = field(default_factory=list)  # one for all channels, or one each
    mean_file: str | None = None  # `comet_graph.importers.caffe.read_mean` reads it
    crop_size: int | None = None  # at random in training, central in testing
    mirror: bool = False
    resize: list[int] | None = None  # height and width, before the crop
    source: str | None = None  # as the net writes it
    found_at: str | None = None  # the source's full path, if it existed when the net was imported
    kind: str | None = None  # a Data layer's backend, or else the layer's type
    root_folder: str = ""  # in front of each path in an image list
    channels: int | None = None  # that images are converted to
    labels: list[str] = field(default_factory=list)  # the blobs that only losses and metrics read
    others: list["Feed"] = field(default_factory=list)  # the phase's further data layers

    @property
    def all_blobs(self) -> list[str]:
        return [blob for layer in (self, *self.others) for blob in layer.blobs]

    def layer_of(self, blob: str) -> "Feed | None":
        """The data layer whose samples, and not labels, that blob holds."""
        return next((layer for layer in (self, *self.others) if layer.blobs[:1] == [blob]), None)


@dataclass
class Loss:
    """One term of the objective. Type "Sum" is the sum of an ordinary layer's top that has a loss_weight."""

    name: str
    type: str  # Caffe's layer type, such as "SoftmaxWithLoss"
    weight: float
    bottoms: list[str]  # in Caffe's order; each is an output of the network unless it is in `labels`
    labels: list[str] = field(default_factory=list)  # the bottoms that come straight from the data
    # Only for the types that have them:
    axis: int = 1
    ignore_label: int | None = None
    normalization: str = "VALID"  # divide by: FULL (all positions), VALID (not ignored), BATCH_SIZE or NONE
    margin: float = 1.0  # ContrastiveLoss
    legacy_version: bool = False  # ContrastiveLoss: max(margin - d², 0) instead of max(margin - d, 0)²
    norm: str = "L1"  # HingeLoss
    infogain: list[list[float]] | None = None  # InfogainLoss's matrix, unless it is the third bottom


@dataclass
class Recipe:
    solver: Solver | None = None
    train: Feed | None = None
    test: Feed | None = None
    losses: list[Loss] = field(default_factory=list)
    lr_mult: dict[str, float] = field(default_factory=dict)  # by parameter name; 1 where absent
    decay_mult: dict[str, float] = field(default_factory=dict)


def set_recipe(model: ir.Model, recipe: Recipe) -> None:
    model.metadata_props[_KEY] = json.dumps({"version": VERSION, **dataclasses.asdict(recipe)})


def get_recipe(model: ir.Model) -> Recipe | None:
    """None for a model that did not come from Caffe."""
    text = model.metadata_props.get(_KEY)
    return None if text is None else from_json(text)


def from_json(text: str) -> Recipe:
    try:
        stored = json.loads(text)
        if stored["version"] not in (1, VERSION):
            raise CometError(
                f"The model's training recipe has format {stored['version']}, and this release reads {VERSION}. "
                "Upgrade comet-graph, or rewrite the model from its prototxt."
            )
        return Recipe(
            solver=Solver(**stored["solver"]) if stored["solver"] else None,
            train=_feed(stored["train"]) if stored["train"] else None,
            test=_feed(stored["test"]) if stored["test"] else None,
            losses=[Loss(**loss) for loss in stored["losses"]],
            lr_mult=dict(stored["lr_mult"]),
            decay_mult=dict(stored["decay_mult"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise CometError(
            f"The model's training recipe is damaged ({error}). Rewrite the model from its prototxt."
        ) from error


def _feed(stored: dict[str, Any]) -> Feed:
    feed = Feed(**stored)
    feed.others = [_feed(other) for other in stored.get("others", ())]
    return feed
