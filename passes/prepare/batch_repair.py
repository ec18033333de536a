"""Rewrite the places where an exporter baked in its batch size.

The graph is traced side by side at the exported size and at a multiple of it. Comparing the two shapes of a
value shows where its batch is, and each node that would lose or contradict it is repaired on the spot.
At the exported size the repaired graph computes what it did before.
"""

import math

import numpy as np
import onnx_ir as ir
import torch

from comet_graph.ir.editing import Before
from comet_graph.ir.queries import array_of, data_values, describe, operand, optional_operand
from comet_graph.passes.prepare.batch_check import BatchError, compute
from comet_graph.passes.prepare.choose_example import Example
from comet_graph.passes.prepare.tracing import Tracer

GROWTH = 7  # few layer sizes are a multiple of it by chance
# Operators whose inputs line up from the last dimension.
_BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Mean", "Max", "Min", "Where", "And", "Or", "Xor", "Equal"}
    | {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "MatMul", "Attention"}
)
# These take a copy of each listed input per sample: (input, axis).
_PER_SAMPLE = {
    "LSTM": ((4, 0), (5, 1), (6, 1)),
    "GRU": ((4, 0), (5, 1)),
    "RNN": ((4, 0), (5, 1)),
    "GridSample": ((0, 0), (1, 0)),
    "GatherElements": ((0, 0), (1, 0)),
    "ScatterElements": ((0, 0), (1, 0), (2, 0)),
}


class Repair:
    def __init__(self, tracer: Tracer, example: Example, prefer_last: bool) -> None:
        self.tracer, self.example, self.prefer_last = tracer, example, prefer_last
        self.edits: list[tuple[ir.Node, int, ir.Value | None]] = []
        self.small = tracer.start(example.shapes)
        self.large = tracer.start(example.at(GROWTH * example.batch))
        self.data = data_values(tracer.graph)
        # Where the batch shares a dimension, as in [time * batch, width]: the factor that comes before it.
        self.major: dict[ir.Value, int] = {}
        self._batch_size: ir.Value | None = None

    def apply(self) -> None:
        for node in list(self.tracer.graph):
            self.tracer.step(node, self.small)
            if self.small[node.outputs[0]] is None:
                raise BatchError(f"the shape after {describe(node)} depends on the data")
            new = Before(node)
            self._repair(node, new)
            for added in new.added:
                self.tracer.step(added, self.small)
                self.tracer.step(added, self.large)
            self.tracer.step(node, self.large)
            self._inherit_major(node)

    def undo(self) -> None:
        for node, index, value in reversed(self.edits):
            node.replace_input_with(index, value)

    def _repair(self, node: ir.Node, new: Before) -> None:
        if all(self._axis(value) is None for value in node.inputs):
            return
        if node.op_type == "Reshape":
            self._reshape(node, new)
        elif node.op_type in ("Resize", "Expand"):
            self._resize_or_expand(node, new)
        elif node.op_type in ("Gather", "GatherND"):
            self._gather(node, new)
        elif node.op_type == "Concat" or node.op_type in _BROADCASTING:
            self._line_up(node, new)
        for index, axis in _PER_SAMPLE.get(node.op_type, ()):
            value = optional_operand(node, index)
            if value is not None and self._axis(value) is None:
                self._repeat(node, index, axis, new)

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        tensor = self.tracer.look_up(value, self.small)
        assert tensor is not None
        return tuple(tensor.shape)

    def _axis(self, value: ir.Value | None) -> int | None:
        """The axis that grows with the batch."""
        small, large = self.tracer.look_up(value, self.small), self.tracer.look_up(value, self.large)
        if small is None or large is None or small.dim() != large.dim():
            return None
        return next((axis for axis in range(small.dim()) if small.shape[axis] != large.shape[axis]), None)

    def _is_baked(self, target: ir.Value, place: int) -> bool:
        small, large = self.tracer.look_up(target, self.small), self.tracer.look_up(target, self.large)
        assert small is not None and large is not None
        if small.dim() != 1:
            raise BatchError(f"the sizes in {target.name!r} are not a vector")
        return bool(small[place] == large[place] and small[place] > 0)

    def _inherit_major(self, node: ir.Node) -> None:
        for value in node.inputs:
            if value is not None and value in self.major and node.op_type != "Reshape":
                self.major.update(dict.fromkeys(node.outputs, self.major[value]))

    def _edit(self, node: ir.Node, index: int, value: ir.Value) -> None:
        self.edits.append((node, index, node.inputs[index]))
        node.replace_input_with(index, value)

    def _reshape(self, node: ir.Node, new: Before) -> None:
        x, target, y = operand(node, 0), operand(node, 1), node.outputs[0]
        axis = self._axis(x)
        if axis is None:
            return
        before = math.prod(self._shape(x)[:axis]) * self.major.get(x, 1)
        place = self._place_batch(before, self._shape(y))
        if place is None:
            raise BatchError(f"{describe(node)} splits the batch")
        if (major := before // math.prod(self._shape(y)[:place])) > 1:
            self.major[y] = major
        if not self._is_baked(target, place):
            return
        sizes = array_of(target)
        if sizes is not None and -1 not in sizes:
            self._edit(node, 1, new.constant(np.where(np.arange(len(sizes)) == place, -1, sizes)))
        else:
            self._edit(node, 1, self._scaled(target, place, new))

    def _place_batch(self, before: int, shape: tuple[int, ...]) -> int | None:
        """The axis of `shape` that holds the batch, given how many elements' worth of dimensions precede it."""
        batch = self.example.batch
        if 0 in shape:
            return None
        fitting = [
            axis
            for axis in range(len(shape))
            if before % math.prod(shape[:axis]) == 0 and math.prod(shape[: axis + 1]) % (before * batch) == 0
        ]
        # A dimension of its own is likeliest, and sharing the last one, which holds the features, the least.
        likely = [axis for axis in fitting if shape[axis] == batch]
        if likely:
            return likely[-1] if self.prefer_last else likely[0]
        likely = [axis for axis in fitting if axis < len(shape) - 1] or fitting
        return None if not likely else likely[0] if self.prefer_last else likely[-1]

    def _resize_or_expand(self, node: ir.Node, new: Before) -> None:
        index = 3 if node.op_type == "Resize" else 1
        x, target = operand(node, 0), optional_operand(node, index)
        axis = self._axis(x)
        if target is None or axis is None or self._shape(target) == (0,):
            return
        rank = len(self._shape(x))
        if "axes" in node.attributes:
            axes = [a % rank for a in node.attributes.get_ints("axes", [])]
            place = axes.index(axis) if axis in axes else -1
        else:
            place = axis + self._shape(target)[0] - rank
        broadcasts = node.op_type == "Expand" and self._shape(x)[axis] == 1
        if place >= 0 and self._is_baked(target, place) and not broadcasts:
            self._edit(node, index, self._scaled(target, place, new))

    def _gather(self, node: ir.Node, new: Before) -> None:
        """Stored indices that reach into each sample in turn: keep the first sample's, and shift them for the rest."""
        x, indices = operand(node, 0), operand(node, 1)
        shape, batch = self._shape(indices), self.example.batch
        along_batch = self._axis(x) == 0 and not node.attributes.get_int("axis", 0)
        stored = indices not in self.data and self._axis(indices) is None and indices.dtype == ir.DataType.INT64
        if not along_batch or not stored or len(shape) < 2 or shape[0] != batch or x in self.major:
            return
        if node.attributes.get_int("batch_dims", 0):
            self._repeat(node, 1, 0, new)
            return
        # GatherND's indices end in coordinates, of which only the first moves.
        moves = np.arange(shape[-1]) == 0 if node.op_type == "GatherND" else np.array(True)
        known, rows = compute(self.tracer, indices, self.small).numpy(), self._shape(x)[0] // batch
        if any((known[k] != known[0] + k * rows * moves).any() for k in range(batch)):
            raise BatchError(f"{describe(node)} picks other elements from each place in the batch")
        zero = new.constant(0)
        total = new.op("Gather", new.op("Shape", x), zero)
        step = new.op("Div", total, new.op("Gather", self._batch_at(0, 1, new), zero))
        starts = new.op("Reshape", new.op("Range", zero, total, step), new.constant([-1] + [1] * (len(shape) - 1)))
        first = new.op("Gather", indices, new.constant([0]))
        self._edit(node, 1, new.op("Add", first, new.op("Mul", starts, new.constant(moves))))

    def _line_up(self, node: ir.Node, new: Before) -> None:
        """A class token, a mask or the like was expanded to the exported batch: repeat it for any batch."""
        leader = next(value for value in node.inputs if value is not None and self._axis(value) is not None)
        rank, axis = len(self._shape(leader)), self._axis(leader) or 0
        if node.op_type == "Concat" and node.attributes.get_int("axis", 0) % rank == axis:
            return
        if node.op_type == "MatMul" and axis >= rank - 2:
            return
        for index, value in enumerate(node.inputs):
            if value is None or self._axis(value) is not None:
                continue
            own = axis + len(self._shape(value)) - rank
            if own >= 0 and (node.op_type == "Concat" or self._shape(value)[own] > 1):
                self._repeat(node, index, own, new)

    def _repeat(self, node: ir.Node, index: int, axis: int, new: Before) -> None:
        value = operand(node, index)
        shape, batch = self._shape(value), self.example.batch
        if value in self.data or shape[axis] % batch:
            return
        per_sample = shape[axis] // batch
        if batch > 1:
            parts = compute(self.tracer, value, self.small).split(per_sample, axis)
            if not all(torch.allclose(part, parts[0], equal_nan=True) for part in parts):
                raise BatchError(f"{describe(node)} reads {value.name!r}, which differs for each place in the batch")
            value = new.op("Slice", value, new.constant([0]), new.constant([per_sample]), new.constant([axis]))
        counts = self._batch_at(axis, len(shape), new)
        self._edit(node, index, new.op("Expand" if per_sample == 1 else "Tile", value, counts))

    def _batch_at(self, place: int, length: int, new: Before) -> ir.Value:
        """A vector of ones with the running batch size at `place`."""
        if self._batch_size is None:
            value, axis = next(iter(self.example.batch_axes.items()))
            self._batch_size = new.op("Gather", new.op("Shape", value), new.constant([axis]))
        return new.op("Where", new.constant(np.arange(length) == place, bool), self._batch_size, new.constant(1))

    def _scaled(self, target: ir.Value, place: int, new: Before) -> ir.Value:
        (length,) = self._shape(target)
        scaled = new.op("Mul", target, self._batch_at(place, length, new))
        if self.example.batch == 1:
            return scaled
        return new.op("Div", scaled, new.constant(np.where(np.arange(length) == place, self.example.batch, 1)))
