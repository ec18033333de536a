"""The exported folder: its files, its safety, and the first format version."""

import json
import runpy
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from region_cases import distance, gradients, resnet

import comet_graph

FIXTURE = Path(__file__).parents[1] / "fixtures" / "folder_v1"


@pytest.fixture
def folder(tmp_path):
    resnet().rewrite(tmp_path, out=tmp_path / "out")
    return tmp_path / "out"


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return torch.tensor(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def test_rewritten_graph_runs_and_strips_to_the_exported_one(folder, tmp_path):
    twin, rewritten = resnet(), onnx.load(folder / "rewritten.onnx")
    onnx.checker.check_model(rewritten, full_check=True)
    wanted = twin.plain().eval()(twin.batch()).detach()
    torch.testing.assert_close(run_onnx(folder / "rewritten.onnx", twin.batch()), wanted, rtol=1e-4, atol=1e-4)
    codes = [node for node in rewritten.graph.node if node.op_type == "Compress"]
    planned = json.loads((folder / "plan.json").read_text())["edges"]
    assert [node.input[0] for node in codes] == [edge["name"] for edge in planned if edge["action"] == "compress"]
    comet_graph.export_onnx(comet_graph.load(folder), tmp_path / "back.onnx")
    others = [node.op_type for node in rewritten.graph.node if "ompress" not in node.op_type]
    assert [node.op_type for node in onnx.load(tmp_path / "back.onnx").graph.node] == others


def test_export_onnx_has_the_trained_weights(folder, tmp_path):
    net, x = comet_graph.load(folder), resnet().batch()
    gradients(net, x)
    torch.optim.SGD(net.parameters(), 0.1).step()
    comet_graph.export_onnx(net, tmp_path / "trained.onnx")
    torch.testing.assert_close(run_onnx(tmp_path / "trained.onnx", x), net.eval()(x).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("opening", ["load", "model.py"])
def test_version_1_still_opens(opening):
    net = comet_graph.load(FIXTURE) if opening == "load" else runpy.run_path(str(FIXTURE / "model.py"))["Model"]()
    twin = resnet()
    plain, x = twin.plain(), twin.batch()
    plain.load_state_dict(net.state_dict())
    wanted = gradients(plain, x)
    with comet_graph.exact(net):
        assert distance(gradients(net, x), wanted) < 1e-4
    assert 1e-4 < distance(gradients(net, x), wanted) < 0.4


def test_load_runs_no_code_and_warns_of_edits(folder, tmp_path):
    (folder / "model.py").write_text("raise SystemExit")
    with pytest.warns(comet_graph.CometWarning, match="was edited"):
        assert comet_graph.load(folder).input_names == ("x",)
    with pytest.raises(comet_graph.CometError, match="edits would be lost"):
        resnet().rewrite(tmp_path, out=folder)


def test_names_stay_text(tmp_path):
    resnet().rewrite(tmp_path)
    model = onnx.load(tmp_path / "twin.onnx")
    hostile = '\'"""\n); raise SystemExit #\\ é\u2028'
    renamed = {"x": "class", "w0": f"training.{hostile}", "w1": "forward", "w2": "a..b", "conv0": hostile, "conv4": "w"}
    for node in model.graph.node:
        node.input[:], node.output[:] = ([renamed.get(n, n) for n in names] for names in (node.input, node.output))
    for item in (*model.graph.initializer, *model.graph.input):
        item.name = renamed.get(item.name, item.name)
    onnx.save(model, tmp_path / "odd.onnx")
    comet_graph.rewrite(tmp_path / "odd.onnx", out=tmp_path / "odd")
    net, x = runpy.run_path(str(tmp_path / "odd" / "model.py"))["Model"](), resnet().batch()
    torch.testing.assert_close(net(x), resnet().plain()(x), rtol=1e-4, atol=1e-4)
    assert f"training.{hostile}" in net.state_dict()
    assert net.get_parameter(f"training.{hostile}").shape == (8, 3, 3, 3)
    net.load_state_dict(net.state_dict())


def test_only_our_folders_are_replaced_and_added_files_stay(folder, tmp_path):
    (folder / "notes.txt").write_text("mine")
    resnet().rewrite(tmp_path, out=folder, policy="fixed")
    assert (folder / "notes.txt").read_text() == "mine"
    assert comet_graph.load(folder).policy.name == "fixed"
    (folder / "plan.json").write_text("{}")
    with pytest.raises(comet_graph.CometError, match="already exists"):
        resnet().rewrite(tmp_path, out=folder)


def test_a_failed_write_changes_nothing(folder, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(comet_graph.CometError, match="No space left"):
        resnet().rewrite(tmp_path, out=folder, policy="fixed")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("name", ["plan.json", "rewritten.onnx", "weights.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut"])
def test_damaged_files_are_named(tmp_path, name, damage):
    path = shutil.copytree(FIXTURE, tmp_path / "copy") / name
    content = path.read_bytes()
    path.unlink() if damage == "missing" else path.write_bytes(content[: len(content) // 2 * (damage == "cut")])
    with pytest.raises(comet_graph.CometError, match=name):
        comet_graph.load(path.parent)


def test_a_newer_format_is_refused(folder):
    summary = json.loads((folder / "plan.json").read_text())
    (folder / "plan.json").write_text(json.dumps(summary | {"version": 2}))
    with pytest.raises(comet_graph.CometError, match=r"version 2.*Upgrade"):
        comet_graph.load(folder)


def train_a_little(folder):
    weights = safetensors.torch.load_file(folder / "weights.safetensors")
    weights["w0"] = weights["w0"] + 1e-6
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    return weights["w0"]


@pytest.mark.parametrize("released", [False, True])
def test_changed_weights_are_never_replaced(folder, tmp_path, released):
    if released:
        shutil.copytree(FIXTURE, folder, dirs_exist_ok=True)
        resnet().rewrite(tmp_path, out=shutil.copytree(FIXTURE, tmp_path / "untouched"))
    trained = train_a_little(folder)
    for _ in range(2):  # also after the folder was planned again from itself
        with pytest.raises(comet_graph.CometError, match=r"weights\.safetensors was edited"):
            resnet().rewrite(tmp_path, out=folder)
        comet_graph.rewrite(folder, out=folder, policy="fixed")
        assert comet_graph.load(folder).get_parameter("w0").equal(trained)
    (folder / "weights.safetensors").rename(folder / "mine.safetensors")
    resnet().rewrite(tmp_path, out=folder)


def test_a_changed_graph_is_never_replaced(folder, tmp_path):
    model = onnx.load(folder / "rewritten.onnx")
    model.doc_string = "mine"
    onnx.save(model, folder / "rewritten.onnx")
    with pytest.raises(comet_graph.CometError, match=r"rewritten\.onnx was edited"):
        resnet().rewrite(tmp_path, out=folder)
