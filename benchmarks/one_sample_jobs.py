"""Library models whose single samples are large, each with the best exact remedy that its users have."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision.io import ImageReadMode, decode_image

_LOSS_CHUNK = 128  # tokens


@dataclass
class Job:
    title: str
    size: int  # a side, or a number of tokens
    axes: int  # that `size` applies to
    build: Callable[[], nn.Module]
    # From a step's number, the size and a folder of photographs: a function from a module to its loss.
    sample: Callable[[int, int, Path], Callable[[Any], Tensor]]
    blocks: tuple[str, ...] = ()  # the classes to checkpoint; a language model's own switch does that
    options: dict[str, Any] = field(default_factory=dict)

    def with_remedy(self, module: Any) -> Any:
        if not self.blocks:
            return _checkpointed_with_chunked_loss(module)
        for block in module.modules():
            if type(block).__name__ in self.blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return module


def _checkpointed_with_chunked_loss(module: Any) -> Callable[..., dict[str, Tensor]]:
    model = module.get_base_model() if hasattr(module, "get_base_model") else module
    model.gradient_checkpointing_enable({"use_reentrant": False})
    table = model.get_output_embeddings().weight

    def call(input_ids: Tensor, labels: Tensor, **mask: Tensor) -> dict[str, Tensor]:
        """The result has the loss's gradient, though not its value."""
        counted, slopes = labels[:, 1:] >= 0, []
        states, labels = model.base_model(input_ids, **mask).last_hidden_state[:, :-1][counted], labels[:, 1:][counted]
        for chunk, wanted in zip(states.detach().split(_LOSS_CHUNK), labels.split(_LOSS_CHUNK), strict=True):
            errors = F.linear(chunk, table.detach()).softmax(1)
            errors.scatter_add_(1, wanted[:, None], -errors.new_ones(len(chunk), 1)).div_(len(states))
            slopes.append(errors @ table.detach())
            if table.grad is not None:
                table.grad.addmm_(errors.t(), chunk)
        return {"loss": (states * torch.cat(slopes)).sum()}

    return call


def picture(number: int, side: int, folder: Path) -> Tensor:
    """A square of photographs, with values from 0 to 1."""
    files, across = sorted(folder.glob("*.*[gG]")), -(-side // 224)
    chosen = [files[(number * across**2 + place) % len(files)] for place in range(across**2)]
    tiles = [F.interpolate(decode_image(str(file), ImageReadMode.RGB)[None] / 255, (224, 224)) for file in chosen]
    rows = [torch.cat(tiles[start : start + across], 3) for start in range(0, len(tiles), across)]
    return torch.cat(rows, 2)[..., :side, :side].contiguous()


@functools.cache
def _brain() -> Tensor:
    from nilearn.datasets import load_mni152_template

    scan = torch.from_numpy(load_mni152_template(resolution=1).get_fdata()).float()
    return (scan - scan.mean()) / scan.std()


def _scan(number: int, side: int, _: Path) -> Callable[[Any], Tensor]:
    generator = torch.Generator().manual_seed(number)
    clean = _brain()
    for axis, length in enumerate(clean.shape):
        clean = clean.narrow(axis, int(torch.randint(length - side, (), generator=generator)), side)
    noisy, classes = clean + torch.randn(clean.shape, generator=generator) / 5, (clean > 0).long() + (clean > 2)
    return lambda net: F.cross_entropy(net(noisy[None, None]), classes[None])


def _pixels_to_label(number: int, side: int, folder: Path) -> Callable[[Any], Tensor]:
    image = picture(number, side, folder) * 4 - 2
    strongest_colour = image.argmax(1)
    return lambda net: F.cross_entropy(net(image), strongest_colour)


def _image_to_enlarge(number: int, side: int, folder: Path) -> Callable[[Any], Tensor]:
    image = picture(number, side, folder) * 4 - 2
    small = F.interpolate(image, scale_factor=1 / 8, mode="area")
    return lambda net: F.mse_loss(net(small), image)


def _boxes_to_find(number: int, side: int, folder: Path) -> Callable[[Any], Tensor]:
    images = [picture(2 * number + place, side, folder)[0] for place in range(2)]
    quarters = torch.tensor([[0, 0, 1, 1], [1, 1, 2, 2]]) * side / 2
    targets = [{"boxes": quarters, "labels": torch.tensor([number % 5, place])} for place in range(2)]
    return lambda net: sum(net(images, targets).values())


def _language_job(title: str, name: str, lora: bool, rows: int = 1, **config: Any) -> Job:
    def build() -> nn.Module:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **{"dtype": torch.float32} | config)
        if lora:
            model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
            for adapter in (weight for key, weight in model.named_parameters() if "lora_B" in key):
                nn.init.normal_(adapter, std=0.002)  # from zero, the other half of each adapter gets no gradient
        return model

    def sample(number: int, length: int, _: Path) -> Callable[[Any], Tensor]:
        ids = _manual(name)[None, number * length : (number + 1) * length].view(rows, -1)
        if rows == 1:
            return lambda net: net(input_ids=ids, labels=ids)["loss"]
        mask = torch.arange(ids.shape[1]) < torch.linspace(1, 0.5, rows)[:, None] * ids.shape[1]
        return lambda net: net(input_ids=ids, labels=ids.where(mask, -100), attention_mask=mask.long())["loss"]

    return Job(title, 1024, 1, build, sample, options={"outputs": ["loss"]})


@functools.cache
def _manual(tokenizer: str) -> Tensor:
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    words = " ".join(topics.values()).split()
    return torch.tensor(AutoTokenizer.from_pretrained(tokenizer).encode(" ".join(words), verbose=False))


def _dynunet() -> nn.Module:
    from monai.networks.nets import DynUNet

    levels = {"kernel_size": [3] * 5, "strides": [1] + [2] * 4, "upsample_kernel_size": [2] * 4}
    return DynUNet(spatial_dims=3, in_channels=1, out_channels=3, filters=[16 << i for i in range(5)], **levels)


def _unet() -> nn.Module:
    from segmentation_models_pytorch import Unet

    return Unet(encoder_name="resnet18", encoder_weights=None, classes=3)


def _decoder() -> nn.Module:
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(up_block_types=("UpDecoderBlock2D",) * 4, block_out_channels=(32, 64, 128, 128), layers_per_block=1)


def _retinanet() -> nn.Module:
    from torchvision.models import get_model

    return get_model("retinanet_resnet50_fpn", weights_backbone=None, num_classes=5, min_size=448, max_size=448)


JOBS = {
    "dynunet": Job("MONAI's DynUNet, one 128³ volume", 128, 3, _dynunet, _scan, ("UnetBasicBlock", "UnetUpBlock")),
    "unet": Job("U-Net, one 1120² image", 1120, 2, _unet, _pixels_to_label, ("BasicBlock", "UnetDecoderBlock")),
    "vae": Job(
        "VAE decoder, one 448² image", 448, 2, _decoder, _image_to_enlarge, ("ResnetBlock2D", "Upsample2D", "Attention")
    ),
    "retinanet": Job("RetinaNet, two 448² images", 448, 2, _retinanet, _boxes_to_find, ("Bottleneck",)),
    "gpt2": _language_job(
        "distilgpt2, 1,024 tokens", "distilbert/distilgpt2", False, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
    ),
    "smollm_lora": _language_job(
        "12 layers of SmolLM2 with LoRA, 1,024 tokens", "HuggingFaceTB/SmolLM2-135M", True, num_hidden_layers=12
    ),
    "smollm_padded": _language_job(
        "All 30 layers with LoRA, four padded rows of 256 tokens", "HuggingFaceTB/SmolLM2-135M", True, rows=4
    ),
    "smollm_bfloat16": _language_job(
        "All 30 layers with LoRA in bfloat16, 1,024 tokens", "HuggingFaceTB/SmolLM2-135M", True, dtype=torch.bfloat16
    ),
}
