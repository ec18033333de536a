"""The plan as a generated model states it. Fields may be added, with defaults, but never changed."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from comet_graph.errors import CometError
from comet_graph.runtime.kernels import KERNELS, Kernel
from comet_graph.runtime.tiles import least_tile_bytes

DERIVED = ("rederive", "recompute")
_MOST_TILES = 128


@dataclass(frozen=True)
class Edge:
    """What happens to a value that backward reads. A value with no Edge is kept as it is."""

    action: str  # "keep", "compress", or one of DERIVED
    # "rms": one step for the whole value, and zeros stay exact. "std": a step per channel, for a BatchNorm's input.
    # "split": the same, with a boundary at the threshold of the ReLU after that BatchNorm.
    grid: str = "rms"
    bound: float = 0.1  # where the bound starts, in units of the RMS or of the standard deviation
    pinned: bool = False  # the user's bound: absolute, and never moved
    offload: bool = False
    # Limits on a relative bound, from what reads the value. They cost bytes where its scale would hide what matters.
    cap: float = 0.0  # the largest error, whatever the value's size; 0 is no limit
    cap_by_size: float = 0.0  # the same for the error times that size, as it enters attention's scores
    norm_axes: Sequence[int] = ()  # a norm takes statistics over these, so the quietest row limits the error
    norm_groups: int = 1  # into which that norm splits dimension 1


@dataclass(frozen=True)
class Policy:
    name: str = "noise"
    noise_share: float = 0.03
    momentum_share: float = 0.01  # policy comet: the gradient error it accepts, over the mean absolute momentum
    interval: int = 1000  # policy comet: steps between updates


@dataclass(frozen=True)
class Budget:
    """Bytes for activations at `batch` samples. What doesn't fit beside a region's work is spilled."""

    room: int
    batch: int


@dataclass(frozen=True)
class Input:
    name: str
    shape: Sequence[int | str] | None  # a name stands for a free dimension


@dataclass(frozen=True)
class Constant:
    values: Any
    dtype: torch.dtype
    host: bool = False  # a shape or the like, which stays on the CPU


class Step:
    """One kernel in a region: `output = kernel(*inputs, **attributes)`, by the names of the values."""

    def __init__(self, output: str, kernel: str, inputs: Sequence[str | None], /, **attributes: Any) -> None:
        if kernel not in KERNELS:
            raise CometError(f"{output!r} needs the kernel {kernel!r}, from a newer comet-graph. Upgrade comet-graph.")
        self.output, self.kernel, self.inputs, self.attributes = output, kernel, tuple(inputs), attributes

    @functools.cached_property
    def prototype(self) -> Kernel:
        """An instance to ask about traits and shapes."""
        return self.new_kernel()

    @property
    def tables(self) -> list[str | None]:
        """Inputs that are only looked at, such as an attention mask, which can dwarf all else in its region."""
        return [name for i, name in enumerate(self.inputs) if i and i in self.prototype.exact_inputs]

    def new_kernel(self) -> Kernel:
        return KERNELS[self.kernel](**self.attributes)


@dataclass(eq=False)
class Region:
    """Steps that run together, a tile at a time, as one autograd node."""

    inputs: Sequence[str]  # sliced along dimension 0
    shared: Sequence[str]  # weights and other values that every slice sees whole
    outputs: Sequence[str]
    steps: Sequence[Step]
    consumes: Sequence[str] = ()  # inputs that nothing else reads afterwards, so they may be overwritten
    private: Sequence[str] = ()  # outputs read only by regions, so their gradients may be overwritten
    growth: float = 1.0  # the largest value's size over the first input's, as planned; 0 turns slicing off
    share: float = 1.0  # the largest value's size over the network's largest
    working_bytes: int = 0  # under a Budget: what the region needs beside the values held before it
    fineness: float = 1.0  # with `share`, for a plan that states no tiles: how many times smaller than usual they are
    device: str = ""  # the kind that the next two were chosen for
    tiles: int = 1  # at the planned sizes
    tile_elements: int = 0  # in one tile of its largest value
    tilings: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)
    schedules: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        return (*self.inputs, *self.shared)

    def tile_count(self, elements: int, item_bytes: int) -> float:
        """For a largest value of this size. A larger run keeps the tiles' size, and a smaller one their number."""
        worthwhile = min(self.tiles, elements * item_bytes / least_tile_bytes(self.device))
        return max(min(elements / max(self.tile_elements, 1), max(self.tiles, _MOST_TILES)), worthwhile)
