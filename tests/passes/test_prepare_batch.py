"""Freeing the batch: a freed graph gives what the original gives for each part, and any other is marked fixed."""

import numpy as np
import onnx_cases as cases
import pytest

from comet_graph.errors import CometError
from comet_graph.ir import annotations


def baked(batch):
    """Graphs over x: [batch, 4, 6], each with its weights."""
    picks = np.arange(batch)[:, None] * 24 + [5, 1]
    return {
        "flatten": ("f = Reshape(x, s) y = MatMul(f, w)", {"s": [batch, -1], "w": (24, 3)}),
        "straight to the output": ("y = Reshape(x, s)", {"s": [batch, -1]}),
        "heads in the batch": (
            "h = Reshape(x, a) m = Add(h, bias) p = Softmax(m) y = Reshape(p, b)",
            {"a": [2 * batch, 2, 6], "b": [batch, 24], "bias": np.tile(cases.random(2, 2, 6), (batch, 1, 1))},
        ),
        "time first": (
            """t = Transpose<perm=[1,0,2]>(x) rows = Reshape(t, a) p = MatMul(rows, w) back = Reshape(p, b)
            u = Transpose<perm=[1,0,2]>(back) y = Flatten(u)""",
            {"a": [4 * batch, 6], "b": [4, batch, 5], "w": (6, 5)},
        ),
        "class token": (
            "e = Expand(token, s) c = Concat<axis=1>(e, x) y = Flatten(c)",
            {"token": (1, 1, 6), "s": [batch, 1, 6]},
        ),
        "expand": ("m = ReduceMean<axes=[1]>(x) e = Expand(m, s) y = Flatten(e)", {"s": [batch, 3, 6]}),
        "resize": (
            "i = Reshape(x, a) r = Resize(i, , , b) y = Flatten(r)",
            {"a": [batch, 2, 2, 6], "b": [batch, 2, 4, 12]},
        ),
        "strided view": ("f = Reshape(x, s) y = Gather(f, picks)", {"s": [-1], "picks": picks}),
    }


@pytest.mark.parametrize("batch", [1, 2, 4])
@pytest.mark.parametrize("name", baked(1))
def test_a_baked_batch_is_freed(name, batch):
    body, weights = baked(batch)[name]
    proto = cases.parse(f"g (float[{batch},4,6] x) => (float[{batch},?] y) {{ {body} }}", **weights)
    model, x = cases.prepared(proto), cases.random(3 * batch, 4, 6)
    assert annotations.fixed_batch(model) is None and str(model.graph.inputs[0].shape) == "[batch,4,6]"
    want = np.concatenate([cases.run(proto, part)[0] for part in np.split(x, 3)])
    for size in (1, 3 * batch):
        np.testing.assert_allclose(cases.run(model, x[:size])[0], want[:size], atol=1e-5)
    assert annotations.shape_at(model.graph.outputs[0], 3 * batch) == want.shape


@pytest.mark.parametrize("name", ["flatten", "straight to the output", "class token"])
def test_a_batch_that_is_only_called_free(name):
    body, weights = baked(1)[name]
    proto = cases.parse(f"g (float[N,4,6] x) => (float[N,?] y) {{ {body} }}", **weights)
    x = cases.random(3, 4, 6)
    want = np.concatenate([cases.run(proto, row[None])[0] for row in x])
    np.testing.assert_allclose(cases.run(cases.prepared(proto), x)[0], want, atol=1e-5)


TIED_TO_THE_BATCH = {
    "softmax across it": (1, "y = Softmax<axis=0>(x)", {}),
    "mean across it": (1, "m = ReduceMean(x) y = Sub(x, m)", {}),
    "first sample": (1, "f = Gather(x, zero) y = Add(x, f)", {"zero": 0}),
    "hidden by a zero weight": (1, "c = CumSum(x, zero) y = Mul(c, w)", {"zero": 0, "w": cases.zeros(4)}),
    "divided by its size": (1, "s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n)", {}),
    "a table per place": (2, "y = Add(x, table)", {"table": (2, 4)}),
    "shared noise": (1, "r = RandomNormal<shape=[1,4], seed=1.0>() y = Add(x, r)", {}),
}


@pytest.mark.parametrize("name", TIED_TO_THE_BATCH)
def test_a_batch_that_cannot_be_freed_is_recorded(name):
    batch, body, weights = TIED_TO_THE_BATCH[name]
    proto = cases.parse(f"g (float[{batch},4] x) => (float[{batch},4] y) {{ {body} }}", **weights)
    model, x = cases.prepared(proto), cases.random(batch, 4)
    assert annotations.fixed_batch(model)[0] == batch and model.graph.inputs[0].shape == [batch, 4]
    np.testing.assert_allclose(cases.run(model, x)[0], cases.run(proto, x)[0], atol=1e-6)
    with pytest.raises(CometError, match=f"only works at batch size {batch}"):
        cases.prepared(proto, input_shapes={"x": (5, 4)})


def test_free_sizes_stay_free():
    text = """g (float[1,L,6] x) => (float[1,L,2,3] y) {
        n = Shape<start=1, end=2>(x)  s = Concat<axis=0>(a, n, b)  y = Reshape(x, s)
    }"""
    model, x = cases.prepared(cases.parse(text, a=[1], b=[2, 3])), cases.random(3, 7, 6)
    assert str(model.graph.outputs[0].shape) == "[batch,L,2,3]"
    np.testing.assert_array_equal(cases.run(model, x)[0], x.reshape(3, 7, 2, 3))


def test_example_sizes():
    text = "g (float[N,1,H,W] x) => (float[N,2] y) { f = Flatten(x) y = MatMul(f, w) }"
    assert annotations.shape_at(cases.prepared(cases.parse(text, w=(784, 2))).graph.inputs[0], 5) == (5, 1, 28, 28)
    with pytest.raises(CometError, match="--input-shape x="):
        cases.prepared(cases.parse(text, w=(35, 2)))
    model = cases.prepared(cases.parse(text, w=(35, 2)), input_shapes={"x": (8, 1, 5, 7)})
    assert annotations.shape_at(model.graph.inputs[0], 2) == (2, 1, 5, 7)


def test_input_shape_overrides_a_size_only_where_that_is_sound():
    pooled = cases.parse("g (float[1,2,4] x) => (float[1,2,1] y) { y = GlobalAveragePool(x) }")
    assert str(cases.prepared(pooled, input_shapes={"x": (3, 2, 8)}).graph.inputs[0].shape) == "[batch,2,8]"
    flattened = cases.parse("g (float[1,2,4] x) => (float[1,8] y) { y = Reshape(x, s) }", s=[-1, 8])
    with pytest.raises(CometError, match="input size baked in"):
        cases.prepared(flattened, input_shapes={"x": (1, 2, 8)})


def test_shapes_that_depend_on_the_data():
    text = "g (float[2,3] x, int64[2] s) => (int64[2,?] y) { r = Reshape(x, s) y = NonZero(r) }"
    model = cases.prepared(cases.parse(text))
    assert annotations.fixed_batch(model)[0] == 2
    assert [annotations.sizes(node.outputs[0]) for node in model.graph] == [None, None]
    assert [node.outputs[0].dtype.name for node in model.graph] == ["FLOAT", "INT64"]
