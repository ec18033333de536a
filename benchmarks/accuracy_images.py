"""Two classifiers: a ResNet-8 from scratch on CIFAR-10, and a pretrained ResNet-18 tuned on Fashion-MNIST."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from accuracy_training import Split, read_data, shuffled_batches
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

Prepare = Callable[..., nn.Module]  # takes a module and an example, as `wrap` does

CIFAR_EPOCHS, CIFAR_BATCH = 3, 64
TUNING_IMAGES, TUNING_BATCH, TUNING_SIDE = 3200, 32, 64


def normed_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """Halves the image where it widens."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = normed_convolution(inputs, outputs, 3, stride), normed_convolution(outputs, outputs, 3)
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(*normed_convolution(inputs, outputs, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.skip(x)).relu()


def resnet8() -> nn.Module:
    stem = [*normed_convolution(3, 16, 3), nn.ReLU()]
    blocks = [Residual(*widths) for widths in ((16, 16), (16, 32), (32, 64))]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@functools.cache
def read_pictures(folder: Path) -> Split:
    classes = [sorted(each.glob("*.jpg")) for each in sorted(folder.iterdir()) if each.is_dir()]
    pixels = np.stack([np.asarray(Image.open(file)) for files in classes for file in files])
    labels = [label for label, files in enumerate(classes) for _ in files]
    return Split(torch.from_numpy(pixels).movedim(-1, 1), torch.tensor(labels))


def scaled(pixels: Tensor) -> Tensor:
    return pixels / 64 - 2


def cifar(folder: Path, prepare: Prepare, seed: int) -> dict[str, float]:
    train, test = read_pictures(folder / "train"), read_pictures(folder / "test")
    net = prepare(resnet8(), scaled(train.images[:CIFAR_BATCH]))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    batches = shuffled_batches(len(train.labels), CIFAR_EPOCHS, seed, CIFAR_BATCH)
    return fit(net, optimizer, batches, train, test, scaled)


def resnet18(folder: Path, prepare: Prepare, seed: int) -> dict[str, float]:
    import timm

    def enlarged(images: Tensor) -> Tensor:
        images = functional.interpolate(images, TUNING_SIDE, mode="bilinear")
        return images.expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)

    train, test = read_data(folder)
    module = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=10)
    net = prepare(module.train(), enlarged(train.images[:TUNING_BATCH]))
    # With smaller images or a faster body, rounding alone moves the accuracy by over a point.
    body = [weight for name, weight in net.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": net.fc.parameters(), "lr": 1e-3}], 1e-4, fused=True)
    return fit(net, optimizer, shuffled_batches(TUNING_IMAGES, 1, seed, TUNING_BATCH), train, test, enlarged)


def fit(
    net: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: list[Tensor],
    train: Split,
    test: Split,
    transform: Callable[[Tensor], Tensor],
) -> dict[str, float]:
    """One cycle up to the optimizer's rates and down again."""
    rates = [group["lr"] for group in optimizer.param_groups]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rates, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        functional.cross_entropy(net(transform(train.images[rows])), train.labels[rows]).backward()
        optimizer.step()
        schedule.step()
    net.eval()
    with torch.no_grad():
        scores = torch.cat([net(transform(images)) for images in test.images.split(500)])
    right = int((scores.argmax(1) == test.labels).sum())
    return {"score": 100 * right / len(scores), "loss": float(functional.cross_entropy(scores, test.labels))}
