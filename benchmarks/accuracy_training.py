"""One training run on Fashion-MNIST. Runs with the same seed share their initial weights and their data order."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import comet_graph
from comet_graph.errors import CometError
from comet_graph.measure.plain import Plain
from comet_graph.training.data import idx

BATCH = 128
LEARNING_RATES = {"fashion_resnet": 0.1, "fashion_cnn": 0.03}
WARM_UP = 0.1  # of all steps; after that the rate falls linearly to zero
STEPS_PER_POINT = 26  # on the curves


@dataclass
class Split:
    images: Tensor
    labels: Tensor


def read_data(folder: Path) -> tuple[Split, Split]:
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


def run(
    network: str, options: dict[str, Any] | None, seed: int, epochs: int, train: Split, test: Split
) -> dict[str, Any]:
    """`options` are those of `rewrite`. None trains the same graph in plain PyTorch."""
    torch.manual_seed(seed)
    net: nn.Module = comet_graph.rewrite(network, **(options or {}))
    if options is None:
        net = Plain(net).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(net.parameters(), LEARNING_RATES[network], momentum=0.9, weight_decay=5e-4)
    if options is not None:
        comet_graph.attach(net, optimizer)
    batches = shuffled_batches(len(train.labels), epochs, seed)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_factor(step / len(batches)))

    losses, ratios = [], []
    net.train()
    for rows in batches:
        optimizer.zero_grad()
        loss = functional.cross_entropy(net(train.images[rows]), train.labels[rows])
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if options is not None and (ratio := comet_graph.report(net).ratio):
            ratios.append(ratio)
        if not math.isfinite(losses[-1]):
            break
    return {
        "accuracy": accuracy(net, test),
        "steps": len(losses),
        "first_loss": losses[0],  # equal within a pair
        "ratio": round(len(ratios) / sum(1 / ratio for ratio in ratios), 2) if ratios else None,
        "loss_curve": curve(losses),
        "ratio_curve": curve(ratios),
    }


def shuffled_batches(samples: int, epochs: int, seed: int, batch: int = BATCH) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    whole = samples - samples % batch
    return [rows for _ in range(epochs) for rows in torch.randperm(samples, generator=generator)[:whole].split(batch)]


def rate_factor(progress: float) -> float:
    return min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))


@torch.no_grad()
def accuracy(net: nn.Module, test: Split) -> float:
    net.eval()
    guesses = torch.cat([net(images).argmax(1) for images in test.images.split(BATCH)])
    return round(100 * int((guesses == test.labels).sum()) / len(guesses), 2)


def curve(values: list[float]) -> list[float]:
    """Means over a few steps each. It ends where training overflowed."""
    parts = [values[start : start + STEPS_PER_POINT] for start in range(0, len(values), STEPS_PER_POINT)]
    return [round(sum(part) / len(part), 4) for part in parts if math.isfinite(sum(part))]
