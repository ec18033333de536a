"""Rough sizes of what plain PyTorch makes and holds in a captured graph."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from comet_graph.passes.lower.captured.calls import is_dense, storage_of, tensors_of
from comet_graph.runtime.storage.tolerance import kind_of


def of_graph(graph: fx.Graph) -> tuple[int, int]:
    """At the sizes that it was captured for: the bytes that its calls save, and those of its largest result."""
    given = {storage_of(x) for node in graph.nodes if node.op == "placeholder" for x in tensors_of(node) if x.is_leaf}
    made = [x for node in graph.nodes if node.op != "placeholder" for x in tensors_of(node) if is_dense(x)]
    pending: list[Any] = [x.grad_fn for x in made]
    seen, saved = {None}, {}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            saved.update({storage_of(x): _bytes(x) for x in _saved_by(node) if is_dense(x)})
    largest = max((_bytes(x) for x in made if storage_of(x) not in given), default=0)
    return sum(size for key, size in saved.items() if key not in given), largest


def _saved_by(node: Any) -> Iterator[Any]:
    for field, _ in kind_of(node.__class__).fields:
        with contextlib.suppress(RuntimeError):  # changed in place since
            yield from tree_leaves(getattr(node, "saved_tensors" if field == "tensors" else f"_saved_{field}", None))


def _bytes(x: Tensor) -> int:
    size: Any = x.untyped_storage().nbytes()
    return size if isinstance(size, int) else size.node.hint or 0
