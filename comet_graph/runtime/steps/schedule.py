"""Works out what one run of a region must save, given which of its arguments need gradients."""

from collections import Counter
from collections.abc import Mapping, Sequence

from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.kernels.gates import SignedRelu
from comet_graph.runtime.kernels.norms import BatchNorm, LiveNorm, TiledGroupNorm
from comet_graph.runtime.kernels.smooth import GroupNorm
from comet_graph.runtime.spec import DERIVED, Edge, Region, Step


class Schedule:
    def __init__(self, region: Region, edges: Mapping[str, Edge], needs: Sequence[bool], training: bool) -> None:
        self.region = region
        self.edges = edges
        self.training = training
        self.producers = {step.output: step for step in region.steps}
        self.flows = {name for name, need in zip(region.arguments, needs, strict=True) if need}
        self.needs: list[list[bool]] = []  # by step, which inputs need a gradient
        self.reads: list[Sequence[int]] = []  # by step, which inputs its backward reads
        self.needed: set[str] = set()  # values that backward reads, directly or to derive others
        for step in region.steps:
            self._add(step)
        self.needed.update(name for name in region.outputs if name in self.flows and self.is_derived(name))
        read, derived_from = self.needed | set(region.outputs), Counter[str | None]()
        for step in reversed(region.steps):
            if step.output in self.needed and self.is_derived(step.output):
                inputs = step.inputs[:1] if isinstance(step.prototype, BatchNorm) else step.inputs  # it has a table
                self.needed.update(name for name in inputs if name is not None)
                derived_from.update(inputs)
        # These are only a step on the way to one other value, so backward needn't hold on to them.
        self.passing = {name for name, count in derived_from.items() if count == 1 and name not in read}
        self.needs_for_sums = self._needs_for_sums()

    def _add(self, step: Step) -> None:
        needs = [name in self.flows for name in step.inputs]
        kernel = self.new_kernel(step)
        reads = [i for i in kernel.reads(needs) if step.inputs[i] is not None] if any(needs) else []
        self.needs.append(needs)
        self.reads.append(reads)
        self.needed.update(str(step.inputs[i]) for i in reads)
        if any(needs):
            self.flows.add(step.output)
            if kernel.reads_output:
                self.needed.add(step.output)

    def _needs_for_sums(self) -> list[list[bool]] | None:
        """The gradients that lead to the norms whose input is made in the region. None if there is no such norm."""
        after: set[str | None] = set()
        found = []
        for step, needs in zip(self.region.steps, self.needs, strict=True):
            found.append([need and name in after for name, need in zip(step.inputs, needs, strict=True)])
            kernel = self.new_kernel(step)
            if isinstance(kernel, LiveNorm) and kernel.uses_batch and needs[0] and step.inputs[0] in self.producers:
                assert not found[-1][0], "one sweep can't find the sums of two norms in a row"
                found[-1][0] = True
            if any(found[-1]):
                after.add(step.output)
        return found if after else None

    def leading_to(self, name: str) -> set[int]:
        """The steps that a value comes from."""
        wanted: set[str | None] = {name}
        for step in reversed(self.region.steps):
            if step.output in wanted:
                wanted.update(step.inputs)
        return {index for index, step in enumerate(self.region.steps) if step.output in wanted}

    def new_kernel(self, step: Step, by_sample: bool = True) -> Kernel:
        kernel = SignedRelu() if self._has_exact_zeros(step) else step.new_kernel()
        if isinstance(kernel, TiledGroupNorm) and not by_sample:
            kernel = GroupNorm(kernel.groups, kernel.eps)
        kernel.training = self.training
        return kernel

    def is_derived(self, name: str) -> bool:
        return name in self.producers and name in self.edges and self.edges[name].action in DERIVED

    def split_norm(self, step: Step) -> Step | None:
        """The BatchNorm before this ReLU, if one code serves both."""
        norm = self.producers.get(step.inputs[0] or "") if step.kernel == "relu" else None
        if norm is None or not isinstance(norm.prototype, LiveNorm):
            return None
        edge = self.edges.get(norm.inputs[0] or "")
        return norm if edge is not None and edge.grid == "split" else None

    def _has_exact_zeros(self, step: Step) -> bool:
        if step.kernel != "relu" or step.output not in self.edges:
            return False
        return not self.is_derived(step.output) or self.split_norm(step) is not None


def schedule_for(region: Region, edges: Mapping[str, Edge], needs: Sequence[bool], training: bool) -> Schedule:
    key = (tuple(needs), training)
    if key not in region.schedules:
        region.schedules[key] = Schedule(region, edges, needs, training)
    return region.schedules[key]
