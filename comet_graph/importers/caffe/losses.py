"""Loss layers stay out of the graph: the blobs they read become its outputs, and they go into the recipe."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from comet_graph import recipe
from comet_graph.importers.caffe import caffemodel, files, schema, stops
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.wiring import Wiring, Write

# Each type, and the numbers of bottoms it may have.
LOSS_LAYERS = {
    "ContrastiveLoss": (3,),
    "EuclideanLoss": (2,),
    "HingeLoss": (2,),
    "InfogainLoss": (2, 3),
    "MultinomialLogisticLoss": (2,),
    "SigmoidCrossEntropyLoss": (2,),
    "SoftmaxWithLoss": (2,),
}
IGNORED_LAYERS = ("Accuracy", "HDF5Output", "Silence")


class Term(NamedTuple):
    layer: Layer
    weight: float
    reads: list[Write]

    def outputs(self) -> list["Output"]:
        flows = stops.flows(self.layer) if self.layer.type in LOSS_LAYERS else [True]
        return list(map(Output, self.reads, flows))


class Output(NamedTuple):
    write: Write
    flows: bool  # False for a blob that a loss reads with `propagate_down: false`


def terms(wiring: Wiring) -> list[Term]:
    """The objective. A loss with weight 0 is only displayed by Caffe, so it is no part of it."""
    found = []
    for layer in wiring.layers:
        weights = layer.spec.loss_weight
        if layer.type in LOSS_LAYERS:
            if len(layer.spec.bottom) not in LOSS_LAYERS[layer.type]:
                raise layer.error(f"it has {len(layer.spec.bottom)} bottom(s). Give it {LOSS_LAYERS[layer.type][0]}.")
            found.append(Term(layer, weights[0] if weights else 1.0, wiring.bottoms[layer]))
        elif weights and layer.type not in IGNORED_LAYERS:
            if len(weights) != len(layer.spec.top):
                raise layer.error("give one loss_weight for each top.")
            found += [Term(layer, weight, [top]) for weight, top in zip(weights, wiring.tops[layer], strict=True)]
    return [term for term in found if term.weight]


def default_outputs(wiring: Wiring, inputs: Collection[Write]) -> list[Write]:
    """What feeds the losses; without losses, what nothing reads or what is only measured."""
    outputs = [write for term in terms(wiring) for write in term.reads if write not in inputs]
    if not outputs:
        for layer in wiring.layers:
            if layer.type in LOSS_LAYERS or layer.type == "Accuracy":
                outputs += wiring.bottoms[layer][:1]
            elif layer.type == "HDF5Output":
                outputs += wiring.bottoms[layer]
            else:
                outputs += [write for write in wiring.tops[layer] if not write.readers]
    return [write for write in dict.fromkeys(outputs) if write not in inputs]


def graph_outputs(chosen: Sequence[Write], kept: Sequence[Term]) -> list[Output]:
    """The chosen blobs in order. One that only some of its losses stop comes again at the end, stopped."""
    read = {output for term in kept for output in term.outputs()}
    first = [Output(write, Output(write, True) in read or Output(write, False) not in read) for write in chosen]
    return first + [Output(write, False) for write, flows in first if flows and Output(write, False) in read]


def describe(term: Term, names: dict[Output, str], inputs: Collection[Write]) -> recipe.Loss:
    spec = term.layer.spec
    loss = recipe.Loss(
        name=term.layer.name,
        type=term.layer.type if term.layer.type in LOSS_LAYERS else "Sum",
        weight=term.weight,
        bottoms=[read.write.blob if read.write in inputs else names[read] for read in term.outputs()],
        labels=[write.blob for write in term.reads if write in inputs],
        axis=spec.softmax_param.axis,
        ignore_label=spec.loss_param.ignore_label if spec.loss_param.HasField("ignore_label") else None,
        normalization=_normalization(term.layer),
        margin=spec.contrastive_loss_param.margin,
        legacy_version=spec.contrastive_loss_param.legacy_version,
        norm=schema.choice(spec.hinge_loss_param, "norm"),
    )
    if loss.type == "InfogainLoss":
        loss.axis = spec.infogain_loss_param.axis
        loss.infogain = _infogain_matrix(term.layer) if len(term.reads) == 2 else None
    return loss


def _normalization(layer: Layer) -> str:
    settings = layer.spec.loss_param
    if settings.HasField("normalization"):
        return schema.choice(settings, "normalization")
    if settings.HasField("normalize"):
        return "VALID" if settings.normalize else "BATCH_SIZE"
    return "VALID" if layer.type in ("SoftmaxWithLoss", "InfogainLoss") else "BATCH_SIZE"


def _infogain_matrix(layer: Layer) -> list[list[float]]:
    written = layer.spec.infogain_loss_param.source
    path = files.find(written, layer.block.path)
    if path is None:
        raise layer.error(f"its matrix, source: {written!r}, was not found. Put that file beside the prototxt.")
    matrix = caffemodel.read_array(path)
    classes = math.isqrt(matrix.size)
    if classes**2 != matrix.size:
        raise layer.error(f"{path} has shape {list(matrix.shape)}. Give a square matrix.")
    return matrix.reshape(classes, classes).tolist()
