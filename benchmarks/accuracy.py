"""Does compression cost accuracy? Paired training runs from scratch on Fashion-MNIST.

    python benchmarks/accuracy.py FOLDER_WITH_IDX_FILES

Each finished run is added to OUT/data/accuracy.jsonl and never repeated, so the command can be stopped and resumed.
It ends by printing a table of all runs in that file and plotting them under OUT/images.
"""

import argparse
import contextlib
import itertools
import json
from pathlib import Path
from typing import Any

from accuracy_output import plot, table
from accuracy_training import LEARNING_RATES, Split, read_data, run
from accuracy_zeros import lost_zeros

# The options for `rewrite`. None is plain PyTorch.
POLICIES: dict[str, dict[str, Any] | None] = {"plain": None, "noise": {}, "comet": {"policy": "comet"}}
EXPERIMENTS: dict[str, dict[str, Any] | None] = {
    "comet-0.02": {"policy": "comet", "momentum_share": 0.02},
    "comet-0.05": {"policy": "comet", "momentum_share": 0.05},
    "zeros-lost": {"policy": "comet"},
    "masks-lost": {"policy": "comet"},
}
EXPERIMENT_NETWORK = "fashion_cnn"
VARIANTS = POLICIES | EXPERIMENTS


def run_variant(network: str, variant: str, seed: int, epochs: int, train: Split, test: Split) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if variant in ("zeros-lost", "masks-lost"):
            stack.enter_context(lost_zeros(seed, in_masks=variant == "masks-lost"))
        return run(network, VARIANTS[variant], seed, epochs, train, test)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--networks", nargs="+", choices=LEARNING_RATES, default=list(LEARNING_RATES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    train, test = read_data(arguments.data)
    file = arguments.out / "data" / "accuracy.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()
    runs = [json.loads(line) for line in file.read_text().splitlines()]
    runs = [done for done in runs if done["epochs"] == arguments.epochs]
    for seed, network, variant in itertools.product(range(arguments.seeds), arguments.networks, arguments.variants):
        key = {"network": network, "variant": variant, "seed": seed, "epochs": arguments.epochs}
        is_wanted = variant in POLICIES or network == EXPERIMENT_NETWORK
        if not is_wanted or any(key.items() <= done.items() for done in runs):
            continue
        runs.append(key | run_variant(network, variant, seed, arguments.epochs, train, test))
        with file.open("a") as stream:
            print(json.dumps(runs[-1]), file=stream)
        print(f"{network}, {variant}, seed {seed}: {runs[-1]['accuracy']}%", flush=True)
    print(table(runs, list(VARIANTS)))
    panels = [(network, list(POLICIES)) for network in LEARNING_RATES] + [(EXPERIMENT_NETWORK, ["comet", *EXPERIMENTS])]
    plot(runs, panels, arguments.out / "images" / "accuracy.png")


if __name__ == "__main__":
    main()
