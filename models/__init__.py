"""The built-in networks. Each takes `input` and returns `logits`, or their `loss`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from comet_graph.errors import CometError
from comet_graph.ir.builder import BATCH, Shape
from comet_graph.models import decoder, efficientnet, plain, resnet, scientific
from comet_graph.models.layers import Layers

PRODUCER = "comet-graph models"


@dataclass(frozen=True)
class Network:
    define: Callable[[Layers, ir.Value, int], ir.Value]
    input_shape: Shape  # of one sample
    classes: int
    description: str
    output: str = "logits"


_IMAGENET = (3, 224, 224)
NETWORKS = {
    "alexnet": Network(plain.alexnet, _IMAGENET, 1000, "AlexNet, single tower"),
    "vgg16": Network(plain.vgg16, _IMAGENET, 1000, "VGG-16, without BatchNorm"),
    "resnet18": Network(resnet.resnet18, _IMAGENET, 1000, "ResNet-18"),
    "resnet50": Network(resnet.resnet50, _IMAGENET, 1000, "ResNet-50"),
    "efficientnet_b0": Network(efficientnet.efficientnet_b0, _IMAGENET, 1000, "EfficientNet-B0, with stochastic depth"),
    "cifar_resnet": Network(resnet.cifar_resnet, (3, 32, 32), 10, "ResNet-20 for CIFAR"),
    "fashion_resnet": Network(resnet.fashion_resnet, (1, 28, 28), 10, "A narrow ResNet-8, quick on one core"),
    "fashion_cnn": Network(plain.fashion_cnn, (1, 28, 28), 10, "Three convolutions without BatchNorm"),
    "climate_segmenter": Network(
        scientific.climate_segmenter, (16, 192, 288), 3, "Encoder-decoder that labels each cell of a climate grid"
    ),
    "particle_cnn3d": Network(
        scientific.particle_cnn3d, (1, 64, 64, 64), 5, "3-D residual CNN that classifies particle-detector voxels"
    ),
    "small_gpt": Network(decoder.small_gpt, (1024,), 32000, "Six-block language model that returns its loss", "loss"),
}
NAMES = tuple(NETWORKS)


def build(
    name: str, *, input_shapes: Mapping[str, Sequence[int]] | None = None, classes: int | None = None
) -> ir.Model:
    """A freshly initialised network with a free batch. `torch.manual_seed` decides its weights."""
    if name not in NETWORKS:
        raise CometError(f"There is no built-in network called {name!r}. Choose one of: {', '.join(NAMES)}.")
    if classes is not None and (type(classes) is not int or classes < 1):
        raise CometError(f"{name}: --classes must be a whole number, at least 1, not {classes!r}.")
    network = NETWORKS[name]
    net = Layers(name, PRODUCER)
    x = net.input("input", (BATCH, *_sample_shape(name, input_shapes or {})))
    y = network.define(net, x, classes or network.classes)
    y.name = network.output
    net.output(y)
    return net.model


def _sample_shape(name: str, input_shapes: Mapping[str, Sequence[int]]) -> Shape:
    usual = NETWORKS[name].input_shape
    example = "--input-shape input=" + ",".join(map(str, (1, *usual)))
    for given in input_shapes:
        if given not in ("input", "*"):
            raise CometError(f"{name} has no input called {given!r}. Its only input is 'input', as in {example}.")
    shape = input_shapes.get("input", input_shapes.get("*", (1, *usual)))
    if len(shape) != len(usual) + 1 or min(shape) < 1:
        raise CometError(
            f"{name} takes {len(usual) + 1} positive sizes, starting with the batch, but got {list(shape)}. "
            f"Write it like {example}."
        )
    return tuple(int(size) for size in shape[1:])
