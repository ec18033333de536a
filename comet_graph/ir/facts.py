"""What the lowering and the fusions may assume about the values of a prepared graph."""

import math

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.generic.attributes import TORCH_TYPES, keywords
from comet_graph.ir.generic.calls import evaluate, find_operator
from comet_graph.ir.queries import is_float, rank, sizes

_LARGEST_CONSTANT = 4096  # elements: patterns only look at scalars, shapes and per-channel vectors
_DEEPEST_CONSTANT = 40  # nodes between a constant and its use
_VARIES = -(2**62) - 1  # stands for a free dimension inside a shape tensor
_MOVES = {"Identity", "Gather", "Slice", "Concat", "Reshape", "Squeeze", "Unsqueeze"}
_READS_ONLY_SHAPE = {"Shape", "Size"}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Drop")


class Facts:
    """Facts are attached to values, so they stay true while passes replace the nodes that compute them."""

    def __init__(self, graph: ir.Graph) -> None:
        self._data = set(graph.inputs) - set(graph.initializers.values())
        self._resizable = {value for value in self._data if not _has_fixed_sample_shape(value)}
        self._differentiable = {value for value in self._data if is_float(value)}
        self._differentiable |= {
            value for value in graph.initializers.values() if annotations.role(value) in (Role.PARAMETER, Role.FROZEN)
        }
        self._constants: dict[ir.Value, Tensor | None] = {}
        for node in graph:
            self.record(node)

    def record(self, node: ir.Node) -> None:
        """Extend the facts to a new node's outputs."""
        if not self._resizable.isdisjoint(node.inputs):
            self._resizable.update(node.outputs)
        if node.op_type not in _READS_ONLY_SHAPE and not self._data.isdisjoint(node.inputs):
            self._data.update(node.outputs)
        if not self._differentiable.isdisjoint(node.inputs):
            self._differentiable.update(value for value in node.outputs if is_float(value))

    def depends_on_data(self, value: ir.Value) -> bool:
        return value in self._data

    def is_activation(self, value: ir.Value) -> bool:
        """A floating-point tensor with rows, computed from the contents of a graph input."""
        return value in self._data and is_float(value) and rank(value) >= 2

    def may_need_gradient(self, value: ir.Value) -> bool:
        return value in self._differentiable

    def size(self, value: ir.Value, axis: int) -> int | None:
        """The size of a dimension, if it is the same in every run."""
        per_sample, fixed = sizes(value)[axis]
        if per_sample:
            return None
        if value not in self._resizable:
            return fixed
        declared = value.shape
        return fixed if declared is not None and len(declared) == rank(value) and declared[axis] == fixed else None

    def shape(self, value: ir.Value, start: int = 0) -> list[int] | None:
        """The dimensions from `start` on, if they are the same in every run."""
        found = [self.size(value, axis) for axis in range(rank(value))[start:]]
        if annotations.sizes(value) is None or None in found:
            return None
        return [size for size in found if size is not None]

    def fits_last(self, value: ir.Value, shape: list[int], most: int) -> bool:
        """Whether a value has this shape, apart from leading ones, in at most `most` dimensions."""
        own = self.shape(value)
        return (
            own is not None and len(own) <= most and [1] * (most - len(own)) + own == [1] * (most - len(shape)) + shape
        )

    def constant(self, value: ir.Value | None) -> Tensor | None:
        """A small tensor that follows from constants and fixed dimensions alone. Weights are never constant."""
        found = None if value is None else self._evaluate(value, _DEEPEST_CONSTANT)
        return None if found is None or _has_free_entry(found) else found

    def scalar(self, value: ir.Value | None) -> float | None:
        found = self.constant(value)
        return float(found) if found is not None and found.numel() == 1 else None

    def fill(self, value: ir.Value) -> float | None:
        """The constant that every element has, whatever the size."""
        node = value.producer()
        if node is not None and node.op_type == "Expand":
            return self.scalar(node.inputs[0])
        if node is not None and node.op_type == "ConstantOfShape":
            return keywords(node).get("value", 0.0)
        found = self.constant(value)
        return float(found.max()) if found is not None and found.numel() and found.min() == found.max() else None

    def ints(self, value: ir.Value | None) -> list[int] | None:
        found = self.constant(value)
        return None if found is None else [int(n) for n in found.reshape(-1).tolist()]

    def may_hold(self, value: ir.Value, number: int) -> bool:
        """Whether a vector of sizes may hold this number, other than as the size of a dimension."""
        found = self._evaluate(value, _DEEPEST_CONSTANT)
        return found is None or bool((found == number).any())

    def _evaluate(self, value: ir.Value, depth: int) -> Tensor | None:
        if value not in self._constants:
            self._constants[value] = None if value in self._data or depth == 0 else self._compute(value, depth)
        return self._constants[value]

    def _compute(self, value: ir.Value, depth: int) -> Tensor | None:
        if annotations.sizes(value) is None or math.prod(a + b for a, b in sizes(value)) > _LARGEST_CONSTANT:
            return None
        node = value.producer()
        if node is None:
            return _initializer(value)
        if find_operator(node) is None or node.op_type.startswith(_RANDOM):
            return None
        if node.op_type == "Shape":
            return self._shape_tensor(node)
        inputs = []
        for position, source in enumerate(node.inputs):
            tensor = None if source is None else self._evaluate(source, depth - 1)
            only_moved = node.op_type in _MOVES and (position == 0 or node.op_type == "Concat")
            if source is not None and (tensor is None or (_has_free_entry(tensor) and not only_moved)):
                return None
            inputs.append(tensor)
        try:
            return evaluate(node, inputs)[value.index() or 0]
        except CometError:
            return None

    def _shape_tensor(self, node: ir.Node) -> Tensor | None:
        source = node.inputs[0]
        if source is None or annotations.sizes(source) is None:
            return None
        known = [self.size(source, axis) for axis in range(rank(source))]
        part = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
        return torch.tensor([_VARIES if size is None else size for size in known[part]], dtype=torch.int64)


def _has_fixed_sample_shape(value: ir.Value) -> bool:
    if value.shape is None or len(value.shape) != rank(value):
        return False
    pairs = zip(value.shape, sizes(value), strict=True)
    return all(isinstance(size, int) or per_sample for size, (per_sample, _) in pairs)


def _has_free_entry(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int64 and bool((tensor == _VARIES).any())


def _initializer(value: ir.Value) -> Tensor | None:
    tensor = value.const_value
    if tensor is None or annotations.role(value) != Role.CONSTANT or tensor.dtype not in TORCH_TYPES:
        return None
    wide = np.float64 if tensor.dtype.is_floating_point() else np.int64  # NumPy's bfloat16 is foreign to torch
    return torch.tensor(tensor.numpy().astype(wide), dtype=TORCH_TYPES[tensor.dtype])
