"""Which frames after a graph break are worth a capture.

A detector's loss, and the frames that pass its boxes on, have other sizes on every step and hold next to nothing.
"""

import types
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from comet_graph.wrapping.capture import Graph, is_entry

_LITTLE = 4 * 2**20
_MOST_CALLS = 2  # that capture a small frame: one at fixed sizes, and one that frees them


class Frames:
    def __init__(self) -> None:
        # By code and call: the bytes that a capture held, for each byte of the frame's tensors.
        self.captures: dict[types.CodeType, dict[int, float]] = defaultdict(dict)

    def note(self, frame: Any, graphs: Sequence[Graph], call: int) -> None:
        if not any(graph.is_whole for graph in graphs):
            held = sum(max(graph.plain_bytes, graph.largest_bytes) for graph in graphs)
            known = self.captures[frame.f_code]
            known[call] = max(known.get(call, 0), held / max(_bytes(_values(frame)), 1))

    def is_worthwhile(self, frame: Any, call: int) -> bool:
        """What a frame calls is judged by itself."""
        values, known = _values(frame), self.captures.get(frame.f_code, {})
        if len(known.keys() - {call}) >= _MOST_CALLS and max(known.values()) * _bytes(values) < _LITTLE:
            return False
        return is_entry(frame.f_code) or any(map(_has_weights, values)) or not 0 < _bytes(values) < _LITTLE


def _values(frame: Any) -> list[Any]:
    return tree_leaves(list(frame.f_locals.values()))


def _bytes(values: Sequence[Any]) -> int:
    return sum(x.numel() * x.element_size() for x in values if isinstance(x, Tensor))


def _has_weights(value: Any) -> bool:
    is_module = isinstance(value, nn.Module) and "_modules" in vars(value)  # it may be in its `__init__`
    return is_module and next(value.parameters(), None) is not None
