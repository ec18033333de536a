"""What a job needs of a device beside the peak of a step, and so whether it fits."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from comet_graph.errors import CometError
from comet_graph.estimation.timeline import Timeline
from comet_graph.ir import annotations
from comet_graph.ir.annotations import Role
from comet_graph.ir.plan import Plan, elements, size, total_size
from comet_graph.sizes import format_size

# Copies of the trained weights that each optimizer keeps.
OPTIMIZER_COPIES = {
    "none": 0, "adafactor": 0, "sgd": 1, "nesterov": 1, "adagrad": 1, "rmsprop": 1, "lion": 1,
    "adadelta": 2, "adam": 2, "adamw": 2, "adamw8bit": 2,
}  # fmt: skip
WEIGHTS_ADVICE = "Train fewer weights (LoRA), use a low-bit optimizer such as adamw8bit, or shard over devices (FSDP2)."

_CONTEXT_BYTES = 640 * 2**20  # CUDA's context, and its libraries' kernels and workspaces
_FRAGMENTATION = 0.1  # of the peak
FINER_CODES = 1.4  # times the typical size, where the data calls for tight bounds
_MOST_BATCH = 2**24


@dataclass(frozen=True)
class Weights:
    bytes: int
    trained_bytes: int
    trained_count: int

    @classmethod
    def of(cls, tensors: Iterable[tuple[int, int, bool]]) -> "Weights":
        """From each tensor's bytes, its elements, and whether it trains."""
        listed = list(tensors)
        trained = [tensor for tensor in listed if tensor[2]]
        return cls(sum(t[0] for t in listed), sum(t[0] for t in trained), sum(t[1] for t in trained))

    @classmethod
    def in_plan(cls, plan: Plan) -> "Weights":
        values = plan.model.graph.initializers.values()
        return cls.of((size(x, 1), elements(x, 1), annotations.role(x) is Role.PARAMETER) for x in values)


@dataclass(frozen=True)
class Job:
    weights: Weights
    input_bytes: Callable[[int], int]  # at a batch size
    optimizer: str
    device: str
    has_budget: bool = False  # one in bytes, which is enforced whatever the codes take

    def __post_init__(self) -> None:
        if self.optimizer not in OPTIMIZER_COPIES:
            raise CometError(f"There is no optimizer {self.optimizer!r}. Choose one of {', '.join(OPTIMIZER_COPIES)}.")

    @classmethod
    def in_plan(cls, plan: Plan, optimizer: str) -> "Job":
        input_bytes = partial(total_size, plan.model.graph.inputs)
        return cls(Weights.in_plan(plan), input_bytes, optimizer, plan.settings.device)

    def beside(self, batch: int) -> dict[str, int]:
        one_copy = self.weights.trained_count if self.optimizer.endswith("8bit") else self.weights.trained_bytes
        return {
            "weight_bytes": self.weights.bytes,
            "gradient_bytes": self.weights.trained_bytes,
            "optimizer_bytes": OPTIMIZER_COPIES[self.optimizer] * one_copy,
            "input_bytes": self.input_bytes(batch),
        }

    def allowance(self, peak: int) -> int:
        """On a GPU, Adam updates all weights at once through one more copy, once the activations are gone."""
        if self.device == "cpu":
            return 0
        update = self.weights.trained_bytes * (self.optimizer in ("adam", "adamw", "adadelta", "adagrad", "rmsprop"))
        return round(_CONTEXT_BYTES + max(_FRAGMENTATION * peak, update - peak))

    def with_peak(self, peak: int, batch: int) -> int:
        """All that the device holds when a step's peak is this."""
        return peak + sum(self.beside(batch).values()) + self.allowance(peak)

    def total(self, step: Timeline, batch: int) -> int:
        """Too low an estimate is the costly mistake, so it allows for codes that come out large."""
        return self.with_peak(step.peak(batch, 1.0 if self.has_budget else FINER_CODES), batch)

    def largest_batch(self, step: Timeline, memory: int) -> int:
        return largest(lambda batch: self.total(step, batch) <= memory)

    def room(self, memory: int, batch: int) -> int:
        """The largest peak that fits."""
        if (least := self.with_peak(0, batch)) >= memory:
            raise CometError(
                f"Before any activation, this job needs {format_size(least)} for its weights, gradients, "
                f"{self.optimizer} state and input, and the device has {format_size(memory)}. {WEIGHTS_ADVICE}"
            )
        return max(
            bisect.bisect_left(range(memory), True, key=lambda peak: self.with_peak(peak, batch) > memory) - 1, 1
        )


def largest(fits: Callable[[int], bool]) -> int:
    """The largest batch, or 0. Small ones are tried first, as the answer is usually among them."""
    high = 1
    while high < _MOST_BATCH and fits(high):
        high *= 2
    return high // 2 + bisect.bisect_left(range(high // 2 + 1, high), True, key=lambda batch: not fits(batch))
