"""What the targets' values say about the task, from one pass over them."""

from dataclasses import dataclass

import numpy as np

from comet_graph.training.data.stored import Array, survey

_SLACK = 0.011  # float16, or probabilities written with two decimals


@dataclass
class Values:
    """Of the targets that aren't ignored."""

    low: float = np.inf
    high: float = -np.inf
    distinct: tuple[float, ...] = ()  # up to three of them
    class_axis: int | None = None  # 1 or -1, if along it they are one-hot, smoothed, or probabilities

    @property
    def are_binary(self) -> bool:
        return set(self.distinct) <= {0, 1}

    @property
    def are_two_levels(self) -> bool:
        """Such as 0.1 and 0.9, for no and yes."""
        return len(self.distinct) == 2 and 0 <= self.low < 0.5 < self.high <= 1


def values_of(targets: Array, ignored: int) -> Values:
    found = Values()
    shape = [size for size in targets.shape[1:] if size != 1]
    summing = peaked = [1, -1] if shape else []
    for stored in survey(targets):
        block = stored.reshape(len(stored), *shape).astype(np.promote_types(stored.dtype, np.float32))
        known = block[block != ignored]
        found.low, found.high = known.min(initial=found.low), known.max(initial=found.high)
        if len(found.distinct) < 3:
            found.distinct = tuple(np.union1d(found.distinct, known)[:3].tolist())
        summing = [axis for axis in summing if block.min() >= 0 and (abs(block.sum(axis) - 1) < _SLACK).all()]
        peaked = [axis for axis in peaked if block.min() >= 0 and ((block > 0.5).sum(axis) == 1).all()]
    # Smoothing by hand, with 0.9 and 0.01 say, needn't sum to 1.
    found.class_axis = next(iter(summing or (peaked if found.are_two_levels else [])), None)
    return found


def labels_in(arrays: list[Array]) -> np.ndarray:
    labels = np.zeros(0, np.int64)
    for array in arrays:
        for block in survey(array):
            labels = np.union1d(labels, block)
            if (labels != np.round(labels)).any():  # they are no labels, and there may be billions
                return labels
    return labels
