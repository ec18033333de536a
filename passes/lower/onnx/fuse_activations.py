"""Fuse activations of the form x * gate(x): SiLU, GELU, hardswish and mish.

Each is one kernel afterwards, whose backward reads only x.
"""

import math

import onnx_ir as ir

from comet_graph.ir.editing import Editor, KernelNode
from comet_graph.ir.generic.attributes import keywords
from comet_graph.ir.queries import fusable, is_a, operands, optional_operand, sizes
from comet_graph.passes.lower.onnx.algebra import Polynomial, close, equals, expand, expand_node, variables

_TANH_GELU = math.sqrt(2 / math.pi)


def fuse_activations(editor: Editor) -> None:
    editor.apply(_match)


def _match(editor: Editor, node: ir.Node) -> KernelNode | None:
    if not is_a(node, "Mul", "Div", "Add"):
        return None
    outer = expand_node(editor, node)
    factors = variables(outer)
    if len(factors) != 2:
        return None
    for x, gate in (factors, factors[::-1]):
        source = fusable(gate, "Sigmoid", "Erf", "Tanh", "HardSigmoid", "Clip")
        if source and sizes(x) == sizes(node.outputs[0]) and (kernel := _gated(editor, outer, x, source)):
            return kernel
    return None


def _gated(editor: Editor, outer: Polynomial, x: ir.Value, node: ir.Node) -> KernelNode | None:
    gate, argument = node.outputs[0], operands(node)[0]
    inner: Polynomial = {(x,): 1.0} if argument is x else expand(editor, argument)
    is_product = equals(outer, ((x, gate), 1))
    match node.op_type:
        case "Sigmoid" if is_product and argument is x:
            return KernelNode("silu", [x])
        case "Erf":
            for sign in (1, -1):  # JAX and Keras 3 write 1 - erf(-x / √2)
                if equals(outer, ((x,), 0.5), ((x, gate), sign / 2)) and equals(inner, ((x,), sign * 0.5**0.5)):
                    return KernelNode("gelu", [x], {"approximate": "none"})
        case "Tanh" if is_product:
            softplus = fusable(argument, "Softplus")
            if softplus and softplus.inputs[0] is x:
                return KernelNode("mish", [x])
        case "Tanh" if equals(outer, ((x,), 0.5), ((x, gate), 0.5)):
            if equals(inner, ((x,), _TANH_GELU), ((x, x, x), _TANH_GELU * 0.044715)):
                return KernelNode("gelu", [x], {"approximate": "tanh"})
        case "HardSigmoid" if is_product and argument is x:
            found = keywords(node)
            if close(found.get("alpha", 0.2), 1 / 6, x) and found.get("beta", 0.5) == 0.5:
                return KernelNode("hardswish", [x])
        case "Clip" if editor.scalar(optional_operand(node, 1)) == 0 and (
            top := editor.scalar(optional_operand(node, 2))
        ):
            if equals(outer, ((x, gate), 1 / top)) and equals(inner, ((x,), top / 6), ((), top / 2)):
                return KernelNode("hardswish", [x])
    return None
