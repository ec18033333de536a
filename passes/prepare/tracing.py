"""Run a graph for its shapes alone.

Activations and weights are meta tensors, which take no memory or time. Small values, such as the
results of shape arithmetic, are really computed. A value whose shape depends on the data is None.
"""

import contextlib
import math
import warnings
from collections.abc import Hashable, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from comet_graph.errors import CometError, first_line
from comet_graph.ir import generic
from comet_graph.ir.queries import RANDOM, describe, opset

Trace = dict[ir.Value, torch.Tensor | None]
Shapes = Mapping[ir.Value, tuple[int, ...]]

MOST_KNOWN_FLOATS = 64
MOST_KNOWN_ELEMENTS = 2**20
MOST_REAL_ELEMENTS = 2**28  # for the few operators that can't run on meta tensors

_DATA_DEPENDENT = frozenset({"NonZero", "Unique", "Compress", "NonMaxSuppression"})
# A few bytes of input can ask these for any amount of memory.
_GROWING = frozenset({"ConstantOfShape", "Expand", "Tile", "Range", "Pad", "Resize", "OneHot"})


class ShapeError(CometError):
    """A node cannot take inputs of the shapes that reach it."""

    def __init__(self, node: ir.Node, inputs: list[torch.Tensor | None], why: str) -> None:
        given = ", ".join(f"{v.name!r} {_sketch(t)}" for v, t in zip(node.inputs, inputs, strict=True) if v)
        super().__init__(f"{describe(node)} cannot take {given}: {why}")
        self.node = node


def _sketch(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "of unknown shape"
    if not tensor.is_meta and tensor.dim() <= 1 and tensor.numel() <= 8 and not tensor.is_floating_point():
        return f"= {tensor.tolist()}"
    return f"of shape {list(tensor.shape)}"


def torch_dtype(value: ir.Value) -> torch.dtype:
    assert value.dtype is not None
    return to_torch_dtype(value.dtype)


def real_tensor(value: ir.Value) -> torch.Tensor:
    """An initializer's contents, sharing their memory. Don't write to the result."""
    assert value.const_value is not None
    array = np.require(value.const_value.numpy(), requirements="C")
    with warnings.catch_warnings(action="ignore"):  # torch warns about read-only arrays
        if array.dtype.isbuiltin == 1:
            return torch.from_numpy(array)
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(value))


class Tracer:
    """Traces one graph at any number of input shapes. Equal nodes on equal shapes are only run once."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._results: dict[Hashable, list[torch.Tensor]] = {}
        self._initializers: dict[ir.Value, tuple[object, torch.Tensor]] = {}

    def run(self, shapes: Shapes) -> Trace:
        """Also sets each value's dtype."""
        trace = self.start(shapes)
        for node in self.graph:
            self.step(node, trace)
        trace.update({value: self.look_up(value, trace) for value in self.graph.outputs})
        return trace

    def run_those_that_fit(self, candidates: Iterable[Shapes]) -> list[Trace]:
        traces = []
        for shapes in candidates:
            with contextlib.suppress(ShapeError):
                traces.append(self.run(shapes))
        return traces

    def start(self, shapes: Shapes) -> Trace:
        return {value: torch.empty(shapes[value], dtype=torch_dtype(value), device="meta") for value in shapes}

    def look_up(self, value: ir.Value | None, trace: Trace) -> torch.Tensor | None:
        if value is None:
            return None
        if value not in trace:
            trace[value] = self._initializer(value)
        return trace[value]

    def step(self, node: ir.Node, trace: Trace) -> None:
        inputs = [self.look_up(value, trace) for value in node.inputs]
        if node.op_type == "If" and (branch := taken_branch(node, inputs[0])) is not None:
            for inner in branch:
                self.step(inner, trace)
            for value, result in zip(node.outputs, branch.outputs, strict=True):
                trace[value], value.type = self.look_up(result, trace), result.type
            return
        try:
            with torch.no_grad():
                outputs = self._outputs(node, inputs)
        except Exception as error:
            raise ShapeError(node, inputs, first_line(error.__cause__ or error)) from error
        if outputs is None:
            trace.update(dict.fromkeys(node.outputs))
            for value, inferred in zip(node.outputs, _infer(node, inputs, opset(self.graph)), strict=True):
                value.dtype = inferred.dtype or value.dtype or ir.DataType.FLOAT
            return
        for value, tensor in zip(node.outputs, outputs, strict=False):
            trace[value] = tensor if tensor.numel() <= MOST_KNOWN_ELEMENTS else _meta(tensor)
            value.dtype = from_torch_dtype(tensor.dtype)

    def _initializer(self, value: ir.Value) -> torch.Tensor:
        contents = value.const_value
        assert contents is not None, f"nothing defines {value.name!r}"
        if self._initializers.get(value, (None,))[0] is not contents:
            if contents.size <= (MOST_KNOWN_FLOATS if contents.dtype.is_floating_point() else MOST_KNOWN_ELEMENTS):
                tensor = real_tensor(value)
            else:
                tensor = torch.empty(contents.shape.numpy(), dtype=torch_dtype(value), device="meta")
            self._initializers[value] = contents, tensor
        return self._initializers[value][1]

    def _outputs(self, node: ir.Node, inputs: list[torch.Tensor | None]) -> list[torch.Tensor] | None:
        if any(value is not None and tensor is None for value, tensor in zip(node.inputs, inputs, strict=True)):
            return None
        host = generic.host_inputs(node)
        unknown = {index for index, tensor in enumerate(inputs) if tensor is not None and tensor.is_meta}
        if node.op_type == "Dropout":  # whatever the ratio is
            return [_meta(inputs[0]), _meta(inputs[0]).bool()] if inputs[0] is not None else None
        if unknown & host or (unknown and node.op_type in _DATA_DEPENDENT):
            return None
        if node.op_type in RANDOM or (node.op_type in _GROWING and not unknown):
            (inferred,) = _infer(node, inputs, opset(self.graph))
            shape = inferred.shape.numpy() if inferred.shape is not None and inferred.shape.is_static() else None
            if shape is not None and (node.op_type in RANDOM or math.prod(shape) > MOST_KNOWN_ELEMENTS):
                return [torch.empty(shape, dtype=torch_dtype(inferred), device="meta")]
        if not unknown and math.prod(max(t.numel(), 1) for t in inputs if t is not None) <= MOST_REAL_ELEMENTS:
            return generic.evaluate(node, inputs)
        key = _key(node, inputs, host)
        if key not in self._results:
            self._results[key] = _on_meta(node, inputs, host) if unknown else _if_small(node, inputs, host)
        return self._results[key] if unknown else self._results.pop(key)


def taken_branch(node: ir.Node, condition: torch.Tensor | None) -> ir.Graph | None:
    if condition is None or condition.is_meta:
        return None
    return node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _key(node: ir.Node, inputs: list[torch.Tensor | None], host: set[int]) -> Hashable:
    described = tuple(
        None if t is None else (t.shape, t.dtype, tuple(t.flatten().tolist()) if index in host else None)
        for index, t in enumerate(inputs)
    )
    attributes = tuple((name, repr(attribute.value)) for name, attribute in node.attributes.items())
    return node.domain, node.op_type, attributes, described, len(node.outputs)


def _on_meta(node: ir.Node, inputs: list[torch.Tensor | None], host: set[int]) -> list[torch.Tensor]:
    try:
        outputs = generic.evaluate(node, [t if t is None or k in host else _meta(t) for k, t in enumerate(inputs)])
    except CometError as error:
        # Torch's errors don't tell bad shapes from a kernel that needs values, so let real tensors decide.
        is_too_large = sum(t.numel() for t in inputs if t is not None) > MOST_REAL_ELEMENTS
        if is_too_large or not isinstance(error.__cause__, RuntimeError):
            raise
        outputs = generic.evaluate(node, [_stand_in(node, t) if t is not None and t.is_meta else t for t in inputs])
    return outputs if node.op_type in ("Shape", "Size") else [_meta(tensor) for tensor in outputs]


def _if_small(node: ir.Node, inputs: list[torch.Tensor | None], host: set[int]) -> list[torch.Tensor]:
    """Known inputs that might broadcast to something huge."""
    outputs = _on_meta(node, inputs, host)
    return generic.evaluate(node, inputs) if all(t.numel() <= MOST_KNOWN_ELEMENTS for t in outputs) else outputs


def _stand_in(node: ir.Node, tensor: torch.Tensor) -> torch.Tensor:
    """Zero is a valid index, but not a valid divisor."""
    return torch.full(tensor.shape, int(node.op_type in ("Div", "Mod")), dtype=tensor.dtype)


def _infer(node: ir.Node, inputs: list[torch.Tensor | None], version: int) -> list[ir.Value]:
    """What ONNX's own rules say about the node's outputs; blank values where they say nothing."""
    types, contents = {}, {}
    proto = ir.serde.serialize_node(node)
    for index, (value, tensor) in enumerate(zip(node.inputs, inputs, strict=True)):
        if value is not None and value.dtype is not None:
            name = proto.input[index] = f"input{index}"
            types[name] = onnx.helper.make_tensor_type_proto(value.dtype, None if tensor is None else tensor.shape)
            if tensor is not None and not tensor.is_meta and tensor.numel() <= MOST_KNOWN_FLOATS:
                contents[name] = ir.serde.serialize_tensor(ir.tensor(tensor.contiguous(), name=name))
    proto.output[:] = [f"output{index}" for index in range(len(node.outputs))]
    try:
        schema = onnx.defs.get_schema(node.op_type, max(version, 15) if node.op_type == "CastLike" else version)
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, contents)
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        found = {}
    kinds = [found.get(name, onnx.TypeProto()) for name in proto.output]
    return [
        ir.Value(type=ir.serde.deserialize_type_proto_for_type(k), shape=ir.serde.deserialize_type_proto_for_shape(k))
        for k in kinds
    ]
