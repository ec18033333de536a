"""A lowered graph as lists of ordinary PyTorch calls, cut into the blocks that one would checkpoint."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor

from comet_graph.ir import annotations
from comet_graph.ir.generic.calls import resolve
from comet_graph.ir.plan import Plan, is_kernel, present
from comet_graph.ir.queries import attributes_of
from comet_graph.runtime.kernels import KERNELS
from comet_graph.runtime.operators.registry import OPERATORS

_LEAVES_ITS_OUTPUT = {"add", "batch_norm", "conv", "conv_transpose"}  # autograd doesn't keep it
_IN_PLACE: dict[str, Callable[..., Tensor]] = {"relu": Tensor.relu_, "add": Tensor.add_}
_POOLS = {"avg_pool", "max_pool", "AveragePool", "MaxPool"}
_UPSAMPLERS = {"conv_transpose", "resize", "ConvTranspose", "Resize"}


@dataclass(frozen=True)
class Instruction:
    """Holds only names and numbers, so that it can be pickled for another process."""

    operator: str
    is_kernel: bool
    inputs: Sequence[str | None]
    outputs: Sequence[str]
    keywords: Mapping[str, Any]
    follows_training: bool
    frees: Sequence[str]
    in_place: bool = False

    def run(self, inputs: Sequence[Any], training: bool) -> Sequence[Tensor]:
        if not self.is_kernel:
            mode = {"training": training} if self.follows_training else {}
            result = OPERATORS[self.operator].function(*inputs, **self.keywords, **mode)
            return result if isinstance(result, tuple) else (result,)
        # An operand that was made from shapes is still on the CPU.
        inputs = [x if x is None else x.to(inputs[0].device) for x in inputs]
        if self.in_place:
            return (_IN_PLACE[self.operator](*inputs),)
        kernel = KERNELS[self.operator](**self.keywords)
        kernel.training = training
        return (kernel.plain(inputs),)


def segments_of(plan: Plan) -> list[list[Instruction]]:
    """Reads only the plan's graph."""
    nodes = list(plan.model.graph)
    last_use = {value: index for index, node in enumerate(nodes) for value in present((*node.outputs, *node.inputs))}
    last_use |= dict.fromkeys(plan.model.graph.outputs, len(nodes))
    segments = []
    for start, stop in itertools.pairwise([0, *_cuts(plan, nodes, last_use), len(nodes)]):
        inside = set(nodes[start:stop])
        segments.append([_instruction(nodes[index], index, last_use, inside) for index in range(start, stop)])
    return segments


def _cuts(plan: Plan, nodes: Sequence[ir.Node], last_use: Mapping[ir.Value, int]) -> list[int]:
    """Blocks begin where a single activation is alive, and it forks, was just pooled or is about to be upsampled.

    A U-Net's skip connections don't count as alive while they wait.
    """
    flowing = plan.activations & plan.differentiated
    alive: set[ir.Value] = set()
    done: set[ir.Node] = set()
    narrow, cuts = [], []
    for index, node in enumerate(nodes[:-1]):
        done.add(node)
        born = [value for value in present(node.outputs) if value.name in flowing]
        alive = {value for value in (*alive, *born) if last_use[value] > index}
        skips = {value for value in alive.difference(born) if _waits_for_concat(value, done)}
        if len(born) == 1 and alive - skips == set(born):
            narrow.append(index + 1)
            readers = [reader for reader in born[0].consumers() if reader.op_type != "Shape"]
            starts_decoder_block = skips and any(reader.op_type in _UPSAMPLERS for reader in readers)
            if len(readers) > 1 or node.op_type in _POOLS or starts_decoder_block:
                cuts.append(index + 1)
    if len(cuts) > 1:
        return cuts
    length = max(math.isqrt(len(narrow)), 1)  # a bare chain has no blocks, so take the classic square root
    return narrow[length - 1 :: length]


def _waits_for_concat(value: ir.Value, done: Collection[ir.Node]) -> bool:
    """Whether it has gone down one path, and only a concatenation is still to read it."""
    waiting = [reader.op_type for reader in value.consumers() if reader not in done]
    return waiting == ["concat"] and len(value.consumers()) > 1


def _instruction(
    node: ir.Node, index: int, last_use: Mapping[ir.Value, int], inside: Collection[ir.Node]
) -> Instruction:
    inputs = [value.name or None if value is not None else None for value in node.inputs]
    while inputs and inputs[-1] is None:
        inputs.pop()
    outputs = [value.name or "" for value in node.outputs]
    frees = [str(value.name) for value in present((*node.inputs, *node.outputs)) if last_use[value] == index]
    if not is_kernel(node):
        call = resolve(node)
        return Instruction(call.name, False, inputs, outputs, call.keywords, call.follows_training, frees)
    return Instruction(
        node.op_type, True, inputs, outputs, attributes_of(node), False, frees, _works_in_place(node, inside)
    )


def _works_in_place(node: ir.Node, inside: Collection[ir.Node]) -> bool:
    """Where hand-written models say `ReLU(inplace=True)` and `out += shortcut`."""
    x = node.inputs[0]
    if node.op_type not in _IN_PLACE or x is None or x.is_graph_output() or len(x.uses()) > 1:
        return False
    producer = x.producer()
    alike = all(annotations.sizes(other) == annotations.sizes(x) for other in present(node.inputs))
    return producer is not None and producer in inside and producer.op_type in _LEAVES_ITS_OUTPUT and alike
