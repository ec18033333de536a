"""How the pipeline reports a pass that goes wrong."""

import onnx
import pytest
from onnx_cases import parse, prepared

from comet_graph import CometError
from comet_graph.errors import InternalError
from comet_graph.passes import pipeline
from comet_graph.settings import Settings

NET = "g (float[n,4] x) => (float[n,4] y) { h = MatMul(x, w)  y = Relu(h) }"


def plan_with(monkeypatch, name, replacement):
    replacement.__name__ = name
    monkeypatch.setattr(pipeline, name, replacement)
    return pipeline.make_plan(prepared(parse(NET, w=(4, 4))), Settings())


@pytest.mark.parametrize("name", ["untie_weights", "fuse_padding", "form_regions"])
def test_a_bug_is_reported_as_ours_with_the_name_of_its_pass(monkeypatch, name):
    with pytest.raises(
        InternalError, match=f"^the model: the pass {name} failed .KeyError.*bug in comet-graph"
    ) as caught:
        plan_with(monkeypatch, name, lambda _: {}["absent"])
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_refusal_stays_a_refusal(monkeypatch):
    def refuse(_):
        raise CometError("the model has no weights.")

    with pytest.raises(CometError, match=r"^the model: the model has no weights\.$") as caught:
        plan_with(monkeypatch, "fuse_padding", refuse)
    assert not isinstance(caught.value, InternalError)


def test_the_tests_notice_a_pass_that_breaks_the_graph(monkeypatch):
    with pytest.raises(AssertionError, match=r"after fuse_padding: .*reads h before"):
        plan_with(monkeypatch, "fuse_padding", lambda editor: editor.graph.remove(editor.graph[0]))


def test_a_weight_of_text_is_the_models_fault():
    model = parse(NET, w=(4, 4))
    model.graph.initializer[0].data_type = onnx.TensorProto.STRING
    with pytest.raises(CometError, match="type STRING: value 'w'"):
        prepared(model)
