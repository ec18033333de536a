"""What PyTorch saves for an opaque call, read off the autograd graph of its fake example."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from comet_graph.passes.lower.captured.calls import is_dense, storage_of, tensors_of
from comet_graph.runtime.storage.tolerance import Tolerance, kind_of


class Saves:
    """Must see every call, in order."""

    def __init__(self) -> None:
        self.seen: set[Any] = set()

    def of(self, call: fx.Node) -> list[tuple[Tensor, bool]]:
        """A saved tensor for each storage, and whether it will be compressed."""
        found, pending = [], [y.grad_fn for y in tensors_of(call)]
        while pending:
            node = pending.pop()
            if node is not None and node not in self.seen:
                self.seen.add(node)
                found.append(node)
                pending += [parent for parent, _ in node.next_functions]
        by_storage: dict[int, tuple[Tensor, bool]] = {}
        for tensor, is_lossy in (saved for node in found for saved in _saved_by(node)):
            by_storage[storage_of(tensor)] = tensor, is_lossy and by_storage.get(storage_of(tensor), (0, True))[1]
        return list(by_storage.values())


def _saved_by(node: Any) -> Iterator[tuple[Tensor, bool]]:
    for field, tolerance in kind_of(type(node)).fields:
        with contextlib.suppress(RuntimeError):  # changed in place since
            saved = getattr(node, "saved_tensors" if field == "tensors" else f"_saved_{field}", None)
            for index, tensor in enumerate(saved if isinstance(saved, tuple) else (saved,)):
                if is_dense(tensor):
                    yield tensor, tolerance is not Tolerance.NONE and not index and tensor.is_floating_point()
