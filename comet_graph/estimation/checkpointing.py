"""The alternatives that a plan is measured against: plain PyTorch, and checkpointing each block."""

from dataclasses import replace

import onnx_ir as ir

from comet_graph.estimation.baseline_memory import baseline_lifetimes
from comet_graph.estimation.blocks import is_layer, residual_blocks
from comet_graph.estimation.costs import Prices, total
from comet_graph.estimation.timeline import Allocation, Timeline
from comet_graph.ir.plan import Plan, Point

_LAYERS = 2  # in a block that has no shortcut
_CHUNKS = 8  # of a language model's logits


def alternatives(plan: Plan) -> tuple[Point, Point]:
    """Plain's point and checkpointing's, which takes a language model's loss in chunks too."""
    nodes, prices, lifetimes = list(plan.model.graph), Prices(plan, plan.batch), baseline_lifetimes(plan)
    forward, backward = total(map(prices.forward, nodes)), total(map(prices.backward, nodes))
    segments, count = _segments(plan, nodes), len(nodes)
    ends = {segment: index for index, segment in enumerate(segments)}
    heads = {node for node in nodes if node.op_type == "linear_cross_entropy"}
    logits = {name for node in heads for name in (node.name, f"{node.name}/log_softmax")}
    allocations: list[Allocation] = []
    for key, each in lifetimes.allocations.items():
        if each.name in logits:
            allocations.append(replace(each, size=lambda batch, whole=each.size: whole(batch) / _CHUNKS))  # type: ignore[misc]
            continue
        if not each.first < count <= each.last:
            allocations.append(each)
            continue
        used = max((step for step in lifetimes.graph.successors(key) if step < count), default=each.first)
        if segments[used] != segments[each.first] or segments[used] < 0:
            allocations.append(each)
        else:
            again = lifetimes.backward(ends[segments[used]])
            allocations += [replace(each, last=used), replace(each, first=min(again, each.last))]
    replayed = total(
        prices.forward(node) for node, n in zip(nodes, segments, strict=True) if n >= 0 and node not in heads
    )
    return (
        Point(lifetimes.timeline.peak(plan.batch), prices.device.seconds(total([forward, backward]))),
        Point(
            Timeline(lifetimes.steps, allocations).peak(plan.batch),
            prices.device.seconds(total([forward, replayed, backward])),
        ),
    )


def _segments(plan: Plan, nodes: list[ir.Node]) -> list[int]:
    """By node, the number of the block that a user would checkpoint it with. A stem before such blocks has -1."""
    block_of = {node: block for block in residual_blocks(plan) for node in block.branch}
    found, segment, layers, current, is_half = [], -1 if block_of else 0, 0, None, False
    for node in nodes:
        block = block_of.get(node)
        if block is not None and block is not current:
            segment += not is_half
            current, is_half, layers = block, block.mixes_tokens, _LAYERS
        elif block is None and is_layer(node):
            if layers >= _LAYERS or (segment < 0 and layers):
                segment, layers = segment + 1, 0
            layers, is_half = layers + 1, False
        found.append(segment)
    return found
