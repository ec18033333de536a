"""Training libraries treat a wrapped module as they treat the plain one."""

import copy
import functools
import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from wrap_cases import captures, convolutions, decoder, distance, gradients, tokens

import comet_graph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def trainer(model, folder, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    rows = [{name: value[0] for name, value in tokens(1, 32).items()} for _ in range(8)]
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    options = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=1e-2, **quiet, **settings
    )
    return transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows)


def with_adapter(module):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps the precision in global state."""
    state = pytest.importorskip("accelerate.state")
    yield
    state.AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


@pytest.mark.parametrize("adapt", [lambda module: module, with_adapter], ids=["whole", "adapter"])
def test_trainer_trains_evaluates_saves_and_resumes(adapt, tmp_path, fresh_accelerate):
    def fresh():
        return adapt(decoder(tie_word_embeddings=True))

    figures, net = {}, comet_graph.wrap(fresh())
    for name, model in (("plain", fresh()), ("wrapped", net)):
        job = trainer(model, tmp_path / name)
        figures[name] = job.train().training_loss, job.evaluate()["eval_loss"]
    assert_close(figures["wrapped"], figures["plain"], rtol=5e-3, atol=0)
    assert comet_graph.report(net).ratio > 2 and not comet_graph.report(net).uncaptured

    plain, wrapped = (tmp_path / name / "checkpoint-2" for name in figures)
    assert sorted(os.listdir(plain)) == sorted(os.listdir(wrapped))
    for path in plain.glob("*config.json"):
        want, got = (json.loads((folder / path.name).read_text()) for folder in (plain, wrapped))
        assert got | {"target_modules": None} == want | {"target_modules": None}  # a set, in any order
    resumed = trainer(comet_graph.wrap(fresh()), tmp_path / "resumed")
    resumed.train(str(wrapped))
    assert resumed.evaluate()["eval_loss"] == pytest.approx(figures["wrapped"][1], rel=5e-3)


def test_gradient_checkpointing_stays_as_small_and_as_right():
    module, batch = decoder(attention_dropout=0.3, use_cache=False), tokens()
    module.gradient_checkpointing_enable()
    assert distance(gradients(comet_graph.wrap(module, policy="lossless"), batch), gradients(module, batch)) < 1e-4


def test_an_adapter_added_after_wrapping():
    model = with_adapter(comet_graph.wrap(decoder()))
    gradients(model, tokens(4, 32))
    assert comet_graph.report(model).ratio > 2


def test_accelerate_with_mixed_precision(fresh_accelerate):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True, mixed_precision="bf16")
    batch, module = tokens(4, 32), decoder()
    plain, net = accelerator.prepare(copy.deepcopy(module), comet_graph.wrap(module, outputs=["loss"]))
    assert distance(gradients(net, batch), gradients(plain, batch)) < 0.15
    assert captures(net) == 1 and not comet_graph.report(net).uncaptured
    assert accelerator.unwrap_model(net, keep_fp32_wrapper=False)(**batch).logits is None
    assert comet_graph.report(net).ratio > 2


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = convolutions()

        def forward(self, x):
            return self.body(x).mean((2, 3))

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    labels = torch.arange(32) % 3
    images = torch.randn(32, 3, 16, 16) + nn.functional.one_hot(labels)[:, :, None, None]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 16)
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "default_root_dir": tmp_path}

    def fit(task, epochs, checkpoint=None):
        job = lightning.Trainer(max_epochs=epochs, **quiet)
        job.fit(task, loader, loader, ckpt_path=checkpoint)
        return float(job.callback_metrics["loss"]), job.checkpoint_callback.best_model_path

    first, second = comet_graph.wrap(Task()), comet_graph.wrap(Task())
    assert fit(second, 6, fit(first, 3)[1])[0] == pytest.approx(fit(Task(), 6)[0], rel=0.02)
    assert comet_graph.report(second).ratio > 2 and captures(second) == 1
    assert comet_graph.compression_state(second)["steps"] > comet_graph.compression_state(first)["steps"] > 3


class Block(nn.Module):
    """Behind the hooks that sharding adds, Dynamo captures only the user's own classes."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


def on_a_rank(rank, store):
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    x = torch.randn(8, 3, 24, 24, generator=torch.Generator().manual_seed(rank))

    def sharded(model):
        for part in (model[0], model):
            fully_shard(part, mesh=mesh)
        return model

    def model():
        return nn.Sequential(Block(convolutions()), nn.ReLU(), nn.Conv2d(3, 4, 1))

    def redirected(net):
        """As TRL does: the new forward looks like the class's, but calls the backbone."""

        @functools.wraps(type(net).forward)
        def forward(self, x):
            return self[2](getattr(self, "0")(x).relu())

        net.forward = types.MethodType(forward, net)
        return net

    parallel = nn.parallel.DistributedDataParallel
    want = {name.removeprefix("module."): grad for name, grad in gradients(parallel(model()), x).items()}
    for net in (
        parallel(comet_graph.wrap(model())),
        comet_graph.wrap(sharded(model()), x),
        sharded(comet_graph.wrap(model())),
        parallel(redirected(comet_graph.wrap(model()))),
        sharded(redirected(comet_graph.wrap(model()))),
    ):
        for _ in range(2):
            found = gradients(net, x)
        got = {name.removeprefix("module."): getattr(grad, "full_tensor", grad.clone)() for name, grad in found.items()}
        assert 0 < distance(got, want) < 0.3
        assert comet_graph.report(net).ratio > 2
    torch.distributed.destroy_process_group()


def test_two_ranks_replicated_and_sharded(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(on_a_rank, (tmp_path / "store",), 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_have_the_strides_that_ddp_expects(layout):
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 16, 1, stride=2)
    net = comet_graph.wrap(nn.Sequential(*layers).to(memory_format=layout))
    net(torch.randn(4, 1, 32, 32)).square().sum().backward()
    assert [x.grad.stride() for x in net.parameters()] == [x.stride() for x in net.parameters()]


@pytest.mark.parametrize("name", ["trl", "diffusers", "monai"])
def test_the_documented_recipes(name, tmp_path, monkeypatch, fresh_accelerate):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes would look for a kernel
    pytest.importorskip(name)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from recipes import RECIPES, Run

    RECIPES[name](plain := Run(False, tiny=True), str(tmp_path))
    RECIPES[name](wrapped := Run(True, tiny=True), str(tmp_path))
    assert wrapped.losses == pytest.approx(plain.losses, rel=2e-3)
    report = comet_graph.report(wrapped.model)
    assert report.held_bytes and all("checkpoints stay" in reason for reason in report.uncaptured)
