"""Finds each norm's chain: the norm, then an addition, then an activation, as far as they can be one launch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from comet_graph.codec import SILU
from comet_graph.runtime.kernels.base import Kernel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.spec import Step
from comet_graph.runtime.steps.schedule import Schedule
from comet_graph.runtime.steps.tiling import Tiling


@dataclass(frozen=True)
class Chain:
    """Steps go by their index in the region. Nothing but the next step reads the values between them."""

    norm: int
    add: int | None
    activation: int | None
    input: str
    addend: str | None
    addend_position: int  # among the addition's inputs
    output: str
    leak: float  # the activation's slope below zero; 1 if there is none, or SILU
    sole_reader_of: frozenset[str]  # those of the input and the addend that no other step reads
    steps: tuple[int, ...]
    has_same_parts: bool  # the input is cut as the output is, so the chain's launch can encode it


def find_chains(schedule: Schedule, tiling: Tiling, kernels: Sequence[Kernel]) -> list[Chain]:
    region = schedule.region
    uses = Counter([*region.outputs, *(name for step in region.steps for name in step.inputs)])
    stored = {name for name in schedule.needed if not schedule.is_derived(name)}
    reader = {
        name: index
        for index, step in enumerate(region.steps)
        for name in step.inputs
        if uses[name] == 1 and name not in stored and tiling.parts.get(name or "") == tiling.parts[step.output]
    }
    chains: list[Chain] = []
    for index, step in enumerate(region.steps):
        if isinstance(kernels[index], LiveNorm) and step.inputs[0] not in tiling.shared:
            taken = {chain.add for chain in chains}  # of two norms that are added, the first has the addition
            chains.append(_chain_from(index, tiling, {n: i for n, i in reader.items() if i not in taken}, uses))
    return chains


def _chain_from(norm: int, tiling: Tiling, reader: Mapping[str | None, int], uses: Mapping[str | None, int]) -> Chain:
    steps = tiling.region.steps
    source, output = str(steps[norm].inputs[0]), steps[norm].output
    add = activation = addend = None
    position, leak = 0, 1.0
    if output in reader and steps[reader[output]].kernel == "add":
        position = 1 - steps[reader[output]].inputs.index(output)
        other = str(steps[reader[output]].inputs[position])
        if other not in tiling.shared and tiling.shapes[other] == tiling.shapes[output]:
            add, addend, output = reader[output], other, steps[reader[output]].output
    if output in reader and (leak := leak_of(steps[reader[output]], add is not None)) != 1:
        activation, output = reader[output], steps[reader[output]].output
    alone = frozenset(name for name in (source, addend) if name is not None and uses[name] == 1)
    members = tuple(index for index in (norm, add, activation) if index is not None)
    in_step = tiling.parts[source] == tiling.parts[steps[norm].output]
    return Chain(norm, add, activation, source, addend, position, output, leak, alone, members, in_step)


def leak_of(step: Step, follows_add: bool) -> float:
    """A negative slope would hide the input's sign. SiLU's slope needs all of its input to come from the code."""
    if step.kernel == "silu" and not follows_add:
        return SILU
    if step.kernel == "leaky_relu" and step.attributes["alpha"] >= 0:
        return step.attributes["alpha"]
    return 0.0 if step.kernel == "relu" else 1.0
