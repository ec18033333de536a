"""onnxruntime's own operators, against onnxruntime: single nodes, and what its optimisers make of whole networks."""

import numpy as np
import onnx
import onnx_cases as cases
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import comet_graph
from comet_graph import CometError
from comet_graph.passes.pipeline import lower
from comet_graph.passes.prepare.contrib import RULES

LENGTHS = np.array([5, 3, 4], np.int32)
FLAGS = (np.arange(5) < LENGTHS[:, None]).astype(np.int32)
ANGLES = cases.random(9, 8)
DATA = {
    **{name: cases.random(3, 5, 32, seed=seed) for seed, name in enumerate(["x", "z"])},
    "short": cases.random(3, 4, 32),
    "rows": cases.random(3, 32),
    "image": cases.random(3, 4, 6, 6),
    "heads": cases.random(3, 2, 5, 16),
    "scores": cases.random(3, 2, 5, 5),
    "lengths": LENGTHS,
    "last": np.full(3, 4, np.int32),
    "flags": FLAGS,
    "pairs": np.tile(FLAGS[:, None], (1, 5, 1)),
    "ids": FLAGS * 3 + 1,
    "positions": np.arange(15).reshape(3, 5) % 9,
}
WEIGHTS = {
    **{name: cases.random(32, seed=seed) for seed, name in enumerate(["gamma", "beta", "bias"], 5)},
    "w": cases.random(32, 32) / 6,
    "narrow": cases.random(32, 16) / 6,
    "qkv": cases.random(32, 96) / 6,
    "grouped": cases.random(32, 64) / 6,
    "bias3": cases.random(96),
    "filter": cases.random(4, 4, 3, 3) / 6,
    "bias4": cases.random(4),
    "table": cases.random(9, 32),
    "places": cases.random(7, 32, seed=2),
    "cosines": np.cos(ANGLES),
    "sines": np.sin(ANGLES),
    "few_cosines": np.cos(ANGLES[:, :2]),
    "few_sines": np.sin(ANGLES[:, :2]),
    "start": np.array([2]),
    "total": np.array(5, np.int32),
}
QKV = "k = MatMul(x, narrow) v = MatMul(z, narrow)"
GROUPED = "ms.GroupQueryAttention<num_heads=2, kv_num_heads=1"
# The graph, and a kernel that it must come down to.
NODES = [
    ("y = SimplifiedLayerNormalization<epsilon=0.1>(x, gamma)", "rms_norm"),
    ("y = LayerNormalization<epsilon=0.1>(x, gamma, beta)", "layer_norm"),
    ("y = ms.SkipLayerNormalization(x, z, gamma)", "layer_norm"),
    ("y, , , y2 = ms.SkipLayerNormalization<epsilon=0.1>(x, z, gamma, beta, bias)", "layer_norm"),
    ("y, , , y2 = ms.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, z, gamma, bias)", "rms_norm"),
    ("y, n, y2 = ms.EmbedLayerNormalization(ids, , table, places, , gamma, beta)", "layer_norm"),
    (
        "e, n = ms.EmbedLayerNormalization(ids, flags, table, places, w, gamma, beta, flags)"
        "y = ms.Attention<num_heads=2>(e, qkv, bias3, n)",
        "attention",
    ),
    ("y = ms.Gelu(x)", "gelu"),
    ("y = ms.BiasGelu(x, bias)", "gelu"),
    ("y = ms.FastGelu(x, bias)", "gelu"),
    ("y = ms.QuickGelu(x)", "sigmoid"),
    ("y = ms.QuickGelu<alpha=1.0>(x)", "silu"),
    ('y = ms.FusedConv<activation="Relu", pads=[1,1,1,1]>(image, filter, bias4, image)', "conv"),
    ('y = ms.FusedConv<activation="Clip", activation_params=[0.0,0.5]>(image, filter)', "clip"),
    ('y = ms.FusedConv<activation="HardSigmoid", activation_params=[0.3,0.4]>(image, filter)', "hardsigmoid"),
    ('y = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(rows, w, bias)', "leaky_relu"),
    ("y = ms.FusedMatMul<alpha=0.5, transB=1>(x, z)", "matmul"),
    ("y = ms.TransposeMatMul<transB=1>(x, w)", "linear"),
    ("t = Transpose<perm=[1,0,2]>(x) y = ms.FusedMatMul<transBatchA=1, transA=1>(t, z)", "matmul"),
    ("y = ms.RotaryEmbedding(x, positions, cosines, sines)", "rotary"),
    ("y = ms.RotaryEmbedding<interleaved=1>(heads, start, cosines, sines)", "mul"),
    ("y = ms.RotaryEmbedding<num_heads=4, rotary_embedding_dim=4>(x, positions, few_cosines, few_sines)", "rotary"),
    ("y = ms.Attention<num_heads=4, scale=0.3>(x, qkv, bias3, flags)", "attention"),
    ("y = ms.Attention<num_heads=4, unidirectional=1>(x, qkv, bias3)", "attention"),
    ("y, y2 = ms.Attention<num_heads=4, unidirectional=1>(x, qkv, bias3, pairs)", "attention"),
    ("y = ms.Attention<num_heads=2, qkv_hidden_sizes=[24,24,48]>(x, qkv, bias3, lengths, , scores)", "softmax"),
    (
        "s = Sub(last, lengths) a = Abs(s) m = Concat<axis=0>(lengths, a) "
        "y = ms.Attention<num_heads=2>(x, qkv, bias3, m)",
        "attention",
    ),
    ("y, y2, v = ms.MultiHeadAttention<num_heads=2>(short, x, z, bias3, flags)", "attention"),
    ("y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, z, z)", "attention"),
    ("y = ms.MultiHeadAttention<num_heads=2>(short, heads, heads, bias3)", "attention"),
    (f"{QKV} y, y2, p = {GROUPED}>(x, k, v, , , last, total)", "attention"),
    (f"{QKV} y, p, q = {GROUPED}, local_window_size=2>(x, k, v, , , last, total)", "attention"),
    (f"{QKV} y, p, q = {GROUPED}, softcap=0.7>(x, k, v, , , last, total)", "softmax"),
    (f"a = MatMul(x, grouped) y, p, q = {GROUPED}, do_rotary=1>(a, , , , , last, total, cosines, sines)", "attention"),
]
CHANGED_IN_ONNXRUNTIME = ("bias4, image)", "(short, x, z, bias3, flags)", "local_window_size")


def nhwc(x):
    return x.movedim(1, 3)


# onnxruntime runs these only on a GPU.
FORMULAS = [
    ("y = ms.BiasAdd(x, bias, z)", lambda x, bias, z: x + bias + z),
    ("y = ms.BiasSplitGelu(x, bias)", lambda x, bias: (x + bias)[..., :16] * F.gelu(x + bias)[..., 16:]),
    ("y = ms.GemmFastGelu(x, w, bias)", lambda x, w, bias: F.gelu(x @ w + bias, approximate="tanh")),
    ("y = ms.BiasSoftmax<axis=2, is_inner_broadcast=0>(x, bias)", lambda x, bias: (x + bias).softmax(2)),
    (
        "i = Transpose<perm=[0,2,3,1]>(image) f = Transpose<perm=[0,2,3,1]>(filter) y = ms.NhwcConv(i, f, bias4)",
        lambda image, filter, bias4: nhwc(F.conv2d(image, filter, bias4)),
    ),
    (
        "y = ms.GroupNorm<groups=2, activation=1, channels_last=0>(image, bias4, bias4)",
        lambda image, bias4: F.silu(F.group_norm(image, 2, bias4, bias4)),
    ),
    (
        "i = Transpose<perm=[0,2,3,1]>(image) y = ms.SkipGroupNorm<groups=2, activation=0>(i, bias4, bias4, i, bias4)",
        lambda image, bias4: nhwc(F.group_norm(2 * image + bias4[:, None, None], 2, bias4, bias4)),
    ),
]


def graph(body, batch="N", opset=14):
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    feed = {name: x for name, x in DATA.items() if name in words}
    types = {"float32": "float", "int32": "int32", "int64": "int64"}
    inputs = ", ".join(f"{types[x.dtype.name]}{[batch, *x.shape[1:]]} {name}" for name, x in feed.items())
    outputs = "float[] y" + ", float[] y2" * ("y2" in words)
    text = f"g ({inputs}) => ({outputs}) {{ {body} }}".replace("'", "").replace("ms.", "com.microsoft.")
    proto = cases.parse(text, opset, **{name: w for name, w in WEIGHTS.items() if name in words})
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto, feed


def rewritten(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return comet_graph.rewrite(folder / "model.onnx")


def check(net, feed, wanted):
    results = net(*(torch.tensor(x) for x in feed.values()))
    for y, want in zip(results if isinstance(results, tuple) else [results], wanted, strict=True):
        np.testing.assert_allclose(y.detach(), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("body", "kernel"), NODES)
def test_a_node_matches_onnxruntime_and_reaches_its_kernel(body, kernel, tmp_path):
    if onnxruntime.__version__ < "1.23" and any(part in body for part in CHANGED_IN_ONNXRUNTIME):
        pytest.skip("older releases of onnxruntime compute this differently")
    proto, feed = graph(body)
    net = rewritten(proto, tmp_path)
    check(net, feed, cases.run(proto, *feed.values()))
    weights = {w.name for w in proto.graph.initializer if w.data_type == 1 and "sines" not in w.name}
    assert {name for name, p in net.named_parameters() if p.requires_grad} == weights
    assert kernel in cases.operators(lower(cases.prepared(proto)))


@pytest.mark.parametrize("index", [3, 6, 21, 24, 28, 33])
def test_a_baked_batch_is_freed_in_a_newer_opset(index, tmp_path):
    proto, feed = graph(NODES[index][0], opset=18)
    check(rewritten(graph(NODES[index][0], 1, 18)[0], tmp_path), feed, cases.run(proto, *feed.values()))


@pytest.mark.parametrize(("body", "formula"), FORMULAS, ids=range(len(FORMULAS)))
def test_a_node_matches_its_formula(body, formula, tmp_path):
    proto, feed = graph(body)
    arguments = [torch.tensor((DATA | WEIGHTS)[name]) for name in formula.__code__.co_varnames]
    check(rewritten(proto, tmp_path), feed, [formula(*arguments)])


def test_every_operator_has_a_case():
    assert [name for name in RULES if not any(f"ms.{name}" in body for body, _ in NODES + FORMULAS)] == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.MultiHeadAttention<num_heads=2>(x, x, x, , , , heads, heads)", "cache of past keys"),
        ("y = ms.MultiHeadAttention<num_heads=5>(x, x, x)", "doesn't have 5 heads"),
        ("y = ms.Gelu<fancy=1>(x)", "fancy"),
        ('y = ms.QuickGelu<alpha="1">(x)', "'alpha' is missing or has the wrong type"),
        ("y = ms.SkipLayerNormalization(x, , gamma)", "'skip' is missing"),
        ("y, y2 = ms.SkipLayerNormalization(x, z, gamma)", "output 'y2' is not supported"),
        ("y = ms.BiasGelu(x, bias4)", "cannot take"),
        ("a = ms.Rfft(x) b = ms.Gelu(a) y = ms.Irfft(b)", r"supported:\n.*::Rfft.*\n.*::Irfft.*\nExport"),
    ],
)
def test_refusals(body, message, tmp_path):
    with pytest.raises(CometError, match=message):
        rewritten(graph(body)[0], tmp_path)


def test_what_the_optimiser_saves_trains_like_the_original(tmp_path):
    block = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)
    front = [nn.Conv2d(3, 4, 3), nn.ReLU6(), nn.Conv2d(4, 4, 1), nn.SiLU(), nn.Flatten(2)]
    module = nn.Sequential(*front, block, nn.LayerNorm(16), nn.Flatten(), nn.Linear(64, 5), nn.Tanh())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    plain = cases.export(module, (torch.randn(1, 3, 6, 6),), tmp_path / "plain.onnx", "script")
    onnxruntime.InferenceSession(plain, options, providers=["CPUExecutionProvider"])
    assert sum(bool(node.domain) for node in onnx.load(tmp_path / "fused.onnx").graph.node) >= 4
    net, x = comet_graph.rewrite(tmp_path / "fused.onnx"), torch.randn(3, 3, 6, 6)
    with comet_graph.exact(net):
        for model in (net, module):
            model(x).square().sum().backward()
    torch.testing.assert_close(net(x), module(x))
    assert sum(p.numel() for p in net.parameters()) == sum(p.numel() for p in module.parameters())
    torch.testing.assert_close(*(dict(m.named_parameters())["0.weight"].grad for m in (net, module)))


def test_the_optimiser_changes_no_role():
    """It folds constants into initializers, renames shared scalars and signs the file as its own."""
    text = """g (int64[N,5] ids, int64[N,1,5] at) => (float[N,5,9] y) {
        p = Cast<to=1>(at)  f = MatMul(folded, p)  t = Transpose<perm=[0,2,1]>(f)  c = Cos(t)  s = Sin(t)
        e = Gather(table, ids)  a = Mul(e, c)  b = Add(a, s)  h = Mul(b, ortshared_1_0_token_7)  y = MatMul(h, val_1)
    }"""
    table = cases.random(9, 4)
    weights = {"folded": (1, 4, 1), "table": table, "val_1": table.T, "ortshared_1_0_token_7": np.float32(2)}
    for producer in ("pytorch", "onnxruntime.transformers"):
        assert cases.parameters(cases.prepared(cases.parse(text, producer=producer, **weights))) == {"table"}
