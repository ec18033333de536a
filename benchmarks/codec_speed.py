"""Size and speed of each coder on the activations that a pretrained ResNet-18 keeps for backward.

    python benchmarks/codec_speed.py PHOTO_FOLDER [--step 0.4] [--device cuda]

Needs timm, Pillow and timm's weights for resnet18.a1_in1k. Random inputs would say little about size.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor

from comet_graph import codec
from comet_graph.codec import Grid, Symbols


def capture(photos: list[Path], step: float, below: float, device: str) -> list[tuple[Tensor, Grid]]:
    """Each BatchNorm's input and each block's input, with a dithered grid of `step` standard deviations."""
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).train()
    edges = []

    def keep_norm_input(norm: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        deviation, mean = torch.std_mean(inputs[0], (0, 2, 3))
        deviation += 1e-3
        if norm in before_relu:
            threshold = mean - norm.bias / norm.weight * deviation
            grid = Grid(step * deviation * norm.weight.sign(), threshold, Symbols.SPLIT, below, seed=len(edges))
        else:
            grid = Grid(step * deviation, mean, seed=len(edges))
        edges.append((inputs[0].clone(), grid))

    def keep_block_input(block: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        grid = Grid(step * codec.statistics(inputs[0])[0], None, Symbols.SIGNED, seed=len(edges))
        edges.append((inputs[0].clone(), grid))

    before_relu = {module for name, module in net.named_modules() if name.endswith("bn1")}
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(keep_norm_input)
        elif isinstance(module, timm.models.resnet.BasicBlock):
            module.register_forward_pre_hook(keep_block_input)
    transform = timm.data.create_transform(224, crop_pct=1.0)
    with torch.no_grad():
        net(torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos]).to(device))
    return edges


def seconds(call: Callable[..., object], arguments: list[tuple], device: str) -> float:
    """The median time for one call with each of `arguments`."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for each in arguments:
            call(*each)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of .jpg files")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--step", type=float, default=0.4, help="in standard deviations")
    parser.add_argument("--below", type=float, default=3.0, help="how much wider the step is where a ReLU gives 0")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    photos = sorted(options.photos.glob("*.jpg"))[: options.batch]
    if not photos:
        parser.error(f"{options.photos} has no .jpg files")
    edges = capture(photos, options.step, options.below, options.device)
    giga_values = sum(x.numel() for x, _ in edges) / 1e9
    thread_counts = sorted({1, torch.get_num_threads()})

    print("| layout | coder | bits per value |" + "".join(f" encode, decode on {n} |" for n in thread_counts))
    print("|---" * (3 + len(thread_counts)) + "|")
    for name, layout in (("channels-last", torch.channels_last), ("NCHW", torch.contiguous_format)):
        for coder in codec.CODERS:
            inputs = [(x.contiguous(memory_format=layout), grid, coder) for x, grid in edges]
            packed = [(codec.encode(*each),) for each in inputs]
            row = f"| {name} | `{coder}` | {8e-9 * sum(p.nbytes for (p,) in packed) / giga_values:.2f} |"
            for threads in thread_counts:
                torch.set_num_threads(threads)
                encoding = giga_values / seconds(codec.encode, inputs, options.device)
                decoding = giga_values / seconds(codec.decode, packed, options.device)
                row += f" {encoding:.2f}, {decoding:.2f} |"
            print(row)
    print("Speeds are billions of float32 values per second, on that many threads.")


if __name__ == "__main__":
    main()
