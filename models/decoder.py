"""A language model, where the logits and the tokens' activations outweigh the weights."""

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.models.layers import Layers

_BLOCKS, _WIDTH, _HEADS = 6, 384, 6
_OPSET = 23  # the first with Attention
_STD = 0.02
_BRANCH_STD = _STD / (2 * _BLOCKS) ** 0.5  # so that the sum of all branches starts as large as one


def small_gpt(net: Layers, tokens: ir.Value, vocabulary: int) -> ir.Value:
    """Returns the cross-entropy of each token, given those before it."""
    batch, length = net.shape(tokens)
    if length < 2:
        raise CometError("small_gpt predicts each token from those before it. Give --input-shape at least 2 tokens.")
    net.graph.opset_imports[""], tokens.dtype = _OPSET, ir.DataType.INT64
    table = net.normal("embedding.weight", (vocabulary, _WIDTH), _STD)
    x = net.node("Gather", "embedding", [table, tokens], (batch, length, _WIDTH))
    x = net.node("Add", "positions", [x, net.normal("positions.weight", (length, _WIDTH), _STD)])
    for number in range(_BLOCKS):
        x = _block(net, f"blocks.{number}", x)
    head = net.node("Transpose", "head", [table], (_WIDTH, vocabulary), perm=[1, 0])
    logits = net.node("MatMul", "logits", [net.layer_norm("norm", x), head], (batch, length, vocabulary))
    guesses = _span(net, "guesses", logits, 0, length - 1)
    scores = net.node("Transpose", "scores", [guesses], (batch, vocabulary, length - 1), perm=[0, 2, 1])
    return net.node("SoftmaxCrossEntropyLoss", "loss", [scores, _span(net, "next_tokens", tokens, 1, length)], ())


def _block(net: Layers, name: str, x: ir.Value) -> ir.Value:
    normed = net.layer_norm(f"{name}.attention_norm", x)
    parts = [net.projection(f"{name}.{part}", normed, _WIDTH, _STD) for part in ("query", "key", "value")]
    mixed = net.node("Attention", f"{name}.attention", parts, is_causal=1, q_num_heads=_HEADS, kv_num_heads=_HEADS)
    x = net.node("Add", f"{name}.attended", [x, net.projection(f"{name}.out", mixed, _WIDTH, _BRANCH_STD)])
    wide = net.projection(f"{name}.up", net.layer_norm(f"{name}.mlp_norm", x), 4 * _WIDTH, _STD)
    branch = net.projection(f"{name}.down", net.node("Gelu", f"{name}.gelu", [wide]), _WIDTH, _BRANCH_STD)
    return net.node("Add", name, [x, branch])


def _span(net: Layers, name: str, x: ir.Value, start: int, stop: int) -> ir.Value:
    batch, _, *rest = net.shape(x)
    bounds = [net.integers(f"{name}.{key}", [n]) for key, n in (("start", start), ("stop", stop), ("axis", 1))]
    return net.node("Slice", name, [x, *bounds], (batch, stop - start, *rest))
