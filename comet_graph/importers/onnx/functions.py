"""Inline a model's local functions."""

import graphlib
from collections.abc import Iterable

import onnx
import onnx.inliner

from comet_graph.errors import CometError
from comet_graph.importers.onnx.structure import check_limits, check_structure, walk
from comet_graph.ir.annotations import DROP_PATH, STOP_GRADIENT

Key = tuple[str, str, str]


def inline_functions(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Only our own operators stay functions: their bodies are identities, but they mean more in training."""
    if not proto.functions:
        return proto
    _check_expansion(proto)
    for function in proto.functions:
        _align_opsets(function, proto)
    proto = onnx.inliner.inline_selected_functions(proto, [DROP_PATH, STOP_GRADIENT], exclude=True)
    check_structure(proto)
    return proto


def _callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _check_expansion(proto: onnx.ModelProto) -> None:
    """Count before inlining, because a small file can expand exponentially."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    calls = {key: {_callee(n) for n, _ in walk(f.node) if _callee(n) in functions} for key, f in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(name) for _, name, _ in error.args[1][:6])
        raise CometError(f"local functions call each other in a cycle: {cycle}. Export without recursion.") from None
    expanded: dict[Key, tuple[int, int]] = {}

    def measure(nodes: Iterable[onnx.NodeProto]) -> tuple[int, int]:
        count, deepest = 1, 0
        for node, depth in walk(nodes):
            inner_count, inner_depth = expanded.get(_callee(node), (1, 0))
            count, deepest = count + inner_count, max(deepest, depth + inner_depth)
        check_limits(count, deepest)
        return count, deepest + 1

    for key in order:
        expanded[key] = measure(functions[key].node)
    measure(proto.graph.node)


def _align_opsets(function: onnx.FunctionProto, proto: onnx.ModelProto) -> None:
    """A function may name another opset than its model, as long as its operators are the same in both."""
    versions = {opset.domain: opset.version for opset in proto.opset_import}
    for opset in function.opset_import:
        if opset.domain not in versions:
            proto.opset_import.append(opset)
            continue
        ours = versions[opset.domain]
        if opset.domain == "" and opset.version != ours:
            for node, _ in walk(function.node):
                if node.domain == "" and _since(node.op_type, opset.version) != _since(node.op_type, ours):
                    raise CometError(
                        f"function {function.name!r} uses {node.op_type} of opset {opset.version}, which differs "
                        f"in the model's opset {ours}. Export the model with one opset."
                    )
        opset.version = ours


def _since(op_type: str, opset: int) -> int | None:
    try:
        return onnx.defs.get_schema(op_type, opset).since_version
    except onnx.defs.SchemaError:
        return None
