"""EfficientNet-B0 (Tan and Le 2019). The numbers in the names are torchvision's."""

import itertools
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.models.layers import Layers


class _Stage(NamedTuple):
    channels: int
    blocks: int
    kernel: int
    stride: int
    expansion: int = 6


_STAGES = (
    _Stage(channels=16, blocks=1, kernel=3, stride=1, expansion=1),
    _Stage(channels=24, blocks=2, kernel=3, stride=2),
    _Stage(channels=40, blocks=2, kernel=5, stride=2),
    _Stage(channels=80, blocks=3, kernel=3, stride=2),
    _Stage(channels=112, blocks=3, kernel=5, stride=1),
    _Stage(channels=192, blocks=4, kernel=5, stride=2),
    _Stage(channels=320, blocks=1, kernel=3, stride=1),
)
_DROP_RATIO_PER_BLOCK = 0.2 / sum(stage.blocks for stage in _STAGES)


def efficientnet_b0(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = net.silu(_normalised(net, "features.0", x, 32, 3, stride=2))
    depth = itertools.count()
    for number, stage in enumerate(_STAGES, start=1):
        for index in range(stage.blocks):
            name, drop_ratio = f"features.{number}.{index}", next(depth) * _DROP_RATIO_PER_BLOCK
            y = _inverted_bottleneck(net, name, x, stage, stride=1 if index else stage.stride)
            # A stage's first block changes the shape, so it has no shortcut.
            x = net.node("Add", f"{name}.add", [net.drop_path(f"{name}.drop", y, drop_ratio), x]) if index else y
    x = net.silu(_normalised(net, "features.8", x, 1280, 1))
    x = net.dropout("classifier.0", net.flatten(net.global_pool("avgpool", x)), 0.2)
    return net.linear("classifier.1", x, classes, last=True)


def _inverted_bottleneck(net: Layers, name: str, x: ir.Value, stage: _Stage, stride: int) -> ir.Value:
    parts = (f"{name}.block.{index}" for index in itertools.count())
    wide, squeezed = net.channels(x) * stage.expansion, net.channels(x) // 4
    if stage.expansion > 1:
        x = net.silu(_normalised(net, next(parts), x, wide, 1))
    x = net.silu(_normalised(net, next(parts), x, wide, stage.kernel, stride=stride, groups=wide))
    x = _squeeze_and_excite(net, next(parts), x, squeezed)
    return _normalised(net, next(parts), x, stage.channels, 1)


def _squeeze_and_excite(net: Layers, name: str, x: ir.Value, squeezed: int) -> ir.Value:
    gate = net.silu(net.conv(f"{name}.fc1", net.global_pool(f"{name}.pool", x), squeezed, 1, bias=True))
    gate = net.sigmoid(net.conv(f"{name}.fc2", gate, net.channels(x), 1, bias=True))
    return net.node("Mul", f"{name}.scale", [x, gate])


def _normalised(
    net: Layers, name: str, x: ir.Value, channels: int, kernel: int, stride: int = 1, groups: int = 1
) -> ir.Value:
    return net.batch_norm(f"{name}.1", net.conv(f"{name}.0", x, channels, kernel, stride=stride, groups=groups))
