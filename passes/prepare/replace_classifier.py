"""Give the model a fresh last layer with another number of classes."""

import dataclasses

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.annotations import Role, role, set_role
from comet_graph.ir.editing import Before, set_array
from comet_graph.ir.queries import LAYOUT, array_of, data_values, describe, made_by, operand, optional_operand
from comet_graph.passes.prepare.reinitialize import normal
from comet_graph.passes.prepare.tracing import ShapeError, Shapes, Trace, Tracer

_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_AFTER_THE_LAYER = LAYOUT | {
    *("Softmax", "LogSoftmax", "Sigmoid", "Relu", "Dropout", "ArgMax", "Resize", "Slice", "BatchNormalization"),
    *("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean", "Add", "Mul", "Div"),
}
_WEIGHT_STD = 0.01
_BY_HAND = "Cut the graph before its head with --output, and add a head of your own in PyTorch."


@dataclasses.dataclass
class _Head:
    layer: ir.Node
    tail: list[ir.Node]  # from the layer to the output
    weight: ir.Value
    axis: int  # of the stored weight, counting the classes
    classes: int


def replace_classifier(tracer: Tracer, shapes: Shapes, classes: int) -> None:
    """Auxiliary heads with as many classes as the first output's are replaced along with it."""
    if isinstance(classes, bool) or not isinstance(classes, int) or classes < 1:
        raise CometError(f"--classes must be a positive whole number, not {classes!r}.")
    graph = tracer.graph
    trace, data = tracer.run(shapes), data_values(graph)
    found = [each for output in graph.outputs for each in _find_heads(output, data, [])]
    if not found:
        names = [value.name for value in graph.outputs]
        raise CometError(f"--classes found no last linear layer or convolution behind {names}. {_BY_HAND}")
    heads = [head for head in found if head.classes == found[0].classes]
    for node in dict.fromkeys(node for head in heads for node in head.tail):
        _resize_tail(node, found[0].classes, classes, trace)
    for head in {each.layer: each for each in heads}.values():
        _resize_layer(head, classes)
    for output in graph.outputs:
        output.shape = None
    try:
        tracer.run(shapes)
    except ShapeError as error:
        raise CometError(f"--classes cannot resize what follows the classifier: {error}. {_BY_HAND}") from error


def _find_heads(value: ir.Value, data: set[ir.Value], tail: list[ir.Node], may_fork: bool = True) -> list[_Head]:
    """Several where the output is the sum of classifiers, as in segmentation nets that score two resolutions."""
    while node := made_by(value, *_AFTER_THE_LAYER):
        flowing = [v for v in node.inputs if v is not None and v in data]
        tail = [*tail, node]
        if len(flowing) != 1:
            if node.op_type != "Add" or not may_fork:
                return []
            parts = [_find_heads(part, data, tail, may_fork=False) for part in flowing]
            return [head for part in parts for head in part] if all(parts) else []
        value = flowing[0]
    head = _head_at(value, tail)
    return [] if head is None else [head]


def _head_at(value: ir.Value, tail: list[ir.Node]) -> _Head | None:
    layer = made_by(value, *_LAYERS)
    if layer is None or layer.attributes.get_int("group", 1) != 1:
        return None
    weight = operand(layer, 1)
    axis = 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1
    while node := made_by(weight, "Transpose", "Cast", "Identity", "Reshape"):
        if node.op_type == "Transpose":
            axis = node.attributes.get_ints("perm", [1, 0])[axis]
        elif node.op_type == "Reshape":
            return _head_behind_reshape(layer, tail, node, axis)
        weight = operand(node, 0)
    array = array_of(weight)
    return None if array is None or array.ndim < 2 else _Head(layer, tail, weight, axis, array.shape[axis])


def _head_behind_reshape(layer: ir.Node, tail: list[ir.Node], reshape: ir.Node, axis: int) -> _Head | None:
    """CNTK stores a linear layer's weight in the shape of its input, followed by the classes."""
    array, target = array_of(reshape.inputs[0]), array_of(reshape.inputs[1])
    if array is None or target is None or axis != len(target) - 1 or array.shape[-1] != target[-1]:
        return None
    return _Head(layer, [*tail, reshape], operand(reshape, 0), array.ndim - 1, array.shape[-1])


def _resize_layer(head: _Head, classes: int) -> None:
    array = array_of(head.weight)
    assert array is not None
    if len(head.weight.uses()) > 1:
        raise CometError(f"--classes: the weight of {describe(head.layer)} is tied to another layer. {_BY_HAND}")
    shape = tuple(classes if axis == head.axis else n for axis, n in enumerate(array.shape))
    set_array(head.weight, normal(shape, _WEIGHT_STD).astype(array.dtype))
    set_role(head.weight, Role.PARAMETER, f"weight of the new classifier for {classes} classes")
    _resize_vector(optional_operand(head.layer, 2), head.classes, classes, 0)


def _resize_tail(node: ir.Node, old: int, new: int, trace: Trace) -> None:
    if node.op_type == "BatchNormalization":
        for value, fill in zip(node.inputs[1:], (1, 0, 0, 1), strict=True):
            _resize_vector(value, old, new, fill)
    elif node.op_type in ("Add", "Mul"):
        for value in node.inputs:
            _resize_vector(value, old, new, int(node.op_type == "Mul"))
    elif node.op_type in ("Reshape", "Resize"):
        _resize_target(node, old, new, trace)


def _resize_vector(value: ir.Value | None, old: int, new: int, fill: int) -> None:
    views = []
    while node := made_by(value, *LAYOUT):
        views.append(node)
        value = node.inputs[0]
    array = array_of(value)
    if value is None or array is None or array.size != old or (old == 1 and role(value) == Role.CONSTANT):
        return
    axis = int(np.argmax(array.shape)) if array.ndim else 0
    set_array(value, np.full((*array.shape[:axis], new, *array.shape[axis + 1 :]), fill, dtype=array.dtype))
    if role(value) != Role.BUFFER:
        set_role(value, Role.PARAMETER, f"part of the new classifier for {new} classes")
    for node in views:
        if node.op_type == "Reshape":
            _resize_target(node, old, new, {})


def _resize_target(node: ir.Node, old: int, new: int, trace: Trace) -> None:
    """Change the class count where it is baked into a Reshape's or a Resize's target."""
    index = 1 if node.op_type == "Reshape" else 3
    target = optional_operand(node, index)
    known = None if target is None else trace.get(target)
    sizes = array_of(target) if known is None or known.is_meta else known.numpy()
    places = [] if sizes is None else [k for k, n in enumerate(sizes) if n == old]
    if sizes is None or not places:
        return
    place = 1 if 1 in places else places[-1]
    edit = Before(node)
    node.replace_input_with(
        index, edit.op("Where", edit.constant(np.arange(len(sizes)) == place, bool), edit.constant(new), target)
    )
