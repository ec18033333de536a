"""torch.compile's `activation_memory_budget` on torchvision's ResNet-18, beside plain PyTorch.

    python benchmarks/compile_budget.py [--backend inductor] [--budget 0.1]

Neither depends on the data, so the inputs are random. The default back end recomputes but doesn't fuse.
"""

import argparse
import statistics
import time

import torch
import torch._functorch.config
import torchvision

from comet_graph.measure.meters import TensorMeter

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--budget", type=float, default=0.1)
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    torch._functorch.config.activation_memory_budget = args.budget
    plain, images = torchvision.models.resnet18(), torch.randn(args.batch, 3, 224, 224)
    modules = {"plain": plain, f"budget {args.budget}": torch.compile(plain, backend=args.backend)}
    seconds: dict[str, list[float]] = {name: [] for name in modules}
    for _ in range(4):
        for name, module in modules.items():
            start = time.perf_counter()
            module(images).sum().backward()
            seconds[name].append(time.perf_counter() - start)
    for name, module in modules.items():
        held, peak = TensorMeter().read(lambda module=module: module(images).sum())
        median = statistics.median(seconds[name][1:])
        print(f"{name}: held {held / 2**20:.0f} MiB, peak {peak / 2**20:.0f} MiB, step {median:.2f} s")
