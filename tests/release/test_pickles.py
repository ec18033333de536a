"""Modules saved whole with `torch.save`, by the first release and by this one."""

import io
import pickle
import runpy
import sys
import types
from pathlib import Path

import pytest
import torch
from region_cases import loss_of, resnet

import comet_graph
from comet_graph import migrations
from comet_graph.wrapping.stand_in import session_of

FIXTURES = Path(__file__).parents[1] / "fixtures"


def opened(name):
    return torch.load(FIXTURES / name, weights_only=False)


def assert_same_bounds(net, released_state):
    state = comet_graph.compression_state(net)
    assert state["steps"] == released_state["steps"] == 3
    assert {name: bound[:3] for name, bound in state["bounds"].items()} == released_state["bounds"]
    comet_graph.restore_compression(net, released_state)
    assert comet_graph.compression_state(net) == state


def assert_trains_on(stored):
    net, optimizer, x = stored["net"], stored["optimizer"], stored["x"]
    assert net.training and net.note == "the user's own attribute"
    with torch.no_grad():
        torch.testing.assert_close(net.eval()(x), stored["y"], rtol=1e-4, atol=1e-5)
    before = [weight.detach().clone() for weight in net.train().parameters()]
    comet_graph.attach(net, optimizer)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(net(x)).backward()
        optimizer.step()
    assert not any(torch.equal(*pair) for pair in zip(before, net.parameters(), strict=True))


@pytest.mark.parametrize("name", ["rewritten", "rewritten_comet"])
def test_a_released_rewritten_module_opens_whole(name, tmp_path):
    stored = opened(f"pickles_v1/{name}.pt")
    assert_same_bounds(stored["net"], stored["state"])
    assert_trains_on(stored)
    comet_graph.export_onnx(stored["net"], tmp_path / "trained.onnx")
    torch.testing.assert_close(
        comet_graph.rewrite(tmp_path / "trained.onnx").eval()(stored["x"]), stored["net"].eval()(stored["x"])
    )


@pytest.mark.parametrize("release", ["pickles_v1", "pickles_v2"])
def test_a_released_pickle_of_an_imported_model_py_trains(release, monkeypatch):
    module = types.ModuleType("model")
    module.Model = runpy.run_path(str(FIXTURES / "folder_v1" / "model.py"), run_name="model")["Model"]
    monkeypatch.setitem(sys.modules, "model", module)
    stored = opened(f"{release}/imported.pt")
    net = stored["net"]
    state = comet_graph.compression_state(net)
    released = migrations.current_compression_state(stored["state"])
    for key in ("seed", "forwards", "steps", "bounds", "history", "given_up", "comet"):
        assert state[key] == released[key], key
    assert state["noise"]["shares"] == released["noise"]["shares"] != []
    for _ in range(6):
        net.zero_grad()
        loss_of(net(torch.randn(4, 3, 12, 12))).backward()
    assert all(weight.grad.any() for weight in net.parameters())
    assert names_of_ours_in(pickle.dumps(net)) == set()


def test_a_released_wrapped_module_opens_whole(tmp_path):
    stored = opened("pickles_v1/wrapped.pt")
    net = stored["net"]
    assert isinstance(net, torch.nn.Sequential) and session_of(net).settings.noise_share == 0.02
    assert_same_bounds(net, stored["state"])
    comet_graph.export_onnx(net, tmp_path / "wrapped.onnx")
    torch.testing.assert_close(comet_graph.rewrite(tmp_path / "wrapped.onnx").eval()(stored["x"]), stored["y"])
    net(stored["x"])
    used = {edge.name.partition("/")[0]: edge.bound for edge in comet_graph.report(net) if edge.action == "compress"}
    released = {name.partition("/")[0]: bound[0] for name, bound in stored["state"]["bounds"].items()}
    assert used and used.items() <= released.items()
    assert_trains_on(opened("pickles_v1/wrapped.pt"))


def test_a_new_wrapped_pickle_names_one_stable_function():
    net = opened("pickles_v1/wrapped.pt")["net"]
    net(torch.randn(2, 3, 6, 6)).sum().backward()
    net.train = net.train  # an attribute that refers back to the module
    data = pickle.dumps(net)
    assert names_of_ours_in(data) == {"comet_graph.wrapping.restored"}
    twin = pickle.loads(data)
    assert twin.train.__self__ is twin and comet_graph.compression_state(twin) == comet_graph.compression_state(net)


def test_pickled_wrapped_parts_and_their_state_open():
    stored = opened("pickles_v2/wrapped_parts.pt")
    net = stored["net"]
    assert [session_of(part).settings.noise_share for part in net] == [0.02, 0.03]
    states = [comet_graph.compression_state(net)]
    comet_graph.restore_compression(net, stored["state"])
    for state in (*states, comet_graph.compression_state(net)):
        for part, old in zip(state["parts"], stored["state"]["parts"], strict=True):
            assert {k: v[:3] for k, v in part["bounds"].items()} == {k: v[:3] for k, v in old["bounds"].items()} != {}
    assert_trains_on(stored)


def test_the_released_classes_are_not_needed():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return migrations.Record if ".bounds." in module else super().find_class(module, name)

    without = types.SimpleNamespace(__name__="without", Unpickler=Unpickler)
    stored = torch.load(FIXTURES / "pickles_v1/rewritten.pt", pickle_module=without, weights_only=False)
    assert_same_bounds(stored["net"], stored["state"])


def names_of_ours_in(data):
    found = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Spy(io.BytesIO(data)).load()
    return {name for name in found if name.startswith("comet_graph")}


def test_a_new_pickle_names_one_stable_function(tmp_path):
    net = resnet().rewrite(tmp_path)
    for seed in range(3):
        loss_of(net(resnet().batch(seed))).backward()
    list(net.modules())
    data = pickle.dumps(net)
    assert names_of_ours_in(data) == {"comet_graph.runtime.pickling.blank_model"}
    assert comet_graph.compression_state(pickle.loads(data)) == comet_graph.compression_state(net)


def test_a_version_2_pickle_opens():
    stored = opened("pickles_v2/rewritten.pt")
    assert_same_bounds(stored["net"], stored["state"])
    assert_trains_on(stored)


def test_a_newer_pickle_is_refused(tmp_path):
    net = resnet().rewrite(tmp_path)
    with pytest.raises(comet_graph.CometError, match=r"version 3.*Upgrade"):
        net.__setstate__(net.__getstate__() | {"_pickle_version": 3})
