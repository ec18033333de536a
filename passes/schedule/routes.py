"""How backward could get a value without storing it: from which codes, and for how much work."""

from dataclasses import dataclass

import onnx_ir as ir

from comet_graph.ir.plan import Plan, elements, is_kernel, kernel_of, size
from comet_graph.passes.schedule.form_regions import sliced_inputs
from comet_graph.runtime.kernels.weighted import Weighted

_MOST_WORK = 14  # elements replayed per element rederived
_MOST_REPLAYED_WORK = 60  # the same, for a route through a layer
_SIDE_BRANCH = 1 / 16  # of a value: a code this small, such as an adapter's, hardly adds error or time
_SAVING = 0.8  # codes for a value's sources must be this much smaller than its own
_DEEPEST_SEARCH = 6


@dataclass(frozen=True)
class Route:
    codes: frozenset[ir.Value] = frozenset()  # the compressed values that it starts from
    work: int = 0  # elements decoded and replayed
    layers: int = 0  # convolutions and linear layers in a row


class Routes:
    """Learns about values in topological order."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.known: dict[ir.Value, Route] = {}

    def keep(self, value: ir.Value) -> None:
        self.known[value] = Route()

    def compress(self, value: ir.Value) -> None:
        self.known[value] = Route(frozenset([value]), self._count(value))

    def pass_through(self, value: ir.Value) -> None:
        if route := self._route(value):
            self.known[value] = route

    def derive(self, value: ir.Value) -> Route:
        """For a value that `codes_for` left out, once those codes exist."""
        node = value.producer()
        assert node is not None
        parents = [self.known.get(x) or self.derive(x) for x in sliced_inputs(node)]
        self.known[value] = self._joined(node, parents)
        return self.known[value]

    def codes_for(self, value: ir.Value, feeds_norm: bool) -> list[ir.Value]:
        """The new codes that give backward this value most cheaply: none, its own, or those of its sources."""
        route, count = self._route(value), self._count(value)
        if feeds_norm:  # a code on the norm's own grid is by far the quickest to read
            return [value]
        if route is not None:
            return [] if route.work <= (_MOST_REPLAYED_WORK if route.layers else _MOST_WORK) * count else [value]
        return self._cheapest_codes(value, _DEEPEST_SEARCH)

    def _cheapest_codes(self, value: ir.Value, depth: int) -> list[ir.Value]:
        node = value.producer()
        if value in self.known and self.known[value].work <= _MOST_WORK * self._count(value):
            return []
        if node is None or not is_kernel(node) or not depth or value in self.known:
            return [value]
        if not (node.op_type == "concat" or (len(sliced_inputs(node)) == 1 and kernel_of(node).cheap)):
            return [value]
        codes = list(dict.fromkeys(code for x in sliced_inputs(node) for code in self._cheapest_codes(x, depth - 1)))
        # Several views of one value can share its code, and a narrower type has fewer bytes to read or to keep.
        source = sliced_inputs(node)[0]
        is_shared_view = kernel_of(node).plain_keeps == "view" and len(source.uses()) > 1
        is_widened = node.op_type == "cast" and size(source, self.plan.batch) < size(value, self.plan.batch)
        most = (1 if is_shared_view or is_widened else _SAVING) * self._count(value)
        return codes if sum(map(self._count, codes)) <= most else [value]

    def _route(self, value: ir.Value) -> Route | None:
        node = value.producer()
        if node is None or not is_kernel(node) or not all(x in self.known for x in sliced_inputs(node)):
            return None
        parents = [self.known[x] for x in sliced_inputs(node)]
        if not kernel_of(node).cheap and not self._is_worth_replaying(node, parents[0]):
            return None
        route = self._joined(node, parents)
        # Each code adds its error and its decoding time, unless they lie side by side, or a product reads both anyway.
        codes = sum(self._count(code) >= _SIDE_BRANCH * self._count(value) for code in route.codes)
        most = max(max(len(parent.codes) for parent in parents), 1) if len(parents) == 1 else 1
        is_gated = node.op_type == "mul" and len({self._count(x) for x in sliced_inputs(node)}) == 1
        return route if node.op_type == "concat" or codes <= (2 if is_gated else most) else None

    def _is_worth_replaying(self, node: ir.Node, source: Route) -> bool:
        if not isinstance(kernel_of(node), Weighted) or source.layers:
            return False
        growth = self._count(node.outputs[0]) / max(self._count(sliced_inputs(node)[0]), 1)
        return node.op_type == "conv_transpose" and growth >= 2  # each output takes only a few products

    def _joined(self, node: ir.Node, parents: list[Route]) -> Route:
        kernel = kernel_of(node)
        own = 0 if kernel.plain_keeps == "view" else self._count(node.outputs[0])
        codes = frozenset().union(*(parent.codes for parent in parents))
        layers = max(parent.layers for parent in parents) + (not kernel.cheap)
        return Route(codes, own + sum(parent.work for parent in parents), layers)

    def _count(self, value: ir.Value) -> int:
        return elements(value, self.plan.batch)
