"""Refuse a model that has unsupported parts, naming all of them at once."""

import collections
from collections.abc import Callable, Iterator

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.generic.attributes import TORCH_TYPES, Unsupported
from comet_graph.ir.generic.calls import find_operator, resolve

_NAMES_SHOWN = 3


def check_supported(model: ir.Model, apart_from: Callable[[ir.Node], object] | None = None) -> None:
    """Raise one CometError that lists every unsupported operator, attribute and type, with the nodes that have it."""
    places = collections.defaultdict(list)
    for problem, place in _problems(model.graph, apart_from):
        places[problem].append(place)
    if not places:
        return
    lines = []
    for problem, found in places.items():
        more = f" and {len(found) - _NAMES_SHOWN} more" if len(found) > _NAMES_SHOWN else ""
        lines.append(f"  {problem}: {', '.join(found[:_NAMES_SHOWN])}{more}")
    raise CometError(
        "the model has parts that are not supported:\n"
        + "\n".join(lines)
        + "\nExport it without them, or choose outputs that come before them (--output)."
        " docs/operators.md lists what is supported."
    )


def _problems(graph: ir.Graph, apart_from: Callable[[ir.Node], object] | None) -> Iterator[tuple[str, str]]:
    for value in (*graph.inputs, *graph.initializers.values()):
        if kind := _unsupported_type(value):
            yield f"type {kind}", f"value {value.name!r}"
    for node in graph:
        if apart_from and apart_from(node):
            continue
        label = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        place = (
            f"node {node.name!r}" if node.name or not node.outputs else f"the node that writes {node.outputs[0].name!r}"
        )
        if find_operator(node) is None:
            yield f"operator {label}{_advice(label)}", place
            continue
        try:
            resolve(node)
        except Unsupported as error:
            yield f"{label} with {error}", place
            continue
        for kind in sorted({kind for value in node.outputs if (kind := _unsupported_type(value))}):
            yield f"{label} with type {kind}", place


def _advice(op_type: str) -> str:
    if op_type.startswith("com.microsoft.nchwc"):
        return " (its weights are laid out for one CPU, so optimise with ORT_ENABLE_EXTENDED, not ORT_ENABLE_ALL)"
    if any(word in op_type for word in ("Quantize", "Dequantize", "QLinear", "Integer", "NBits")):
        return " (integer weights cannot train, so use the model from before quantisation)"
    if op_type in ("If", "Loop", "Scan"):
        return " (control flow must not depend on the data, so export by tracing and not by scripting)"
    return ""


def _unsupported_type(value: ir.Value) -> str | None:
    if value.type is not None and not isinstance(value.type, ir.TensorType):
        return type(value.type).__name__.removesuffix("Type").lower()
    dtype = value.dtype if value.const_value is None else value.const_value.dtype
    return None if dtype is None or dtype in TORCH_TYPES else dtype.name
