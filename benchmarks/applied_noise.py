"""The noise share of what the optimizer applies, in the first steps and once the bounds have settled.

    python benchmarks/applied_noise.py cifar vit lora --cifar FOLDER --fashion FOLDER --optimizers adamw muon

Every step also finds the exact gradient. Under Muon both are orthogonalised before they are compared.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from accuracy import VARIANTS, patched_for
from accuracy_tasks import cifar, fashion, text
from accuracy_tasks.classifying import read_cifar, read_fashion
from torch import Tensor, nn
from torch.nn import functional

import comet_graph

WINDOWS = {"Step 1": range(1), "Steps 2 to 5": range(1, 5), "Steps 21 to 28": range(20, 28)}
STEPS = 29
Loss = Callable[[nn.Module, int], Tensor]


def job(task: str, arguments: argparse.Namespace) -> tuple[nn.Module, Loss]:
    if task in ("lora", "finetune"):
        rows = text.read_text()[1].split(text.BATCH)
        module = text.with_adapters() if task == "lora" else text.pretrained()
        return module, lambda net, step: net(**text.example(rows[step])).loss
    train = (read_cifar(arguments.cifar) if task == "cifar" else read_fashion(arguments.fashion))[0]
    batches = torch.randperm(len(train.labels)).split(cifar.BATCH if task == "cifar" else fashion.VIT_BATCH)
    module, transform = (cifar.resnet8(), cifar.scaled) if task == "cifar" else (fashion.small_vit(), torch.clone)
    return module, lambda net, step: functional.cross_entropy(
        net(transform(train.images[batches[step]])), train.labels[batches[step]]
    )


def is_hidden_matrix(name: str, weight: Tensor) -> bool:
    """Muon is meant for these, and AdamW trains the rest."""
    return weight.dim() == 2 and not any(word in name for word in ("wte", "wpe", "head"))


def orthogonalised(grad: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration, in float32: its bfloat16 rounding would count as our noise."""
    x = (grad.T if len(grad) > len(grad.T) else grad) / grad.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def noise_by_step(module: nn.Module, loss: Loss, is_muon: bool) -> Iterator[dict[str, tuple[float, float]]]:
    """By weight: the squared error, and the variance that the next step's exact update shows."""
    net = comet_graph.wrap(module)
    weights = {name: weight for name, weight in net.named_parameters() if weight.requires_grad}
    matrices = {name: weight for name, weight in weights.items() if is_muon and is_hidden_matrix(name, weight)}
    groups = {
        torch.optim.Muon: [*matrices.values()],
        torch.optim.AdamW: [weights[k] for k in weights if k not in matrices],
    }
    optimizers = [kind(group, 1e-3) for kind, group in groups.items() if group]

    def update(step: int) -> dict[str, Tensor]:
        net.zero_grad()
        torch.manual_seed(step)
        loss(net, step).backward()
        if step - 1 not in measured and step not in measured:
            return {}
        return {k: orthogonalised(x.grad) if is_muon else x.grad.clone() for k, x in (matrices or weights).items()}

    measured, before, errors = {step for window in WINDOWS.values() for step in window}, {}, {}
    for step in range(STEPS):
        with comet_graph.exact(net):
            exact = update(step) if {step - 1, step} & measured else {}
        if step:
            yield {k: (errors[k], float((exact[k] - x).square().sum()) / 2) for k, x in before.items() if exact}
        before, errors = exact, {k: float((x - exact[k]).square().sum()) for k, x in update(step).items()}
        for optimizer in optimizers:
            optimizer.step()
    print(f"  held {comet_graph.report(net).held_bytes / 2**20:.2f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=("cifar", "vit", "lora", "finetune"))
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--optimizers", nargs="+", choices=("adamw", "muon"), default=["adamw"])
    parser.add_argument("--variant", choices=[name for name in VARIANTS if VARIANTS[name] == {}], default="default")
    arguments = parser.parse_args()
    for task in arguments.tasks:
        for optimizer in arguments.optimizers:
            print(f"{task}, {optimizer}")
            torch.manual_seed(0)
            with patched_for(arguments.variant):
                steps = list(noise_by_step(*job(task, arguments), optimizer == "muon"))
            for title, window in WINDOWS.items():
                sums = {k: torch.tensor([steps[step][k] for step in window]).sum(0) for k in steps[window[0]]}
                shares = {k: float(error / variance) for k, (error, variance) in sums.items() if variance > 0}
                worst = max(shares, key=shares.__getitem__)
                print(
                    f"  {title}: median {statistics.median(shares.values()):.2g}, worst {shares[worst]:.2g} ({worst})"
                )


if __name__ == "__main__":
    main()
