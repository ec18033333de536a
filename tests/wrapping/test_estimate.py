"""`estimate` and `device_memory`, against PyTorch's own allocator."""

import copy
import json
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import comet_graph
from comet_graph import CometError, estimate
from comet_graph.wrapping.stand_in import session_of

MIB = 2**20


def convolutions():
    layers = [layer for n in (3, 32, 32) for layer in (nn.Conv2d(n, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(64, 2, 256, dropout=0.0, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)


def measured_total(net, x, precision, steps):
    def step():
        net.zero_grad(set_to_none=False)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = net(x)[..., 0].sum()
        loss.backward()

    for _ in range(steps):
        step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()
    return peak + x.nbytes + 4 * sum(weight.nbytes for weight in net.parameters())


@pytest.mark.parametrize(
    ("build", "shape", "precision"),
    [
        (convolutions, (8, 3, 64, 64), "float32"),
        (encoder, (8, 128, 64), "float32"),
        (encoder, (8, 128, 64), "bfloat16"),
    ],
)
def test_totals_are_close_to_the_measured_ones(build, shape, precision):
    module, x = build(), torch.randn(shape)
    found = estimate(module, x, "1GiB", "adamw", precision, device="cpu").to_dict()
    wrapped = comet_graph.wrap(copy.deepcopy(module))
    for side, net, steps in (("baseline", module, 1), ("planned", wrapped, 6)):
        assert 0.95 <= found[side]["total_bytes"] / measured_total(net, x, precision, steps) <= 1.25, side
    assert found["planned"]["largest_batch"] > found["baseline"]["largest_batch"] > 8


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.first, self.layers = nn.Linear(16, 64), kind(64, 128, 2, batch_first=True, **options)

    def forward(self, x):
        return self.layers(self.first(x))[0]


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(n, 64) for n in (16, 64, 64))
        self.register_buffer("edges", torch.randint(2048, (2, 20_000)))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            sent = x.index_select(0, self.edges[0])
            x = torch.zeros_like(x).scatter_add_(0, self.edges[1, :, None].expand_as(sent), sent).relu()
        return x


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Recurrent(nn.LSTM), (32, 128, 16)),
        (lambda: Recurrent(nn.LSTM, bidirectional=True), (32, 128, 16)),
        (lambda: Recurrent(nn.LSTM, dropout=0.1), (32, 128, 16)),
        (Messages, (2048, 16)),
    ],
)
def test_recurrent_layers_and_message_passing_are_within_a_tenth(build, shape):
    module, x = build(), torch.randn(shape)
    found = estimate(module, x, "1GiB", device="cpu").to_dict()
    for side, net, steps in (("baseline", module, 1), ("planned", comet_graph.wrap(copy.deepcopy(module)), 6)):
        total = found[side]["total_bytes"] - found[side]["allowance_bytes"]
        assert total == pytest.approx(measured_total(net, x, "float32", steps), rel=0.1), side


def test_codes_around_a_depthwise_convolution_are_taken_to_be_finer():
    def held(groups):
        layers = [
            x for _ in range(4) for x in (nn.Conv2d(16, 16, 3, 1, 1, groups=groups), nn.BatchNorm2d(16), nn.ReLU())
        ]
        net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
        return estimate(net, torch.randn(8, 16, 32, 32)).to_dict()["planned"]["held_bytes"]

    assert 1.5 < held(16) / held(1) < 2


def test_a_float32_mixture_of_experts_is_estimated():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(vocab_size=100, num_hidden_layers=1, num_attention_heads=4, **sizes)
    model, ids = transformers.Qwen3MoeForCausalLM(config), torch.zeros(4, 128, dtype=torch.long)
    found = estimate(model, {"input_ids": ids, "labels": ids}, device="cpu", outputs=["loss"]).to_dict()
    assert 0 < found["planned"]["held_bytes"] < found["baseline"]["held_bytes"] / 2


def test_the_largest_batch_is_the_last_that_fits():
    module = convolutions()
    largest = estimate(module, torch.empty(4, 3, 64, 64), "100MiB", device="cpu").to_dict()["baseline"]["largest_batch"]
    at = [estimate(module, torch.empty(n, 3, 64, 64), "100MiB", device="cpu").to_dict() for n in (largest, largest + 1)]
    assert [found["baseline"]["fits"] for found in at] == [True, False]


def test_a_module_is_left_as_it_was():
    module, x = convolutions().eval(), torch.randn(2, 3, 8, 8)
    before, draws = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    estimate(module, x, "1GiB")
    torch.testing.assert_close(module.state_dict(), before)
    assert not module.training and torch.get_rng_state().equal(draws)
    assert all(w.grad is None for w in module.parameters()) and not module[0]._forward_hooks


def test_a_huge_sample_on_the_meta_device_gets_tiles_and_advice(tmp_path):
    with torch.device("meta"):
        found = estimate(convolutions(), torch.empty(1, 3, 40_000, 40_000), "16GiB", device="cuda")
    summary, text = found.to_dict(), " ".join(str(found).split())
    assert not summary["planned"]["fits"] and summary["min"]["peak_bytes"] <= summary["planned"]["peak_bytes"]
    assert "allowance for CUDA" in text and "Use a smaller sample" in text and "along axis 2" in text
    parts = summary["planned"]["peak_bytes"] + summary["planned"]["allowance_bytes"] + sum(summary["beside"].values())
    assert summary["planned"]["total_bytes"] == parts
    found.to_html(tmp_path / "plan.html")
    assert "Does it fit?" in (tmp_path / "plan.html").read_text()
    json.dumps(summary)


def test_weights_that_leave_no_room_are_named_as_the_cause():
    module, x = nn.Linear(1024, 1024), torch.randn(2, 1024)
    assert "LoRA" in str(estimate(module, x, "14MiB", device="cpu"))
    assert estimate(module, x, "14MiB", "none", device="cpu").to_dict()["planned"]["fits"]
    with pytest.raises(CometError, match="LoRA"):
        comet_graph.wrap(module, device_memory="14MiB")


def test_a_wrapped_module_brings_its_settings_and_its_latest_call():
    net = comet_graph.wrap(convolutions(), torch.randn(3, 3, 16, 16), policy="lossless")
    found = estimate(net).to_dict()
    assert (found["batch"], found["settings"]["policy"]) == (3, "lossless")


def test_the_graphs_of_one_call_add_up():
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    parts, x = (convolutions()[:9], convolutions()[3:]), torch.empty(4, 3, 32, 32)
    whole, broken = (estimate(kind(*parts), x).to_dict()["planned"] for kind in (nn.Sequential, Broken))
    assert broken["held_bytes"] >= whole["held_bytes"] and broken["peak_bytes"] < 2 * whole["peak_bytes"]


def test_code_that_is_not_captured_counts_too():
    class Hidden(nn.Module):
        @torch.compiler.disable
        def forward(self, x):
            return x.exp().sqrt()

    x = torch.empty(256, 1024)
    found = estimate(nn.Sequential(nn.Linear(1024, 1024), Hidden()), x).to_dict()
    assert found["planned"]["held_bytes"] >= 2 * x.nbytes


def test_a_checkpoint_of_the_users_counts_with_its_replay():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    module = Checkpointed(*(nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 32)) for _ in range(3)))
    x = torch.randn(2048, 32)
    found = estimate(module, x, "1GiB", device="cpu").to_dict()
    for side, net in (("baseline", module), ("planned", comet_graph.wrap(module))):
        assert 0.95 <= found[side]["total_bytes"] / measured_total(net, x, "float32", 6) <= 1.5, side


def test_device_memory_holds_for_a_larger_call():
    net = comet_graph.wrap(convolutions(), torch.randn(2, 3, 16, 16), device_memory="30MiB", optimizer="adamw")
    assert 29 * MIB < session_of(net).settings.memory_budget < 30 * MIB
    x = torch.randn(16, 3, 64, 64)
    assert measured_total(net, x, "float32", 6) < 30 * MIB < measured_total(convolutions(), x, "float32", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"optimizer": "adma"}, "no optimizer 'adma'"),
        ({"precision": "half"}, "no precision 'half'"),
        ({"device": "card"}, "no device 'card'"),
        ({"device_memory": "lots"}, "not a memory size"),
        ({"budget": 1}, "no option 'budget'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(CometError, match=message):
        estimate(nn.Linear(2, 2), **{"example_inputs": torch.ones(1, 2)} | arguments)


def test_the_plan_command_answers_for_a_device(cli):
    words = ["plan", "resnet18", "--device-memory", "1GiB", "--device", "cpu"]
    full, narrow = (json.loads(cli(*words, "--json", *more)) for more in ((), ("--precision", "bfloat16")))
    assert full["beside"]["optimizer_bytes"] == 2 * full["beside"]["gradient_bytes"]
    assert 0.5 < narrow["baseline"]["held_bytes"] / full["baseline"]["held_bytes"] < 0.65
    assert re.search(r"fits in 1.00 GiB +\w+ +yes", cli(*words))


def test_an_optimizer_can_step_inside_backward():
    plain, data = convolutions(), torch.randn(3, 4, 3, 16, 16)
    module = copy.deepcopy(plain)
    net = comet_graph.wrap(module, policy="lossless")
    optimizers = {weight: torch.optim.SGD([weight], 0.1, momentum=0.9) for weight in module.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in module.parameters():
        weight.register_post_accumulate_grad_hook(step)
    usual = torch.optim.SGD(plain.parameters(), 0.1, momentum=0.9)
    for x in data:
        net(x).square().mean().backward()
        assert all(weight.grad is None for weight in module.parameters())
        usual.zero_grad()
        plain(x).square().mean().backward()
        usual.step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_step_inside_backward_changes_no_weight_that_a_replay_still_needs(budget):
    found, x = [], torch.randn(4, 32, 64)
    for inside in (False, True):
        torch.manual_seed(0)
        module = encoder()
        net = comet_graph.wrap(module, policy="fixed", memory_budget=budget)
        for weight in module.parameters() if inside else ():
            weight.register_post_accumulate_grad_hook(lambda w: torch.optim.SGD([w], 10.0).step())
        net(x)[..., 0].sum().backward()
        found.append([weight.grad for weight in module.parameters()])
    for a, b in zip(*found, strict=True):
        assert (a - b).norm() <= 0.1 * a.norm() + 1e-3
