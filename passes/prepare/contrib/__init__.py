"""Spell out onnxruntime's own operators, which its optimiser and Optimum write, in standard ones.

The fusions then find in them what they find in any export. A rule takes the node's inputs by position and its
attributes by name, as a runtime operator does, and may ask for shapes, so the graph is traced along the way.
"""

import inspect
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from comet_graph.ir import generic
from comet_graph.ir.editing import prune
from comet_graph.ir.queries import attributes_of, is_used
from comet_graph.passes.prepare.choose_example import Given, candidate_examples, no_example_fits
from comet_graph.passes.prepare.contrib import attention, layers, norms
from comet_graph.passes.prepare.contrib.expansion import USE_THE_ORIGINAL, Expansion
from comet_graph.passes.prepare.select_outputs import STAYS
from comet_graph.passes.prepare.tracing import ShapeError, Tracer

Rule = Callable[..., Any]

RULES: dict[str, Rule] = {
    "Attention": attention.with_projection,
    "BiasAdd": layers.bias_add,
    "BiasGelu": layers.gelu,
    "BiasSoftmax": layers.bias_softmax,
    "BiasSplitGelu": layers.bias_split_gelu,
    "EmbedLayerNormalization": norms.embed_layer_norm,
    "FastGelu": layers.fast_gelu,
    "FusedConv": layers.fused_conv,
    "FusedGemm": layers.fused_gemm,
    "FusedMatMul": layers.fused_matmul,
    "Gelu": layers.gelu,
    "GemmFastGelu": layers.gemm_fast_gelu,
    "GroupNorm": norms.group_norm,
    "GroupQueryAttention": attention.group_query,
    "MultiHeadAttention": attention.multi_head,
    "NhwcConv": layers.nhwc_conv,
    "QuickGelu": layers.quick_gelu,
    "RotaryEmbedding": attention.rotary_embedding,
    "SkipGroupNorm": norms.group_norm,
    "SkipLayerNormalization": norms.skip_layer_norm,
    "SkipSimplifiedLayerNormalization": norms.skip_rms_norm,
    "TransposeMatMul": layers.fused_matmul,
}
# onnxruntime puts these in the standard domain, whatever the opset.
UNOFFICIAL_RULES: dict[str, Rule] = {
    "LayerNormalization": norms.layer_norm,
    "MemcpyFromHost": layers.copy,
    "MemcpyToHost": layers.copy,
    "SimplifiedLayerNormalization": norms.rms_norm,
}


def rule_for(node: ir.Node) -> Rule | None:
    if node.domain == "com.microsoft":
        return RULES.get(node.op_type)
    assert node.graph is not None
    if node.domain or (node.op_type == "LayerNormalization" and node.graph.opset_imports.get("", 17) >= 17):
        return None
    return UNOFFICIAL_RULES.get(node.op_type)


def expand_contrib(model: ir.Model, given: Given) -> None:
    graph = model.graph
    if not any(map(rule_for, graph)):
        return
    for value in graph.inputs:  # a rule may have no use for one, but the caller still passes it
        value.meta[STAYS] = True
    tracer, failures = Tracer(graph), []
    for example in candidate_examples(graph, given):
        trace = tracer.start(example.shapes)
        try:
            nodes = list(graph)
            for node in nodes[: max(index for index, node in enumerate(nodes) if rule_for(node)) + 1]:
                if rule := rule_for(node):
                    _expand(Expansion(node, tracer, trace), rule)
                else:
                    tracer.step(node, trace)
        except ShapeError as error:
            failures.append((error, example))
            prune(graph)
        else:
            prune(graph)
            return
    generic.check_supported(model, apart_from=rule_for)
    raise no_example_fits(graph, given, *failures[0])


def _expand(new: Expansion, rule: Rule) -> None:
    node, inputs = new.anchor, list(new.anchor.inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    _check_call(new, rule, inputs)
    results = rule(new, *inputs, **attributes_of(node))
    results = results if isinstance(results, tuple) else (results,)
    for index, old in enumerate(node.outputs):
        result = results[index] if index < len(results) else None
        if not is_used(old):
            continue
        if result is None:
            raise new.refusal(f"its output {old.name!r} is not supported. Leave it out with --output.")
        if result.is_graph_output() or result.producer() not in new.added:
            result = new.op("Identity", result)
        result.name, result.shape = old.name, old.shape
        old.replace_all_uses_with(result, replace_graph_outputs=True)
    new.graph.remove(node, safe=True)


def _check_call(new: Expansion, rule: Rule, inputs: list[ir.Value | None]) -> None:
    signature = inspect.signature(rule)
    try:
        arguments = signature.bind(new, *inputs, **attributes_of(new.anchor)).arguments
    except TypeError as error:
        raise new.refusal(f"its inputs or attributes are not supported ({error}). {USE_THE_ORIGINAL}") from None
    for name, value in arguments.items():
        parameter = signature.parameters[name]
        is_missing = value is None and parameter.default is not None
        if is_missing or (parameter.annotation in (int, float, str) and type(value) is not parameter.annotation):
            raise new.refusal(f"its {name!r} is missing or has the wrong type. {USE_THE_ORIGINAL}")
