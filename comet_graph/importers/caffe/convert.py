"""Turns the wired layers that the outputs need into an ONNX graph."""

from dataclasses import dataclass

import onnx_ir as ir

from comet_graph.importers.caffe import data, losses, stops
from comet_graph.importers.caffe.alignment import Axis
from comet_graph.importers.caffe.conversion import Conversion, ShapeError, Step
from comet_graph.importers.caffe.layers import LAYER_TYPES, normalization, shapes
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.weights import Weights
from comet_graph.importers.caffe.wiring import Wiring, Write
from comet_graph.ir import annotations
from comet_graph.ir.builder import BATCH, GraphBuilder, Shape

PRODUCER = "comet-graph caffe"


@dataclass
class Job:
    name: str
    wiring: Wiring
    inputs: dict[Write, Shape]  # those that the outputs need
    outputs: list[losses.Output]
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
        self.needed = self.wiring.needed(output.write for output in job.outputs)
        self.values: dict[Write, ir.Value] = {}
        self.names: dict[Write, str] = {}

    def run(self) -> Conversion:
        for write, shape in self.job.inputs.items():
            Step(self.conversion, write.layer, []).check_size(shape)
            self.values[write] = self.graph.input(write.name, (BATCH, *shape[1:]) if self._is_batch(shape) else shape)
            self.conversion.alignments[self.values[write]] = [Axis()] * (len(shape) - 2)
        # Blobs claim their names before any parameter or node can.
        for tops in self.wiring.tops.values():
            self.names |= {write: self.graph.unique(write.name) for write in tops if write not in self.values}
        for layer in self.wiring.layers:
            if any(write in self.needed and write not in self.values for write in self.wiring.tops[layer]):
                self._convert_layer(layer)
        for output in self.job.outputs:
            self.graph.output(self.values[output.write] if output.flows else self._stopped_output(output.write))
        stops.freeze_what_is_cut_off(self.graph.graph)
        return self.conversion

    def _stopped_output(self, write: Write) -> ir.Value:
        """It has the blob's name, unless the blob is an output with a gradient as well."""
        value = self.values[write]
        stopped = self.graph.stop_gradient(f"{value.name}.StopGradient", value)
        if losses.Output(write, True) not in self.job.outputs:
            value.name, stopped.name = stopped.name, value.name
        return stopped

    def _is_batch(self, shape: Shape) -> bool:
        return bool(shape) and shape[0] in self.conversion.file_batches

    def _convert_layer(self, layer: Layer) -> None:
        bottoms = [self.values[write] for write in self.wiring.bottoms[layer]]
        for index, flows in enumerate(stops.flows(layer)):
            if not flows:
                alignment = self.conversion.alignments.get(bottoms[index], [])
                bottoms[index] = self.graph.stop_gradient(f"{layer.name}.StopGradient", bottoms[index])
                self.conversion.alignments[bottoms[index]] = alignment
        step = Step(self.conversion, layer, bottoms, self._absorbed_scale(layer))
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
            if bottoms and step.shape(value)[2:] == step.shape()[2:]:
                self.conversion.alignments.setdefault(value, step.alignment(step.x))

    def _absorbed_scale(self, layer: Layer) -> Layer | None:
        if layer.type != "BatchNorm" or len(self.wiring.tops[layer]) != 1:
            return None
        [top] = self.wiring.tops[layer]
        readers = [reader for reader in top.readers if not self.needed.isdisjoint(self.wiring.tops[reader])]
        is_output = any(output.write is top for output in self.job.outputs)
        if not is_output and len(readers) == 1 and normalization.can_absorb(readers[0]):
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
