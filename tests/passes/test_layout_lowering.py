"""Operators that once ended a region: the kernels they become, and the whole module against onnxruntime."""

import random

import onnx
import pytest
import torch
from lowering_helpers import lowered, names, parse, run, run_onnxruntime
from region_cases import force_tiles

import comet_graph
from comet_graph import api
from comet_graph.ir import annotations
from comet_graph.ir.queries import attributes_of, sizes

END = 2**63 - 1


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    force_tiles(monkeypatch, 9)


def graph(inputs, body, opset=18, weights=None, **constants):
    stored = ", ".join(f"int64[{len(value)}] {name} = {{{str(value)[1:-1]}}}" for name, value in constants.items())
    return parse(f"g ({inputs}) => (float[] y) <{stored}> {{ {body} }}", opset, **weights or {})


def check(proto, tmp_path, *inputs):
    """Returns the lowered graph."""
    onnx.save(proto, tmp_path / "model.onnx")
    net = comet_graph.rewrite(tmp_path / "model.onnx")
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    with comet_graph.exact(net):
        y = net(*leaves)
        (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum().backward()
    torch.testing.assert_close(y, run_onnxruntime(proto, inputs)[0], rtol=1e-3, atol=1e-4)
    expected = run(api.source_graph(net), inputs)[1]
    found = {name: x.grad for name, x in (net.tensors() | dict(zip(net.input_names, leaves, strict=True))).items()}
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-3, atol=1e-3)
    return lowered(proto, *inputs)


# The node, its constants, and what it becomes at a fixed size and at a free one.
MOVES = [
    ("y = Reshape(r, a)", {"a": [0, 2, 2, -1]}, "reshape", "reshape"),
    ("y = Reshape(r, a)", {"a": [0, -1, 0, 0]}, "reshape", "reshape"),
    ("y = Reshape(r, a)", {"a": [-1, 2]}, "Reshape", "Reshape"),
    ("y = Reshape(r, a)", {"a": [-1, 4, 6, 8]}, "reshape", None),
    ("y = Flatten(r)", {}, "reshape", "reshape"),
    ("y = Flatten<axis=2>(r)", {}, "Flatten", "Flatten"),
    ("u = Unsqueeze(r, a) y = Squeeze(u, b)", {"a": [2, -1], "b": [-4]}, "reshape reshape", "reshape reshape"),
    ("y = Unsqueeze(r, a)", {"a": [0]}, "Unsqueeze", "Unsqueeze"),
    ("y = Slice(r, a, b, c)", {"a": [1, -3, 0], "b": [-1, END, END], "c": [2, -1, 0]}, "slice slice", "slice slice"),
    ("y = Slice(r, a, b)", {"a": [1], "b": [END]}, "Slice", "Slice"),
    ("y = Slice(r, a, b, c, c)", {"a": [0], "b": [5], "c": [2]}, "Slice", "Slice"),
    ("p, q, y = Split<axis=1>(r, a)", {"a": [1, 1, 2]}, "slice", "slice"),
    ("p, q = Split<axis=3, num_outputs=2>(r) y = Mul(p, q)", {}, "slice slice mul", "Split mul"),
    ("y = Pad(r, a)", {"a": [0, 1, 2, 0, 0, 0, 1, 3]}, "pad", "pad"),
    ("y = Pad(r, a)", {"a": [1, 0, 0, 0, 0, 0, 0, 0]}, "Pad", "Pad"),
    ('y = Pad<mode="reflect">(r, a, , b)', {"a": [2, 1, 0, 3], "b": [-1, 2]}, "pad", "pad"),
    ('y = Pad<mode="edge">(r, a)', {"a": [0, 0, 9, 0, 0, 0, 1, 0]}, "pad", "pad"),
    ('y = Pad<mode="edge">(r, a)', {"a": [0, 1, 0, 0, 0, 0, 0, 0]}, "Pad", "Pad"),
    ("d = Cast<to=11>(r) n = Neg(d) y = Cast<to=1>(n)", {}, "cast affine cast", "cast affine cast"),
    ("c = Constant<value_float=2.0>() y = Sub(c, r)", {}, "affine", "affine"),
]


@pytest.mark.parametrize(("body", "constants", "fixed", "free"), MOVES)
def test_moving_elements(body, constants, fixed, free, tmp_path):
    for dims, size, expected in (("6,8", (6, 8), fixed), ("H,W", (5, 10), free)):
        if expected:
            proto = graph(f"float[N,4,{dims}] x", f"r = Tanh(x) {body}", **constants)
            assert names(check(proto, tmp_path, torch.randn(3, 4, *size))) == f"tanh {expected}"


def test_rows_that_only_match_at_the_example_size_stay_generic(tmp_path):
    proto = graph("float[N,L,2] x", "r = Tanh(x) y = Reshape(r, a)", a=[-1, 128, 2])
    assert names(check(proto, tmp_path, torch.randn(3, 256, 2))) == "tanh Reshape"


@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_to_any_fixed_size(mode, coordinates, tmp_path):
    body = f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}", axes=[2,3]>(x, , , a)'
    assert names(check(graph("float[N,2,6,8] x", body, a=[11, 5]), tmp_path, torch.randn(3, 2, 6, 8))) == "resize"


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "turned"), [((2, 5, 8), 8), ((2, 5, 8), 4), ((5, 16), 8), ((5, 16), 2)])
def test_rotary_embedding(shape, turned, interleaved, tmp_path):
    options = f"num_heads=2, interleaved={interleaved}, rotary_embedding_dim={turned}"
    body = f"r = RotaryEmbedding<{options}>(x, c, s, at) y = RotaryEmbedding<{options}>(r, c, s, at)"
    tables = dict.fromkeys("cs", (9, turned // 2))
    proto = graph(f"float[N,{str(shape)[1:-1]}] x, int64[N,5] at", body, 23, tables)
    found = names(check(proto, tmp_path, torch.randn(3, *shape), torch.randint(9, (3, 5)))).split()
    assert (found.count("rotary"), found.count("Unsqueeze") + found.count("Gather")) == (2, 6)


def test_a_rotation_in_plain_arithmetic_is_fused(tmp_path):
    body = """a = Slice(x, zero, half, last)  b = Slice(x, half, end, last)  n = Neg(b)  t = Concat<axis=-1>(n, a)
        p = Mul(x, cos)  q = Mul(t, sin)  y = Add(p, q)"""
    for half, expected in ((4, "rotary"), (3, "slice slice affine concat mul mul add")):
        tables = {"cos": (5, 8), "sin": (5, 8)}
        proto = graph("float[N,2,5,8] x", body, 18, tables, zero=[0], half=[half], end=[END], last=[-1])
        assert names(check(proto, tmp_path, torch.randn(3, 2, 5, 8))) == expected


GROUPED = {
    "operator": ("float[N,4,L,8] q, float[N,2,L,8] k, float[N,2,L,8] v", "y = Attention<is_causal=1>(q, k, v)"),
    "packed": (
        "float[N,L,32] q, float[N,L,16] k, float[N,L,16] v",
        "y = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v)",
    ),
    "spelt out": (
        "float[N,4,L,8] q, float[N,2,L,8] k, float[N,2,L,8] v",
        """ku = Unsqueeze(k, two)  ke = Expand(ku, twice)  kr = Reshape(ke, merged)  t = Transpose<perm=[0,1,3,2]>(kr)
        vu = Unsqueeze(v, two)  ve = Expand(vu, twice)  vr = Reshape(ve, merged)  s = MatMul(q, t)
        shape = Shape<start=2, end=3>(q)  n = Squeeze(shape)  zero = Constant<value_int=0>()
        step = Constant<value_int=1>()  keys = Range(zero, n, step)  queries = Unsqueeze(keys, one)
        seen = LessOrEqual(keys, queries)  never = Constant<value_float=-1e38>()  m = Where(seen, s, never)
        p = Softmax(m)  y = MatMul(p, vr)""",
    ),
}


@pytest.mark.parametrize("form", GROUPED)
def test_grouped_causal_attention_copies_no_heads_and_needs_no_mask(form, tmp_path):
    proto = graph(*GROUPED[form], 23, one=[1], two=[2], twice=[1, 1, 2, 1, 1], merged=[0, 4, -1, 8])
    inputs = [torch.randn((3, 7, 8 * heads) if form == "packed" else (3, heads, 7, 8)) for heads in (4, 2, 2)]
    model = check(proto, tmp_path, *inputs)
    (node,) = (node for node in model.graph if node.op_type == "attention")
    assert names(model).islower() and attributes_of(node)["causal"] == 1
    assert [sizes(value)[1] for value in node.inputs] == [(0, 4), (0, 2), (0, 2)]


LOSS = "y = SoftmaxCrossEntropyLoss<ignore_index=3"
HEADS = [
    (f"s = Reshape(l, rows) t = Reshape(labels, flat) {LOSS}>(s, t)", "Reshape"),
    (f's = Transpose<perm=[0,2,1]>(l) {LOSS}, reduction="none">(s, labels)', ""),
    (f's = Transpose<perm=[0,2,1]>(l) a = Abs(shares) {LOSS}, reduction="mean">(s, labels, a)', "Abs"),
    (
        f"""c = Slice(l, zero, flat, one)  s = Reshape(c, rows)  next = Slice(labels, one, end, one)
        t = Reshape(next, flat)  {LOSS}, reduction="sum">(s, t)""",
        "Slice Reshape slice",
    ),
]


@pytest.mark.parametrize(("body", "before"), HEADS)
def test_the_logits_of_a_loss_never_exist(body, before, tmp_path):
    weights = {"w": (4, 20), "b": (20,), "shares": (20,)}
    constants = {"rows": [-1, 20], "flat": [-1], "zero": [0], "one": [1], "end": [END]}
    proto = graph(
        "float[N,L,4] x, int64[N,L] labels", f"p = MatMul(x, w) l = Add(p, b) {body}", 18, weights, **constants
    )
    model = check(proto, tmp_path, torch.randn(3, 6, 4), torch.arange(18).view(3, 6))
    assert names(model).replace("Abs ", "") == f"{before.replace('Abs', '')} linear_cross_entropy".strip()


@pytest.mark.parametrize("seed", range(16))
def test_every_resize_is_a_kernel_at_any_size(seed, tmp_path):
    rng = random.Random(seed)
    mode = ("nearest", "linear", "cubic")[seed % 3]
    coordinates = rng.choice(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"])
    options = f'mode="{mode}", coordinate_transformation_mode="{coordinates}", ' + {
        "nearest": f'nearest_mode="{rng.choice(["floor", "ceil", "round_prefer_floor"])}"',
        "linear": f"antialias={int(coordinates == 'half_pixel')}",
        "cubic": f"cubic_coeff_a=-0.5, exclude_outside={seed % 2}",
    }[mode]  # fmt: skip
    scaled = f"s = Constant<value_floats=[1.0, 1.0, 1.75, 0.5]>() u = Resize<{options}>(r, , s)"
    sized = f"s = Shape<start=2>(like) u = Resize<{options}, axes=[2,3]>(r, , , s)"
    body = f"r = Tanh(x) {sized if seed % 4 else scaled} y = Tanh(u)"
    inputs = [torch.randn(2, 3, 8, 6), torch.randn(2, 1, rng.choice([4, 14, 22]), 12)][: 1 + bool(seed % 4)]
    declared = "float[N,3,H,W] x" + ", float[N,1,A,B] like" * bool(seed % 4)
    assert names(check(graph(declared, body), tmp_path, *inputs)).endswith("resample tanh")


@pytest.mark.parametrize("seed", range(12))
def test_every_cropping_of_a_transposed_convolution(seed, tmp_path):
    rng = random.Random(seed)
    options = [
        f"pads={[rng.randrange(4) for _ in range(4)]}, output_padding=[{seed % 2}, 2]",
        f'auto_pad="{rng.choice(["SAME_UPPER", "SAME_LOWER"])}"',
        f"output_shape=[{rng.randrange(13, 17)}, {rng.randrange(15, 19)}]",
    ][seed % 3]
    body = f"u = ConvTranspose<strides=[2,3], {options}>(x, w, b) y = Tanh(u)"
    proto = graph("float[N,2,7,6] x", body, weights={"w": (2, 3, 4, 3), "b": (3,)})
    assert set(names(check(proto, tmp_path, torch.randn(2, 2, 7, 6))).split()) <= {"conv_transpose", "slice", "tanh"}


@pytest.mark.parametrize(
    ("middle", "expected"),
    [
        ("h = Gemm(f, w, b) t = Tanh(h) z = Add(t, f)", "linear tanh add reshape"),
        ("h = Gemm(f, w, b) z = Softmax<axis=0>(h)", "Reshape linear Softmax Shape Reshape"),
    ],
)
def test_flattened_tokens_get_their_rows_back(middle, expected, tmp_path):
    body = f"f = Reshape(x, flat) {middle} s = Shape(x) y = Reshape(z, s)"
    proto = graph("float[N,L,4] x", body, weights={"w": (4, 4), "b": (4,)}, flat=[-1, 4])
    assert names(check(proto, tmp_path, torch.randn(3, 5, 4))) == expected


@pytest.mark.parametrize("opset", [18, 23])
def test_a_decoder_from_pytorch_is_kernels_and_takes_any_batch(opset, tmp_path):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.shared, self.head = (torch.nn.Linear(8, width) for width in (8, 4, 20))

        def forward(self, x, labels):
            q, k = (layer(x).view(2, 6, -1, 2).transpose(1, 2) for layer in (self.query, self.shared))
            k = k[:, :, None].expand(2, 2, 2, 6, 2).reshape(2, 4, 6, 2)
            y = torch.nn.functional.scaled_dot_product_attention(q, k, k, torch.ones(2, 1, 6, 6) > 0)
            logits = self.head(y.transpose(1, 2).flatten(2))
            return torch.nn.functional.cross_entropy(logits.view(-1, 20), labels.view(-1))

    module, inputs = Decoder().eval(), (torch.randn(5, 6, 8), torch.arange(30).view(5, 6) % 20)
    proto = torch.onnx.export(module, tuple(x[:2] for x in inputs), opset_version=opset, verbose=False).model_proto
    model = check(proto, tmp_path, *(x[:2] for x in inputs))
    attention = next(node for node in model.graph if node.op_type == "attention")
    assert [sizes(x)[1][1] for x in attention.inputs[:3]] == [4, 2, 2]
    assert names(model).endswith("linear_cross_entropy") and annotations.fixed_batch(model) is None
    net = comet_graph.rewrite(tmp_path / "model.onnx")
    assert len(list(net.parameters())) == 6
    each = [net(*(x[row : row + 1] for x in inputs)) for row in range(5)]
    torch.testing.assert_close(net(*inputs), torch.stack(each).mean())


def test_a_constant_with_a_row_for_each_sample_is_sliced_with_them(tmp_path):
    proto = graph("float[3,4,5] x", "r = Tanh(x) a = Add(r, rows) y = Tanh(a)", weights={"rows": (3, 4, 5)})
    assert annotations.fixed_batch(check(proto, tmp_path, torch.randn(3, 4, 5)))


def test_samples_that_read_their_mean_keep_their_batch(tmp_path):
    proto = graph("float[2,4000] x", "m = ReduceMean<keepdims=0>(x) y = Div(x, m)")
    assert annotations.fixed_batch(check(proto, tmp_path, torch.rand(2, 4000)))
