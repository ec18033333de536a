"""Residual networks (He et al. 2015)."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from comet_graph.models.layers import Layers

Block = Callable[[Layers, str, ir.Value, int, int], ir.Value]


def resnet18(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = stages(net, _imagenet_stem(net, x), basic_block, widths=(64, 128, 256, 512), depths=(2, 2, 2, 2))
    return pooled_classifier(net, x, classes)


def resnet50(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = stages(net, _imagenet_stem(net, x), bottleneck, widths=(64, 128, 256, 512), depths=(3, 4, 6, 3))
    return pooled_classifier(net, x, classes)


def cifar_resnet(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = stages(net, stem(net, x, 16, 3, 1), basic_block, widths=(16, 32, 64), depths=(3, 3, 3))
    return pooled_classifier(net, x, classes)


def fashion_resnet(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = stages(net, stem(net, x, 8, 3, 1), basic_block, widths=(8, 16, 48), depths=(1, 1, 1))
    return pooled_classifier(net, x, classes)


def stem(net: Layers, x: ir.Value, channels: int, kernel: int, stride: int) -> ir.Value:
    return net.relu(net.batch_norm("bn1", net.conv("conv1", x, channels, kernel, stride=stride)))


def _imagenet_stem(net: Layers, x: ir.Value) -> ir.Value:
    return net.max_pool("maxpool", stem(net, x, 64, 7, 2), 3, 2, padding=1)


def stages(net: Layers, x: ir.Value, block: Block, widths: Sequence[int], depths: Sequence[int]) -> ir.Value:
    """Each stage after the first starts by halving the size."""
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True), start=1):
        for index in range(depth):
            stride = 2 if stage > 1 and index == 0 else 1
            x = block(net, f"layer{stage}.{index}", x, width, stride)
    return x


def pooled_classifier(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    return net.linear("fc", net.flatten(net.global_pool("avgpool", x)), classes, last=True)


def basic_block(net: Layers, name: str, x: ir.Value, width: int, stride: int) -> ir.Value:
    y = net.relu(_normalised(net, name, 1, x, width, 3, stride))
    y = _normalised(net, name, 2, y, width, 3)
    return _join(net, name, x, y, stride)


def bottleneck(net: Layers, name: str, x: ir.Value, width: int, stride: int) -> ir.Value:
    y = net.relu(_normalised(net, name, 1, x, width, 1))
    y = net.relu(_normalised(net, name, 2, y, width, 3, stride))
    y = _normalised(net, name, 3, y, 4 * width, 1)
    return _join(net, name, x, y, stride)


def _normalised(net: Layers, block: str, index: int, x: ir.Value, width: int, kernel: int, stride: int = 1) -> ir.Value:
    return net.batch_norm(f"{block}.bn{index}", net.conv(f"{block}.conv{index}", x, width, kernel, stride=stride))


def _join(net: Layers, name: str, shortcut: ir.Value, branch: ir.Value, stride: int) -> ir.Value:
    if stride != 1 or net.channels(shortcut) != net.channels(branch):
        shortcut = net.conv(f"{name}.downsample.0", shortcut, net.channels(branch), 1, stride=stride)
        shortcut = net.batch_norm(f"{name}.downsample.1", shortcut)
    return net.relu(net.node("Add", f"{name}.add", [branch, shortcut]))
