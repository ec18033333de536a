"""Decomposed patterns become one kernel. `lowered` checks values, gradients and that no node is dead."""

import io
import random
import re

import onnx
import pytest
import torch
from lowering_helpers import lowered, names, parse
from torch import nn

from comet_graph.ir.queries import attributes_of

NUMBERS = """<float zero = {0}, float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float six = {6}, float root2 = {1.4142135}, float minus_root_half = {-0.70710678}, float cubic = {0.044715},
    float slope = {0.7978846}, float eps = {0.001}, float lowest = {-3e38}, float ratio = {0.25},
    int64[1] last = {-1}, int64[1] middle = {1}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}>"""
CENTRE = "m = ReduceMean (x, last)  d = Sub (x, m)"
SPREAD = "s = Pow (d, two)  v = ReduceMean (s, last)  e = Add (v, eps)  r = Sqrt (e)"
ERF = "a = Div (x, root2)  e = Erf (a)  g = Add (e, one)"
TANH = "c = Mul (p, cubic)  s = Add (x, c)  a = Mul (slope, s)  t = Tanh (a)  g = Add (one, t)"
SCORES = "t = Transpose <perm=[0,1,3,2]> (x)  s = MatMul (x, t)"
WEIGH = "p = Softmax (z)  y = MatMul (p, x)"


def fused(body, outputs="y", **weights):
    results = ", ".join(f"float[?,?,?,?] {name}" for name in outputs.split())
    return lowered(parse(f"g (float[N,2,5,4] x) => ({results}) {NUMBERS} {{ {body} }}", **weights))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("g = Sigmoid (x)  y = Mul (g, x)", "silu"),
        (f"{ERF}  h = Mul (x, g)  y = Mul (h, half)", "gelu"),
        (f"{ERF}  h = Mul (x, half)  y = Mul (h, g)", "gelu"),
        (f"{ERF}  h = Div (g, two)  y = Mul (x, h)", "gelu"),
        ("a = Mul (x, minus_root_half)  e = Erf (a)  g = Sub (one, e)  h = Mul (half, x)  y = Mul (h, g)", "gelu"),
        (f"p = Pow (x, three)  {TANH}  h = Mul (half, x)  y = Mul (h, g)", "gelu"),
        (f"q = Mul (x, x)  p = Mul (x, q)  {TANH}  h = Mul (x, g)  y = Mul (half, h)", "gelu"),
        ("g = HardSigmoid <alpha=0.16666667> (x)  y = Mul (x, g)", "hardswish"),
        ("a = Add (x, three)  c = Clip (a, zero, six)  h = Mul (x, c)  y = Div (h, six)", "hardswish"),
        ("s = Softplus (x)  t = Tanh (s)  y = Mul (x, t)", "mish"),
        (f"{CENTRE}  {SPREAD}  y = Div (d, r)", "layer_norm"),
        (f"{CENTRE}  {SPREAD}  again = Sub (x, m)  y = Div (again, r)", "layer_norm"),
        (f"d = Relu (x)  {SPREAD}  i = Div (one, r)  y = Mul (d, i)", "relu rms_norm"),
        (f"{SCORES}  z = Identity (s)  {WEIGH}", "attention"),
        (f"{SCORES}  z = Div (s, two)  {WEIGH}", "attention"),
        (
            f"q = Mul (x, half)  t = Transpose <perm=[0,1,3,2]> (x)  k = Mul (t, two)  z = MatMul (q, k)  {WEIGH}",
            "attention",
        ),
        ("r = Relu (x)  p = Pad (r, pads)  y = MaxPool <kernel_shape=[3,3]> (p)", "relu max_pool"),
        ("p = Pad (x, pads)  y = AveragePool <kernel_shape=[3,3]> (p)", "avg_pool"),
        # Near misses.
        ("g = HardSigmoid (x)  y = Mul (x, g)", "hardsigmoid mul"),
        ("a = Div (x, two)  e = Erf (a)  g = Add (e, one)  h = Mul (x, g)  y = Mul (h, half)", "mul Erf add mul mul"),
        ("p = Pad (x, pads)  y = MaxPool <kernel_shape=[3,3]> (p)", "pad max_pool"),
        (f"{SCORES}  p = Softmax <axis=2> (s)  y = MatMul (p, x)", "transpose matmul softmax matmul"),
        (f"m = ReduceMean (x, middle)  d = Sub (x, m)  {SPREAD}  y = Div (d, r)", "mean sub rms_norm"),
    ],
)
def test_pattern(body, expected):
    assert names(fused(body)) == expected


@pytest.mark.parametrize(
    ("body", "weights", "expected"),
    [
        (f"{CENTRE}  {SPREAD}  n = Div (d, r)  h = Mul (w, n)  y = Add (h, b)", {"w": (4,), "b": (4,)}, "layer_norm"),
        (
            f"{CENTRE}  {SPREAD}  i = Reciprocal (r)  f = Mul (i, w)  h = Mul (x, f)  k = Mul (m, f)  o = Sub (b, k)"
            "  y = Add (h, o)",
            {"w": (4,), "b": (4,)},
            "layer_norm",
        ),
        (f"{CENTRE}  {SPREAD}  n = Div (d, r)  y = Mul (n, w)", {"w": (5, 1)}, "layer_norm mul"),
        ("h = MatMul (x, w)  y = Add (b, h)", {"w": (4, 3), "b": (3,)}, "linear"),
        ("h = MatMul (x, w)  y = Add (b, h)", {"w": (4, 3), "b": (5, 3)}, "linear add"),
        ("h = Conv (x, w)  y = Add (h, b)", {"w": (3, 2, 1, 1), "b": (3, 1, 1)}, "Reshape conv"),
        ("h = Conv (x, w)  y = Add (h, b)", {"w": (4, 2, 1, 1), "b": (4,)}, "conv add"),
        ("p = Pad (x, pads)  y = Conv <pads=[0,1,0,0]> (p, w)", {"w": (3, 2, 3, 3)}, "conv"),
        ("p = Pad (x, pads, one)  y = Conv (p, w)", {"w": (3, 2, 3, 3)}, "pad conv"),
        (f"{SCORES}  z = Add (s, b)  {WEIGH}", {"b": (2, 5, 5)}, "transpose matmul add softmax matmul"),
    ],
)
def test_pattern_with_weights(body, weights, expected):
    model = fused(body, **weights)
    assert names(model) == expected
    assert weights.keys() <= model.graph.initializers.keys()


@pytest.mark.parametrize(
    ("body", "inner", "kernel"),
    [
        ("g = Sigmoid (x)  y = Mul (g, x)", "g", "silu"),
        (f"{ERF}  h = Mul (x, g)  y = Mul (h, half)", "a", "gelu"),
        (f"{CENTRE}  {SPREAD}  y = Div (d, r)", "m", "layer_norm"),
        (f"{CENTRE}  {SPREAD}  y = Div (d, r)", "v", "norm"),
        (f"{SCORES}  z = Div (s, two)  {WEIGH}", "p", "attention"),
    ],
)
def test_a_value_that_is_read_elsewhere_is_not_swallowed(body, inner, kernel):
    assert kernel not in names(fused(body, f"y {inner}"))
    assert kernel not in names(fused(f"{body}  other = Neg ({inner})", "y other"))


@pytest.mark.parametrize("masking", ["m = Where (keep, zero, lowest)  z = Add (s, m)", "z = Where (keep, s, lowest)"])
def test_attention_with_mask_and_dropout(masking):
    text = f"""g (float[N,2,5,4] x, bool[N,1,1,5] keep) => (float[N,2,5,4] y) {NUMBERS}
        {{ {SCORES}  {masking}  p = Softmax (z)  d = Dropout (p, ratio)  y = MatMul (d, x) }}"""
    keep = torch.arange(5) < torch.tensor([1, 3, 5]).view(3, 1, 1, 1)
    model = lowered(parse(text), torch.randn(3, 2, 5, 4), keep)
    assert names(model) == "Where attention"
    assert attributes_of(model.graph[-1]) == {"scale": 1, "causal": 0, "dropout": 0.25}


@pytest.mark.parametrize(("options", "expected"), [("is_causal=1", "attention"), ("softcap=2.0", "Attention")])
def test_attention_operator(options, expected):
    text = f"g (float[N,2,5,4] x) => (float[N,2,5,4] y) {{ y = Attention <{options}> (x, x, x) }}"
    assert names(lowered(parse(text, opset=23))) == expected


WHOLE_PATTERNS = [
    f"{ERF}  h = Mul (x, g)  y = Mul (h, half)",
    f"p = Pow (x, three)  {TANH}  h = Mul (half, x)  y = Mul (h, g)",
    "a = Add (x, three)  c = Clip (a, zero, six)  h = Mul (x, c)  y = Div (h, six)",
    f"{CENTRE}  {SPREAD}  n = Div (d, r)  h = Mul (two, n)  y = Add (h, one)",
    f"{SCORES}  h = Div (s, two)  z = Add (h, one)  {WEIGH}",
]
MUTATIONS = [
    (r"\b(half|one|two|three|six|cubic|slope|root2|eps)\b(?<!d, two)(?<!x, three)", ["half", "one", "two", "six"]),
    (r"\b(Mul|Add|Sub)\b(?! \(v)", ["Mul", "Add", "Sub"]),
    (r"\blast\b", ["middle"]),
    (r"\bx\b", ["other"]),
]


@pytest.mark.parametrize("seed", range(60))
def test_a_changed_pattern_keeps_its_meaning(seed):
    choose, body = random.Random(seed), WHOLE_PATTERNS[seed % len(WHOLE_PATTERNS)]
    place, words = choose.choice([(m, words) for pattern, words in MUTATIONS for m in re.finditer(pattern, body)])
    changed = body[: place.start()] + choose.choice(words) + body[place.end() :]
    assert fused(f"other = Cos (x)  {changed}").graph.outputs[0].name == "y"


def test_layer_norm_from_keras():
    text = """g (float[N,5,4] x) => (float[N,5,4] y)
        <int64[4] flat = {1, -1, 4, 1}, int64[3] axes = {0, 2, 3}, float width = {4}, float zero = {0}, float one = {1}>
        {
            rows = Reshape (x, flat)  leading = Shape <end=2> (x)  count = ReduceProd (leading)
            ones = Expand (one, count)  zeros = Expand (zero, count)
            m = ReduceMean (rows, axes)  d = Sub (rows, m)  s = ReduceSumSquare <keepdims=0> (d, axes)
            mean = Squeeze (m, axes)  variance = Div (s, width)
            n = BatchNormalization <epsilon=0.001> (rows, ones, zeros, mean, variance)
            shape = Shape (x)  back = Reshape (n, shape)  scaled = Mul (back, w)  y = Add (scaled, b)
        }"""
    assert names(lowered(parse(text, w=(4,), b=(4,)))) == "layer_norm"


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).view(x.shape[0], x.shape[1], 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()
        return nn.functional.scaled_dot_product_attention(q, k, v)


def exported(module, x, opset, free):
    file = io.BytesIO()
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    axes = {"x": {0: "batch", **dict.fromkeys(free, "length")}}
    torch.onnx.export(module, (x,), file, dynamo=False, opset_version=opset, input_names=["x"], dynamic_axes=axes)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [13, 17, 20])
def test_layers_from_pytorch(opset):
    layers = [nn.GroupNorm(2, 4), nn.Hardswish(), nn.LocalResponseNorm(3, 0.5), nn.Mish(), nn.LayerNorm(6)]
    model = lowered(exported(nn.Sequential(*layers, nn.GELU("tanh")), torch.randn(2, 4, 5, 6), opset, []))
    kernels = [name for name in names(model).split() if name.islower()]
    assert kernels == ["group_norm", "hardswish", "lrn", "mish", "layer_norm", "gelu"]


@pytest.mark.filterwarnings("ignore")
def test_attention_from_pytorch_with_a_free_length():
    model = lowered(exported(SelfAttention(), torch.randn(2, 5, 8), 17, [1]), torch.randn(3, 7, 8))
    assert attributes_of(model.graph[-1])["scale"] == pytest.approx(0.5)
    assert "Sqrt" not in names(model)
