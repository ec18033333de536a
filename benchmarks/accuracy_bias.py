"""Looks for a systematic error in the gradients of the CIFAR-10 run: bias, stale bounds and noisy channels.

    python benchmarks/accuracy_bias.py CIFAR_FOLDER

The wrapped network trains as usual. On every step, plain PyTorch finds the exact gradient at the same weights.
"""

import argparse
import copy
from collections.abc import Iterable
from pathlib import Path

import torch
from accuracy_images import CIFAR_BATCH, CIFAR_EPOCHS, read_pictures, resnet8, scaled
from accuracy_training import shuffled_batches
from torch import Tensor
from torch.nn import functional

import comet_graph

WEIGHT_DECAY, STRETCH = 5e-4, 100  # steps over which a share is taken


class Errors:
    """One weight's gradient errors over the run."""

    def __init__(self, weight: Tensor) -> None:
        self.total, self.squares, self.variances, self.previous = (torch.zeros_like(weight).double() for _ in range(4))
        self.steps: list[list[Tensor]] = []

    def add(self, weight: Tensor, lossy: Tensor, exact: Tensor) -> None:
        error, variance = lossy - exact, (exact - self.previous).square() / 2
        self.previous = exact
        self.total += error
        self.squares += error.square()
        self.variances += variance
        products = error.square(), variance, error * exact, exact.square(), error * weight, weight.square()
        self.steps.append([product.sum().double() for product in products])

    def figures(self) -> dict[str, Tensor]:
        squares, variances, along_exact, exact, along_weight, weight = torch.tensor(self.steps).T
        stretches = squares.unfold(0, STRETCH, STRETCH).sum(1) / variances.unfold(0, STRETCH, STRETCH).sum(1)
        found = {
            "Noise share": squares.sum() / variances.sum(),
            f"Noise share of the worst {STRETCH} steps": stretches.max(),
            "Size along the exact gradient": 1 + along_exact.sum() / exact.sum(),
            "Square of the summed errors over their summed squares": self.total.square().sum() / squares.sum(),
            "Error along the weight, in standard errors": along_weight.sum() / along_weight.norm(),
            "The same, as a share of weight decay": along_weight.sum() / weight.sum() / WEIGHT_DECAY,
        }
        if self.total.dim() > 1:
            others = [0, *range(2, self.total.dim())]
            found["Noise share of the worst input channel"] = max(self.squares.sum(others) / self.variances.sum(others))
        return found


def spread(values: Iterable[Tensor]) -> str:
    stacked = torch.stack(list(values))
    return f"median {stacked.nanmedian():.4f}, from {stacked.nanquantile(0):.4f} to {stacked.nanquantile(1):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    train = read_pictures(parser.parse_args().folder / "train")
    batches = shuffled_batches(len(train.labels), CIFAR_EPOCHS, 0, CIFAR_BATCH)
    torch.manual_seed(0)
    plain = resnet8()
    net = comet_graph.wrap(copy.deepcopy(plain), scaled(train.images[:CIFAR_BATCH]))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, len(batches))
    errors = [Errors(weight) for weight in plain.parameters()]
    for rows in batches:
        losses = [
            functional.cross_entropy(side(scaled(train.images[rows])), train.labels[rows]) for side in (net, plain)
        ]
        optimizer.zero_grad()
        losses[0].backward()
        exact = torch.autograd.grad(losses[1], list(plain.parameters()))
        for own, weight, gradient in zip(errors, net.parameters(), exact, strict=True):
            own.add(weight.detach(), weight.grad, gradient)
        optimizer.step()
        schedule.step()
        for twin, weight in zip(plain.parameters(), net.parameters(), strict=True):
            twin.detach().copy_(weight.detach())

    figures = [own.figures() for own in errors]
    for label in figures[0]:
        print(f"{label}: {spread(own[label] for own in figures if label in own)}")
    apart = ((a - b).abs().max() / b.abs().max() for a, b in zip(net.buffers(), plain.buffers(), strict=True))
    print(f"Running statistics differ by at most {max(apart):.1g}")


if __name__ == "__main__":
    main()
