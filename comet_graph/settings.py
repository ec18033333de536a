"""The choices that, with the graph, decide a plan. They are saved in `plan.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from comet_graph.errors import CometError
from comet_graph.sizes import parse_size

SMALLEST = "min"  # as a memory budget: the smallest peak that spills nothing
POLICIES = ("noise", "comet", "fixed", "lossless")
PRECISIONS = ("float32", "bfloat16", "float16")


def _default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@dataclass
class Settings:
    policy: str = "noise"
    error_bounds: Mapping[str, float] = field(default_factory=dict)  # by glob; the last match wins
    noise_share: float = 0.03
    momentum_share: float = 0.01
    update_interval: int = 1000
    batch: int | None = None
    memory_budget: int | str | None = None  # bytes, or SMALLEST
    device: str = field(default_factory=_default_device)  # the kind of device that estimates are for
    precision: str = "float32"  # the type of the autocast that they are for

    def __post_init__(self) -> None:
        if self.policy not in POLICIES:
            raise CometError(f"There is no policy {self.policy!r}. Choose one of {', '.join(POLICIES)}.")
        self.precision = str(self.precision).removeprefix("torch.")
        if self.precision not in PRECISIONS:
            raise CometError(f"There is no precision {self.precision!r}. Choose one of {', '.join(PRECISIONS)}.")
        try:
            self.device = torch.device(self.device).type
        except (RuntimeError, TypeError):
            raise CometError(f"There is no device {self.device!r}. Give one such as cpu or cuda.") from None
        if not isinstance(self.error_bounds, Mapping):
            raise CometError("error_bounds must map edge patterns to bounds, such as {'*layer1*': 0.01}.")
        for pattern, bound in self.error_bounds.items():
            if not isinstance(pattern, str) or not _is_number(bound) or bound < 0:
                raise CometError(f"The error bound for {pattern!r} is {bound!r}. Give a finite number, 0 or more.")
        self.error_bounds = {pattern: float(bound) for pattern, bound in self.error_bounds.items()}
        if self.policy == "lossless" and any(self.error_bounds.values()):
            raise CometError("Policy 'lossless' has no error to bound. Drop the error bounds, or use policy 'fixed'.")
        for name in ("noise_share", "momentum_share"):
            if not _is_number(value := getattr(self, name)) or value <= 0:
                raise CometError(f"{name} is {value!r}. Give a positive number.")
            setattr(self, name, float(value))
        for name, count in (
            ("batch", 1 if self.batch is None else self.batch),
            ("update_interval", self.update_interval),
        ):
            if type(count) is not int or count < 1:
                raise CometError(f"{name} is {count!r}. Give a whole number, 1 or more.")
        if isinstance(self.memory_budget, str) and self.memory_budget.strip().lower() == SMALLEST:
            self.memory_budget = SMALLEST
        elif self.memory_budget is not None:
            self.memory_budget = parse_size(self.memory_budget)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
