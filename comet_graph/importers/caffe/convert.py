"""Turns the wired layers that the outputs need into an ONNX graph."""

from dataclasses import dataclass

import onnx_ir as ir

from comet_graph.importers.caffe import data, losses
from comet_graph.importers.caffe.conversion import Conversion, ShapeError, Step
from comet_graph.importers.caffe.layers import LAYER_TYPES, normalization, shapes
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.weights import Weights
from comet_graph.importers.caffe.wiring import Wiring, Write
from comet_graph.ir import annotations
from comet_graph.ir.builder import BATCH, GraphBuilder, Shape

PRODUCER = "comet-graph caffe"

_NOT_STOPPED = "propagate_down: false is not supported, so gradients do flow through these layers"


@dataclass
class Job:
    name: str
    wiring: Wiring
    inputs: dict[Write, Shape]  # those that the outputs need
    outputs: list[Write]
    weights: Weights
    reinit: bool
    is_for_training: bool


def convert(job: Job) -> Conversion:
    """With a free batch or, if some layer rules that out, at the batch size of the input's shape."""
    first = next(iter(job.inputs), None)
    given = job.inputs[first][:1] if first else ()
    declared = data.batch_size(first.layer) if first else None
    file_batches = [size for size in (declared, *given) if size and size > 0]
    try:
        return _Converter(job, file_batches).run()
    except ShapeError as error:
        if not given:
            raise
        layer = error.layer
    conversion = _Converter(job, []).run()
    reason = f"the Caffe layer {layer.name!r} depends on the batch size; choose another size with --input-shape"
    annotations.set_fixed_batch(conversion.graph.model, given[0], reason)
    return conversion


class _Converter:
    def __init__(self, job: Job, file_batches: list[int]) -> None:
        self.job, self.wiring = job, job.wiring
        self.graph = GraphBuilder(job.name, PRODUCER)
        self.conversion = Conversion(self.graph, job.weights, job.reinit, job.is_for_training, file_batches)
        self.needed = self.wiring.needed(job.outputs)
        self.values: dict[Write, ir.Value] = {}
        self.names: dict[Write, str] = {}
        self.learned: set[Write] = set()  # blobs that depend on weights

    def run(self) -> Conversion:
        for write, shape in self.job.inputs.items():
            Step(self.conversion, write.layer, []).check_size(shape)
            self.values[write] = self.graph.input(write.name, (BATCH, *shape[1:]) if self._is_batch(shape) else shape)
        # Blobs claim their names before any parameter or node can.
        for tops in self.wiring.tops.values():
            self.names |= {write: self.graph.unique(write.name) for write in tops if write not in self.values}
        for layer in self.wiring.layers:
            if any(write in self.needed and write not in self.values for write in self.wiring.tops[layer]):
                self._convert_layer(layer)
        for write in self.job.outputs:
            self.graph.output(self.values[write])
        return self.conversion

    def _is_batch(self, shape: Shape) -> bool:
        return bool(shape) and shape[0] in self.conversion.file_batches

    def _convert_layer(self, layer: Layer) -> None:
        bottoms = self.wiring.bottoms[layer]
        step = Step(self.conversion, layer, [self.values[write] for write in bottoms], self._absorbed_scale(layer))
        weights_before = self.conversion.weight_count
        results = self._constants(step) if data.is_constant(layer) else _apply(step)
        tops = self.wiring.tops[step.scale or layer]
        for write in tops[len(results) :]:
            if write in self.needed:
                raise layer.error(f"only its first top is supported, but {write.blob!r} is needed. Remove its uses.")
        for write, value in zip(tops, results, strict=False):
            if value.is_initializer() or value in step.bottoms:
                value = step.node("Identity", [value])
            value.name = self.names[write]
            self.values[write] = value

        if self.conversion.weight_count > weights_before or not self.learned.isdisjoint(bottoms):
            self.learned.update(tops)
        stopped = [write for write, flows in zip(bottoms, layer.spec.propagate_down, strict=False) if not flows]
        if not self.learned.isdisjoint(stopped):
            step.note(_NOT_STOPPED)

    def _absorbed_scale(self, layer: Layer) -> Layer | None:
        if layer.type != "BatchNorm" or len(self.wiring.tops[layer]) != 1:
            return None
        [top] = self.wiring.tops[layer]
        readers = [reader for reader in top.readers if not self.needed.isdisjoint(self.wiring.tops[reader])]
        if top not in self.job.outputs and len(readers) == 1 and normalization.can_absorb(readers[0]):
            return readers[0]
        return None

    def _constants(self, step: Step) -> list[ir.Value]:
        numbers = [filler.value for filler in step.spec.dummy_data_param.data_filler] or [0.0]
        results = []
        for write in self.wiring.tops[step.layer]:
            shape = data.declared_shape(write)
            if shape is None:
                raise step.layer.error("it has no shape. Add one to its dummy_data_param.")
            batched = self.graph.graph.inputs[0] if self._is_batch(shape) else None
            results.append(shapes.constant(step, shape, numbers[write.index % len(numbers)], batched))
        return results


def _apply(step: Step) -> list[ir.Value]:
    layer = step.layer
    if layer.type in losses.LOSS_LAYERS or layer.type in losses.IGNORED_LAYERS:
        raise layer.error(
            f"{layer.type} layers stay outside the network, so their tops can't be outputs or feed other layers. "
            f"Use one of its bottoms, {list(layer.spec.bottom)}."
        )
    kind = LAYER_TYPES.get(layer.type)
    if kind is None:
        raise layer.error(f"{layer.type} layers take no bottoms. Remove them.")
    if len(step.bottoms) not in kind.bottoms:
        more = " or more" if len(kind.bottoms) > 2 else f" or {kind.bottoms[-1]}" if len(kind.bottoms) > 1 else ""
        raise layer.error(f"it has {len(step.bottoms)} bottom(s). Give it {kind.bottoms.start}{more}.")
    results = kind.convert(step)
    return results if isinstance(results, list) else [results]
