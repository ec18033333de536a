"""Dynamo frees a size only once it has changed, which costs a second capture. Some sizes are bound to change."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from comet_graph.wrapping.dynamo import private

_ROUND = (32, 50)  # a length that somebody chose is a multiple of one of these


@contextlib.contextmanager
def lengths_free(inputs: Iterable[Any]) -> Iterator[None]:
    """For rows of tokens, and their masks, that were padded to the longest of their batch."""
    rows = [x for x in inputs if type(x) is Tensor and not x.is_nested and x.dim() == 2 and not vars(x)]
    lengths = {x.shape[1] for x in rows if not x.is_floating_point()}
    odd = {length for length in lengths if length > _ROUND[0] and all(length % unit for unit in _ROUND)}
    marked = [x for x in rows if x.shape[1] in odd]
    for x in marked:
        private("maybe_mark_dynamic")(x, 1)
    try:
        yield
    finally:
        for x in marked:
            for name in [name for name in vars(x) if "dynamo" in name]:
                delattr(x, name)
