"""Networks without normalisation or shortcuts. The first linear layer is sized to fit the input."""

import onnx_ir as ir

from comet_graph.models.layers import Layers


def alexnet(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    """The single-tower form (Krizhevsky 2014). The numbers in the names are torchvision's."""
    x = net.relu(net.conv("features.0", x, 64, 11, stride=4, padding=2, bias=True))
    x = net.max_pool("features.2", x, 3, 2)
    x = net.relu(net.conv("features.3", x, 192, 5, bias=True))
    x = net.max_pool("features.5", x, 3, 2)
    for index, channels in ((6, 384), (8, 256), (10, 256)):
        x = net.relu(net.conv(f"features.{index}", x, channels, 3, bias=True))
    x = net.flatten(net.max_pool("features.12", x, 3, 2))
    for index in (0, 3):
        x = net.dropout(f"classifier.{index}", x, 0.5)
        x = net.relu(net.linear(f"classifier.{index + 1}", x, 4096))
    return net.linear("classifier.6", x, classes, last=True)


def vgg16(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    index = 0  # torchvision's numbering counts the ReLUs too
    for channels, convolutions in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(convolutions):
            x = net.relu(net.conv(f"features.{index}", x, channels, 3, bias=True))
            index += 2
        x = net.max_pool(f"features.{index}", x, 2, 2)
        index += 1
    x = net.flatten(x)
    for index in (0, 3):
        x = net.relu(net.linear(f"classifier.{index}", x, 4096))
        x = net.dropout(f"classifier.{index + 2}", x, 0.5)
    return net.linear("classifier.6", x, classes, last=True)


def fashion_cnn(net: Layers, x: ir.Value, classes: int) -> ir.Value:
    x = net.max_pool("pool1", net.relu(net.conv("conv1", x, 16, 3, bias=True)), 2, 2)
    x = net.relu(net.conv("conv2", x, 32, 3, bias=True))
    x = net.max_pool("pool3", net.relu(net.conv("conv3", x, 32, 3, bias=True)), 2, 2)
    x = net.relu(net.linear("hidden", net.flatten(x), 128))
    return net.linear("fc", x, classes, last=True)
