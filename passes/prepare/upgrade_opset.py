"""Bring graphs older than opset 13 up to it.

This edits the graph in place because onnx.version_converter copies every weight, drops metadata and
needs recorded shapes. Few operators changed between opsets 7 and 13, and each has a function here.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.editing import Before, set_inputs
from comet_graph.ir.queries import describe, operand, opset, optional_operand
from comet_graph.passes.prepare.check_nodes import schema_of

OLDEST, TARGET = 7, 13
FLATTENS = "comet.flattens"  # in `node.meta`: a softmax over all axes from its `axis` on


def upgrade_opset(model: ir.Model) -> None:
    graph = model.graph
    version = opset(graph)
    model.ir_version = max(model.ir_version, 10)  # the first with metadata on nodes and values
    if version >= TARGET:
        return
    for node in [node for node in graph.all_nodes() if node.domain == ""]:
        if version < OLDEST:
            _refuse_if_changed_since(node, version)
        changed_in, upgrade = _UPGRADES.get(node.op_type, (0, None))
        if upgrade is not None and version < changed_in:
            upgrade(node)
        node.version = None
    graph.opset_imports[""] = TARGET


def _refuse_if_changed_since(node: ir.Node, version: int) -> None:
    then, oldest = schema_of(node.op_type, version), schema_of(node.op_type, OLDEST)
    if then is not None and oldest is not None and then.since_version != oldest.since_version:
        raise CometError(
            f"{describe(node)} is from opset {version}, and the oldest supported is {OLDEST}. "
            "Export with a newer opset, or upgrade the file with onnx.version_converter."
        )


def _take(node: ir.Node, name: str, dtype: type = np.int64) -> ir.Value | None:
    """Remove an attribute, and return it as a constant."""
    attribute = node.attributes.pop(name, None)
    return None if attribute is None else Before(node).constant(attribute.value, dtype)


def _take_like_input(node: ir.Node, name: str) -> ir.Value | None:
    value = _take(node, name, np.float32)
    # CastLike is newer than the target opset; `simplify_nodes` resolves it once types are known.
    return None if value is None else Before(node).op("CastLike", value, operand(node, 0))


def _append(node: ir.Node, *values: ir.Value | None) -> None:
    inputs = [*node.inputs, *values]
    while inputs[-1] is None:
        inputs.pop()
    set_inputs(node, inputs)


def _resize(node: ir.Node) -> None:
    scales = optional_operand(node, 1) or _take(node, "scales", np.float32)
    mode = node.attributes.get_string("mode", "nearest")
    node.op_type = "Resize"
    set_inputs(node, [operand(node, 0), None, scales])
    node.attributes.add(ir.AttrString("mode", "linear" if mode == "bilinear" else mode))
    node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
    # The old operator rounds down when it enlarges and up when it shrinks.
    known = None if scales is None else scales.const_value
    shrinks = known is not None and bool((known.numpy() < 1).any())
    node.attributes.add(ir.AttrString("nearest_mode", "ceil" if shrinks else "floor"))


def _softmax(node: ir.Node) -> None:
    node.attributes.add(ir.AttrInt64("axis", node.attributes.get_int("axis", 1)))
    node.meta[FLATTENS] = True


def _batch_norm(node: ir.Node) -> None:
    spatial = node.attributes.pop("spatial", None)
    scale = operand(node, 1).const_value
    # MXNet wrote spatial=0 on ordinary per-channel layers.
    if spatial is not None and spatial.value == 0 and (scale is None or len(scale.shape) != 1):
        raise CometError(f"{describe(node)} has spatial=0, which is not supported. Export it with per-channel weights.")


def _scatter(node: ir.Node) -> None:
    node.op_type = "ScatterElements"


# operator: (the opset that changed it, how to rewrite an older node)
_UPGRADES: dict[str, tuple[int, Callable[[ir.Node], None]]] = {
    "BatchNormalization": (9, _batch_norm),
    "Clip": (11, lambda node: _append(node, _take_like_input(node, "min"), _take_like_input(node, "max"))),
    "Dropout": (12, lambda node: _append(node, _take(node, "ratio", np.float32))),
    "Hardmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "Pad": (11, lambda node: _append(node, _take(node, "pads"), _take_like_input(node, "value"))),
    "ReduceSum": (13, lambda node: _append(node, _take(node, "axes"))),
    "Resize": (11, _resize),
    "Scatter": (13, _scatter),
    "Slice": (10, lambda node: _append(node, _take(node, "starts"), _take(node, "ends"), _take(node, "axes"))),
    "Softmax": (13, _softmax),
    "Split": (13, lambda node: _append(node, _take(node, "split"))),
    "Squeeze": (13, lambda node: _append(node, _take(node, "axes"))),
    "TopK": (10, lambda node: _append(node, Before(node).constant([node.attributes.pop("k").value]))),
    "Unsqueeze": (13, lambda node: _append(node, _take(node, "axes"))),
    "Upsample": (13, _resize),
}
