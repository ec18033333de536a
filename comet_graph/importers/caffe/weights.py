"""Finds each layer's trained arrays, by the layer's name as Caffe does, and checks that they fit."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from comet_graph.importers.caffe import caffemodel, schema
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.schema import Message
from comet_graph.ir.builder import Shape

_NEW_LAYER = "Check that the weights belong to this net and input shape, or rename the layer to start it afresh."


def param_spec(layer: Layer, index: int) -> Message:
    return layer.spec.param[index] if index < len(layer.spec.param) else schema.new("param")


class Weights:
    def __init__(self, paths: Sequence[Path], layers: list[Layer]) -> None:
        self.source = ", ".join(map(str, paths))
        self.stored = {name: arrays for path in paths for name, arrays in caffemodel.read_weights(path).items()}
        self._readers: dict[str, Layer] = {}
        self._sharers: dict[str, list[tuple[Layer, int]]] = defaultdict(list)
        for layer in layers:
            for index, spec in enumerate(layer.spec.param):
                if spec.name:
                    self._sharers[spec.name].append((layer, index))

    def sharers(self, layer: Layer, index: int) -> list[tuple[Layer, int]]:
        """Every use of one parameter, its owner first."""
        return self._sharers.get(param_spec(layer, index).name) or [(layer, index)]

    def check_count(self, layer: Layer, count: int) -> None:
        arrays = self._arrays(layer)
        if arrays and len(arrays) != count:
            raise layer.error(f"it takes {count} array(s), but {self._origin(layer)} has {len(arrays)}. {_NEW_LAYER}")
        if layer.spec.name in self.stored and self._readers.setdefault(layer.spec.name, layer) is not layer:
            raise layer.error(f"an earlier layer has the same name, so {self.source} can't hold the weights of both.")

    def find(self, layer: Layer, index: int, shape: Shape) -> np.ndarray | None:
        for sharer, position in [(layer, index), *self.sharers(layer, index)]:
            arrays = self._arrays(sharer)
            if position < len(arrays):
                array = arrays[position]
                if not _fits(array.shape, shape) and (sharer is layer or array.size != np.prod(shape)):
                    raise layer.error(
                        f"its array {index} has shape {list(shape)}, but {list(array.shape)} in "
                        f"{self._origin(sharer)}. {_NEW_LAYER}"
                    )
                return array.reshape(shape).copy()
        return None

    def _arrays(self, layer: Layer) -> list[np.ndarray]:
        stored = self.stored.get(layer.spec.name)
        return stored or [caffemodel.written_array(blob, layer.place) for blob in layer.spec.blobs]

    def _origin(self, layer: Layer) -> str:
        return self.source if layer.spec.name in self.stored else "its blobs field"


def _fits(stored: Shape, shape: Shape) -> bool:
    """Old files pad every shape to four axes with leading ones, and converters lay vectors along any axis."""
    if len(shape) == 1:
        return [size for size in stored if size != 1] == [size for size in shape if size != 1]
    rank = max(len(stored), len(shape))
    return (1,) * (rank - len(stored)) + stored == (1,) * (rank - len(shape)) + shape
