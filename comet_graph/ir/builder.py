"""Builds an ONNX graph node by node, for the built-in networks and the Caffe importer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role

OPSET = 19  # from here on, onnxruntime averages a window that hangs over the edge as Caffe does
IR_VERSION = 10  # the first with metadata on nodes and values

# Shapes are plain integers, and this prime stands for the batch size. It is larger than any real size, so
# sums and products of dimensions need no special cases, and divmod recovers "per_sample * batch + fixed".
BATCH = 2**61 - 1

Shape = tuple[int, ...]


def is_free(size: int) -> bool:
    """Whether a dimension grows with the batch."""
    return size >= BATCH


def describe(shape: Sequence[int]) -> str:
    return "[" + ", ".join(str(_dimension(size)) for size in shape) + "]"


def _dimension(size: int) -> int | str:
    per_sample, fixed = divmod(size, BATCH)
    if not per_sample:
        return fixed
    text = "batch" if per_sample == 1 else f"{per_sample}*batch"
    return f"{text}+{fixed}" if fixed else text


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int = 1) -> int:
    """How many whole windows fit along one axis; zero or less if none does."""
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


class GraphBuilder:
    """Every value has a known shape and a unique name; a name that is taken gets a numeric suffix."""

    def __init__(self, name: str, producer: str) -> None:
        self.graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        self.model = ir.Model(self.graph, ir_version=IR_VERSION, producer_name=producer)
        self._shapes: dict[ir.Value, Shape] = {}
        self._uses: dict[str, int] = {}

    def shape(self, value: ir.Value) -> Shape:
        return self._shapes[value]

    def unique(self, name: str) -> str:
        """Claim `name`, or the next free variant of it."""
        candidate = name
        while candidate in self._uses:
            self._uses[name] += 1
            candidate = f"{name}_{self._uses[name]}"
        self._uses[candidate] = 0
        return candidate

    def input(self, name: str, shape: Sequence[int]) -> ir.Value:
        value = self._value(name, shape)
        self._declare(value)
        self.graph.inputs.append(value)
        return value

    def initializer(self, name: str, array: np.ndarray, role: Role, reason: str) -> ir.Value:
        value = self._value(name, array.shape)
        value.const_value = ir.Tensor(array, name=value.name)
        value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
        annotations.set_role(value, role, reason)
        self.graph.register_initializer(value)
        return value

    def floats(self, name: str, numbers: ArrayLike) -> ir.Value:
        return self.initializer(name, np.array(numbers, np.float32), Role.CONSTANT, "a setting of its layer")

    def integers(self, name: str, numbers: ArrayLike) -> ir.Value:
        return self.initializer(name, np.array(numbers, np.int64), Role.CONSTANT, "a shape or an index")

    def node(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[ir.Value | None],
        shape: Sequence[int] | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """Add a node with one output, whose shape is its first input's unless given."""
        assert inputs[0] is not None
        shape = self.shape(inputs[0]) if shape is None else shape
        return self.node_with_outputs(op_type, name, inputs, [shape], **attributes)[0]

    def node_with_outputs(
        self,
        op_type: str,
        name: str,
        inputs: Sequence[ir.Value | None],
        shapes: Sequence[Sequence[int]],
        **attributes: Any,
    ) -> list[ir.Value]:
        outputs = [self._value(name, shape) for shape in shapes]
        domain, _, op_type = op_type.rpartition("::")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
        self.graph.append(node)
        return outputs

    def dropout(self, name: str, x: ir.Value, ratio: float) -> ir.Value:
        return self.node("Dropout", name, [x, self.floats(f"{name}.ratio", ratio)])

    def drop_path(self, name: str, x: ir.Value, ratio: float) -> ir.Value:
        """Stochastic depth: drops whole samples in training, and is the identity in inference."""
        define_drop_path(self.model)
        return self.node("comet::DropPath", name, [x], ratio=ratio, rescale=1)

    def stop_gradient(self, name: str, x: ir.Value) -> ir.Value:
        _define_identity(self.model, annotations.STOP_GRADIENT, [])
        return self.node("comet::StopGradient", name, [x])

    def output(self, value: ir.Value) -> None:
        self._declare(value)
        self.graph.outputs.append(value)

    def _value(self, name: str, shape: Sequence[int]) -> ir.Value:
        value = ir.Value(name=self.unique(name))
        self._shapes[value] = tuple(shape)
        return value

    def _declare(self, value: ir.Value) -> None:
        value.dtype = ir.DataType.FLOAT
        value.shape = ir.Shape([_dimension(size) for size in self.shape(value)])


def define_drop_path(model: ir.Model) -> None:
    attributes = [ir.Attr("ratio", ir.AttributeType.FLOAT, None), ir.Attr("rescale", ir.AttributeType.INT, None)]
    _define_identity(model, annotations.DROP_PATH, attributes)


def _define_identity(model: ir.Model, operator: tuple[str, str], attributes: Sequence[ir.Attr]) -> None:
    """Our own operators only act in training, so to other runtimes each is a function that does nothing."""
    if (*operator, "") in model.functions:
        return
    x, y = ir.Value(name="x"), ir.Value(name="y")
    body = ir.Graph(
        [x], [y], nodes=[ir.node("Identity", [x], outputs=[y])], opset_imports={"": model.opset_imports[""]}
    )
    function = ir.Function(*operator, graph=body, attributes=attributes)
    model.functions[function.identifier()] = function
    model.opset_imports[operator[0]] = 1
