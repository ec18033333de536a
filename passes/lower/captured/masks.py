"""Recognises a causal mask that a model spells out, as `transformers` does while it is traced."""

import math

import torch
from torch import fx

from comet_graph.passes.lower.captured.calls import example, fixed, invoke
from comet_graph.passes.lower.captured.effects import Effects

_MOST_ELEMENTS = 2**28


def is_causal_mask(mask: fx.Node, effects: Effects) -> bool:
    """Only a mask of one fixed size that depends on no argument can be known, by making it once."""
    if "is_causal" not in mask.meta:
        sizes = [fixed(size) or 0 for size in example(mask).shape]
        is_square = example(mask).dtype == torch.bool and sizes[-1] == sizes[-2] > 1
        steps = _constant_steps(mask, effects) if is_square and 0 < math.prod(sizes) <= _MOST_ELEMENTS else []
        known: dict[fx.Node, torch.Tensor] = {}
        for step in steps:
            known[step] = invoke(step, step.target, known)
        value = known.get(mask)
        mask.meta["is_causal"] = value is not None and value.equal(torch.ones_like(value).tril_())
    return bool(mask.meta["is_causal"])


def _constant_steps(mask: fx.Node, effects: Effects) -> list[fx.Node]:
    found, pending = {mask}, [mask]
    while pending:
        node = pending.pop()
        if not node.op.startswith("call") or not effects.is_pure(node) or effects.is_written(node):
            return []
        pending += set(node.all_input_nodes) - found
        found.update(node.all_input_nodes)
    return sorted(found, key=effects.position.__getitem__)
