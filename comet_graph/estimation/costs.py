"""The one model of time: what a launch, a byte, an operation and the host's work cost on a kind of device.

A launch takes the longer of its memory traffic and its arithmetic. The rates are rough, and only their ratios decide
anything.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from comet_graph.ir import annotations, generic
from comet_graph.ir.plan import Plan, elements, is_kernel, kernel_of, present, size, step_of
from comet_graph.runtime.kernels.norms import LiveNorm


class Cost(NamedTuple):
    launches: float = 0.0
    traffic: float = 0.0  # bytes read and written
    beyond: float = 0.0  # seconds of arithmetic that the traffic doesn't hide

    def times(self, factor: float) -> "Cost":
        return Cost(self.launches * factor, self.traffic * factor, self.beyond * factor)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True)
class Device:
    launch: float  # seconds that each launch takes the device
    host: float  # seconds that it takes the host, which works beside the device
    bytes: float  # the rest are rates per second
    flops: float
    narrow_flops: float  # in 16-bit types
    coded: float  # elements through the encoder or the decoder
    offload: float  # bytes out and back again
    cache: int  # tiles up to this size move at twice the rate
    least_tile: float  # in bytes
    most_tiles: int  # beside a large value, smaller tiles soon stop counting

    def busy(self, cost: Cost) -> float:
        return cost.launches * self.launch + cost.traffic / self.bytes + cost.beyond

    def seconds(self, cost: Cost) -> float:
        return max(self.busy(cost), cost.launches * self.host)


# Two cores of a server, and an H100 at the rates that large kernels reach.
DEVICES = {
    "cpu": Device(40e-6, 0.0, 1.2e10, 1.2e11, 1.2e11, 1.5e9, 1e9, 8 * 2**20, 2**20, 32),
    "cuda": Device(2e-6, 12e-6, 2.4e12, 1e14, 4.5e14, 1e12, 1e10, 0, 8 * 2**20, 32),
}
_ATTENTION_BACKWARD = 2.5  # times its forward
_PASSES_OVER_LOGITS = 2  # for each of a head's products


def device_of(plan: Plan) -> Device:
    return DEVICES.get(plan.settings.device, DEVICES["cuda"])


class Prices:
    """What each node and each code of a plan costs at one batch size, uncut."""

    def __init__(self, plan: Plan, batch: int) -> None:
        self.plan, self.batch, self.device = plan, batch, device_of(plan)
        self._forward: dict[ir.Node, Cost] = {}

    def forward(self, node: ir.Node) -> Cost:
        if node not in self._forward:
            self._forward[node] = self._work(node)
        return self._forward[node]

    def backward(self, node: ir.Node) -> Cost:
        """As plain PyTorch runs it."""
        needs = [x is not None and x.name in self.plan.differentiated for x in node.inputs]
        if not any(needs) or node.op_type in ("add", "sub"):
            return Cost()
        forward = self.forward(node)
        if is_kernel(node) and node.op_type == "attention":
            return forward.times(_ATTENTION_BACKWARD)._replace(launches=1)
        if is_kernel(node) and not kernel_of(node).cheap:
            return total([forward.times(sum(needs[:2])), self.passes(node.outputs[0], sum(needs[2:]))])
        return forward.times(1.5)

    def passes(self, value: ir.Value, count: float) -> Cost:
        """Reading or writing a value so many times."""
        return Cost(math.ceil(count / 2), count * size(value, self.batch))

    def encode(self, value: ir.Value) -> Cost:
        """One pass finds the step, and another rounds."""
        return self._coded(value, 2)

    def decode(self, value: ir.Value) -> Cost:
        return self._coded(value, 1)

    def logits(self, head: ir.Node) -> float:
        hidden, weight = list(present(head.inputs))[:2]
        features = max((annotations.shape_at(hidden, self.batch) or (1,))[-1], 1)
        return elements(hidden, self.batch) * elements(weight, self.batch) / features**2

    def _coded(self, value: ir.Value, launches: int) -> Cost:
        count = elements(value, self.batch)
        traffic = launches * size(value, self.batch) + count / 2
        return Cost(launches, traffic, max(count / self.device.coded - traffic / self.device.bytes, 0))

    def _work(self, node: ir.Node) -> Cost:
        if kernel_of(node).plain_keeps == "view" if is_kernel(node) else generic.is_view(node):
            return Cost()
        traffic = sum(size(value, self.batch) for value in present([*node.inputs, *node.outputs]))
        if not is_kernel(node):
            return Cost(float(traffic > 0), traffic)
        if isinstance(kernel_of(node), LiveNorm):  # its statistics take a pass of their own
            return Cost(2, 1.5 * traffic)
        is_narrow = self.plan.settings.precision != "float32" or any(
            x.dtype is not None and x.dtype.itemsize < 4 for x in present([node.inputs[0], node.outputs[0]])
        )
        arithmetic = self._flops(node) / (self.device.narrow_flops if is_narrow else self.device.flops)
        if node.op_type == "linear_cross_entropy":
            item_bytes = (next(present(node.inputs)).dtype or ir.DataType.FLOAT).itemsize
            unhidden = _PASSES_OVER_LOGITS * self.logits(node) * item_bytes  # the softmax's, beside the product's
            return Cost(1, traffic + unhidden, arithmetic)
        return Cost(1, traffic, max(arithmetic - traffic / self.device.bytes, 0))

    def _flops(self, node: ir.Node) -> float:
        kernel = kernel_of(node)
        if kernel.cheap or len(node.inputs) < 2 or None in node.inputs[:2]:
            return 0.0
        x, other, y = (
            annotations.shape_at(v, self.batch) or (1,) for v in present([*node.inputs[:2], node.outputs[0]])
        )
        if node.op_type == "attention":
            return 4 * math.prod(x) * other[-2] / (2 if step_of(node).attributes.get("causal") else 1)
        if node.op_type.startswith("conv"):
            return 2 * math.prod(x if node.op_type == "conv_transpose" else y) * math.prod(other[1:])
        if node.op_type == "linear_cross_entropy":
            return 2 * math.prod(x[:-1]) * math.prod(other)
        return 2 * math.prod(y) * x[-1]
