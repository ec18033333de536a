"""Symbolic sizes: their values in the example, and how to find them without looking at an activation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from comet_graph.passes.lower.captured.calls import Size, example, is_dense, name_of

_READ_SIZES = ("size", "numel", "getattr")
_READ_TYPE = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


class Sizes:
    def __init__(self, graph: fx.Graph, given: Mapping[Any, int]) -> None:
        self.graph = graph
        self.origins: dict[Any, tuple[fx.Node, int | None]] = {}  # by symbol, an argument and its dimension
        self.values: dict[Any, int] = {}
        for node in graph.find_nodes(op="placeholder"):
            value = example(node)
            places = enumerate(value.shape) if is_dense(value) else [(None, value)]
            for axis, size in places:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint is not None:
                    self.origins.setdefault(size.node.expr, (node, axis))
                    self.values[size.node.expr] = given.get(size.node.expr, int(size.node.hint))
        self._made: dict[Any, Any] = {}

    def at(self, size: Size) -> int:
        """A size in the run that the plan is for."""
        if isinstance(size, int):
            return size
        value = size.node.expr.xreplace(self.values)
        return int(value if isinstance(value, int) or value.is_number else size.node.hint or 1)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.at, tensor.shape))

    def detach_from_activations(self) -> None:
        """Asking a value for its size or type would make it exist whole."""
        for node in list(self.graph.nodes):
            source = node.args[0] if node.args else None
            if not isinstance(source, fx.Node) or source.op == "placeholder" or not is_dense(example(source)):
                continue
            with self.graph.inserting_before(node):
                if name_of(node) in _READ_SIZES:
                    self._recompute(node)
                elif name_of(node) in _READ_TYPE:
                    like = example(source)
                    options = {"dtype": like.dtype, "device": like.device}
                    node.update_arg(0, self.graph.call_function(torch.empty, (0,), options))

    def as_nodes(self, args: Any, reader: fx.Node) -> Any:
        """Arguments for a new call before `reader`, with calls that find the symbolic sizes among them."""
        self._made.clear()  # those may come later
        with self.graph.inserting_before(reader):
            return fx.node.map_aggregate(
                args, lambda x: self._node_for(x, reader) if isinstance(x, torch.SymInt) else x
            )

    def _recompute(self, node: fx.Node) -> None:
        value = example(node)
        sizes = list(value) if isinstance(value, torch.Size) else [value]
        if not all(isinstance(size, torch.SymInt | int) and self._is_known(size) for size in sizes):
            return
        found = [self._node_for(size, node) for size in sizes]
        node.op, node.kwargs = "call_function", {}
        node.target, node.args = (torch.Size, (found,)) if isinstance(value, torch.Size) else (int, tuple(found))
        node.meta["name"] = "size"

    def _is_known(self, size: Size) -> bool:
        return isinstance(size, int) or size.node.expr.free_symbols <= self.origins.keys()

    def _node_for(self, size: Size, reader: fx.Node) -> Any:
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression not in self._made:
            tracer, last = fx.proxy.GraphAppendingTracer(self.graph), reader.prev
            symbols = {symbol: self._origin(symbol, tracer) for symbol in expression.free_symbols}
            result = sympy_interp(PythonReferenceAnalysis, symbols, expression)
            self._made[expression] = result.node if isinstance(result, fx.Proxy) else result
            while last is not reader.prev:
                last = last.next
                last.meta |= {"name": "size", "example_value": size}
        return self._made[expression]

    def _origin(self, symbol: Any, tracer: fx.proxy.TracerBase) -> fx.Proxy:
        node, axis = self.origins[symbol]
        return fx.Proxy(node, tracer) if axis is None else fx.Proxy(node, tracer).size(axis)
