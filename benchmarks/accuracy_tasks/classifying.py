"""What the image classifiers share: their data, and one cycle of training."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from accuracy_tasks import Result
from comet_graph.errors import CometError
from comet_graph.training.data import idx

Transform = Callable[[Tensor], Tensor]


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


@functools.cache
def read_cifar(folder: Path) -> tuple[Split, Split]:
    def read(part: Path) -> Split:
        classes = [sorted(each.glob("*.jpg")) for each in sorted(part.iterdir()) if each.is_dir()]
        pixels = np.stack([np.asarray(Image.open(file)) for files in classes for file in files])
        labels = [label for label, files in enumerate(classes) for _ in files]
        return Split(torch.from_numpy(pixels).movedim(-1, 1), torch.tensor(labels))

    return read(folder / "train"), read(folder / "test")


@functools.cache
def read_fashion(folder: Path) -> tuple[Split, Split]:
    data = idx.read(folder)
    if data is None or data.validation is None:
        raise CometError(f"{folder} lacks Fashion-MNIST. Give the folder with its four idx files.")
    train, test = (
        Split(torch.from_numpy(part["x"]).float().unsqueeze(1), torch.from_numpy(part["y"]).long())
        for part in (data.train, data.validation)
    )
    std, mean = torch.std_mean(train.images)
    for split in (train, test):
        split.images.sub_(mean).div_(std)
    return train, test


def shuffled_batches(samples: int, epochs: int, seed: int, batch: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    whole = samples - samples % batch
    return [rows for _ in range(epochs) for rows in torch.randperm(samples, generator=generator)[:whole].split(batch)]


def one_cycle(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
    """Up to the optimizer's rates and down again."""
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [group["lr"] for group in optimizer.param_groups], steps)


def fit(
    net: nn.Module,
    schedule: torch.optim.lr_scheduler.LRScheduler,
    batches: Sequence[Tensor],
    train: Split,
    transform: Transform,
) -> None:
    for rows in batches:
        net.zero_grad()
        functional.cross_entropy(net(transform(train.images[rows])), train.labels[rows]).backward()
        schedule.optimizer.step()
        schedule.step()


@torch.no_grad()
def judge(net: nn.Module, transform: Transform, *splits: Split) -> Result:
    net.eval()
    scores = torch.cat([net(transform(images)) for split in splits for images in split.images.split(50)])
    labels = torch.cat([split.labels for split in splits])
    right = int((scores.argmax(1) == labels).sum())
    return {"score": 100 * right / len(labels), "loss": float(functional.cross_entropy(scores, labels))}
