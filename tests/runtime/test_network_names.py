"""Names from a model file stay distinct, and stay text."""

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from onnx import TensorProto, helper, numpy_helper

import comet_graph
from comet_graph.cli import main

BELL = "\x1b]0;title\x07\x9b"


def chain(folder, weights, tag=""):
    """x @ w, for each weight in turn, with a table added to the input."""
    values = [f"x{tag}", *(f"h{index}{tag}" for index in range(len(weights) + 1))]
    nodes = [helper.make_node("Add", [values[0], "mask"], [values[1]])]
    nodes += [helper.make_node("MatMul", [x, w], [y]) for x, w, y in zip(values[1:], weights, values[2:], strict=False)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 32]) for name in (values[0], values[-1]))
    arrays = {"mask": np.arange(32, dtype=np.float32), **weights}
    graph = helper.make_graph(nodes, "chain", [x], [y], [numpy_helper.from_array(a, n) for n, a in arrays.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "chain.onnx")
    return folder / "chain.onnx"


@pytest.mark.parametrize(
    "names", [["a.", "a._", "a.__"], ["a._", "a."], [".", "_.", "._", "_._"], ["a", "a.b"], ["_constant0", "w"]]
)
def test_similar_names_stay_separate_weights(tmp_path, names):
    weights = {name: (torch.randn(32, 32) / 6).numpy() for name in names}
    net = comet_graph.rewrite(chain(tmp_path, weights), tmp_path / "out")
    x = torch.randn(3, 32)
    want = np.linalg.multi_dot([x.numpy() + np.arange(32, dtype=np.float32), *weights.values()])
    loaded = comet_graph.load(tmp_path / "out")
    loaded.load_state_dict(net.state_dict())
    assert len(net.state_dict()) == len(names)
    for module in (net, loaded):
        np.testing.assert_allclose(module(x).detach(), want, atol=1e-3)


def test_the_name_that_safetensors_reserves_is_refused_before_writing(tmp_path):
    with pytest.raises(comet_graph.CometError, match=r"'__metadata__'\. Rename"):
        comet_graph.rewrite(chain(tmp_path, {"__metadata__": np.eye(32, dtype=np.float32)}), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_control_characters_are_spelt_out(tmp_path):
    path = chain(tmp_path, {f"{name}{BELL}": np.eye(32, dtype=np.float32) for name in "vw"}, BELL)
    net = comet_graph.rewrite(path)
    net(torch.randn(64, 32)).sum().backward()
    commands = [["rewrite", "-o", str(tmp_path / "out")], ["plan"], ["plan", "--output", "none"]]
    texts = [CliRunner().invoke(main, [*command, str(path)], color=True).output for command in commands]
    for text in [*texts[:2], str(comet_graph.report(net)), repr(net), str(comet_graph.CometError(BELL))]:
        assert "title" in text
    for text in [*texts, str(comet_graph.report(net)), repr(net), str(comet_graph.CometWarning(BELL))]:
        assert text.replace("\n", "").isprintable()
