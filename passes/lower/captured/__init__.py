"""Lowers a graph that TorchDynamo captured. A call becomes a kernel only if a rule understands all of it."""

from comet_graph.passes.lower.captured import (
    expert_rules,
    layer_rules,
    layout_rules,
    multi_head_attention,
    packed_rules,
    patterns,
    pointwise_rules,
)

__all__ = [
    "expert_rules",
    "layer_rules",
    "layout_rules",
    "multi_head_attention",
    "packed_rules",
    "patterns",
    "pointwise_rules",
]  # importing registers
