"""Looks for a systematic error in the gradients of the CIFAR-10 run: bias, stale bounds and noisy channels.

    python benchmarks/accuracy_bias.py CIFAR_FOLDER

The first steps of training run as usual. Then the weights stand still, long after the last probe, while compressed
gradients are compared with plain PyTorch's: on several batches, and on many dithers of one batch.
"""

import argparse
import copy
from pathlib import Path

import torch
from accuracy_images import CIFAR_BATCH, CIFAR_EPOCHS, read_pictures, resnet8, scaled
from accuracy_training import shuffled_batches
from torch import Tensor, nn
from torch.nn import functional

import comet_graph

STEPS, BATCHES, DITHERS = 190, 16, 48  # together they end just before the probes at step 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    train = read_pictures(parser.parse_args().folder / "train")
    batches = shuffled_batches(len(train.labels), CIFAR_EPOCHS, 0, CIFAR_BATCH)

    def gradients(net: nn.Module, rows: Tensor) -> list[Tensor]:
        net.zero_grad()
        functional.cross_entropy(net(scaled(train.images[rows])), train.labels[rows]).backward()
        return [weight.grad.clone() for weight in net.parameters() if weight.grad is not None]

    torch.manual_seed(0)
    plain = resnet8()
    net = comet_graph.wrap(copy.deepcopy(plain), scaled(train.images[:CIFAR_BATCH]))
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, len(batches))
    for rows in batches[:STEPS]:
        gradients(net, rows)
        optimizer.step()
        schedule.step()
    plain.load_state_dict(net.state_dict())

    later = batches[STEPS : STEPS + BATCHES]
    runs = ((plain, later), (net, later), (net, later[:1] * DITHERS))
    by_weight = [map(torch.stack, zip(*(gradients(side, rows) for rows in own), strict=True)) for side, own in runs]
    shares, channels, biases, gains = [], [], [], []
    for exact, lossy, draws in zip(*by_weight, strict=True):
        error, variance = (lossy - exact).square().mean(0), exact.var(0)
        shares.append(error.sum() / variance.sum())
        if error.dim() > 1:
            others = [0, *range(2, error.dim())]
            channels.append((error.sum(others) / variance.sum(others)).max())
        # The mean of a few dithers still carries some of their noise.
        biases.append(((draws.mean(0) - exact[0]).square().sum() - draws.var(0).sum() / DITHERS) / variance.sum())
        gains.append((draws.mean(0) * exact[0]).sum() / exact[0].square().sum())
    for label, found in (
        ("Noise share, by weight", shares),
        ("Noise share of each layer's worst input channel", channels),
        ("Squared bias over the variance between batches", biases),
        ("The mean gradient's size along the exact one", gains),
    ):
        values = torch.stack(found)
        print(f"{label}: median {values.median():.5f}, from {values.min():.5f} to {values.max():.5f}")


if __name__ == "__main__":
    main()
