"""Puts Compress and Decompress nodes in line on each compressed edge of a prepared graph, and takes them out again.

They are local functions with identity bodies, because the forward pass is exact.
"""

from collections.abc import Mapping

import onnx_ir as ir

from comet_graph.runtime.spec import Edge

DOMAIN = "comet"
_PAIR = ("Compress", "Decompress")


def insert_codec(model: ir.Model, edges: Mapping[str, Edge]) -> None:
    graph = model.graph
    values = {value.name: value for node in graph for value in node.outputs}
    taken = {*values, *graph.initializers, *(x.name for x in graph.inputs), *(node.name for node in graph)}
    for name, edge in edges.items():
        if edge.action != "compress" or name not in values:  # a value that only lowering made has no place here
            continue
        value, uses = values[name], values[name].uses()
        scale = "absolute" if edge.pinned else "rms" if edge.grid == "rms" else "std"
        attributes: dict[str, float | str] = {"error_bound": edge.bound, "relative_to": scale}
        last = value
        for op_type in _PAIR:
            label = _fresh(f"{name}/{op_type.lower()}ed", taken)
            output = ir.Value(name=label, type=value.type, shape=value.shape)
            node = ir.node(op_type, [last], attributes, domain=DOMAIN, outputs=[output], name=label)
            graph.insert_after(last.producer(), node)  # type: ignore[arg-type]
            last, attributes = output, {}
        for reader, position in uses:
            reader.replace_input_with(position, last)
        graph.opset_imports.setdefault(DOMAIN, 1)
    if any(_is_codec(node) for node in graph):
        for op_type in _PAIR:
            model.functions[DOMAIN, op_type, ""] = _identity(op_type, graph.opset_imports[""])


def strip_codec(model: ir.Model) -> None:
    graph = model.graph
    for node in [node for node in graph if _is_codec(node)]:
        for reader, position in node.outputs[0].uses():
            reader.replace_input_with(position, node.inputs[0])
        graph.remove(node, safe=True)
    for op_type in _PAIR:
        model.functions.pop((DOMAIN, op_type, ""), None)
    if not any(node.domain == DOMAIN for node in graph):
        graph.opset_imports.pop(DOMAIN, None)


def _is_codec(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in _PAIR


def _fresh(name: str, taken: set[str | None]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _identity(op_type: str, opset: int) -> ir.Function:
    x, y = ir.Value(name="x"), ir.Value(name="y")
    body = ir.Graph([x], [y], nodes=[ir.node("Identity", [x], outputs=[y])], opset_imports={"": opset})
    types = {"error_bound": ir.AttributeType.FLOAT, "relative_to": ir.AttributeType.STRING}
    attributes = [ir.Attr(name, kind, None) for name, kind in types.items() if op_type == "Compress"]
    return ir.Function(DOMAIN, op_type, graph=body, attributes=attributes)
