"""`wrap` against the plain module that it stands in for."""

import copy
import io
import sys

import onnx
import onnx_cases as cases
import pytest
import torch
from torch import nn

import comet_graph
from comet_graph import CometError


def total(result):
    leaves = [y for y in torch.utils._pytree.tree_leaves(result) if y.is_floating_point()]
    return sum((y * torch.arange(y.numel()).cos().view_as(y)).sum() for y in leaves)


def gradients(net, *args, **kwargs):
    net.zero_grad()
    total(net(*args, **kwargs)).backward()
    return {name: p.grad.clone() for name, p in net.named_parameters() if p.grad is not None}


def distance(got, want):
    assert got.keys() == want.keys()
    return float(
        sum((got[k] - g).square().sum() for k, g in want.items()) / sum(g.square().sum() for g in want.values())
    )


def assert_same_step(net, plain, *args, **kwargs):
    plain.load_state_dict(net.state_dict())
    with comet_graph.exact(net):
        assert distance(gradients(net, *args, **kwargs), gradients(plain, *args, **kwargs)) < 1e-6
    torch.testing.assert_close(net.state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)


def assert_compresses(net, *args, **kwargs):
    with comet_graph.exact(net):
        exact = gradients(net, *args, **kwargs)
    assert 0 < distance(gradients(net, *args, **kwargs), exact) < 0.1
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
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), atol=0, rtol=0)
    return net, module, plain


def test_it_shares_the_modules_own_tensors(small):
    net, module, _ = small
    assert [(k, id(v)) for k, v in net.named_parameters()] == [(k, id(v)) for k, v in module.named_parameters()]
    assert [(k, id(v)) for k, v in net.named_buffers()] == [(k, id(v)) for k, v in module.named_buffers()]
    assert list(net.state_dict()) == list(module.state_dict())
    assert net.head is module.head and net.label == "small" and not module.held.training


def test_a_step_at_another_batch_size(small):
    net, _, plain = small
    assert_same_step(net, plain, x=torch.randn(5, 3, 16, 16))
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
    assert_same_step(net, plain, torch.randn(2, 3, 9, 9), gain=2.0)
    assert_same_step(net, plain, torch.randn(3, 3, 12, 10), gain=2.0)
    assert_same_step(net, plain, torch.randn(4, 3, 20, 24), gain=2.0)
    assert_compresses(net, torch.randn(16, 3, 20, 24), gain=2.0)


def test_export_onnx(small, tmp_path):
    net, x = small[0], torch.randn(3, 3, 16, 16)
    comet_graph.export_onnx(net, tmp_path / "net.onnx")
    got = cases.run(onnx.load(tmp_path / "net.onnx"), x.numpy())[0]
    torch.testing.assert_close(torch.tensor(got), copy.deepcopy(small[1]).eval()(x)["logits"], atol=1e-5, rtol=1e-4)


def test_distributed_data_parallel(small, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(small[0]), find_unused_parameters=True)
        assert_compresses(parallel, torch.randn(16, 3, 16, 16))
    finally:
        torch.distributed.destroy_process_group()


def test_autocast(small):
    net, _, plain = small
    x = torch.randn(8, 3, 16, 16)
    plain.load_state_dict(net.state_dict())
    with torch.autocast("cpu", torch.bfloat16), comet_graph.exact(net):
        result = net(x)
    assert result["logits"].dtype == torch.bfloat16
    torch.testing.assert_close(result["logits"].float(), plain(x)["logits"], atol=0.05, rtol=0.05)


def test_torch_compile_keeps_gradients_and_savings(small):
    net, _, plain = small
    compiled, x = torch.compile(net, backend="aot_eager"), torch.randn(16, 3, 16, 16)
    plain.load_state_dict(net.state_dict())
    with comet_graph.exact(compiled):
        got = {name.removeprefix("_orig_mod."): grad for name, grad in gradients(compiled, x).items()}
    assert distance(got, gradients(plain, x)) < 1e-6
    assert_compresses(compiled, x)


@pytest.mark.filterwarnings("ignore")
def test_lightning(small, tmp_path):
    lightning = pytest.importorskip("lightning")
    losses = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = copy.deepcopy(small[0])

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0])["logits"], batch[1])
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.03)

    labels = torch.arange(32) % 3
    images = torch.randn(32, 3, 16, 16) + nn.functional.one_hot(labels)[:, :, None, None]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 16)
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "default_root_dir": tmp_path}
    task, trainer = Task(), lightning.Trainer(max_epochs=6, **quiet)
    trainer.fit(task, loader, loader)
    assert losses[-1] < 0.5 * losses[0] and comet_graph.report(task).ratio > 2
    resumed = Task.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    torch.testing.assert_close(resumed.state_dict(), task.state_dict())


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
    assert_same_step(net, plain, **batch(5, 11))
    result = net(**batch(3, 6))
    assert type(result).__name__ == "MaskedLMOutput" and result.loss.requires_grad
    assert net.config is config


def test_bad_arguments():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with pytest.raises(CometError, match="don't suit"):
        comet_graph.wrap(layer, {"wrong": x})
    with pytest.raises(CometError, match="no option 'polcy'"):
        comet_graph.wrap(layer, x, polcy="fixed")
