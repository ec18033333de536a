"""Two classifiers of Fashion-MNIST: a pretrained ResNet-18 that is tuned, and a small ViT from scratch."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from accuracy_tasks import Prepare, Result
from accuracy_tasks.classifying import fit, judge, one_cycle, read_fashion, shuffled_batches

TUNING_IMAGES, TUNING_BATCH, TUNING_SIDE = 3200, 32, 64
VIT_BATCH = 128


def resnet18(folder: Path, prepare: Prepare, seed: int) -> Result:
    import timm

    def enlarged(images: Tensor) -> Tensor:
        images = functional.interpolate(images, TUNING_SIDE, mode="bilinear")
        return images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)

    train, test = read_fashion(folder)
    module = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=10)
    net = prepare(module.train(), enlarged(train.images[:TUNING_BATCH]))
    # With smaller images or a faster body, rounding alone moves the accuracy by over a point.
    body = [weight for name, weight in net.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": net.fc.parameters(), "lr": 1e-3}], 1e-4, fused=True)
    batches = shuffled_batches(TUNING_IMAGES, 1, seed, TUNING_BATCH)
    fit(net, one_cycle(optimizer, len(batches)), batches, train, enlarged)
    return judge(net, enlarged, test)


def small_vit() -> nn.Module:
    from timm.models import VisionTransformer

    return VisionTransformer(28, 7, in_chans=1, num_classes=10, embed_dim=64, depth=4, num_heads=2)


def vit(folder: Path, prepare: Prepare, seed: int) -> Result:
    train, test = read_fashion(folder)
    net = prepare(small_vit(), train.images[:VIT_BATCH])
    batches = shuffled_batches(len(train.labels), 1, seed, VIT_BATCH)
    fit(
        net, one_cycle(torch.optim.AdamW(net.parameters(), 1e-3, fused=True), len(batches)), batches, train, torch.clone
    )
    return judge(net, torch.clone, test)
