"""Damaged and hostile ONNX files: one clear refusal each, and nothing but CometError."""

import contextlib
import random
import warnings

import numpy as np
import onnx
import onnx_cases as cases
import pytest

from comet_graph.errors import CometError, InternalError
from comet_graph.importers import read
from comet_graph.importers.onnx import file, structure
from comet_graph.passes.pipeline import prepare

NET = """g (float[1,2,4,4] x) => (float[1,3] y) {
    [conv] c = Conv<pads=[1,1,1,1]>(x, w)
    n = BatchNormalization(c, scale, bias, mean, var)
    r = Relu(n)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    shape = Constant<value=int64[2] {1, 8}>()
    f = Reshape(p, shape)
    d = Dropout(f)
    y = Gemm<transB=1>(d, fc)
}"""


def net(**changes):
    weights = {"w": (2, 2, 3, 3), "scale": (2,), "bias": (2,), "mean": (2,), "var": cases.ones(2), "fc": (3, 8)}
    return cases.parse(NET, **weights | changes)


def load(path, contents, **options):
    path.write_bytes(contents if isinstance(contents, bytes) else contents.SerializeToString())
    return prepare(read(path), **options)


def refusal(tmp_path, contents, **options):
    with pytest.raises(CometError, match=r"model\.onnx") as caught:
        load(tmp_path / "model.onnx", contents, **options)
    assert not isinstance(caught.value, InternalError), "only the catch-all noticed"
    return str(caught.value)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"", "empty"),
        (net().SerializeToString()[:300], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04rest", "archive"),
        (onnx.ModelProto(ir_version=8).SerializeToString(), "no graph"),
    ],
    ids=["empty", "truncated", "lfs", "html", "zip", "no graph"],
)
def test_files_that_are_not_models(tmp_path, contents, expected):
    assert expected in refusal(tmp_path, contents)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[first] a = Add(x, y) [second] y = Relu(a)", ["cycle", "'first'", "'second'"]),
        ("y = Add(x, ghost)", ["'ghost'", "nothing defines"]),
        ("y = Relu(x) y = Tanh(x)", ["'y'", "already defined"]),
        ("z = Relu(x)", ["output 'y'"]),
        ("a = Frobnicate(x) y = local.Twiddle(a)", ["Frobnicate", "local::Twiddle"]),
        ("[soft] y = Softmax<axes=1>(x)", ["'soft'", "'axes'", "Did you mean 'axis'"]),
        ("y = Softmax<axis=1.5>(x)", ["'axis'", "INT"]),
        ("y = Cast(x)", ["lacks the attribute 'to'"]),
        ("y = Add(x)", ["1 inputs"]),
        ("y = Gelu(x)", ["does not exist", "opset 17"]),
    ],
)
def test_broken_graphs(tmp_path, body, expected):
    message = refusal(tmp_path, cases.parse(f"g (float[1,2] x) => (float[1,2] y) {{ {body} }}"))
    assert all(part in message for part in expected), message


def test_weights_that_do_not_fit(tmp_path):
    message = refusal(tmp_path, net(w=(2, 5, 3, 3)))
    assert "'conv'" in message and "[2, 5, 3, 3]" in message
    assert "BatchNormalization" in refusal(tmp_path, net(scale=(5,)))
    short = net()
    short.graph.initializer[0].raw_data = b"\0" * 12
    assert "tensor 'w' does not fit" in refusal(tmp_path, short)


def test_missing_input_shape(tmp_path):
    shapeless = net()
    shapeless.graph.input[0].type.tensor_type.ClearField("shape")
    assert "--input-shape x=" in refusal(tmp_path, shapeless)
    model = load(tmp_path / "m.onnx", shapeless, input_shapes={"x": (1, 2, 4, 4)})
    assert cases.run(model, cases.random(5, 2, 4, 4))[0].shape == (5, 3)


def test_opsets_out_of_range(tmp_path):
    text = "g (float[1,2] x) => (float[1,2] y) { y = Add(x, x) }"
    assert "oldest supported is 7" in refusal(tmp_path, cases.parse(text, opset=6))
    assert "opset 999" in refusal(tmp_path, cases.parse(text, opset=999))


def test_other_sources(tmp_path):
    (tmp_path / "weights.pt").write_bytes(b"PK\x03\x04")
    (tmp_path / "net.caffemodel").write_bytes(b"x")
    expected = {"weights.pt": "wrap", "net.caffemodel": "--weights", "absent.onnx": "no such file", "": "folder"}
    for name, words in expected.items():
        with pytest.raises(CometError, match=words):
            read(tmp_path / name)
    with pytest.raises(CometError, match="resnet18"):
        read("resnet19")


@pytest.fixture
def external(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    onnx.save(net(), folder / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    return folder


def relocate(folder, location):
    proto = onnx.load(folder / "model.onnx", load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == "location").value = location
    return proto


def test_external_data(external):
    x = cases.random(1, 2, 4, 4)
    model = prepare(read(external / "model.onnx"))
    (external / "data").unlink()
    np.testing.assert_allclose(cases.run(model, x)[0], cases.run(net(), x)[0], rtol=1e-5)


def test_external_data_linked_into_a_download_cache(external, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(external / name)
    assert "w" in read(snapshot / "model.onnx").graph.initializers


def test_bad_external_data(external, tmp_path):
    outside = tmp_path / "outside"
    outside.write_bytes((external / "data").read_bytes())
    (external / "link").symlink_to(outside)
    for location in ("../outside", str(outside), "link"):
        assert "outside the model's folder" in refusal(external, relocate(external, location))
    assert "is missing" in refusal(external, relocate(external, "absent"))
    (external / "short").write_bytes(b"1234")
    assert "truncated" in refusal(external, relocate(external, "short"))


def with_functions(bodies):
    header = '<domain: "local", opset_import: ["" : 14, "local" : 1]>'
    functions = "\n".join(f"{header} F{k} (a) => (b) {{ {body} }}" for k, body in enumerate(bodies))
    return cases.parse("g (float[1,2] x) => (float[1,2] y) { y = local.F0(x) }\n" + functions)


def test_local_functions_are_inlined(tmp_path):
    model = load(tmp_path / "m.onnx", with_functions(["t = local.F1(a) b = local.F1(t)", "b = Tanh(a)"]))
    assert cases.operators(model) == ["Tanh", "Tanh"] and not model.functions


def test_limits(tmp_path, monkeypatch):
    assert "cycle" in refusal(tmp_path, with_functions(["b = local.F1(a)", "b = local.F0(a)"]))
    doubling = [f"t = local.F{k + 1}(a) b = local.F{k + 1}(t)" for k in range(20)]
    assert "200,000" in refusal(tmp_path, with_functions([*doubling, "b = Relu(a)"]))
    nested = [f"b = local.F{k + 1}(a)" for k in range(40)]
    assert "nest deeper" in refusal(tmp_path, with_functions([*nested, "b = Relu(a)"]))
    monkeypatch.setattr(structure, "MAX_NODES", 5)
    assert "more nodes" in refusal(tmp_path, net())
    monkeypatch.setattr(file, "MAX_FILE_BYTES", 100)
    assert "save_as_external_data" in refusal(tmp_path, net())


def test_a_huge_constant_is_not_computed(tmp_path):
    text = """g (float[1,1] x) => (float[1,1] y) {
        big = ConstantOfShape(shape)  total = ReduceSum(big)  y = Add(x, total)
    }"""
    model = load(tmp_path / "m.onnx", cases.parse(text, shape=[10**6, 10**6]))
    assert "ConstantOfShape" in cases.operators(model)


def damage_bytes(rng):
    data = bytearray(net().SerializeToString())
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data))
        data[place : place + rng.choice((1, 1, 1, 0, 4))] = rng.randbytes(1)
    return bytes(data)


def damage_graph(rng):
    proto = net()
    graph, number = proto.graph, rng.choice((0, -1, -7, 1, 3, 2**31, 2**62))
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    names = ["", "x", "w", *(n.output[0] for n in graph.node)]
    match rng.randrange(8):
        case 0:
            node.op_type = rng.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
        case 1:
            node.input[:] = rng.choices(names, k=rng.choice((len(node.input), 1, 2)))
        case 2:
            attribute = rng.choice([a for n in graph.node for a in n.attribute])
            attribute.i, attribute.ints[:] = number, [number] * rng.choice((len(attribute.ints), 1))
        case 3:
            tensor.dims[0] = number
        case 4:
            tensor.data_type = rng.randrange(30)
        case 5:
            rng.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = number
        case 6:
            graph.node[4].attribute[0].t.int64_data[rng.randrange(2)] = number
        case 7:
            proto.opset_import[0].version = rng.randrange(30)
    return proto


@pytest.mark.parametrize("damage", [damage_bytes, damage_graph])
def test_fuzzing_raises_only_comet_errors(tmp_path, damage):
    accepted = 0
    for seed in range(200):
        with contextlib.suppress(CometError), warnings.catch_warnings(action="ignore"):
            load(tmp_path / "m.onnx", damage(random.Random(seed)))
            accepted += 1
    assert 0 < accepted < 200
