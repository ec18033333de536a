"""A 3-D U-Net with InstanceNorm learns grey and white matter from the ICBM 2009a brain template, at batch 1."""

import functools
from dataclasses import replace
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from accuracy_tasks import Prepare, Result
from comet_graph.estimation.costs import DEVICES

STEPS, SIDE, TEST_VOLUMES = 100, 32, 24
SCANNER_NOISE = 0.2  # of the scan's standard deviation
TILE_BYTES = 2**18  # cuts even a volume this small into tiles


def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    layers: list[nn.Module] = []
    for width, step in ((inputs, stride), (outputs, 1)):
        layers += [nn.Conv3d(width, outputs, 3, step, 1, bias=False), nn.InstanceNorm3d(outputs, affine=True)]
        layers.append(nn.LeakyReLU())
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([stage(1, 8), stage(8, 16, 2), stage(16, 32, 2)])
        self.enlarge = nn.ModuleList([nn.ConvTranspose3d(2 * width, width, 2, 2) for width in (16, 8)])
        self.up = nn.ModuleList([stage(2 * width, width) for width in (16, 8)])
        self.head = nn.Conv3d(8, 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            x = down(x)
            skips.append(x)
        for enlarge, up, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([enlarge(x), skip], 1))
        return self.head(x)


@functools.cache
def template() -> tuple[Tensor, Tensor]:
    """The scan and its labels, cropped to the brain."""
    from nilearn import datasets

    names = ("load_mni152_template", "load_mni152_gm_template", "load_mni152_wm_template")
    maps = torch.stack([torch.tensor(getattr(datasets, name)(resolution=1).get_fdata()) for name in names]).float()
    scan, grey, white = maps[:, 30:-30, 30:-30, 30:-40]
    return (scan - scan.mean()) / scan.std(), torch.stack([1 - grey - white, grey, white]).argmax(0)


def cubes(count: int, seed: int, half: int) -> list[tuple[Tensor, Tensor]]:
    """From the back half of the brain, or the front. Left and right would mirror each other."""
    scan, labels = (each.chunk(2, 1)[half] for each in template())
    generator, found = torch.Generator().manual_seed(seed), []
    for _ in range(count):
        corner = [int(torch.randint(length - SIDE + 1, (), generator=generator)) for length in scan.shape]
        cube = tuple(slice(start, start + SIDE) for start in corner)
        noise = SCANNER_NOISE * torch.randn(1, 1, SIDE, SIDE, SIDE, generator=generator)
        found.append((scan[cube] + noise, labels[cube].unsqueeze(0).contiguous()))
    return found


def unet(prepare: Prepare, seed: int) -> Result:
    train, test = cubes(STEPS, seed, half=0), cubes(TEST_VOLUMES, 0, half=1)
    with mock.patch.dict(DEVICES, cpu=replace(DEVICES["cpu"], cache=TILE_BYTES, least_tile=TILE_BYTES, launch=0)):
        net = prepare(UNet(), train[0][0])
        optimizer = torch.optim.AdamW(net.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS, pct_start=0.1)
        for scan, labels in train:
            optimizer.zero_grad()
            functional.cross_entropy(net(scan), labels).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            scores = torch.cat([net(scan) for scan, _ in test])
    truth, guess = torch.cat([labels for _, labels in test]), scores.argmax(1)
    dice = [2 * ((guess == k) & (truth == k)).sum() / ((guess == k).sum() + (truth == k).sum()) for k in (1, 2)]
    return {"score": 100 * float(torch.stack(dice).mean()), "loss": float(functional.cross_entropy(scores, truth))}
