"""What PyTorch saves for an opaque call, read off the autograd graph of its fake example."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from comet_graph.ir import annotations
from comet_graph.passes.lower.captured.calls import example, is_dense, storage_of, tensors_of
from comet_graph.passes.lower.captured.sizes import Sizes
from comet_graph.runtime.storage.tolerance import Tolerance, kind_of, tolerance_of


class Saves:
    """Must see every call, in order."""

    def __init__(self, module: fx.GraphModule, sizes: Sizes) -> None:
        self.module, self.sizes = module, sizes
        self.seen: set[Any] = set()
        self.given = {storage_of(x) for node in module.graph.find_nodes(op="placeholder") for x in tensors_of(node)}

    def of(self, call: fx.Node) -> list[tuple[Tensor, bool]]:
        return saved_for(tensors_of(call), self.seen)

    def note(self, node: ir.Node, saved: list[tuple[Tensor, bool]], values: Mapping[fx.Node, ir.Value]) -> None:
        """Sets an opaque node's `meta["saved"]` and `meta["workspace"]`, which only estimates read."""
        call: fx.Node = node.meta["fx"]
        sized = [x for x in (*call.all_input_nodes, call) if annotations.sizes(values[x]) is not None]
        owners = {storage_of(example(x)): values[x] for x in reversed(sized)}
        node.meta["saved"] = [
            (owners.get(storage_of(x)), self._bytes(x) // x.element_size(), _bits(x), is_lossy)
            for x, is_lossy in saved
            if storage_of(x) in owners or storage_of(x) not in self.given
        ]
        parts = (getattr(self.module, str(x.target), None) for x in call.all_input_nodes if x.op == "get_attr")
        if body := next((part for part in parts if isinstance(part, fx.GraphModule)), None):
            sizes = self._saved_inside(body.graph)  # backward makes again all that a checkpoint's body saves
            node.meta["workspace"] = 3 * max(sizes, default=0), sum(sizes) + 2 * max(sizes, default=0)
        elif "replay_bytes" in call.meta:
            node.meta["workspace"] = tuple(map(self.sizes.at, call.meta["replay_bytes"]))
        else:
            return
        node.meta["saved"] = [(values[x], 0, 0, False) for x in sized if x is not call]  # a replay keeps its inputs

    def _saved_inside(self, body: fx.Graph) -> list[int]:
        seen: set[Any] = set()
        arguments = [x for node in body.find_nodes(op="placeholder") for x in tensors_of(node)]
        saved_for(arguments, seen)  # what came before the body
        saved = saved_for([y for node in body.nodes for y in tensors_of(node)], seen)
        given = set(map(storage_of, arguments))
        return [self._bytes(x) for x, _ in saved if storage_of(x) not in given]

    def _bytes(self, tensor: Tensor) -> int:
        return self.sizes.at(tensor.untyped_storage().nbytes())


def saved_for(results: Iterable[Tensor], seen: set[Any]) -> list[tuple[Tensor, bool]]:
    """A saved tensor for each storage, and whether it will be compressed. Autograd's nodes are added to `seen`."""
    by_storage: dict[int, tuple[Tensor, bool]] = {}
    pending: list[Any] = [y.grad_fn for y in results]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            for tensor, is_lossy in _saved_by(node):
                by_storage[storage_of(tensor)] = tensor, is_lossy and by_storage.get(storage_of(tensor), (0, True))[1]
    return list(by_storage.values())


def _bits(tensor: Tensor) -> int:
    return 1 if tensor.dtype == torch.bool else 8 * tensor.element_size()  # masks are packed


def _saved_by(node: Any) -> Iterator[tuple[Tensor, bool]]:
    for field, tolerance in kind_of(node.__class__).fields:
        with contextlib.suppress(RuntimeError):  # changed in place since
            saved = getattr(node, "saved_tensors" if field == "tensors" else f"_saved_{field}", None)
            for index, tensor in enumerate(saved if isinstance(saved, tuple) else (saved,)):
                if is_dense(tensor):
                    is_tolerant = tolerance_of(node, field, tolerance) is not Tolerance.NONE
                    yield tensor, is_tolerant and not index and tensor.is_floating_point()
