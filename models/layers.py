"""The layers that the built-in networks are made of. Parameter names follow PyTorch's modules."""

import math

import onnx_ir as ir
import torch

from comet_graph.errors import CometError
from comet_graph.ir.annotations import Role
from comet_graph.ir.builder import GraphBuilder, Shape, window_count


class Layers(GraphBuilder):
    """Works in as many spatial dimensions as its input has. Weights come from torch's generator."""

    def channels(self, x: ir.Value) -> int:
        return self.shape(x)[1]

    def conv(
        self,
        name: str,
        x: ir.Value,
        channels: int,
        kernel: int,
        *,
        stride: int = 1,
        padding: int | None = None,
        dilation: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> ir.Value:
        """The default padding keeps the size at stride 1."""
        padding = dilation * (kernel // 2) if padding is None else padding
        sizes = self._windows(name, x, kernel, stride, padding, dilation)
        rank = len(sizes)
        shape = (channels, self.channels(x) // groups, *[kernel] * rank)
        inputs = [x, self._he_weight(name, shape, fan_in=math.prod(shape[1:]))]
        if bias:
            inputs.append(self._parameter(f"{name}.bias", torch.zeros(channels)))
        return self.node(
            "Conv",
            name,
            inputs,
            (self.shape(x)[0], channels, *sizes),
            kernel_shape=[kernel] * rank,
            strides=[stride] * rank,
            pads=[padding] * 2 * rank,
            dilations=[dilation] * rank,
            group=groups,
        )

    def upconv(self, name: str, x: ir.Value, channels: int, sizes: Shape) -> ir.Value:
        """A transposed convolution that returns to `sizes`, which a stride of 2 had halved."""
        rank = len(sizes)
        taps = self.channels(x) * 1.5**rank  # that reach an average output position
        weight = self._he_weight(name, (self.channels(x), channels, *[3] * rank), fan_in=taps)
        return self.node(
            "ConvTranspose",
            name,
            [x, weight],
            (self.shape(x)[0], channels, *sizes),
            kernel_shape=[3] * rank,
            strides=[2] * rank,
            pads=[1] * 2 * rank,
            output_padding=[1 - size % 2 for size in sizes],
        )

    def linear(self, name: str, x: ir.Value, features: int, *, last: bool = False) -> ir.Value:
        """The last layer starts small, so that the first loss is near that of a uniform guess."""
        batch, inputs = self.shape(x)
        if last:
            weight = self.normal(f"{name}.weight", (features, inputs), 0.25 / inputs**0.5)
        else:
            weight = self._he_weight(name, (features, inputs), fan_in=inputs)
        bias = self._parameter(f"{name}.bias", torch.zeros(features))
        return self.node("Gemm", name, [x, weight, bias], (batch, features), transB=1)

    def projection(self, name: str, x: ir.Value, features: int, std: float) -> ir.Value:
        """A linear layer on each token."""
        *outer, inputs = self.shape(x)
        weight = self.normal(f"{name}.weight", (features, inputs), std)
        flipped = self.node("Transpose", f"{name}.flipped", [weight], (inputs, features), perm=[1, 0])
        product = self.node("MatMul", f"{name}.product", [x, flipped], (*outer, features))
        return self.node("Add", name, [product, self._parameter(f"{name}.bias", torch.zeros(features))])

    def layer_norm(self, name: str, x: ir.Value) -> ir.Value:
        width = self.shape(x)[-1]
        weight = self._parameter(f"{name}.weight", torch.ones(width))
        return self.node("LayerNormalization", name, [x, weight, self._parameter(f"{name}.bias", torch.zeros(width))])

    def batch_norm(self, name: str, x: ir.Value) -> ir.Value:
        zeros, ones = torch.zeros(self.channels(x)), torch.ones(self.channels(x))
        tensors = [
            self._parameter(f"{name}.weight", ones.clone()),
            self._parameter(f"{name}.bias", zeros.clone()),
            self.initializer(f"{name}.running_mean", zeros.numpy(), Role.BUFFER, "running statistics"),
            self.initializer(f"{name}.running_var", ones.numpy(), Role.BUFFER, "running statistics"),
        ]
        return self.node("BatchNormalization", name, [x, *tensors], epsilon=1e-5, momentum=0.9)

    def relu(self, x: ir.Value) -> ir.Value:
        return self.node("Relu", f"{x.name}.relu", [x])

    def sigmoid(self, x: ir.Value) -> ir.Value:
        return self.node("Sigmoid", f"{x.name}.sigmoid", [x])

    def silu(self, x: ir.Value) -> ir.Value:
        return self.node("Mul", f"{x.name}.silu", [x, self.sigmoid(x)])

    def max_pool(self, name: str, x: ir.Value, kernel: int, stride: int, padding: int = 0) -> ir.Value:
        sizes = self._windows(name, x, kernel, stride, padding, 1)
        rank = len(sizes)
        return self.node(
            "MaxPool",
            name,
            [x],
            (*self.shape(x)[:2], *sizes),
            kernel_shape=[kernel] * rank,
            strides=[stride] * rank,
            pads=[padding] * 2 * rank,
        )

    def global_pool(self, name: str, x: ir.Value) -> ir.Value:
        batch, channels, *sizes = self.shape(x)
        return self.node("GlobalAveragePool", name, [x], (batch, channels, *[1] * len(sizes)))

    def flatten(self, x: ir.Value) -> ir.Value:
        batch, *rest = self.shape(x)
        return self.node("Flatten", "flatten", [x], (batch, math.prod(rest)), axis=1)

    def concat(self, name: str, parts: list[ir.Value]) -> ir.Value:
        batch, _, *sizes = self.shape(parts[0])
        return self.node("Concat", name, parts, (batch, sum(map(self.channels, parts)), *sizes), axis=1)

    def normal(self, name: str, shape: Shape, std: float) -> ir.Value:
        return self._parameter(name, torch.empty(shape).normal_(std=std))

    def _parameter(self, name: str, tensor: torch.Tensor) -> ir.Value:
        return self.initializer(name, tensor.float().numpy(), Role.PARAMETER, "a weight of a built-in network")

    def _he_weight(self, name: str, shape: Shape, fan_in: float) -> ir.Value:
        return self.normal(f"{name}.weight", shape, math.sqrt(2 / fan_in))

    def _windows(self, name: str, x: ir.Value, kernel: int, stride: int, padding: int, dilation: int) -> list[int]:
        sizes = [window_count(size, kernel, stride, padding, dilation) for size in self.shape(x)[2:]]
        if min(sizes) < 1:
            raise CometError(
                f"{self.graph.name}: the input is too small. It has shrunk to {list(self.shape(x)[2:])} at {name}, "
                f"whose window is {kernel} wide. Give a larger --input-shape, or choose a network for small inputs."
            )
        return sizes
