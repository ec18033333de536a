"""Memory over the steps of one forward and backward pass. The first half of the steps is forward."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

Sizer = Callable[[int], float]  # bytes at a batch size


@dataclass(frozen=True)
class Allocation:
    name: str  # of the value, or of the step for its workspace
    kind: str  # "activation", "code", "mask", "gradient", "workspace" or "offloaded"
    size: Sizer
    first: int
    last: int


@dataclass(frozen=True)
class Timeline:
    steps: Sequence[str]
    allocations: Sequence[Allocation]

    def in_use(self, batch: int, code_growth: float = 1.0) -> np.ndarray:
        """Bytes during each step."""
        changes = np.zeros(len(self.steps) + 2)
        for allocation in self.allocations:
            if allocation.kind != "offloaded":
                count = allocation.size(batch) * (code_growth if allocation.kind == "code" else 1)
                changes[allocation.first] += count
                changes[allocation.last + 1] -= count
        return changes.cumsum()[:-2]

    def peak(self, batch: int, code_growth: float = 1.0) -> int:
        return round(self.in_use(batch, code_growth).max(initial=0))

    def held(self, batch: int) -> int:
        end = len(self.steps) // 2
        alive = [a for a in self.allocations if a.first < end <= a.last and a.kind != "offloaded"]
        return round(sum(allocation.size(batch) for allocation in alive))


def placements(parts: Sequence[Timeline]) -> list[Callable[[int], int]]:
    """For graphs that run one after another: where each one's steps lie among all of them."""
    counts = [len(part.steps) // 2 for part in parts]
    total = sum(counts)

    def place(start: int, count: int) -> Callable[[int], int]:
        return lambda step: start + step if step < count else 2 * (total - count) - start + step

    return [place(start, count) for start, count in zip(itertools.accumulate(counts, initial=0), counts, strict=False)]


def joined(parts: Sequence[Timeline]) -> Timeline:
    steps: dict[int, str] = {}
    allocations = []
    for part, place in zip(parts, placements(parts), strict=True):
        steps |= {place(index): name for index, name in enumerate(part.steps)}
        allocations += [replace(a, first=place(a.first), last=place(a.last)) for a in part.allocations]
    return Timeline([steps[index] for index in sorted(steps)], allocations)
