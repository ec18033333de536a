"""The state of one net's conversion, and what a layer's function uses to add nodes and parameters."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from comet_graph.errors import CometError
from comet_graph.importers.caffe import fillers, schema
from comet_graph.importers.caffe.alignment import Axis
from comet_graph.importers.caffe.net import Layer
from comet_graph.importers.caffe.schema import Message
from comet_graph.importers.caffe.weights import Weights, param_spec
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.builder import BATCH, GraphBuilder, Shape, describe, is_free
from comet_graph.recipe import Recipe

MAX_WEIGHTS = 2**29  # 2 GiB of float32, the most that a .caffemodel holds
MAX_SAMPLE_ELEMENTS = 2**31  # Caffe's limit for a whole blob
MAX_AXES = 32


class ShapeError(CometError):
    """Shapes don't fit. They may yet fit at the file's own batch size."""

    def __init__(self, layer: Layer, text: str) -> None:
        super().__init__(f"{layer.place}: {text}")
        self.layer = layer

    def __reduce__(self) -> tuple[type[CometError], tuple[str]]:
        return CometError, (str(self),)  # a layer's messages can't be pickled


@dataclass
class Conversion:
    graph: GraphBuilder
    weights: Weights
    reinit: bool
    is_for_training: bool  # the net has a loss or a solver; otherwise it is a deploy file
    file_batches: list[int]  # the sizes that a layer may have written in place of "the batch"; none if it is fixed
    recipe: Recipe = field(default_factory=Recipe)
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # each warning's layers
    shared: dict[str, ir.Value] = field(default_factory=dict)
    alignments: dict[ir.Value, list[Axis]] = field(default_factory=dict)  # by spatial axis, where they are known
    weight_count: int = 0
    freed_a_batch: bool = False


@dataclass
class Step:
    """One layer being converted."""

    conversion: Conversion
    layer: Layer
    bottoms: list[ir.Value]
    scale: Layer | None = None  # the Scale layer that a BatchNorm absorbs

    @property
    def spec(self) -> Message:
        return self.layer.spec

    @property
    def x(self) -> ir.Value:
        return self.bottoms[0]

    def shape(self, value: ir.Value | None = None) -> Shape:
        return self.conversion.graph.shape(self.x if value is None else value)

    def alignment(self, value: ir.Value) -> list[Axis]:
        return self.conversion.alignments.get(value, [])

    def align(self, y: ir.Value, move: Callable[..., Axis], settings: Iterable[Sequence[int]]) -> ir.Value:
        """Record how the layer moves each spatial axis of its first bottom."""
        axes = zip(self.alignment(self.x), settings, strict=False)
        self.conversion.alignments[y] = [move(axis, *numbers) for axis, numbers in axes]
        return y

    def misfit(self, text: str) -> ShapeError:
        return ShapeError(self.layer, text)

    def note(self, warning: str) -> None:
        self.conversion.notes[warning].append(self.layer.name)

    def note_untrained(self, warning: str) -> None:
        if not self.conversion.reinit:  # otherwise it is what the user asked for
            self.note(warning)

    def axis(self, axis: int) -> int:
        """An axis of the first bottom, counted from the front."""
        rank = len(self.shape())
        if not -rank <= axis < rank:
            raise self.misfit(f"axis {axis} is outside its bottom's shape, {describe(self.shape())}. Correct the axis.")
        return axis % rank

    def fixed(self, sizes: Sequence[int]) -> None:
        """Insist that these sizes are the same at every batch size."""
        if any(map(is_free, sizes)):
            raise self.misfit("it depends on the batch size.")

    def mixes(self, sizes: Sequence[int]) -> None:
        """Declare that the layer works across these axes. One that a Reshape wrote out must then stay as written."""
        if self.conversion.freed_a_batch:
            self.fixed(sizes)

    def node(
        self, op_type: str, inputs: Sequence[ir.Value | None], shape: Shape | None = None, **attributes: Any
    ) -> ir.Value:
        if shape is not None:
            self.check_size(shape)
        return self.conversion.graph.node(op_type, f"{self.layer.name}.{op_type}", inputs, shape, **attributes)

    def nodes(
        self, op_type: str, inputs: Sequence[ir.Value], shapes: Sequence[Shape], **attributes: Any
    ) -> list[ir.Value]:
        graph = self.conversion.graph
        return graph.node_with_outputs(op_type, f"{self.layer.name}.{op_type}", inputs, shapes, **attributes)

    def floats(self, numbers: ArrayLike) -> ir.Value:
        return self.conversion.graph.floats(f"{self.layer.name}.constant", numbers)

    def integers(self, numbers: ArrayLike) -> ir.Value:
        return self.conversion.graph.integers(f"{self.layer.name}.indices", numbers)

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        shape = tuple(shape)
        if shape == self.shape(x):
            return x
        self.check_size(shape)
        return self.node("Reshape", [x, self.integers([-1 if is_free(size) else size for size in shape])], shape)

    def affine(self, x: ir.Value, scale: float, shift: float = 0.0) -> ir.Value:
        if scale != 1:
            x = self.node("Mul", [x, self.floats(scale)])
        return self.node("Add", [x, self.floats(shift)]) if shift else x

    def check_size(self, shape: Shape) -> None:
        if len(shape) > MAX_AXES or min(shape, default=1) < 1:
            raise self.misfit(f"{describe(shape[:MAX_AXES])} is no shape for a blob. Correct the sizes.")
        if math.prod(sum(divmod(size, BATCH)) for size in shape) > MAX_SAMPLE_ELEMENTS:
            raise self.layer.error(f"a blob of shape {describe(shape)} is past Caffe's limit of 2^31 elements.")

    def expect_arrays(self, count: int) -> None:
        self.conversion.weights.check_count(self.layer, count)

    def parameter(self, index: int, suffix: str, shape: Shape, initial: Callable[[], np.ndarray]) -> ir.Value:
        """The layer's array number `index`: shared with an earlier layer, or trained, or else `initial()`."""
        conversion = self.conversion
        if shared := self.shared(index, shape):
            return shared
        self.reserve(shape)
        lr_mult, decay_mult = self._lr_mult(index), self._multiplier(index, "decay_mult")
        array = None if conversion.reinit and lr_mult else self.trained(index, shape)
        role, reason = (Role.PARAMETER, "a Caffe layer's weights") if lr_mult else (Role.FROZEN, "its lr_mult is 0")
        value = self.store(index, suffix, initial() if array is None else array, role, reason)
        assert value.name is not None
        if lr_mult not in (0, 1):  # 0 is the role's business, so that --unfreeze can undo it
            conversion.recipe.lr_mult[value.name] = lr_mult
        if decay_mult != 1:
            conversion.recipe.decay_mult[value.name] = decay_mult
        return value

    def filler(self, settings: Message, name: str, shape: Shape, default: float) -> Callable[[], np.ndarray]:
        filler = getattr(settings, name) if settings.HasField(name) else fillers.constant(default)
        return lambda: fillers.fill(self.layer, filler, shape)

    def trained(self, index: int, shape: Shape) -> np.ndarray | None:
        weights = self.conversion.weights
        array = weights.find(self.layer, index, shape)
        if array is None and weights.source:
            self.note_untrained(f"{weights.source} has no weights for these layers, so they start untrained")
        return array

    def store(self, index: int, suffix: str, array: np.ndarray, role: Role, reason: str) -> ir.Value:
        value = self.conversion.graph.initializer(f"{self.layer.name}.{suffix}", array, role, reason)
        if name := param_spec(self.layer, index).name:
            self.conversion.shared[name] = value
        return value

    def shared(self, index: int, shape: Shape) -> ir.Value | None:
        spec = param_spec(self.layer, index)
        value = self.conversion.shared.get(spec.name)
        if value is None or self.shape(value) == shape:
            return value
        if schema.choice(spec, "share_mode") == "STRICT" or math.prod(self.shape(value)) != math.prod(shape):
            raise self.misfit(
                f"the shared parameter {spec.name!r} has shape {describe(shape)} here, but "
                f"{describe(self.shape(value))} as {value.name}. Give it another name, or make the layers alike."
            )
        return self.reshape(value, shape)

    def reserve(self, shape: Shape) -> None:
        """Call before allocating an array whose size comes from the file."""
        self.fixed(shape)
        self.check_size(shape)
        self.conversion.weight_count += math.prod(shape)
        if self.conversion.weight_count > MAX_WEIGHTS:
            raise self.layer.error(
                f"its weights of shape {describe(shape)} take the net past the limit of {MAX_WEIGHTS:,}. "
                "Check its sizes and the input shape."
            )

    def freeze_statistics(self, output: ir.Value) -> None:
        node = output.producer()
        assert node is not None
        annotations.set_frozen_statistics(node)

    def _lr_mult(self, index: int) -> float:
        """A deploy file's zeros are left over from some last stage of fine-tuning, except in fixed upsampling."""
        lr_mult = self._multiplier(index, "lr_mult")
        if lr_mult or self.conversion.is_for_training or self.layer.type == "Deconvolution":
            return lr_mult
        self.note("This net has no loss or solver, so these layers train despite lr_mult 0, unless you --freeze them")
        return 1.0

    def _multiplier(self, index: int, name: str) -> float:
        specs = [param_spec(*use) for use in self.conversion.weights.sharers(self.layer, index)]
        values = {getattr(spec, name) for spec in specs if spec.HasField(name)}
        if len(values) > 1:
            raise self.layer.error(f"the layers that share {specs[0].name!r} differ in its {name}. Make them agree.")
        return values.pop() if values else 1.0
