"""What trains, what is tied, and the options that change the weights."""

import warnings

import numpy as np
import onnx_cases as cases
import pytest
import torch

from comet_graph.errors import CometError, CometWarning
from comet_graph.ir import annotations


def graph(body, shape="1,4", **weights):
    return cases.parse(f"g (float[{shape}] x) => (float[?,?] y) {{ {body} }}", **weights)


def test_weights_train_wherever_they_sit():
    text = """g (int64[1,3] ids) => (float[1,3,2] y) {
        e = Gather(table, ids)  h = Add(e, positions)
        m = ReduceMean<axes=[-1]>(h)  c = Sub(h, m)  sq = Pow(c, two)  v = ReduceMean<axes=[-1]>(sq)
        ve = Add(v, tiny)  sd = Sqrt(ve)  n = Div(c, sd)  s = Mul(n, g)  o = Add(s, b)
        inline = Constant<value=float[8] {1, 2, 3, 4, 5, 6, 7, 8}>()
        shaped = Reshape(inline, dims)  w = Transpose(shaped)  p = MatMul(o, w)  y = Add(p, last)
    }"""
    weights = {"table": (5, 4), "positions": (1, 3, 4), "g": (4,), "b": (4,), "last": (2,)}
    model = cases.prepared(cases.parse(text, two=np.float32(2), tiny=cases.ones(1) * 1e-5, dims=[2, 4], **weights))
    assert cases.parameters(model) == {*weights, "inline"}


def test_constants_in_a_pytorch_export():
    text = """g (float[1,2,2] x) => (float[1,2,2] y) {
        val_1 = Constant<value=float[2,1,2] {0.25, 0.75, 0.25, 0.75}>()  blurred = Conv<group=2, pads=[0,1]>(x, val_1)
        val_2 = Constant<value=float[2] {0.3, 0.1}>()  shifted = Add(blurred, val_2)
        val_3 = Constant<value=float[2,2] {0.3, 0.1, 0.7, 0.2}>()  p = MatMul(shifted, val_3)  y = Add(p, fc__bias)
    }"""
    assert cases.parameters(cases.prepared(cases.parse(text, producer="pytorch", fc__bias=(2,)))) == {
        "val_3",
        "fc.bias",
    }


def test_a_single_output_keeps_its_bias():
    model = cases.prepared(graph("p = MatMul(x, w) q = Add(p, b) y = Mul(q, k)", w=(4, 1), b=(1,), k=(1,)))
    assert cases.parameters(model) == {"w", "b"}


def test_statistics_masks_and_anchors_do_not_train():
    text = """g (float[1,3,2,2] x) => (float[1,4,2] y) {
        a = Sub(x, k1)  b = Mul(a, k2)  c = Conv(b, w)
        d = Sub(c, k3)  ve = Add(k4, tiny)  sd = Sqrt(ve)  e = Div(d, sd)  f = Mul(e, g)
        rows = Reshape(f, dims)  masked = Add(rows, k5)  p = MatMul(masked, v)
        boxes = Slice(p, zero, two, two)  scaled = Mul(boxes, k6)  y = Add(scaled, k7)
    }"""
    fixed = {"k1": (3, 1, 1), "k2": (3, 1, 1), "k3": (4, 1, 1), "k4": np.abs(cases.random(4, 1, 1))}
    fixed |= {"k5": np.triu(cases.ones(4, 4)) * -1e4, "k6": (1, 4, 2), "k7": (4, 1), "tiny": np.float32(1e-5)}
    learnt = {"w": (4, 3, 1, 1), "g": (4, 1, 1), "v": (4, 4)}
    model = cases.prepared(cases.parse(text, dims=[1, 4, 4], zero=[0], two=[2], **fixed, **learnt))
    assert cases.parameters(model) == set(learnt)


def test_weights_without_a_gradient_are_frozen():
    text = "g (float[1,4] x) => (int64[1,1] y) { p = MatMul(x, w) y = ArgMax<axis=1>(p) }"
    assert cases.roles(cases.prepared(cases.parse(text, w=(4, 3)))) == {"w": "frozen"}


def test_merged_tensors_are_separated_and_ties_are_kept():
    body = """second__bias = Identity(first__bias)
        a = Gemm(x, tied, first__bias)  b = Gemm(a, other, second__bias)
        back = Transpose(tied)  c = MatMul(b, back)  d = Mul(c, filled)  y = Mul(d, filled)"""
    proto = graph(body, tied=(4, 4), other=(4, 4), first__bias=(4,), filled=cases.ones(4))
    model, x = cases.prepared(proto), cases.random(1, 4)
    assert {"tied", "other", "first.bias", "second.bias", "filled"} < cases.parameters(model)
    assert len(cases.parameters(model)) == 6 and len(model.graph.initializers["tied"].uses()) == 2
    np.testing.assert_allclose(cases.run(model, x)[0], cases.run(proto, x)[0], rtol=1e-5)


def test_a_layer_called_twice_keeps_one_fresh_bias():
    model = cases.prepared(graph("a = Gemm(x, w, b) y = Gemm(a, w, b)", w=(4, 4), b=cases.zeros(4)))
    assert cases.parameters(model) == {"w", "b"}


def small_net(**options):
    body = """c = Conv(x, conv__weight)  n = BatchNormalization(c, bn__weight, bn__bias, bn__mean, bn__var)
        r = Relu(n)  f = Flatten(r)  t = Transpose(fc__weight)  p = MatMul(f, t)  q = Add(p, fc__bias)
        s = Reshape(q, dims)  y = Softmax(s)"""
    norm = {"bn__weight": (32,), "bn__bias": (32,), "bn__mean": (32,), "bn__var": 2 * cases.ones(32)}
    proto = graph(
        body, "1,8,3,3", conv__weight=(32, 8, 3, 3), fc__weight=(40, 32), fc__bias=(40,), dims=[1, 40], **norm
    )
    return cases.prepared(proto, **options)


def arrays(model):
    return {name: value.const_value.numpy() for name, value in model.graph.initializers.items()}


def test_freeze_and_unfreeze():
    model = small_net(freeze=["*"], unfreeze=["fc.*", "bn.*"])
    assert cases.parameters(model) == {"fc.weight", "fc.bias", "bn.weight", "bn.bias"}
    assert cases.roles(model)["conv.weight"] == "frozen" and cases.roles(model)["bn.mean"] == "buffer"
    assert annotations.has_frozen_statistics(small_net(freeze=["*.mean"]).graph.node(1))
    assert cases.parameters(cases.prepared(graph("y = Mul(x, k)", k=np.float32(2)), unfreeze=["k"])) == {"k"}
    with pytest.raises(CometError, match=r"matches no weight.*fc\.weight"):
        small_net(freeze=["fc.wieght"])
    with pytest.raises(CometError, match="running statistics"):
        small_net(unfreeze=["bn.mean"])


def test_reinit():
    torch.manual_seed(0)
    fresh = arrays(small_net(reinit=True))
    assert fresh["conv.weight"].std() == pytest.approx((2 / 72) ** 0.5, rel=0.1)
    assert fresh["fc.weight"].std() == pytest.approx((1 / 32) ** 0.5, rel=0.1)
    for name, fill in {"bn.weight": 1, "bn.bias": 0, "bn.mean": 0, "bn.var": 1, "fc.bias": 0}.items():
        assert (fresh[name] == fill).all(), name
    torch.manual_seed(0)
    np.testing.assert_array_equal(arrays(small_net(reinit=True))["conv.weight"], fresh["conv.weight"])


def test_classes():
    model = small_net(classes=7)
    assert cases.run(model, cases.random(3, 8, 3, 3))[0].shape == (3, 7)
    assert arrays(model)["fc.weight"].shape == (7, 32)
    np.testing.assert_array_equal(arrays(model)["conv.weight"], arrays(small_net())["conv.weight"])
    with pytest.raises(CometError, match="no last linear layer"):
        cases.prepared(graph("y = Relu(x)"), classes=3)


def test_classes_of_a_segmenter_with_an_auxiliary_head():
    text = """g (float[1,2,4,4] x) => (float[1,4,8,8] y, float[1,4,4,4] aux) {
        c = Conv(x, w, b)  d = Conv(x, u)  sum = Add(c, d)  y = Resize(sum, , , sizes)  aux = Conv(x, v)
    }"""
    model = cases.prepared(
        cases.parse(text, w=(4, 2, 1, 1), b=(4,), u=(4, 2, 1, 1), v=(4, 2, 1, 1), sizes=[1, 4, 8, 8]), classes=3
    )
    assert [y.shape for y in cases.run(model, cases.random(2, 2, 4, 4))] == [(2, 3, 8, 8), (2, 3, 4, 4)]


def test_folded_batch_norm_is_noticed_by_name():
    text = "g (float[1,2,4,4] x) => (float[1,2,4,4] y) {{ y = Conv(x, w, {}) }}"
    with pytest.warns(CometWarning, match="optimize=False"):
        cases.prepared(cases.parse(text.format("conv_bn_offset"), w=(2, 2, 1, 1), conv_bn_offset=(2,)))
    with warnings.catch_warnings(action="error"):
        cases.prepared(cases.parse(text.format("b"), w=(2, 2, 1, 1), b=(2,)))


@pytest.mark.parametrize("reinit", [False, True])
def test_an_audio_front_end_stays_fixed(reinit):
    text = """g (float[1,1,400] x) => (float[1,?,20] y) {
        sharp = Conv(x, emphasis)  smooth = Conv(sharp, low)  parts = Conv<strides=[32]>(smooth, fourier, zeros)
        power = Mul(parts, parts)  frames = Transpose<perm=[0,2,1]>(power)  shaped = Mul(frames, window)
        bands = MatMul(shaped, mel)  y = MatMul(bands, learnt)
    }"""
    window, angles = np.hanning(65)[:-1], np.outer(np.arange(32), np.arange(64)) * (2 * np.pi / 64)
    designed = {
        "emphasis": np.array([[[-0.97, 1]]]),
        "low": np.sinc(np.linspace(-4, 4, 17))[None, None],
        "fourier": (np.concatenate([np.cos(angles), np.sin(angles)]) * window)[:, None],
        "zeros": np.zeros(64),
        "window": window,
        "mel": np.maximum(1 - np.abs(np.arange(64)[:, None] - np.geomspace(4, 60, 20)) / 3, 0),
    }
    designed = {name: array.astype(np.float32) for name, array in designed.items()}
    model = cases.prepared(cases.parse(text, learnt=(20, 20), **designed), reinit=reinit)
    assert cases.parameters(model) == {"learnt"}
    for name, array in designed.items():
        np.testing.assert_array_equal(model.graph.initializers[name].const_value.numpy(), array)
