"""Library models at the sizes that people train on a large GPU, each with the exact remedy that its users have.

Nothing is downloaded, so weights are seeded. A toy is the same kind of network at a size that suits a CPU.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from one_sample_jobs import picture
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # some of these libraries look for kernels as they are imported

_LOSS_CHUNK = 1024  # tokens


class Draw(NamedTuple):
    """Which batch to make."""

    number: int
    toy: bool = False
    photos: Path | None = None  # without them, pictures are smooth noise

    @property
    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.number)


class Batch(NamedTuple):
    inputs: Tensor | dict[str, Tensor]
    target: Tensor | None = None


@dataclass
class Job:
    package: str  # that builds the network, as pip knows it
    build: Callable[[bool], nn.Module]  # given whether a toy will do
    batch: Callable[[Draw], Batch]
    criterion: Callable[[Tensor, Tensor], Tensor] | None  # None if the module returns its own loss
    remedy: Callable[[Any], Callable[..., Any]]
    options: dict[str, Any] = field(default_factory=dict)  # for `wrap`

    def loss(self, call: Callable[..., Any], batch: Batch) -> Tensor:
        if self.criterion is None:
            return call(**batch.inputs)["loss"]
        return self.criterion(call(batch.inputs), batch.target)


def in_channels_last(x: Tensor) -> Tensor:
    """Plain PyTorch's faster layout on a GPU."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 3 and x.is_floating_point() else x


def _checkpoint_blocks(*classes: str) -> Callable[[nn.Module], nn.Module]:
    def remedy(module: nn.Module) -> nn.Module:
        for block in (block for block in module.modules() if type(block).__name__ in classes):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return module

    return remedy


def _switch_checkpointing_on(module: Any) -> Any:
    module.gradient_checkpointing_enable({"use_reentrant": False})
    return module


class _LossInChunks(torch.autograd.Function):
    """Finds its gradients in forward, so that only one chunk's scores ever exist."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, table: Tensor, labels: Tensor) -> Tensor:
        narrow, counted, total = table.bfloat16(), (labels >= 0).sum(), 0
        ctx.grads = torch.empty_like(states), torch.zeros_like(table) if table.requires_grad else None
        for chunk, wanted, grad in zip(*(x.split(_LOSS_CHUNK) for x in (states, labels, ctx.grads[0])), strict=True):
            scores = F.linear(chunk.bfloat16(), narrow).requires_grad_()
            with torch.enable_grad():
                loss = F.cross_entropy(scores, wanted, reduction="sum") / counted
            total, (errors,) = total + loss.detach(), torch.autograd.grad(loss, scores)
            grad.copy_(errors @ narrow)
            if ctx.grads[1] is not None:
                ctx.grads[1].add_(errors.t() @ chunk.bfloat16())
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad if grad is None else grad.mul_(factor) for grad in ctx.grads), None


def _checkpoint_and_chunk_the_loss(module: Any) -> Callable[..., dict[str, Tensor]]:
    model = _switch_checkpointing_on(module.get_base_model() if hasattr(module, "get_base_model") else module)

    def call(labels: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
        states = model.base_model(**inputs).last_hidden_state[:, :-1].flatten(0, 1)
        return {"loss": _LossInChunks.apply(states, model.get_output_embeddings().weight, labels[:, 1:].flatten())}

    return call


def _smooth_noise(draw: Draw, *shape: int) -> Tensor:
    generator = draw.generator
    coarse = torch.randn(*shape[:2], *(size // 8 for size in shape[2:]), generator=generator)
    smooth = F.interpolate(coarse, shape[2:], mode="bilinear" if len(shape) == 4 else "trilinear")
    return smooth + torch.randn(shape, generator=generator) / 5


def _pictures(draw: Draw, count: int, side: int) -> Tensor:
    if draw.photos is None:
        return _smooth_noise(draw, count, 3, side, side)
    return torch.cat([picture(count * draw.number + row, side, draw.photos) for row in range(count)]) * 4 - 2


def _classifier(name: str, *blocks: str) -> Job:
    def build(toy: bool) -> nn.Module:
        import timm

        module = timm.create_model(name)
        for key, weight in module.named_parameters():
            if key.endswith(("bn3.weight", "gamma")):  # from about 0, their blocks would get no gradient
                nn.init.constant_(weight, 0.2)
        return module

    def batch(draw: Draw) -> Batch:
        images = _pictures(draw, 2 if draw.toy else 256, 224)
        return Batch(images, torch.randint(1000, (len(images),), generator=draw.generator))

    return Job("timm", build, batch, F.cross_entropy, _checkpoint_blocks(*blocks))


def _dynunet(toy: bool) -> nn.Module:
    from monai.networks.nets import DynUNet

    filters = [4, 8, 16] if toy else [32, 64, 128, 256, 320]
    halvings = [2] * (len(filters) - 1)
    return DynUNet(3, 1, 3, [3] * len(filters), [1, *halvings], halvings, filters)


def _volume(draw: Draw) -> Batch:
    scan = _smooth_noise(draw, 1, 1, *[16 if draw.toy else 192] * 3)
    return Batch(scan, torch.bucketize(scan[:, 0], torch.tensor([-0.3, 0.3])))


def _unet(toy: bool) -> nn.Module:
    from segmentation_models_pytorch import Unet

    return Unet("resnet18" if toy else "resnet34", encoder_weights=None, classes=3)


def _slide(draw: Draw) -> Batch:
    image = _pictures(draw, 1, 64 if draw.toy else 4032)
    return Batch(image, image.argmax(1))


def _pixel_loss(scores: Tensor, classes: Tensor) -> Tensor:
    """CUDA's own mean is slow on one huge sample."""
    return F.cross_entropy(scores, classes, reduction="none").mean()


def _vae(toy: bool) -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    widths = (32,) * 4 if toy else (128, 256, 512, 512)
    return Decoder(up_block_types=("UpDecoderBlock2D",) * 4, block_out_channels=widths, layers_per_block=2)


def _latent(draw: Draw) -> Batch:
    image = _pictures(draw, 1, 64 if draw.toy else 896)
    return Batch(F.avg_pool2d(image, 8), image)


@functools.cache
def _manual() -> Tensor:
    """Python's own manual, with a number for each distinct word."""
    from pydoc_data.topics import topics

    numbers: dict[str, int] = {}
    return torch.tensor([numbers.setdefault(word, len(numbers) + 1) for word in " ".join(topics.values()).split()])


def _text(rows: int, length: int, padded: bool, draw: Draw) -> Batch:
    rows, length, generator = *((2, 32) if draw.toy else (rows, length)), draw.generator
    windows = _manual().unfold(0, length, 1)
    ids = windows[torch.randint(len(windows), (rows,), generator=generator)] % (256 if draw.toy else 30_000)
    if not padded:
        return Batch({"input_ids": ids, "labels": ids})
    real = torch.arange(length) < torch.randint(length // 2, length, (rows, 1), generator=generator)
    return Batch({"input_ids": ids * real, "attention_mask": real.long(), "labels": ids.where(real, -100)})


def _labelled_text(draw: Draw) -> Batch:
    inputs = _text(64, 512, True, draw).inputs
    return Batch({**inputs, "labels": inputs["input_ids"][:, 0] % 2})


def _bert(toy: bool) -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 96, "vocab_size": 256} if toy else {}
    return BertForSequenceClassification(BertConfig(**sizes))


def _gpt2(toy: bool) -> nn.Module:
    from transformers import AutoModelForCausalLM, GPT2Config

    sizes = {"n_layer": 1, "n_embd": 48, "vocab_size": 256} if toy else {}
    return AutoModelForCausalLM.from_config(GPT2Config(use_cache=False, **sizes))


def _llama_with_lora(toy: bool) -> nn.Module:
    """Llama 3.2 1B's sizes."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, LlamaConfig

    layers, width, words = (1, 128, 256) if toy else (16, 2048, 128_256)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width, "vocab_size": words}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    config = LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    module = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear"))
    for adapter in (weight for key, weight in module.named_parameters() if "lora_B" in key):
        nn.init.normal_(adapter, std=0.002)  # from zero, the other half of each adapter gets no gradient
    return module


def _language_model(package: str, build: Callable[[bool], nn.Module], rows: int, length: int, padded: bool) -> Job:
    batch = functools.partial(_text, rows, length, padded)
    return Job(package, build, batch, None, _checkpoint_and_chunk_the_loss, {"outputs": ["loss"]})


JOBS = {
    "resnet50": _classifier("resnet50", "Bottleneck"),
    "efficientnet": _classifier("efficientnet_b0", "InvertedResidual", "DepthwiseSeparableConv"),
    "convnext": _classifier("convnext_tiny", "ConvNeXtBlock"),
    "dynunet": Job("monai", _dynunet, _volume, _pixel_loss, _checkpoint_blocks("UnetBasicBlock", "UnetUpBlock")),
    "unet": Job(
        "segmentation-models-pytorch", _unet, _slide, _pixel_loss, _checkpoint_blocks("BasicBlock", "UnetDecoderBlock")
    ),
    "vae": Job("diffusers", _vae, _latent, F.mse_loss, _checkpoint_blocks("ResnetBlock2D", "Upsample2D", "Attention")),
    "vit": _classifier("vit_base_patch16_224", "Block"),
    "bert": Job("transformers", _bert, _labelled_text, None, _switch_checkpointing_on),
    "gpt2": _language_model("transformers", _gpt2, 16, 1024, False),
    "llama_lora": _language_model("peft", _llama_with_lora, 1, 8192, False),
    "llama_lora_padded": _language_model("peft", _llama_with_lora, 4, 2048, True),
}
