"""Check each standard node against its ONNX schema: its attributes' names and types, and its arity."""

import difflib

import onnx
import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.queries import describe, opset
from comet_graph.passes.prepare.contrib import rule_for

_SINGLE = onnx.defs.OpSchema.FormalParameterOption.Single


def schema_of(op_type: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version)
    except onnx.defs.SchemaError:
        return None


def check_nodes(graph: ir.Graph) -> None:
    """Operators that ONNX has never heard of are left to `generic.check_supported`, which names them all at once."""
    version, newest = opset(graph), onnx.defs.onnx_opset_version()
    if not 1 <= version <= newest:
        raise CometError(
            f"the file uses opset {version}, and the installed onnx package knows 1 to {newest}. "
            "Upgrade onnx, or export with an opset in that range."
        )
    schemas = {op_type: schema_of(op_type, version) for op_type in {node.op_type for node in graph.all_nodes()}}
    for node in graph.all_nodes():
        if node.domain != "" or rule_for(node):
            continue
        schema = schemas[node.op_type]
        if schema is not None:
            _check_arity(node, schema)
            _check_attributes(node, schema)
        elif onnx.defs.has(node.op_type):
            raise CometError(f"{describe(node)} does not exist in the file's opset {version}. Export with a newer one.")


def _check_arity(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    inputs, outputs = len(node.inputs), len(node.outputs)
    if not (schema.min_input <= inputs <= schema.max_input and schema.min_output <= outputs <= schema.max_output):
        raise CometError(
            f"{describe(node)} has {inputs} inputs and {outputs} outputs, but the operator maps "
            f"{[p.name for p in schema.inputs]} to {[p.name for p in schema.outputs]}. Export the model again."
        )
    for value, parameter in zip(node.inputs, schema.inputs, strict=False):
        if value is None and parameter.option == _SINGLE:
            raise CometError(f"{describe(node)} lacks its input {parameter.name!r}. Export the model again.")


def _check_attributes(node: ir.Node, schema: onnx.defs.OpSchema) -> None:
    known = schema.attributes
    for name, attribute in node.attributes.items():
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"It takes {sorted(known) or 'none'}."
            raise CometError(f"{describe(node)} has the unknown attribute {name!r}. {fix}")
        kind = ir.AttributeType(known[name].type.value)  # type: ignore[attr-defined]
        if attribute.type != kind:
            raise CometError(f"{describe(node)}: attribute {name!r} is {attribute.type}. Make it {kind}.")
    for name, wanted in known.items():
        if wanted.required and name not in node.attributes:
            raise CometError(f"{describe(node)} lacks the attribute {name!r}. Export the model again.")
