"""What `wrap` returns: still the user's model, with its options, reports and saved state."""

import copy
import gc
import inspect
import io
import json
import pickle
import weakref

import onnx
import onnx_cases as cases
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from wrap_cases import Around, captures, convolutions, decoder, distance, gradients, memory, tokens

import comet_graph
from comet_graph import CometError, CometWarning
from comet_graph.wrapping.stand_in import session_of


def assert_same_step(net, plain, inputs):
    plain.load_state_dict(net.state_dict())
    with comet_graph.exact(net):
        assert distance(gradients(net, inputs), gradients(plain, inputs)) < 1e-4
    assert_close(net.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


def assert_compresses(net, inputs):
    with comet_graph.exact(net):
        exact = gradients(net, inputs)
    assert 0 < distance(gradients(net, inputs), exact) < 0.3  # a share of 0.03 is about 0.17
    assert comet_graph.report(net).ratio > 2


class Small(nn.Module):
    """A layer called twice, a tied weight, a frozen one, an unused one and a BatchNorm held in eval()."""

    def __init__(self):
        super().__init__()
        self.stem, self.held = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8).eval()
        self.first, self.second, self.norm = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, momentum=0.3)
        self.second.weight = self.first.weight
        self.stem.bias.requires_grad_(False)
        self.unused, self.head, self.label = nn.Linear(2, 2), nn.Linear(8, 4), "small"

    def forward(self, x, gain=1.0):
        x = self.first(self.held(self.stem(x)).relu())
        x = self.norm(self.second(self.norm(x).relu())).tanh()
        return {"logits": gain * self.head(x.mean((2, 3))), "map": x}


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    module = Small()
    plain, x = copy.deepcopy(module), torch.randn(1, 3, 16, 16)
    before = torch.get_rng_state()
    net = comet_graph.wrap(module, x)
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(module.state_dict(), plain.state_dict(), atol=0, rtol=0)
    return net, module, plain


def test_it_shares_the_modules_own_tensors(small):
    net, module, _ = small
    assert [(k, id(v)) for k, v in net.named_parameters()] == [(k, id(v)) for k, v in module.named_parameters()]
    assert [(k, id(v)) for k, v in net.named_buffers()] == [(k, id(v)) for k, v in module.named_buffers()]
    assert list(net.state_dict()) == list(module.state_dict())
    assert net.head is module.head and net.label == "small" and not module.held.training


def test_a_step_at_another_batch_size(small):
    net, _, plain = small
    assert_same_step(net, plain, {"x": torch.randn(5, 3, 16, 16)})
    assert_compresses(net, torch.randn(16, 3, 16, 16))


def test_copies_are_independent(small):
    net, module, plain = small
    file = io.BytesIO()
    torch.save(net, file)
    for twin in (copy.deepcopy(net), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        module.zero_grad()
        assert_same_step(twin, plain, torch.randn(3, 3, 16, 16))
        assert all(p.grad is None for p in module.parameters())


def test_modes_arguments_and_sizes_may_change(small):
    net, plain = copy.deepcopy(small[0]).eval(), copy.deepcopy(small[2]).eval()
    assert_same_step(net, plain, (torch.randn(2, 3, 9, 9), 2.0))
    assert_same_step(net, plain, (torch.randn(3, 3, 12, 10), 2.0))
    assert_same_step(net, plain, (torch.randn(4, 3, 20, 24), 2.0))
    assert_compresses(net, (torch.randn(16, 3, 20, 24), 2.0))


def test_export_onnx(small, tmp_path):
    net, x = small[0], torch.randn(3, 3, 16, 16)
    comet_graph.export_onnx(net, tmp_path / "net.onnx")
    got = cases.run(onnx.load(tmp_path / "net.onnx"), x.numpy())[0]
    assert_close(torch.tensor(got), copy.deepcopy(small[1]).eval()(x)["logits"], atol=1e-5, rtol=1e-4)


def test_autocast(small):
    net, _, plain = small
    x = torch.randn(8, 3, 16, 16)
    plain.load_state_dict(net.state_dict())
    with torch.autocast("cpu", torch.bfloat16), comet_graph.exact(net):
        result = net(x)
    assert result["logits"].dtype == torch.bfloat16
    assert_close(result["logits"].float(), plain(x)["logits"], atol=0.05, rtol=0.05)


def test_torch_compile_keeps_gradients_and_savings(small):
    net, _, plain = small
    compiled, x = torch.compile(net, backend="aot_eager"), torch.randn(16, 3, 16, 16)
    plain.load_state_dict(net.state_dict())
    with comet_graph.exact(compiled):
        got = {name.removeprefix("_orig_mod."): grad for name, grad in gradients(compiled, x).items()}
    assert distance(got, gradients(plain, x)) < 1e-4
    assert_compresses(compiled, x)


def test_torchvision():
    torchvision = pytest.importorskip("torchvision")
    module = torchvision.models.mobilenet_v2(
        num_classes=5, width_mult=0.25, dropout=0.0, inverted_residual_setting=[[2, 32, 2, 2]]
    )
    plain = copy.deepcopy(module)
    net = comet_graph.wrap(module, (torch.randn(2, 3, 16, 16),))
    assert_same_step(net, plain, torch.randn(6, 3, 16, 16))


def test_timm_keeps_dropout_and_stochastic_depth():
    timm = pytest.importorskip("timm")
    module = timm.models.VisionTransformer(
        16, 4, num_classes=5, embed_dim=16, depth=2, num_heads=2, drop_path_rate=0.5, attn_drop_rate=0.2
    )
    x = torch.randn(8, 3, 16, 16)
    net = comet_graph.wrap(module.eval(), x)
    assert not module.training
    assert not torch.equal(net.train()(x), net(x))
    with torch.no_grad():
        assert torch.equal(net.eval()(x), module(x))


def test_hugging_face_encoder():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        **sizes, intermediate_size=24, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    module = transformers.BertForMaskedLM(config)

    def batch(size, length):
        mask = torch.arange(length) < torch.randint(2, length + 1, (size, 1))
        ids = torch.randint(1, 30, (size, length)) * mask
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}

    plain, net = copy.deepcopy(module), comet_graph.wrap(module, batch(2, 8))
    assert_same_step(net, plain, batch(5, 11))
    result = net(**batch(3, 6))
    assert type(result).__name__ == "MaskedLMOutput" and result.loss.requires_grad
    assert net.config is config


def test_bad_arguments():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    for arguments, options, message in [
        ((layer, {"wrong": x}), {}, "don't suit"),
        ((layer, x.t()), {}, "Linear: it fails on these inputs"),
        ((layer, x), {"polcy": "fixed"}, "no option 'polcy'"),
        ((layer,), {"outputs": []}, "List the keys"),
        ((comet_graph.wrap(layer),), {}, "wrapped already"),
        ((torch.compile(layer),), {}, "is compiled"),
        ((convolutions(), torch.randn(2, 3, 9, 9)), {"error_bounds": {"stem*": 0.1}}, "matches no edge"),
    ]:
        with pytest.raises(CometError, match=message):
            comet_graph.wrap(*arguments, **options)


def test_it_is_an_instance_of_the_modules_class_and_the_module_stays_plain(small):
    net, module, _ = small
    assert isinstance(net, Small) and type(net).__name__ == "Small" and type(module) is Small
    assert inspect.signature(net.forward) == inspect.signature(module.forward) and repr(net) == repr(module)
    with pytest.raises(CometError, match="holds no model"):
        comet_graph.report(module)


def test_an_example_is_planned_without_running():
    module, x = convolutions(), torch.randn(8, 3, 64, 64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        net = comet_graph.wrap(module, x)
    events = profile.profiler.kineto_results.events()
    assert max(event.nbytes() for event in events) <= x.nbytes
    assert captures(net) == 1 and comet_graph.compression_state(net)["bounds"]
    gradients(net, x)
    assert captures(net) == 1


def test_nothing_keeps_a_wrapped_module_alive():
    net = comet_graph.wrap(convolutions(), policy="comet")
    comet_graph.attach(net, torch.optim.SGD(net.parameters(), momentum=0.9))
    gradients(net, torch.randn(2, 3, 9, 9))
    weight = weakref.ref(net[0].weight)
    del net
    gc.collect()
    gc.collect()
    assert weight() is None


def test_a_traced_module_is_wrapped_and_copied():
    net, x = comet_graph.wrap(torch.fx.symbolic_trace(convolutions())), torch.randn(8, 3, 24, 24)
    for twin in (net, copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert_compresses(twin, x)


def test_dynamo_is_left_as_it_was():
    before = torch._dynamo.config.get_config_copy()
    module, x, graphs = convolutions(), torch.randn(2, 3, 9, 9), []
    gradients(comet_graph.wrap(module, x), x)
    assert torch._dynamo.config.get_config_copy() == before
    compiled = torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    assert_close(compiled(x), module(x))
    assert len(graphs) == 1


def test_outputs_drops_the_others():
    module, batch = decoder(vocab_size=8000, tie_word_embeddings=True), tokens(4, 256, 8000)
    net = comet_graph.wrap(module, outputs=["loss"])
    result, plain = net(**batch), module(**batch)
    assert type(result) is type(plain) and result.logits is None and result.past_key_values is None
    assert_close(result.loss, plain.loss)
    assert distance(gradients(net, batch), gradients(module, batch)) < 0.12
    assert memory(net, batch)[1] < plain.logits.nbytes


@pytest.mark.parametrize(
    ("function", "keys", "expected"),
    [
        (lambda s, h: {"a": h, "b": h}, ["b"], lambda h: {"a": None, "b": h}),
        (lambda s, h: (h, -h), [0], lambda h: (h, None)),
    ],
)
def test_outputs_of_dicts_and_tuples(function, keys, expected):
    module, x = Around(function), torch.randn(2, 8)
    for needs_gradients in (True, False):
        with torch.set_grad_enabled(needs_gradients):
            assert_close(comet_graph.wrap(module, outputs=keys)(x), expected(module.first(x)))
    with pytest.raises(CometError, match="outputs names 'loss'"):
        comet_graph.wrap(module, outputs=["loss"])(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        torch._dynamo.graph_break()
        return x + self.last(self.first(x).relu())


def test_one_graph_names_its_edges_after_each_submodule_that_it_serves():
    net = comet_graph.wrap(nn.Sequential(Block(), Block()), error_bounds={"1*": 0.25})
    gradients(net, torch.randn(256, 64))
    report = comet_graph.report(net)
    bounds = {(edge.name[0], edge.relative_to) for edge in report if edge.action == "compress"}
    assert bounds == {("0", "rms"), ("1", "absolute")}
    assert "graph_break" in str(report)


def test_a_pattern_that_matches_nothing_warns_in_the_first_step():
    net = comet_graph.wrap(convolutions(), error_bounds={"stem*": 0.1})
    with pytest.warns(CometWarning, match="matches no edge"):
        gradients(net, torch.randn(2, 3, 9, 9))


def test_reports_and_states_cover_every_part():
    def model():
        return nn.Sequential(comet_graph.wrap(convolutions()), comet_graph.wrap(convolutions()))

    net, x = model(), torch.randn(8, 3, 48, 48)
    for _ in range(6):
        gradients(net, x)
    held, report = memory(net, x)[0], comet_graph.report(net)
    assert {edge.name[:2] for edge in report if edge.action == "compress"} == {"0.", "1."}
    assert report.held_bytes == sum(comet_graph.report(part).held_bytes for part in net) == pytest.approx(held, rel=0.1)

    state = json.loads(json.dumps(comet_graph.compression_state(net)))
    assert len({part["seed"] for part in state["parts"]}) == 2, "equal blocks share their dither"
    by_state, by_weights = model(), model()
    comet_graph.restore_compression(by_state, state)
    by_weights.load_state_dict(net.state_dict())
    assert comet_graph.compression_state(by_state) == comet_graph.compression_state(by_weights) == state
    with pytest.raises(CometError, match="2 wrapped parts"):
        comet_graph.restore_compression(by_state[0], state)


def test_a_submodule_that_runs_twice_is_counted_twice():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block()

        def forward(self, x):
            return self.block(self.block(x))

    net, x = comet_graph.wrap(Twice(), policy="lossless"), torch.randn(512, 64)
    gradients(net, x)
    assert memory(net, x)[0] == pytest.approx(comet_graph.report(net).held_bytes, rel=0.05)


def test_a_budget_is_planned_again_for_larger_inputs():
    net = comet_graph.wrap(convolutions(), torch.randn(2, 3, 16, 16), memory_budget="24MiB")
    for size in (24, 256):
        x = torch.randn(4, 3, size, size)
        gradients(net, x)
    assert [len(plans) for plans in session_of(net).planner.programs.values()] == [1, 2]
    assert captures(net) == 2 and memory(net, x)[1] <= 24 * 2**20


def test_a_budget_out_of_reach():
    x = torch.randn(4, 3, 128, 128)
    with pytest.raises(CometError, match="can't be met"):
        comet_graph.wrap(convolutions(), x, memory_budget="64KiB")
    with pytest.warns(CometWarning, match="can't be met"):
        gradients(comet_graph.wrap(convolutions(), memory_budget="64KiB"), x)


def test_export_onnx_writes_nothing_that_differs(tmp_path):
    def exports_otherwise(s, h):
        return h + torch.compiler.is_exporting()

    net = comet_graph.wrap(Around(exports_otherwise))
    with pytest.raises(CometError, match="Pass some"):
        comet_graph.export_onnx(net, tmp_path / "net.onnx")
    with pytest.raises(CometError, match="output 0 differs"):
        comet_graph.export_onnx(net, tmp_path / "net.onnx", torch.randn(2, 8))
    assert not list(tmp_path.iterdir())
