"""What a wrapped module says once its first step is done."""

import inspect
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.errors import CometWarning, printable
from comet_graph.runtime.bounds.manager import Manager
from comet_graph.runtime.steps.saved import UNCAPTURED
from comet_graph.sizes import format_size

_LOG = logging.getLogger("comet_graph")
_A_LOT = 32 * 2**20


def held_bytes(manager: Manager) -> int:
    return (
        sum(n for _, n in manager.usage.values()) + sum(manager.mask_bytes.values()) + sum(manager.kept_bytes.values())
    )


def after_backward(results: Iterable[Any], callback: Callable[[], None]) -> None:
    """It may be called more than once. On a GPU the sizes of codes aren't known any sooner."""
    with torch._C.DisableTorchFunctionSubclass():
        nodes = [y.grad_fn for y in results if isinstance(y, Tensor) and y.grad_fn is not None]
    for node in nodes:
        node.register_prehook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(callback))


def tell(name: str, manager: Manager, in_graphs: int, reasons: Sequence[str]) -> None:
    """`in_graphs` is what plain PyTorch would have saved in the captured graphs."""
    held, kept = held_bytes(manager), manager.kept_bytes
    plain = max(in_graphs + sum(size for edge, size in kept.items() if UNCAPTURED in edge), held)
    line = f"{name} holds {format_size(held)} for backward, where plain PyTorch holds about {format_size(plain)}"
    _LOG.info("%s", printable(line))
    causes: Counter[tuple[str, bool]] = Counter()
    for edge, size in kept.items():
        causes[_call_of(edge), UNCAPTURED in edge] += size
    if held < max(_A_LOT, plain / 2) or causes.total() < held / 2 or manager.policy.name == "lossless":
        return
    (call, is_outside), size = causes.most_common(1)[0]
    edge = max((edge for edge in kept if _call_of(edge) == call), key=kept.__getitem__)
    advice = _advice(call, edge.rpartition(":")[0], reasons if is_outside else None)
    warnings.warn(f"{line}. The largest part, {format_size(size)}, is kept exactly by {advice}", CometWarning, 1)


def _call_of(edge: str) -> str:
    return edge.rpartition(":")[2].partition(".")[0].removesuffix("Backward") if ":" in edge else edge


def _advice(call: str, place: str, reasons: Sequence[str] | None) -> str:
    custom = [cls for cls in _subclasses(torch.autograd.Function) if cls.__name__ == call]
    if custom and (code := getattr(inspect.unwrap(custom[-1].forward), "__code__", None)) is not None:
        return (
            f"the custom autograd function {call} ({code.co_filename}:{code.co_firstlineno}). "
            "Write it with PyTorch's own operators, or put a checkpoint around the block that calls it."
        )
    if reasons is not None:
        return (
            f"{call}, in code that isn't captured: {'; '.join(reasons[:2]) or 'see `comet_graph.report`'}. "
            "Move what ends the graph out of the layers' forward, or put a checkpoint around them."
        )
    return f"{call} in {place or 'forward'}, which no kernel covers. Put a checkpoint around that block."


def _subclasses(cls: Any) -> Iterator[Any]:
    for each in cls.__subclasses__():
        yield each
        yield from _subclasses(each)
