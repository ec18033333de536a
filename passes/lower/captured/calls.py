"""Questions about one call in a captured graph, and how to run it."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

Size = int | torch.SymInt

_NAMESPACES = (F, torch, operator, Tensor, torch._C._nn)
_OPERATORS = {
    "iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "truediv": "div", "ifloordiv": "floordiv_",
    "imod": "mod_", "ipow": "pow_", "iand": "bitwise_and_", "ior": "bitwise_or_", "ixor": "bitwise_xor_",
    "ilshift": "lshift_", "irshift": "rshift_", "imatmul": "matmul_", "setitem": "setitem_", "and_": "bitwise_and",
    "or_": "bitwise_or", "not_": "not", "is_": "is",
}  # fmt: skip
# torch has these with other arguments than torch.nn.functional.
_TWO_SIGNATURES = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
ELEMENTWISE = frozenset([
    "add", "sub", "rsub", "mul", "div", "floordiv", "mod", "neg", "abs", "pow", "square", "sqrt", "rsqrt", "reciprocal",
    "exp", "expm1", "log", "log1p", "log2", "xlogy", "logaddexp", "sin", "cos", "tanh", "sigmoid", "logsigmoid",
    "log_sigmoid", "softplus", "softsign", "relu", "gelu", "silu", "hardtanh", "clamp", "clip", "clamp_min",
    "clamp_max", "maximum", "minimum", "where", "masked_fill", "nan_to_num", "lerp", "addcmul", "lt", "le", "gt", "ge",
    "eq", "ne", "isfinite", "isinf", "isnan", "invert", "bitwise_not", "bitwise_and", "bitwise_or", "xor",
    "logical_not", "logical_and", "logical_or", "logical_xor",
])  # fmt: skip
CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "bool", "int", "long", "contiguous", "clone")
RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def name_of(node: fx.Node) -> str:
    """One name for a function, its method and its operator. Empty for anything but PyTorch's calls and ours."""
    if "name" not in node.meta:
        node.meta["name"] = _name(node)
    return node.meta["name"]


def _name(node: fx.Node) -> str:
    name = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")
    if node.op == "call_method" or node.target is getattr:
        return _OPERATORS.get(name.strip("_"), name.strip("_")) if name.endswith("__") else name
    if node.op != "call_function":
        return ""
    name = "threshold" if node.target is F.threshold else name
    if name in _TWO_SIGNATURES and node.target is getattr(torch, name):
        return f"torch.{name}"
    is_known = any(getattr(space, name, None) is node.target for space in _NAMESPACES)
    is_ours = str(getattr(node.target, "__module__", "")).startswith(__package__)
    return _OPERATORS.get(name, name) if is_known or is_ours else ""


def example(argument: Any) -> Any:
    """An argument with fake tensors and symbolic numbers in place of nodes."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("example_value"))


def tensors_of(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("example_value")
    return [value] if isinstance(value, Tensor) else [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)


def is_dense(value: Any) -> bool:
    """An ordinary tensor with elements, whose sizes don't depend on data."""
    is_plain = isinstance(value, torch._subclasses.FakeTensor) and value.layout == torch.strided and not value.is_nested
    return is_plain and not has_free_unbacked_symbols(value) and not any(same(n, 0) for n in value.shape)


def is_contiguous(tensor: Tensor) -> bool:
    return torch._prims_common.is_contiguous_or_false(tensor)


def has_usual_layout(tensor: Tensor) -> bool:
    return is_contiguous(tensor) or torch._prims_common.is_channels_last_contiguous_or_false(tensor)


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _FLOATS


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are equal in every run. Unlike `==`, this adds no guard."""
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    return statically_known_true(a == b)


def fixed(size: Size) -> int | None:
    """A size, if it is the same in every run."""
    if isinstance(size, int):
        return size
    return int(size.node.expr) if size.node.expr.is_number else None


def caller(node: ir.Node, module: fx.GraphModule) -> Callable[..., Any]:
    """An opaque node as a function of its inputs."""
    call: fx.Node = node.meta["fx"]
    target, sources = call.target, call.all_input_nodes
    if call.op == "get_attr":
        return lambda: operator.attrgetter(str(target))(module)
    function = module.get_submodule(str(target)) if call.op == "call_module" else target
    count = len(sources)
    if (
        not call.kwargs
        and list(call.args[:count]) == sources
        and all(type(x) in (int, float) for x in call.args[count:])
    ):
        rest = call.args[count:]  # as in a BatchNorm's count of batches, which is called often
        if isinstance(function, str):
            return lambda first, *others: getattr(first, function)(*others, *rest)
        return lambda *inputs: function(*inputs, *rest)  # type: ignore[operator]
    return lambda *inputs: invoke(call, function, dict(zip(sources, inputs, strict=True)))


def invoke(call: fx.Node, function: Any, known: Mapping[fx.Node, Any]) -> Any:
    """`function` is a callable, or a method's name."""
    args, kwargs = fx.node.map_arg((call.args, call.kwargs), known.__getitem__)
    return getattr(args[0], function)(*args[1:], **kwargs) if isinstance(function, str) else function(*args, **kwargs)
