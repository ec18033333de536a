"""Generic operators against ONNX's own cases, onnxruntime and plain PyTorch."""

import random
import runpy
import types
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from lowering_helpers import parse, run_onnxruntime
from onnx.backend.test.loader import load_model_tests

import comet_graph
from comet_graph.ir import annotations, generic
from comet_graph.runtime import operators as op

PLAIN_TYPES = {"float32", "float64", "float16", "int64", "int32", "int8", "uint8", "bool"}

# ONNX's cases that are refused: those with one of these operators, and two for their attributes.
REFUSED_OPERATORS = {
    *("Adagrad", "Adam", "Momentum", "ArrayFeatureExtractor", "Binarizer", "TreeEnsemble", "TfIdfVectorizer"),
    *("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "Pack", "Unpack"),
    *("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear", "DequantizePacked"),
    *("If", "Loop", "Scan", "OptionalGetElement", "OptionalHasElement"),
    *("FlexAttention", "ImageDecoder", "MelWeightMatrix"),
}
REFUSED_CASES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_roialign_mode_max",
}
NEWEST_OPSET = 29  # that the lists above cover


def first_node(body, inputs="float[2] x", opset=18):
    model = ir.from_proto(parse(f"g ({inputs}) => (float[?] y) {{ {body} }}", opset))
    return model.graph[0]


def call_emitted(node, *inputs, training=False):
    scope = {"op": op, "torch": torch, "self": types.SimpleNamespace(training=training), "inputs": inputs}
    return eval(generic.emit(node, ["None" if x is None else f"inputs[{i}]" for i, x in enumerate(inputs)]), scope)


@pytest.fixture(scope="module")
def onnx_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    plain = [
        case
        for case in cases
        if case.data_sets
        and not any(word in case.name for word in ("random", "bernoulli", "multinomial", "training"))
        and all(
            getattr(getattr(x, "dtype", None), "name", "") in PLAIN_TYPES for side in case.data_sets[0] for x in side
        )
    ]
    if not plain:
        pytest.skip("this release of onnx keeps its cases in files")
    return sorted(plain, key=lambda case: case.name)


def may_be_refused(case):
    is_newer = any(opset.version > NEWEST_OPSET for opset in case.model.opset_import)
    return is_newer or case.name in REFUSED_CASES or REFUSED_OPERATORS & {x.op_type for x in case.model.graph.node}


def assert_pass(cases, run):
    for case in cases:
        inputs, wanted = case.data_sets[0]
        feeds = {info.name: torch.tensor(np.array(x)) for info, x in zip(case.model.graph.input, inputs, strict=False)}
        try:
            results = run(case.model, feeds)
        except comet_graph.CometError as error:
            assert may_be_refused(case), f"{case.name}: {error}"
            continue
        for y, want in zip(results, wanted, strict=True):
            slack = 1e-2 if want.dtype == np.float16 else 1e-5
            expected = torch.tensor(np.array(want))
            torch.testing.assert_close(y, expected, rtol=max(slack, 1e-3), atol=slack, equal_nan=True, msg=case.name)


def test_emitted_calls_pass_onnxs_cases(onnx_cases):
    def run(proto, feeds):
        model = ir.from_proto(proto)
        generic.check_supported(model)
        values = {name: torch.tensor(value.const_value.numpy()) for name, value in model.graph.initializers.items()}
        values |= feeds
        for node in model.graph:
            inputs = [None if value is None else values[value.name] for value in node.inputs]
            generic.evaluate(node, inputs)  # refuses what depends on the shapes
            results = call_emitted(node, *inputs)
            names = [value.name for value in node.outputs]
            values.update(zip(names, results if len(names) > 1 else [results], strict=True))
        return [values[value.name] for value in model.graph.outputs]

    assert_pass([case for case in onnx_cases if "expanded" not in case.name], run)


@pytest.mark.filterwarnings("ignore")
def test_rewritten_modules_pass_a_sample_of_onnxs_cases(onnx_cases, tmp_path):
    def run(proto, feeds):
        onnx.save(proto, tmp_path / "case.onnx")
        net = comet_graph.rewrite(tmp_path / "case.onnx").eval()
        results = net(*(feeds[name] for name in net.input_names))
        return results if isinstance(results, tuple) else [results]

    assert_pass(random.Random(0).sample(onnx_cases, 80), run)


@pytest.mark.parametrize(
    ("name", "gates", "options"),
    [
        ("RNN", 1, ""),
        ("RNN", 1, ', activations=["LeakyRelu", "Relu"], activation_alpha=[0.3, 0.0], clip=0.7'),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip=0.7"),
        ("LSTM", 4, ", input_forget=1"),
    ],
)
@pytest.mark.parametrize("has_lengths", [False, True])
def test_recurrent_layers_match_onnxruntime(name, gates, options, has_lengths):
    torch.manual_seed(0)
    x, w, r = torch.randn(5, 3, 4), torch.randn(2, gates * 2, 4), torch.randn(2, gates * 2, 2)
    b, h, lengths = torch.randn(2, gates * 4), torch.randn(2, 3, 2), torch.tensor([5, 1, 3], dtype=torch.int32)
    call = f'{name} <hidden_size=2, direction="bidirectional"{options}> (x, w, r, b, {"n" * has_lengths}, h)'
    proto = parse(f"""g (float[5,3,4] x, float[2,?,4] w, float[2,?,2] r, float[2,?] b, int32[3] n, float[2,3,2] h)
        => (float[?,?,?,?] y, float[?,?,?] last)
        {{ y, last = {call} }}""")
    inputs = [x, w.requires_grad_(), r, b, lengths if has_lengths else None, h]
    results = generic.evaluate(ir.from_proto(proto).graph[0], inputs)
    torch.testing.assert_close(results, run_onnxruntime(proto, [x, w.detach(), r, b, lengths, h]), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(results[0].sum(), w)[0].any()
    shapes = generic.evaluate(ir.from_proto(proto).graph[0], [t if t is None else t.to("meta") for t in inputs])
    assert [y.shape for y in shapes] == [y.shape for y in results]


@pytest.mark.parametrize("seed", range(20))
def test_slice_matches_onnxruntime(seed):
    choose = random.Random(seed)
    bounds = [torch.tensor([choose.randint(-9, 9)]) for _ in range(2)]
    inputs = [torch.randn(2, 6), *bounds, torch.tensor([-1]), torch.tensor([choose.choice([-3, -1, 1, 2])])]
    text = (
        "g (float[2,6] x, int64[1] s, int64[1] e, int64[1] a, int64[1] t) => (float[2,?] y) { y = Slice (x,s,e,a,t) }"
    )
    torch.testing.assert_close([op.Slice(*inputs)], run_onnxruntime(parse(text), inputs))


def test_batch_normalization_trains_like_torch_unless_frozen():
    node = first_node("y = BatchNormalization <momentum=0.75> (x, x, x, x, x)")
    layer, x = torch.nn.BatchNorm2d(3, momentum=0.25), torch.randn(4, 3, 2, 2)
    inputs = [x, layer.weight, layer.bias, torch.zeros(3), torch.ones(3)]
    torch.testing.assert_close(call_emitted(node, *inputs, training=True), layer(x))
    annotations.set_frozen_statistics(node)
    torch.testing.assert_close(call_emitted(node, *inputs, training=True), layer.eval()(x))
    torch.testing.assert_close(inputs[3:], [layer.running_mean, layer.running_var])


def test_dropout_and_drop_path_follow_training():
    x = torch.ones(400, 3)
    dropout = first_node("y = Dropout (x, x)")
    drop_path = first_node("y = comet.DropPath <ratio=0.25, rescale=1> (x)")
    assert call_emitted(dropout, x, torch.tensor(0.25)).equal(x) and call_emitted(drop_path, x).equal(x)
    torch.manual_seed(0)
    y = call_emitted(dropout, x, torch.tensor(0.25), training=True)
    torch.manual_seed(0)
    assert y.equal(torch.nn.functional.dropout(x, 0.25))
    y = call_emitted(drop_path, x, training=True)
    assert y.equal(y[:, :1].expand_as(y)) and y.unique().tolist() == pytest.approx([0, 4 / 3])


def test_calls_spell_out_what_changed_between_opsets():
    assert generic.emit(first_node("y = DFT (x)", opset=17), ["x"]) == "op.DFT(x, axis=1)"
    assert generic.emit(first_node("y = DFT (x)", opset=20), ["x"]) == "op.DFT(x)"
    assert generic.emit(first_node("y = ReduceMax <axes=[1]> (x)", opset=13), ["x"]) == "op.ReduceMax(x, axes=[1])"
    assert generic.emit(first_node("y, z = Split (x)", opset=13), ["x"]) == "op.Split(x, outputs=2)"


def test_text_from_the_model_stays_text():
    node = first_node("y = Einsum (x)")
    node.attributes.add(ir.AttrString("equation", "')\nimport os"))
    assert generic.emit(node, ["x"]) == 'op.Einsum(x, equation="\')\\nimport os")'
    node.attributes.add(ir.AttrInt64("a=print(1), b", 1))
    with pytest.raises(comet_graph.CometError, match="attribute"):
        generic.emit(node, ["x"])


def test_one_refusal_names_everything():
    text = """g (float[2] x, string[2] s) => (float[2] y) {
        [a] p = vendor.Relu (x)  [b] q = Pad <mode="mirror"> (p, x)  [c] r = Cast <to=12> (q)
        [d] t = Relu <slope=1> (r)  [e] u = Add (t)  [f] y = QuantizeLinear (u, x) }"""
    with pytest.raises(comet_graph.CometError) as refusal:
        generic.check_supported(ir.from_proto(parse(text)))
    for word in ("STRING", "vendor::Relu", "'mirror'", "UINT32", "'slope'", "before quantisation"):
        assert word in str(refusal.value)
    assert all(f"node '{name}'" in str(refusal.value) for name in "abcdef")


def test_shape_results_follow_the_data_to_its_device():
    x = torch.empty(2, 3, device="meta")
    shape = op.Shape(x)
    assert shape.is_cpu and op.Concat(op.ConstantOfShape(shape), x, axis=0).is_meta
    assert op.Reshape(x, op.Gather(shape, torch.tensor([1, 0]))).shape == (3, 2)


@pytest.mark.parametrize(
    "call",
    [f"{name} (a)" for name in ("Relu", "Sigmoid", "Exp", "Sqrt", "Erf", "Log", "Neg", "Softmax", "ReduceMax", "Abs")]
    + [f"{name} ({inputs})" for name in ("Add", "Mul", "Div", "MatMul", "Pow") for inputs in ("a, b", "a, c", "c, a")],
)
def test_backward_reads_is_what_autograd_saves(call):
    node = first_node(f"y = {call}", "float[3,3] a, float[3,3] b, float[3,3] c")
    inputs = [(torch.rand(3, 3) + 1).requires_grad_(value.name != "c") for value in node.inputs]
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.data_ptr()), lambda x: x):
        tensors = inputs + generic.evaluate(node, inputs)
    kept = {
        value.name for value, x in zip([*node.inputs, *node.outputs], tensors, strict=True) if x.data_ptr() in saved
    }
    assert {value.name for value in generic.backward_reads(node, lambda value: value.name != "c")} == kept


def test_the_reference_page_is_current():
    maker = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_operators.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "run: python docs/make_operators.py"
