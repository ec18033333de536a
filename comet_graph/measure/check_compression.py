"""Watches real training steps: each edge's error beside its bound, and each gradient's beside its prediction."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

import comet_graph
from comet_graph import api, codec
from comet_graph.ir.plan import present
from comet_graph.measure.measure import warm_up
from comet_graph.measure.workload import ZERO_GRADIENT, Workload, gradients, squared_norm, step, variances
from comet_graph.runtime.bounds.findings import UPSTREAM, Findings
from comet_graph.runtime.bounds.manager import Manager
from comet_graph.runtime.kernels.base import per_channel
from comet_graph.runtime.network import Network, manager_of
from comet_graph.runtime.storage.sources import Coded
from comet_graph.runtime.tiles import Part

CHECKED_STEPS = 3
SURPRISE = 3  # a gradient's error is unpredicted when it is this many times the prediction,
NOTICEABLE = 0.1  # and also this share of the gradient itself
HARMFUL_SHARE = 0.5  # the noise share at which an unpredicted error fails
_ROUNDING = 1e-6  # of a bound, which is itself a float32


@dataclass
class EdgeCheck:
    name: str
    bound: float = 0.0
    relative_to: str = ""
    ratio: float | None = None
    largest_error: float = 0.0
    share_of_bound: float = 0.0  # the largest error over the bound that applies to that element
    wrong_zeros: int = 0  # elements whose ReLU mask, or exact zero, didn't come back

    @property
    def passed(self) -> bool:
        return self.share_of_bound <= 1 + _ROUNDING and not self.wrong_zeros


@dataclass(frozen=True)
class WeightCheck:
    """Errors are norms, over the norm of the exact gradient."""

    name: str
    predicted: float  # from the edges that the layer reads, and from the next BatchNorm
    predicted_with_upstream: float  # adds all that any operator passes upstream, so it is an upper estimate
    measured: float
    noise_share: float
    as_predicted: bool

    @property
    def passed(self) -> bool:
        return self.as_predicted or self.noise_share <= HARMFUL_SHARE


class _Watcher:
    def __init__(self, manager: Manager) -> None:
        self.manager = manager
        self.edges: dict[str, EdgeCheck] = {}
        self.predicted: dict[str, float] = defaultdict(float)  # squared errors, summed over the steps

    def inspect(self, code: Coded, part: Part, value: Tensor) -> None:
        if not value.numel():
            return
        check = self.edges.setdefault(code.name, EdgeCheck(code.name))
        grid, packed, value = code.grid(part, value), code.chunks.items[part], code.turned(part, value)
        decoded = codec.decode(packed)
        step_size, origin = (_broadcast(each, value) for each in (grid.step, grid.origin))
        is_open = (value - origin) * step_size.sign() > 0
        bound = step_size.double().abs() / 2
        if grid.symbols is codec.Symbols.SPLIT:
            bound = torch.where(is_open, bound, bound * grid.below)
            check.wrong_zeros += int((((codec.decode(packed, rectify=True) != 0) != is_open) & ~value.isnan()).sum())
        elif grid.symbols is codec.Symbols.SIGNED:
            check.wrong_zeros += int(((decoded == 0) != (value == 0)).sum())
        same = (decoded == value) | (decoded.isnan() & value.isnan())
        error = (decoded.double() - value).abs().nan_to_num(math.inf, math.inf).masked_fill_(same, 0)
        check.largest_error = max(check.largest_error, float(error.max()))
        check.share_of_bound = max(check.share_of_bound, float((error / bound).masked_fill_(same, 0).max()))

    def observe(self, found: Findings) -> None:
        for name, error in found.predicted_errors().items():
            self.predicted[name] += error


def _broadcast(part: Tensor | float | None, value: Tensor) -> Tensor:
    tensor = torch.as_tensor(0.0 if part is None else part, device=value.device)
    return tensor.reshape(()) if tensor.numel() == 1 else per_channel(tensor, value)


def check_compression(
    net: Network, work: Workload, batch: int, device: torch.device
) -> tuple[list[EdgeCheck], list[WeightCheck]]:
    """Lets the bounds settle, then runs each checked step twice: exactly, and compressed. The weights stay put."""
    count, after_step = warm_up(net.train())
    for number in range(count):
        step(net, work.batch(batch, number).to(device))
        after_step()
    manager = manager_of(net)
    watcher = _Watcher(manager)
    exact: list[dict[str, Tensor]] = []
    errors: dict[str, float] = defaultdict(float)
    manager.inspector, manager.observer = watcher.inspect, watcher.observe
    try:
        for number in range(count, count + CHECKED_STEPS):
            data = work.batch(batch, number).to(device)
            with comet_graph.exact(net):
                exact.append(gradients(net, data))
            lossy = gradients(net, data)
            for name, grad in exact[-1].items():
                errors[name] += squared_norm(lossy.get(name, 0) - grad)
    finally:
        manager.inspector = manager.observer = None
    for edge in comet_graph.report(net).edges:
        if (check := watcher.edges.get(edge.name)) and edge.bound is not None:
            check.bound, check.relative_to, check.ratio = edge.bound, str(edge.relative_to), edge.ratio
    uses = dict.fromkeys(str(value.name) for node in api.source_graph(net).graph for value in present(node.inputs))
    in_forward_order = {name: errors[name] for name in (*uses, *errors) if name in errors}
    return list(watcher.edges.values()), _weight_checks(exact, in_forward_order, watcher.predicted)


def _weight_checks(
    exact: list[dict[str, Tensor]], errors: dict[str, float], predicted: dict[str, float]
) -> list[WeightCheck]:
    sizes = {name: sum(squared_norm(grads[name]) for grads in exact) for name in errors}
    floor = ZERO_GRADIENT * sum(sizes.values()) or 1.0
    upstream, spread = predicted[UPSTREAM] / len(exact), variances(exact)
    checks = []
    for name, error in errors.items():
        own, measured = predicted[name] / (sizes[name] + floor), error / (sizes[name] + floor)
        own, ceiling, measured = map(math.sqrt, (own, own + upstream, measured))
        as_predicted = measured <= max(SURPRISE * ceiling, NOTICEABLE)
        checks.append(WeightCheck(name, own, ceiling, measured, error / len(exact) / spread[name], as_predicted))
    return checks
