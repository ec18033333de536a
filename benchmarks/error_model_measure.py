"""Runs one batch exactly, with every edge compressed, and with one edge at a time, and compares the gradients."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn import functional

from comet_graph import codec
from comet_graph.measure.plain import Plain
from comet_graph.measure.plain_program import Instruction
from comet_graph.runtime.bounds.findings import UPSTREAM, Findings
from comet_graph.runtime.kernels.base import per_channel
from comet_graph.runtime.network import Network, manager_of
from comet_graph.runtime.storage.sources import Coded, Normalised
from comet_graph.runtime.tiles import Part

UNIFORM_BINS = np.linspace(-1, 1, 41)  # in bounds
NORMAL_BINS = np.linspace(-5, 5, 51)  # in standard deviations
_NEGLIGIBLE = 1e-6  # of a layer's mean variance; such weights only ever meet zeros, and have no error to speak of


@dataclass
class Convolution:
    weight: str
    output: str
    edge: str | None  # the code that its input comes from; None for the caller's batch
    geometry: dict[str, Any]
    is_nonzero: Tensor  # of its input
    grad: Tensor  # of its output

    def formula(self, error_variance: Tensor) -> float:
        """σ² = ‖dy‖² / out_channels · mean(error²), where zeros have no error."""
        mean_error = (self.is_nonzero * per_channel(error_variance, self.is_nonzero)).mean()
        return math.sqrt(self.grad.square().sum() / self.grad.shape[1] * mean_error)

    def variances(self, error_variance: Tensor, shape: torch.Size) -> Tensor:
        """For each weight, the sum of dy² · error² over the products that make its gradient."""
        errors = self.is_nonzero * per_channel(error_variance, self.is_nonzero)
        return torch.nn.grad.conv2d_weight(errors, shape, self.grad.square(), **self.geometry)


class Inspector:
    """Sees each value as it is encoded."""

    def __init__(self) -> None:
        self.counts: dict[str, Any] = defaultdict(int)  # of the real errors, in UNIFORM_BINS
        self.largest: dict[str, float] = defaultdict(float)
        self.variances: dict[str, Any] = defaultdict(float)  # of a non-zero value, by channel, from the bound

    def inspect(self, code: Coded, part: Part, value: Tensor, batch: int) -> None:
        bound = torch.as_tensor(code.grid(part, value).step).expand(value.shape[1]) / 2
        errors = (codec.decode(code.chunks.items[part]) - value) / per_channel(bound.abs(), value)
        errors = errors[value != 0]
        self.counts[code.name] += np.histogram(errors.numpy(), len(UNIFORM_BINS) - 1, (-1, 1))[0]
        self.largest[code.name] = max(self.largest[code.name], float(errors.abs().max()))
        if isinstance(code, Normalised):  # a convolution reads this after the BatchNorm and the ReLU
            bound = bound * code.norm.sets[0].gain
        self.variances[code.name] += bound.square() / 3 * len(value) / batch

    def summary(self, edge: str) -> dict[str, Any]:
        shares = self.counts[edge] / self.counts[edge].sum()
        distance = np.abs(np.cumsum(shares - 1 / len(shares))).max()  # Kolmogorov's, at the bins' ends
        return {"edge": edge, "largest": self.largest[edge], "distance": float(distance), "shares": shares.tolist()}


def compressed_edges(net: Network) -> list[str]:
    return [name for name, edge in net.edges.items() if edge.action == "compress"]


def find_convolutions(net: Network, images: Tensor, labels: Tensor) -> list[Convolution]:
    """The output gradients come from plain PyTorch."""
    plain, found = Plain(net).train(), []
    origins = {name: name for name in compressed_edges(net)}

    def observe(instruction: Instruction, inputs: Any, outputs: Any) -> None:
        origin = origins.get(str(instruction.inputs[0]))
        if instruction.operator == "conv":
            geometry = {"stride": instruction.keywords["stride"], "padding": instruction.keywords["padding"][:2]}
            weight, output = str(instruction.inputs[1]), instruction.outputs[0]
            layer = Convolution(weight, output, origin, geometry, inputs[0] != 0, torch.empty(0))
            outputs[0].register_hook(lambda grad: setattr(layer, "grad", grad.clone()))
            found.append(layer)
        elif origin is not None:
            origins.setdefault(instruction.outputs[0], origin)

    plain.observer = observe
    functional.cross_entropy(plain(images), labels).backward()
    return found


def gradients(net: Network, images: Tensor, labels: Tensor, compressed: Collection[str]) -> dict[str, Tensor]:
    """Of the convolutions' weights. An edge that has no bound is kept exactly."""
    manager = manager_of(net)
    net.zero_grad()
    with mock.patch.object(manager, "bounds", {name: manager.bounds[name] for name in compressed}):
        functional.cross_entropy(net(images), labels).backward()
    return {name: x.grad for name, x in net.tensors().items() if x.grad is not None and x.dim() == 4}


def measure(net: Network, images: Tensor, labels: Tensor) -> dict[str, Any]:
    """`net` must have policy `fixed`, so that it rounds to nearest and its bounds stand still."""
    manager, inspector = manager_of(net.train()), Inspector()
    layers = find_convolutions(net, images, labels)
    exact = gradients(net, images, labels, ())

    def errors_from(edges: Collection[str]) -> dict[str, Tensor]:
        return {name: grad - exact[name] for name, grad in gradients(net, images, labels, edges).items()}

    findings: list[Findings] = []
    manager.observer = findings.append
    manager.inspector = lambda code, part, value: inspector.inspect(code, part, value, len(images))
    together = errors_from(manager.bounds)
    manager.inspector = manager.observer = None
    manager.noise.stop()  # probing the other passes would only cost time
    probed = findings[0].predicted_errors()

    results = {
        layer.weight: {
            "weight": layer.weight,
            "probe": math.sqrt(probed[layer.weight] / exact[layer.weight].numel()),
            "upstream": math.sqrt(probed[UPSTREAM]) * rms(exact[layer.weight]),
            "together": rms(together[layer.weight]),
        }
        for layer in layers
    }
    by_edge: dict[str, dict[str, float]] = defaultdict(dict)
    for edge in compressed_edges(net):
        alone = errors_from([edge])
        for layer in layers:
            by_edge[layer.weight][edge] = rms(alone[layer.weight])
            if layer.edge == edge:
                results[layer.weight] |= own_error(layer, alone[layer.weight], inspector.variances[edge])
    for layer in layers:
        sigmas = by_edge[layer.weight]
        results[layer.weight] |= {"summed": math.hypot(*sigmas.values()), "next_norm": sigmas[layer.output]}
    edges = [inspector.summary(edge) for edge in compressed_edges(net)]
    return {"batch": len(images), "edges": edges, "convolutions": list(results.values())}


def own_error(layer: Convolution, errors: Tensor, error_variance: Tensor) -> dict[str, Any]:
    """Each weight has its own variance, so a layer's errors are scaled by it before they are pooled."""
    variances = layer.variances(error_variance, errors.shape)
    is_live = variances > _NEGLIGIBLE * variances.mean()
    scaled = errors[is_live] / variances[is_live].sqrt()
    scaled = (scaled / rms(scaled)).double().numpy()
    return {
        "formula": layer.formula(error_variance),
        "alone": rms(errors),
        "live_share": float(is_live.float().mean()),
        "within_sigma": float((np.abs(scaled) < 1).mean()),
        "kurtosis": float(stats.kurtosis(scaled)),
        "unscaled_kurtosis": float(stats.kurtosis(errors.flatten().double().numpy())),
        "shares": (np.histogram(scaled, NORMAL_BINS)[0] / len(scaled)).tolist(),
    }


def rms(values: Tensor) -> float:
    return math.sqrt(values.double().square().mean())
