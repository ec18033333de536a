"""Turn Constant nodes into initializers, so that a weight is found wherever the exporter put it."""

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.annotations import Role, set_role
from comet_graph.ir.editing import add_initializer, replace
from comet_graph.ir.origin import has_made_up_name, is_from_pytorch
from comet_graph.ir.queries import LAYOUT, describe, is_float, nodes_of
from comet_graph.passes.prepare.weight_uses import LINEAR

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def lift_constants(model: ir.Model) -> None:
    graph = model.graph
    # PyTorch writes parameters as initializers, unless the module was frozen and has none at all.
    weights_are_elsewhere = is_from_pytorch(model) and any(map(is_float, graph.initializers.values()))
    for node in [node for inner in model.graphs() for node in nodes_of(inner, "Constant")]:
        assert node.graph is not None
        array, old = _contents(node), node.outputs[0]
        value = add_initializer(node.graph, f"{old.name}/value" if old.is_graph_output() else str(old.name), array)
        if weights_are_elsewhere and has_made_up_name(value) and not _could_be_a_weight(old, array):
            set_role(value, Role.CONSTANT, "a constant in the exported module's code")
        replace(old, value)
        node.graph.remove(node, safe=True)


def _could_be_a_weight(value: ir.Value, array: np.ndarray) -> bool:
    """A layer's weight or bias that was never registered as a parameter, unlike a fixed filter or a selection."""
    if value.is_graph_output() or array.dtype.kind != "f" or array.size < 2:
        return False
    readers = list(value.uses())
    for node, _ in list(readers):
        if node.op_type in LAYOUT:
            readers += node.outputs[0].uses()
    if not any(node.op_type in LINEAR and index > 0 for node, index in readers):
        return False
    rows = array.squeeze()
    return not (rows == rows[0]).all() and not np.isin(array, (-1, 0, 1)).all()


def _contents(node: ir.Node) -> np.ndarray:
    if len(node.attributes) == 1 and len(node.outputs) == 1:
        (attribute,) = node.attributes.values()
        if attribute.name in _LITERALS:
            return np.array(attribute.value, dtype=_LITERALS[attribute.name])
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype != ir.DataType.STRING:
            return attribute.as_tensor().numpy()
    raise CometError(
        f"{describe(node)} has the attributes {list(node.attributes)}. Give it one dense, numeric `value`."
    )
