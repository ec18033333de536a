"""Actions, lifetimes and budgets."""

import re

import pytest
import torch
from region_cases import Twin, distance, gradients, loss_of, resnet, squeeze_excite, tiny_slices, vgg  # noqa: F401

import comet_graph
from comet_graph import api
from comet_graph.estimation.planned_tiles import planned_tiles
from comet_graph.passes.pipeline import make_plan
from comet_graph.runtime.storage.spill import SpillStore
from comet_graph.sizes import parse_size

pytestmark = pytest.mark.filterwarnings("ignore:.*folded")


def summary(net):
    return comet_graph.estimate(net).to_dict()


def actions(net):
    return [(edge["name"], edge["action"]) for edge in summary(net)["edges"]]


def test_one_code_serves_a_norm_its_relu_and_the_next_layer(tmp_path):
    assert actions(resnet().rewrite(tmp_path))[:7] == [
        ("x", "keep"),
        ("conv0", "compress"),
        ("maxpool3", "rederive"),
        ("maxpool3", "pack"),
        ("conv4", "compress"),
        ("relu6", "rederive"),
        ("conv7", "compress"),
    ]


def test_values_that_pytorch_holds_are_listed_with_the_reason(tmp_path):
    twin = Twin((3, 8, 8))
    x = twin.conv("x", 4)
    twin.head(twin.binary("Add", twin.unary("Sin", x, torch.sin), twin.conv(x, 4)))
    edges = {edge["name"]: edge for edge in summary(twin.rewrite(tmp_path))["edges"]}
    assert not edges["x"]["compressible"] and "caller" in edges["x"]["reason"]
    assert edges["conv0"]["action"] == "keep" and "Sin" in edges["conv0"]["reason"]


@pytest.mark.parametrize("make", [resnet, vgg])
def test_baseline_is_what_autograd_saves(tmp_path, make):
    twin, saved = make(), {}
    plain, x = twin.plain(), twin.batch(size=32)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.setdefault(t.data_ptr(), t), lambda t: t):
        plain(x)
    # The twin pads by hand, so its convolutions save padded copies in place of the values themselves.
    measured = sum(t.nbytes for t in saved.values() if t.shape[0] == 32 and t.shape[-1] not in (14, 8))
    assert summary(twin.rewrite(tmp_path))["baseline"]["held_bytes"] == pytest.approx(measured, rel=0.15)


def test_lossless_estimate_is_what_the_runtime_holds(tmp_path):
    twin = squeeze_excite()
    net = twin.rewrite(tmp_path, policy="lossless")
    net(twin.batch(size=32))
    assert summary(net)["planned"]["held_bytes"] == pytest.approx(comet_graph.report(net).held_bytes, rel=0.01)


def test_a_heavy_classifier_leaves_the_convolutions_before_it_in_slices(tmp_path):
    twin = Twin((8, 64, 64))
    x = twin.pool(twin.pool(twin.relu(twin.conv("x", 32))))
    twin.outputs.append(twin.linear(twin.unary("Flatten", x, lambda x: x.flatten(1)), 512))
    net = twin.rewrite(tmp_path, batch=32)
    plan = make_plan(api.source_graph(net), api.settings_of(net))
    (region,) = (unit.region for unit in plan.units if any(node.op_type == "conv" for node in unit.nodes))
    assert planned_tiles(plan, region, 32).count > 1


def test_error_bound_patterns(tmp_path):
    twin = resnet()
    assert ("relu6", "compress") in actions(twin.rewrite(tmp_path, error_bounds={"relu6": 0.01}))
    assert ("conv4", "keep") in actions(twin.rewrite(tmp_path, error_bounds={"*": 0.01, "conv4": 0}))
    with pytest.raises(comet_graph.CometError, match=r"twin\.onnx.*'conv44' matches no edge.*'conv4'"):
        twin.rewrite(tmp_path, error_bounds={"conv44": 0.01})
    with pytest.raises(comet_graph.CometError, match="the caller holds the input"):
        twin.rewrite(tmp_path, error_bounds={"x": 0.01})


def deep():
    twin = Twin((3, 32, 32))
    x = "x"
    for _ in range(10):
        x = twin.relu(twin.norm(twin.conv(x, 16)))
    return twin.head(x)


@pytest.mark.usefixtures("tiny_slices")
@pytest.mark.parametrize("policy", ["noise", "lossless"])
def test_budgets_from_roomy_to_the_smallest(tmp_path, policy):
    twin = deep()
    options = {"policy": policy, "batch": 32}
    with pytest.raises(comet_graph.CometError, match="smallest that can") as refusal:
        twin.rewrite(tmp_path, memory_budget="1MiB", **options)
    least = parse_size(re.search(r"can is (\w+)", str(refusal.value))[1])
    with pytest.raises(comet_graph.CometError):
        twin.rewrite(tmp_path, memory_budget=least - 2**20, **options)
    x, held = twin.batch(size=8), []
    wanted = gradients(twin.plain(), x)
    for budget in (least, 2 * least, 2**30):
        net = twin.rewrite(tmp_path, memory_budget=budget, **options)
        plan = summary(net)
        assert plan["planned"]["peak_bytes"] <= 0.95 * budget
        assert distance(gradients(net, x), wanted) < (0.2 if policy == "noise" else 5e-3)
        held.append(plan["planned"]["held_bytes"])
    assert held == sorted(set(held))
    assert {action for _, action in actions(net)} <= {"keep", "rederive"}


def test_largest_batch_is_the_last_that_fits(tmp_path):
    twin = deep()
    largest = summary(twin.rewrite(tmp_path, memory_budget="20MiB"))["largest_batch"]
    assert summary(twin.rewrite(tmp_path, memory_budget="20MiB", batch=largest))["batch"] == largest
    with pytest.raises(comet_graph.CometError, match=f"lower the batch to {largest}"):
        twin.rewrite(tmp_path, memory_budget="20MiB", batch=largest + 1)


def test_recomputing_repeats_no_side_effect(tmp_path):
    twin = Twin((3, 32, 32))
    twin.head(twin.conv(twin.dropout(twin.relu(twin.norm(twin.conv("x", 16)))), 16))
    largest = twin.rewrite(tmp_path, policy="lossless", memory_budget="16MiB")
    assert ("conv0", "recompute") in actions(largest)
    plain, x = twin.plain(), twin.batch()
    assert distance(gradients(largest, x), gradients(plain, x)) < 1e-3
    torch.testing.assert_close(largest.state_dict(), plain.state_dict())


@pytest.mark.usefixtures("tiny_slices")
def test_data_that_compresses_badly_is_spilled(tmp_path, monkeypatch):
    twin, spilled, put = deep(), [], SpillStore.put
    monkeypatch.setattr(
        SpillStore, "put", lambda spill_store, item: spilled.append(item.nbytes) or put(spill_store, item)
    )
    options = {"batch": 16, "error_bounds": {"*": 1e-7}}
    budget = int(summary(twin.rewrite(tmp_path, **options))["planned"]["peak_bytes"] * 1.4)
    net, x = twin.rewrite(tmp_path, memory_budget=budget, **options), twin.batch(size=16)
    assert summary(net)["planned"]["offloaded_bytes"] == 0
    loss = loss_of(net(x))
    assert 0 < comet_graph.report(net).held_bytes - sum(spilled) < budget
    assert spilled
    loss.backward()
    assert distance({name: p.grad for name, p in net.named_parameters()}, gradients(twin.plain(), x)) < 5e-3


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("2GiB", 2**31),
        ("2 GB", 2 * 10**9),
        ("1.5g", 3 * 2**29),
        (" 800mib ", 800 * 2**20),
        ("4096", 4096),
        (1e9, 10**9),
    ],
)
def test_sizes(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize("text", ["", "lots", "-1GB", "0", "1,5GB", "2 GB extra", float("nan")])
def test_bad_sizes(text):
    with pytest.raises(comet_graph.CometError, match="not a memory size"):
        parse_size(text)
