"""Networks for scientific data, where one sample's activations are large and the weights are few."""

import onnx_ir as ir

from comet_graph.models import resnet
from comet_graph.models.layers import Layers


def climate_segmenter(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    """A residual encoder, dilated convolutions for context, and a decoder back to one label per grid cell."""
    x = resnet.stem(net, x, 32, 3, 1)
    skips = []
    for level, width in enumerate((64, 128, 256), start=1):
        skips.append(x)
        x = resnet.basic_block(net, f"down{level}.0", x, width, 2)
        x = resnet.basic_block(net, f"down{level}.1", x, width, 1)
    scales = [_activated(net, net.conv(f"context.rate{rate}", x, 64, 3, dilation=rate)) for rate in (1, 2, 4, 8)]
    x = _activated(net, net.conv("context.mix", net.concat("context", scales), 256, 1))
    for level, skip in enumerate(reversed(skips), start=1):
        width = net.channels(skip)
        x = _activated(net, net.upconv(f"up{level}.grow", x, width, net.shape(skip)[2:]))
        x = _activated(net, net.conv(f"up{level}.mix", net.concat(f"up{level}", [x, skip]), width, 3))
    return net.conv("classifier", x, classes, 1, bias=True)


def particle_cnn3d(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    """Max pooling, because the tracks in a detector are thin and most voxels are empty."""
    x = net.max_pool("maxpool", resnet.stem(net, x, 16, 3, 1), 2, 2)
    x = resnet.stages(net, x, resnet.basic_block, widths=(16, 32, 64, 128), depths=(1, 1, 1, 1))
    return resnet.pooled_classifier(net, x, classes)


def _activated(net: Layers, x: ir.Value) -> ir.Value:
    return net.relu(net.batch_norm(f"{x.name}_bn", x))
