"""Does compression cost accuracy? Paired runs of `comet_graph.wrap` beside plain PyTorch.

    python benchmarks/accuracy.py cifar_branch --cifar FOLDER --seeds 10
    python benchmarks/accuracy.py vit resnet18 unet lora finetune --fashion FOLDER_WITH_IDX_FILES

Runs with the same seed share their initial weights and their data order. Each finished run is added to
OUT/accuracy.jsonl and never repeated, so the command can be stopped and resumed. `unet` needs nilearn.
"""

import argparse
import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accuracy_tasks import cifar, fashion, text, volumes
from scipy import stats
from torch import nn

import comet_graph
from comet_graph.ir.plan import Plan
from comet_graph.passes.schedule import fit_budget
from comet_graph.passes.schedule.candidates import Option
from comet_graph.runtime.bounds import allocation
from comet_graph.runtime.storage.bound import LOOSEST, LOOSEST_BELOW

# The options for `wrap`. `lossless` differs from plain only in rounding, so it shows what chance alone does.
# `tenfold` magnifies what the noise does, until it stands out from chance. Its bounds may pass their usual limits.
# `replay` takes the plan that holds least. Large jobs get such a plan by default, and jobs as small as these don't.
VARIANTS: dict[str, dict[str, Any] | None] = {
    "plain": None,
    "default": {},
    "replay": {},
    "lossless": {"policy": "lossless"},
    "tenfold": {"noise_share": 0.3},
}
TASKS = {
    "cifar": cifar.whole,
    "cifar_branch": cifar.branch,
    "resnet18": fashion.resnet18,
    "vit": fashion.vit,
    "unet": volumes.unet,
    "lora": text.lora,
    "finetune": text.finetune,
}
FOLDERS = {"cifar": "cifar", "cifar_branch": "cifar", "resnet18": "fashion", "vit": "fashion"}
Run = dict[str, Any]


def patched_for(variant: str) -> contextlib.AbstractContextManager[Any]:
    def holding_least(plan: Plan, options: Sequence[Option]) -> Option:
        return min(options, key=lambda option: (option.candidate.held, option.point.seconds))

    if variant == "replay":
        return mock.patch.object(fit_budget, "_default", holding_least)
    if variant == "tenfold":
        return mock.patch.multiple(allocation, LOOSEST=4 * LOOSEST, LOOSEST_BELOW=4 * LOOSEST_BELOW)
    return contextlib.nullcontext()


def run(task: str, variant: str, seed: int, arguments: argparse.Namespace) -> Run:
    train: Any = TASKS[task]
    if task in FOLDERS:
        train = functools.partial(train, getattr(arguments, FOLDERS[task]))
    options, wrapped = VARIANTS[variant], []

    def prepare(module: nn.Module, example: Any, **more: Any) -> nn.Module:
        if options is None:
            return module
        wrapped.append(comet_graph.wrap(module, example, **options, **more))
        return wrapped[0]

    torch.manual_seed(seed)
    begun = time.process_time()
    with patched_for(variant):
        found = {key: round(value, 4) for key, value in train(prepare, seed).items()}
    codes = [edge for net in wrapped for edge in comet_graph.report(net) if edge.action == "compress"]
    ratio = comet_graph.report(wrapped[0]).ratio if wrapped else None
    return found | {
        "codes": len(codes),
        "ratio": ratio and round(ratio, 1),
        "seconds": round(time.process_time() - begun),
    }


def interval(changes: Sequence[float], digits: int, unit: str = "") -> str:
    """The mean and its 95% interval, by Student's t."""
    mean = f"{statistics.fmean(changes):+.{digits}f}{unit}"
    if len(changes) < 2:
        return mean
    return f"{mean} ± {stats.t.ppf(0.975, len(changes) - 1) * stats.sem(changes):.{digits}f}{unit}"


def table(runs: Sequence[Run]) -> str:
    rows = [["Task", "Variant", "Seeds", "Mean", "Against plain", "Loss against plain", "Codec ratio"], ["---"] * 7]
    for task, variant in itertools.product(TASKS, VARIANTS):
        own, plain = (
            {run["seed"]: run for run in runs if (run["task"], run["variant"]) == (task, name)}
            for name in (variant, "plain")
        )
        if not own:
            continue
        pairs = [(run, plain[seed]) for seed, run in own.items() if seed in plain and variant != "plain"]
        scores = loss = ""
        if pairs:
            loss = interval([a["loss"] - b["loss"] for a, b in pairs], 4)
            scores = interval([a["score"] - b["score"] for a, b in pairs], 2)
        if pairs and task in ("lora", "finetune"):
            scores = interval([100 * (a["score"] / b["score"] - 1) for a, b in pairs], 2, "%")
        ratios = [run["ratio"] for run in own.values() if run["ratio"]]
        ratio = f"{statistics.fmean(ratios):.1f}×" if ratios else ""
        mean = statistics.fmean(run["score"] for run in own.values())
        rows.append([f"`{task}`", f"`{variant}`", str(len(own)), f"{mean:.2f}", scores, loss, ratio])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--cifar", type=Path, help="holds train/CLASS/*.jpg and test/CLASS/*.jpg")
    parser.add_argument("--fashion", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["plain", "default"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("build"))
    arguments = parser.parse_args()
    for task, folder in FOLDERS.items():
        if task in arguments.tasks and getattr(arguments, folder) is None:
            parser.error(f"{task} needs --{folder}")
    file = arguments.out / "accuracy.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    runs = [json.loads(line) for line in file.read_text().splitlines()]
    for seed, task, variant in itertools.product(range(arguments.seeds), arguments.tasks, arguments.variants):
        key = {"task": task, "variant": variant, "seed": seed}
        if not any(key.items() <= done.items() for done in runs):
            runs.append(key | run(task, variant, seed, arguments))
            with file.open("a") as stream:
                print(json.dumps(runs[-1]), file=stream)
            print(runs[-1], flush=True)
    print(table(runs))


if __name__ == "__main__":
    main()
