"""A ResNet-8 from scratch on CIFAR-10. Three epochs overfit little, so it is judged on all 60,000 images."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from accuracy_tasks import Prepare, Result
from accuracy_tasks.classifying import fit, judge, one_cycle, read_cifar, shuffled_batches

EPOCHS, BATCH, STEPS_PER_EPOCH = 3, 64, 781
WARM_UP_SEED = 1000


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


def scaled(pixels: Tensor) -> Tensor:
    return pixels / 64 - 2


def schedule_for(net: nn.Module) -> torch.optim.lr_scheduler.LRScheduler:
    return one_cycle(torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, weight_decay=5e-4), EPOCHS * STEPS_PER_EPOCH)


def whole(folder: Path, prepare: Prepare, seed: int) -> Result:
    train, test = read_cifar(folder)
    net = prepare(resnet8(), scaled(train.images[:BATCH]))
    fit(net, schedule_for(net), shuffled_batches(len(train.labels), EPOCHS, seed, BATCH), train, scaled)
    return judge(net, scaled, train, test)


@functools.cache
def warm_up(folder: Path) -> Any:
    """The network and its schedule after all but the last epoch, in plain PyTorch."""
    train, _ = read_cifar(folder)
    with torch.random.fork_rng():
        torch.manual_seed(WARM_UP_SEED)
        net = resnet8()
    schedule = schedule_for(net)
    fit(net, schedule, shuffled_batches(len(train.labels), EPOCHS - 1, WARM_UP_SEED, BATCH), train, scaled)
    return net, schedule.optimizer.state_dict(), schedule.state_dict()


def branch(folder: Path, prepare: Prepare, seed: int) -> Result:
    """Only the last epoch, in this seed's order. Runs from one start drift apart far less by chance."""
    train, test = read_cifar(folder)
    module, optimizer_state, schedule_state = copy.deepcopy(warm_up(folder))
    net = prepare(module, scaled(train.images[:BATCH]))
    schedule = schedule_for(net)
    schedule.optimizer.load_state_dict(optimizer_state)
    schedule.load_state_dict(schedule_state)
    fit(net, schedule, shuffled_batches(len(train.labels), 1, seed, BATCH), train, scaled)
    return judge(net, scaled, train, test)
