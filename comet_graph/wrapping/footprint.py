"""Rough sizes of what plain PyTorch makes and holds in a captured graph."""

from typing import Any

from torch import Tensor, fx

from comet_graph.passes.lower.captured.calls import is_dense, storage_of, tensors_of
from comet_graph.passes.lower.captured.saves import saved_for


def of_graph(graph: fx.Graph) -> tuple[int, int]:
    """At the sizes that it was captured for: the bytes that its calls save, and those of its largest result."""
    given = {storage_of(x) for node in graph.nodes if node.op == "placeholder" for x in tensors_of(node) if x.is_leaf}
    made = [x for node in graph.nodes if node.op != "placeholder" for x in tensors_of(node) if is_dense(x)]
    saved = sum(_bytes(x) for x, _ in saved_for(made, set()) if storage_of(x) not in given)
    largest = max((_bytes(x) for x in made if storage_of(x) not in given), default=0)
    return saved, largest


def _bytes(x: Tensor) -> int:
    size: Any = x.untyped_storage().nbytes()
    return size if isinstance(size, int) else size.node.hint or 0
