"""Checks the model of compression error on a pretrained ResNet-18, with nearest rounding.

    python benchmarks/error_model.py PHOTO_FOLDER

Needs timm and its weights for resnet18.a1_in1k. A photograph's label is the ImageNet index after "class" in its name,
as in 07_class988.jpg, or else the network's own guess. Writes OUT/data/error_model.json and OUT/images/error_model.png.
"""

import argparse
import json
import math
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from error_model_measure import NORMAL_BINS, UNIFORM_BINS, measure
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from torch import Tensor, nn

import comet_graph
from comet_graph.runtime.network import Network

# Each is a title, a numerator and a denominator, all σ of a weight gradient's error. Two names add as variances.
RATIOS = (
    ("formula / input alone", "formula", "alone"),
    ("probe / all edges", "probe", "together"),
    ("probe + upstream / all edges", "probe upstream", "together"),
    ("all edges / input alone", "together", "alone"),
    ("all edges / sum of each alone", "together", "summed"),
)


def read_photos(photos: list[Path], source: nn.Module) -> tuple[Tensor, Tensor]:
    transform = timm.data.create_transform(224, crop_pct=1.0)
    images = torch.stack([transform(Image.open(photo).convert("RGB")) for photo in photos])
    with torch.no_grad():
        labels = source.eval()(images).argmax(1)
    for index, photo in enumerate(photos):
        if match := re.search(r"class(\d+)", photo.stem):
            labels[index] = int(match[1])
    return images, labels


def rewritten(source: nn.Module, images: Tensor) -> Network:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "resnet18.onnx"
        with warnings.catch_warnings(action="ignore"):
            mode = torch.onnx.TrainingMode.TRAINING
            torch.onnx.export(source, (images[:1],), file, dynamo=False, training=mode, do_constant_folding=False)
        return comet_graph.rewrite(file, policy="fixed")


def table(layers: list[dict[str, Any]]) -> str:
    titles = ["Convolution", *(title for title, _, _ in RATIOS), "within ±σ", "excess kurtosis"]
    rows = [titles, ["---"] * len(titles)]
    for layer in layers:
        ratios = [f"{ratio(layer, top, bottom):.2f}".replace("nan", "") for _, top, bottom in RATIOS]
        shape = [f"{layer['within_sigma']:.1%}", f"{layer['kurtosis']:.2f}"] if "alone" in layer else ["", ""]
        rows.append([short_name(layer), *ratios, *shape])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def ratio(layer: dict[str, Any], top: str, bottom: str) -> float:
    return math.hypot(*(layer.get(name, np.nan) for name in top.split())) / layer.get(bottom, np.nan)


def short_name(layer: dict[str, Any]) -> str:
    return layer["weight"].removesuffix(".weight")


def plot(result: dict[str, Any], file: Path) -> None:
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    axes = figure.subplot_mosaic([["uniform", "normal"], ["ratios", "ratios"]])
    layers = result["convolutions"]
    draw_densities(axes["uniform"], result["edges"], UNIFORM_BINS, stats.uniform(-1, 2))
    axes["uniform"].set(title="Compression error, one line per edge", xlabel="error / bound", ylim=(0, 1))
    draw_densities(axes["normal"], [layer for layer in layers if "shares" in layer], NORMAL_BINS, stats.norm())
    axes["normal"].set(title="Gradient error, one line per convolution", xlabel="error / σ")
    names = [short_name(layer) for layer in layers]
    for (title, top, bottom), marker in zip(RATIOS, "os+^x", strict=True):
        axes["ratios"].plot(names, [ratio(layer, top, bottom) for layer in layers], marker, label=title)
    axes["ratios"].axhspan(0.8, 1.2, color="0.92", zorder=0, label="within 20%")
    axes["ratios"].set_xticks(names, names, rotation=40, horizontalalignment="right")
    axes["ratios"].set(ylabel="ratio of σ")
    axes["ratios"].legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    figure.savefig(file, dpi=90)


def draw_densities(axes: Axes, histograms: list[dict[str, Any]], bins: np.ndarray, expected: Any) -> None:
    centres = (bins[1:] + bins[:-1]) / 2
    for histogram in histograms:
        axes.plot(centres, histogram["shares"] / np.diff(bins), color="C0", alpha=0.4, linewidth=1)
    name = "normal" if expected.dist.name == "norm" else "uniform"
    axes.plot(centres, expected.pdf(centres), "k--", linewidth=1, label=name)
    axes.set(ylabel="density")
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--out", type=Path, default=Path("build/error_model"))
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    photos = sorted(path for path in arguments.photos.glob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not 2 <= arguments.batch <= len(photos):
        parser.error(f"{arguments.photos} has {len(photos)} photographs. --batch must be from 2 to their number.")

    source = timm.create_model("resnet18.a1_in1k", pretrained=True)
    images, labels = read_photos(photos[: arguments.batch], source)
    result = measure(rewritten(source, images), images, labels)
    for folder in ("data", "images"):
        (arguments.out / folder).mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    (arguments.out / "data" / "error_model.json").write_text(json.dumps(rounded) + "\n")
    plot(result, arguments.out / "images" / "error_model.png")
    print(table(result["convolutions"]))
    largest, distance = (max(edge[key] for edge in result["edges"]) for key in ("largest", "distance"))
    print(
        f"{len(result['edges'])} edges: largest error {largest:.4f} bounds, largest distance to uniform {distance:.4f}"
    )


if __name__ == "__main__":
    main()
