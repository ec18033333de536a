"""A node as a call of a runtime function: run at once, or written as source."""

import dataclasses
import functools
import inspect
import math
import typing
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from torch import Tensor

from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.generic.attributes import Unsupported, keywords
from comet_graph.runtime.operators.registry import OPERATORS, Operator


@dataclasses.dataclass(frozen=True)
class Binding:
    """The runtime function that a node stands for, and the keywords that it gets."""

    name: str
    keywords: dict[str, Any]
    follows_training: bool


def find_operator(node: ir.Node) -> Operator | None:
    found = OPERATORS.get(node.op_type)
    return found if found is not None and found.domain == node.domain else None


def resolve(node: ir.Node) -> Binding:
    """Match a node to its function's signature, or raise Unsupported."""
    found = find_operator(node)
    if found is None:
        raise Unsupported("unknown operator")
    name = node.op_type
    given = {key: value for key, value in keywords(node).items() if key not in found.ignores}
    if name == "BatchNormalization" and (given.pop("training_mode", 0) or len(node.outputs) > 1):
        name = "BatchNormalizationTraining"
    signature = _signature(name)
    for key, value in given.items():
        _check_attribute(signature, key, value)
    if len(node.outputs) > 1:
        if "outputs" not in signature.parameters:
            raise Unsupported(f"{len(node.outputs)} outputs")
        given["outputs"] = len(node.outputs)
    _check_inputs(signature, _without_trailing(node.inputs, None), given)
    given = {key: value for key, value in given.items() if value != signature.parameters[key].default}
    return Binding(name, given, "training" in signature.parameters and not annotations.has_frozen_statistics(node))


def evaluate(node: ir.Node, inputs: Sequence[Tensor | None]) -> list[Tensor]:
    """Run one node as in eval(). Meta tensors work unless their values are needed. Any failure is a CometError."""
    try:
        call = resolve(node)
        mode = {"training": False} if call.follows_training else {}
        result = OPERATORS[call.name].function(*_without_trailing(inputs, None), **call.keywords, **mode)
    except Exception as error:
        shapes = ", ".join("none" if x is None else str(list(x.shape)) for x in inputs)
        raise CometError(f"node {node.name!r} ({node.op_type}) fails on inputs of shape {shapes}: {error}") from error
    results = list(result) if isinstance(result, tuple) else [result]
    if len(results) != len(node.outputs):
        raise CometError(f"node {node.name!r} ({node.op_type}) lists {len(node.outputs)} outputs, not {len(results)}")
    return results


def emit(node: ir.Node, arguments: Sequence[str]) -> str:
    """A Python expression over `op`, `torch` and `self.training`. It gives a tuple if the node has several outputs."""
    try:
        call = resolve(node)
    except Unsupported as error:
        raise CometError(f"node {node.name!r} ({node.op_type}) is not supported: {error}") from None
    parts = _without_trailing(arguments, "None")
    parts += [f"{key}={literal(value)}" for key, value in call.keywords.items()]
    if call.follows_training:
        parts.append("training=self.training")
    return f"op.{call.name}({', '.join(parts)})"


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(OPERATORS[name].function)


def _check_attribute(signature: inspect.Signature, key: str, value: Any) -> None:
    parameter = signature.parameters.get(key)
    if parameter is None or key in ("training", "outputs"):
        raise Unsupported(f"attribute {key!r}")
    if typing.get_origin(parameter.annotation) is typing.Literal:
        choices = typing.get_args(parameter.annotation)
        if value not in choices:
            raise Unsupported(f"{key}={value!r} (supported: {', '.join(map(str, choices))})")


def _check_inputs(signature: inspect.Signature, inputs: list[ir.Value | None], given: dict[str, Any]) -> None:
    try:
        bound = signature.bind(*inputs, **given)
    except TypeError as error:
        raise Unsupported(f"inputs or attributes that don't fit ({error})") from None
    for key, value in bound.arguments.items():
        if value is None and signature.parameters[key].default is not None:
            raise Unsupported(f"the missing input {key!r}")


def _without_trailing(items: Sequence[Any], omitted: str | None) -> list[Any]:
    kept = list(items)
    while kept and (kept[-1] is None if omitted is None else kept[-1] == omitted):
        kept.pop()
    return kept


def literal(value: Any) -> str:
    """Python source for a plain value."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    return ascii(value)
