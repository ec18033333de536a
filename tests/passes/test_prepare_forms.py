"""The passes that bring what exporters write into one form, checked against onnxruntime on the original."""

import numpy as np
import onnx_cases as cases
import onnx_ir as ir
import pytest

from comet_graph.errors import CometError
from comet_graph.ir import annotations

OLD = {
    "softmax over several axes": (11, "y = Softmax<axis=1>(x)"),
    "log-softmax by default": (7, "y = LogSoftmax(x)"),
    "clip": (9, "t = Clip<min=-0.5, max=0.25>(x) y = Clip<max=0.1>(t)"),
    "pad": (9, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=3.0>(x)"),
    "slice": (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
    "squeeze": (11, "t = Unsqueeze<axes=[1,3]>(x) y = Squeeze<axes=[3,1]>(t)"),
    "split": (11, "a, y = Split<axis=2, split=[1,3]>(x)"),
    "sum": (11, "y = ReduceSum<axes=[2]>(x)"),
    "top k": (9, "y, i = TopK<k=2>(x)"),
    "dropout": (7, "y = Dropout<ratio=0.3>(x)"),
    "upsample 7": (7, 'y = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(x)'),
    "upsample 9": (9, "s = Constant<value=float[4] {1,1,3,1.5}>() y = Upsample(x, s)"),
    "enlarge 10": (10, 's = Constant<value=float[4] {1,1,2,3}>() y = Resize<mode="linear">(x, s)'),
    "shrink 10": (10, "s = Constant<value=float[4] {1,1,0.75,0.6}>() y = Resize(x, s)"),
}


@pytest.mark.parametrize("name", OLD)
def test_old_opsets_keep_their_meaning(name):
    opset, body = OLD[name]
    proto = cases.parse(f"g (float[N,2,4,5] x) => (float[N,?,?,?] y) {{ {body} }}", opset)
    model, x = cases.prepared(proto), cases.random(3, 2, 4, 5)
    assert model.opset_imports[""] == 13
    np.testing.assert_allclose(cases.run(model, x)[0], cases.run(proto, x)[0], atol=1e-6)


def test_old_softmax_on_rows_stays_one_node():
    proto = cases.parse("g (float[1,5] x) => (float[1,5] y) { y = Softmax(x) }", 9)
    assert cases.operators(cases.prepared(proto)) == ["Softmax"]


def test_outputs_drop_what_they_do_not_need():
    text = "g (float[1,2] x, float[1,2] z) => (float[1,2] y) { a = Relu(x) b = Frobnicate(z) y = Add(a, b) }"
    model = cases.prepared(cases.parse(text), outputs=["a"], input_shapes={"z": (1, 2)})
    assert [v.name for v in (*model.graph.inputs, *model.graph.outputs)] == ["x", "a"]
    with pytest.raises(CometError, match="no value is named 'aa'"):
        cases.prepared(cases.parse(text), outputs=["aa"])
    with pytest.raises(CometError, match="the inputs are"):
        cases.prepared(cases.parse(text), input_shapes={"q": (1, 2)})


NORM = {"s": (2,), "b": (2,), "m": (2,), "v": cases.ones(2)}


def test_batch_norm_takes_its_inference_form():
    text = """g (float[1,2,3] x) => (float[1,2,3] y) {
        t, m2, v2 = BatchNormalization<training_mode=1>(x, s, b, m, v)
        y = BatchNormalization(t, s, b, m, v)
    }"""
    first, second = cases.prepared(cases.parse(text, **NORM)).graph
    assert len(first.outputs) == 1 and "training_mode" not in first.attributes
    assert not annotations.has_frozen_statistics(first) and annotations.has_frozen_statistics(second)


def test_batch_norm_whose_statistics_are_outputs():
    text = """g (float[4,2,3] x) => (float[4,2,3] y, float[2] m2, float[2] v2) {
        y, m2, v2 = BatchNormalization<training_mode=1>(x, s, b, m, v)
    }"""
    proto, x = cases.parse(text, **NORM), cases.random(4, 2, 3)
    for got, want in zip(cases.run(cases.prepared(proto), x), cases.run(proto, x), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_layer_norm_written_as_batch_norm_ignores_the_mode():
    text = """g (float[1,6] x) => (float[1,6] y) {
        t = Reshape(x, columns)
        m = ReduceMean<axes=[0,2,3], keepdims=0>(t)
        squares = Mul(t, t)
        v = ReduceMean<axes=[0,2,3], keepdims=0>(squares)
        size = Shape(m)
        s = Expand(one, size)
        n = BatchNormalization(t, s, s, m, v)
        y = Reshape(n, rows)
    }"""
    proto = cases.parse(text, columns=[1, 1, 6, 1], rows=[1, 6], one=np.float32(1))
    model, x = cases.prepared(proto), cases.random(3, 6)
    assert annotations.has_frozen_statistics(next(n for n in model.graph if n.op_type == "BatchNormalization"))
    assert not cases.parameters(model)
    want = np.concatenate([cases.run(proto, row[None])[0] for row in x])
    np.testing.assert_allclose(cases.run(model, x)[0], want, atol=1e-5)


def test_dropout_loses_its_mode():
    text = "g (float[1,9] x) => (float[1,9] y) { t, mask = Dropout(x, ratio, on) y = Dropout(t, zero, on) }"
    model = cases.prepared(cases.parse(text, ratio=np.float32(0.25), zero=np.float32(0), on=True))
    assert cases.operators(model) == ["Dropout", "Identity"]
    x = cases.random(2, 9)
    np.testing.assert_array_equal(cases.run(model, x)[0], x)


@pytest.mark.parametrize(
    ("body", "rescale"),
    [
        ("bits = Less(r, keep) f = Cast<to=1>(bits) mask = Div(f, keep) y = Mul(x, mask)", 1),
        ("bits = Less(r, keep) mask = Cast<to=1>(bits) y = Mul(mask, x)", 0),
        ("t = Add(keep, r) mask = Floor(t) scaled = Div(x, keep) y = Mul(scaled, mask)", 1),
    ],
)
def test_stochastic_depth_becomes_one_node(body, rescale):
    text = f"g (float[2,3,4] x) => (float[2,3,4] y) {{ r = RandomUniform<shape=[2,1,1]>() {body} }}"
    model = cases.prepared(cases.parse(text, keep=np.float32(0.8)))
    node = model.graph.node(0)
    assert (node.op_type, node.attributes["rescale"].value) == ("DropPath", rescale)
    assert node.attributes["ratio"].value == pytest.approx(0.2)
    x = cases.random(5, 3, 4)
    np.testing.assert_array_equal(cases.run(model, x)[0], x)


BRANCHES = """g (float[N,L,1] x) => (float[N,L] y) {
    shape = Shape(x)  size = Gather(shape, axis)  is_one = Equal(size, one)
    y = If(is_one) <
        then_branch = a () => (float[N,L] squeezed) { squeezed = Squeeze<axes=[2]>(x) },
        else_branch = b () => (float[N,L] summed) { summed = ReduceSum<axes=[2], keepdims=0>(x) }
    >
}"""


def test_a_branch_on_a_fixed_size_is_inlined():
    model = cases.prepared(cases.parse(BRANCHES, 11, axis=[2], one=[1]))
    assert cases.operators(model) == ["Squeeze", "Identity"]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_branch_on_a_free_size_is_refused(axis):
    with pytest.raises(CometError, match="operator If"):
        cases.prepared(cases.parse(BRANCHES, 11, axis=[axis], one=[1]))


def test_sequences_become_tensors():
    text = """g (float[N,5] x) => (float[N,3] y) {
        parts = SplitToSequence<axis=1>(x, two)
        a = SequenceAt(parts, zero)  b = SequenceAt(parts, two)
        start = SequenceConstruct(b)  both = SequenceInsert(start, a)
        y = ConcatFromSequence<axis=1>(both)
    }"""
    x = cases.random(2, 5)
    np.testing.assert_array_equal(cases.run(cases.prepared(cases.parse(text, zero=0, two=2)), x)[0], x[:, [4, 0, 1]])


def test_annotations_survive_saving():
    text = "g (float[1,2,3] x) => (float[3,2] y) { t = Transpose<perm=[0,2,1]>(x) f = Reshape(t, s) y = Mul(f, w) }"
    model = ir.from_proto(ir.to_proto(cases.prepared(cases.parse(text, s=[3, 2], w=(2,)))))
    values = ir.convenience.create_value_mapping(model.graph)
    assert annotations.sizes(values["f"]) == ((3, 0), (0, 2))
    assert annotations.role(values["w"]) == "parameter" and annotations.role_reason(values["w"])
