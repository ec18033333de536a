"""Rules for queries, keys and values that come packed, as in `qkv.permute(2, 0, 3, 1, 4).unbind(0)`.

The permutation moves the batch away from dimension 0, so it has no kernel. But each piece has the batch first again.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from comet_graph.passes.lower.captured.calls import example, fixed, is_float, name_of
from comet_graph.passes.lower.captured.layout_rules import reshaped
from comet_graph.passes.lower.captured.rules import Site, Use, lowers, rank, shape


@lowers("getitem")
def _packed_piece(site: Site, packed: Any, index: int) -> Use | None:
    effects, between = site.effects, [packed]
    if not isinstance(packed, Node) or type(index) is not int:
        return None
    if name_of(packed) == "unbind" and [*packed.args[1:], *packed.kwargs.values()] in ([], [0]) and packed.args:
        between.append(packed := packed.args[0])
    if name_of(packed) != "permute" or packed.kwargs or not is_float(example(x := packed.args[0])):
        return None
    if any(effects.is_written(node) or effects.segment[node] != effects.segment[site.node] for node in between):
        return None
    order = packed.args[1] if isinstance(packed.args[1], Sequence) else packed.args[1:]
    if len(order) < 3 or not all(type(axis) is int for axis in order):
        return None
    axis, *rest = (each % rank(x) for each in order)
    if rest[0] or not (length := fixed(shape(x)[axis])):
        return None
    piece = Use("slice", x, axis=axis, start=index % length, stop=index % length + 1)
    before, after = shape(x)[:axis], shape(x)[axis + 1 :]
    flat = reshaped(piece, (*before, 1, *after), (*before, *after))
    return flat and Use("transpose", flat, perm=[each - (each > axis) for each in rest])
