"""What a rule uses to write the standard nodes that replace one of onnxruntime's."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.editing import Before
from comet_graph.ir.queries import describe, opset
from comet_graph.passes.prepare.tracing import Trace, Tracer

Value = ir.Value
Results = tuple[Value | None, ...]  # None for an output that only training runtimes ask for

USE_THE_ORIGINAL = "Use the model from before it was optimised."


class Expansion(Before):
    """Traces each node as it is added, so every value has a type and a shape."""

    def __init__(self, anchor: ir.Node, tracer: Tracer, trace: Trace) -> None:
        super().__init__(anchor)
        self.tracer, self.trace, self.opset = tracer, trace, opset(self.graph)

    def op(self, op_type: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        result = super().op(op_type, *inputs, domain=domain, **attributes)
        self.tracer.step(self.added[-1], self.trace)
        return result

    def shape(self, value: Value) -> tuple[int, ...]:
        """At the example's sizes. Only the rank and the widths hold in every run."""
        tensor = self.tracer.look_up(value, self.trace)
        if tensor is None:
            raise self.refusal(f"the shape of {value.name!r} depends on the data. {USE_THE_ORIGINAL}")
        return tuple(tensor.shape)

    def refusal(self, text: str) -> CometError:
        return CometError(f"{describe(self.anchor)}: {text}")

    def number(self, number: float, like: Value) -> Value:
        assert like.dtype is not None
        return self.constant(number, like.dtype.numpy())

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        return x if x.dtype == dtype or dtype is None else self.op("Cast", x, to=int(dtype))

    def add(self, x: Value, *terms: Value | None) -> Value:
        for term in terms:
            x = x if term is None else self.op("Add", x, term)
        return x

    def scale(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.op("Mul", x, self.number(factor, x))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.op("Reshape", x, self.constant(shape))

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        return self.op("Unsqueeze", x, self.constant(axes))

    def transpose(self, x: Value, perm: Sequence[int]) -> Value:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=list(perm))

    def split(self, x: Value, sizes: Sequence[int], axis: int = -1) -> list[Value]:
        if min(sizes) < 1 or sum(sizes) != self.shape(x)[axis]:
            raise self.refusal(
                f"{x.name!r} of shape {list(self.shape(x))} has no parts of {list(sizes)}. Export it again."
            )
        bounds = [(sum(sizes[:index]), sum(sizes[: index + 1]), axis) for index in range(len(sizes))]
        return [self.op("Slice", x, *(self.constant([number]) for number in bound)) for bound in bounds]

    def positions(self, x: Value, axis: int) -> Value:
        """0, 1, ... along an axis of `x`, whatever its size in a run."""
        size = self.op("Gather", self.op("Shape", x), self.constant(axis))
        return self.op("Range", self.constant(0), size, self.constant(1))
