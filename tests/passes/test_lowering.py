"""Single nodes become kernels, or stay generic, with the same values and gradients."""

import random

import pytest
import torch
from lowering_helpers import lowered, names, parse

from comet_graph.ir import annotations
from comet_graph.ir.queries import attributes_of

IMAGE = "g (float[N,4,7,8] x) => (float[?,?,?,?] y)"


@pytest.mark.parametrize(
    ("body", "weights", "expected"),
    [
        ('y = Conv <auto_pad="SAME_LOWER", strides=[2,3]> (x, w, b)', {"w": (2, 4, 2, 3), "b": (2,)}, "conv"),
        ("y = Conv <pads=[0,1,2,0], dilations=[2,1], group=2> (x, w)", {"w": (2, 2, 2, 3)}, "conv"),
        ("y = ConvTranspose <pads=[1,1,0,1], strides=[2,2]> (x, w)", {"w": (4, 2, 3, 3)}, "conv_transpose"),
        ("y = ConvTranspose <pads=[0,0,1,1], strides=[2,2]> (x, w)", {"w": (4, 2, 3, 3)}, "conv_transpose slice slice"),
        ("y = PRelu (x, s)", {"s": (4, 1, 1)}, "prelu"),
        ("y = InstanceNormalization (x, s, b)", {"s": (4,), "b": (4,)}, "group_norm"),
        ("y = LayerNormalization <axis=2> (x, s, b)", {"s": (7, 8), "b": (7, 8)}, "layer_norm"),
        ("y = LRN <size=3, alpha=0.5> (x)", {}, "lrn"),
        ("y = Add (b, x)", {"b": (4, 1, 1)}, "add"),
        ("y = Sub (b, x)", {"b": (4, 1, 1)}, "Sub"),
        ("r = Relu (x)  y = Sum (b, x, r)", {"b": (4, 1, 1)}, "relu add add"),
        ("c = Constant <value_float=4.0> ()  y = Div (x, c)", {}, "mul"),
        ("c = Constant <value_float=0.5> ()  y = Clip (x, , c)", {}, "clip"),
        ("y = HardSigmoid <alpha=0.3> (x)", {}, "hardsigmoid"),
        ("r = LeakyRelu (x)  y = Elu <alpha=2.0> (r)", {}, "leaky_relu elu"),
        ("y = Softmax <axis=-3> (x)", {}, "softmax"),
        ("y = Softmax <axis=0> (x)", {}, "Softmax"),
        ("y = Concat <axis=-1> (x, x)", {}, "concat"),
        ("y = Concat <axis=0> (x, x)", {}, "Concat"),
        ("y = Transpose <perm=[1,0,2,3]> (x)", {}, "Transpose"),
        ("t = Transpose <perm=[0,1,3,2]> (x)  y = MatMul (x, t)", {}, "transpose matmul"),
        ("t = Transpose (w)  y = MatMul (x, t)", {"w": (3, 8)}, "linear"),
        ("t = Tanh (w)  y = MatMul (x, t)", {"w": (8, 3)}, "Tanh linear"),
        ("y = GlobalAveragePool (x)", {}, "mean"),
        ("r = Relu (x)  i = Identity (r)  y = Identity (i)", {}, "relu"),
        ("y = Identity (x)", {}, "Identity"),
    ],
)
def test_node_lowers(body, weights, expected):
    assert names(lowered(parse(f"{IMAGE} {{ {body} }}", **weights))) == expected


def test_batch_norm_has_torchs_momentum():
    text = """g (float[N,2,3] x) => (float[N,2,3] y) <float[2] mean = {1, 2}, float[2] var = {3, 4}>
        { y = BatchNormalization <momentum=0.99> (x, scale, bias, mean, var) }"""
    (node,) = lowered(parse(text, scale=(2,), bias=(2,))).graph
    assert attributes_of(node) == {"eps": 1e-5, "momentum": 0.01, "frozen": 0}
    assert annotations.sizes(node.outputs[0]) == ((1, 0), (0, 2), (0, 3))


def test_same_padding_stays_generic_when_the_image_size_is_free():
    text = 'g (float[N,4,H,W] x) => (float[?,?,?,?] y) { y = Conv <auto_pad="SAME_UPPER", strides=[2,2]> (x, w) }'
    assert names(lowered(parse(text, w=(2, 4, 3, 3)), torch.randn(2, 4, 9, 7))) == "Conv"


def test_a_mask_that_is_read_keeps_dropout_generic():
    text = "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { y, mask = Dropout (x)  z = Where (mask, x, y) }"
    assert "dropout" not in names(lowered(parse(text)))


@pytest.mark.parametrize("seed", range(40))
def test_random_pooling(seed):
    choose = random.Random(seed)
    kernel = [choose.randint(1, 4) for _ in range(2)]
    pads = [choose.randrange(k) for k in kernel * 2] if seed % 3 else [k // 2 for k in kernel] * 2
    strides = [choose.randint(1, 3) for _ in kernel]
    options = f"kernel_shape={kernel}, pads={pads}, strides={strides}, ceil_mode={choose.randint(0, 1)}"
    node = f"MaxPool <{options}>" if seed % 2 else f"AveragePool <{options}, count_include_pad={choose.randint(0, 1)}>"
    model = lowered(parse(f"{IMAGE} {{ y = {node} (x) }}", opset=22))
    assert seed % 3 or names(model).islower()


@pytest.mark.parametrize(
    ("mode", "coordinates", "rounding", "scale", "expected"),
    [
        ("nearest", "asymmetric", "floor", 3, "resize"),
        ("nearest", "half_pixel", "round_prefer_floor", 2, "resize"),
        ("nearest", "asymmetric", "round_prefer_ceil", 2, "resample"),
        ("linear", "pytorch_half_pixel", "floor", 2, "resize"),
        ("linear", "align_corners", "floor", 2, "resize"),
        ("linear", "asymmetric", "floor", 2, "resample"),
        ("linear", "half_pixel", "floor", 1.3, "resample"),
        ("linear", "align_corners", "floor", 0.6, "resample"),
        ("cubic", "half_pixel", "floor", 2, "resize"),
    ],
)
def test_resize(mode, coordinates, rounding, scale, expected):
    options = f'mode="{mode}", coordinate_transformation_mode="{coordinates}", nearest_mode="{rounding}"'
    text = f"{IMAGE} <float[4] scales = {{1, 1, {scale}, 2}}> {{ y = Resize <{options}> (x, , scales) }}"
    assert names(lowered(parse(text))) == expected
