"""Where backward gets a value from: the tensor itself, its code, or a replay from other sources."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.errors import CometError
from comet_graph.runtime.bounds.state import Bound
from comet_graph.runtime.kernels.base import per_channel
from comet_graph.runtime.kernels.batch_norm import BatchNorm
from comet_graph.runtime.regions.runner import StepRunner
from comet_graph.runtime.regions.slices import Chunks, Rows, take, tensor_bytes
from comet_graph.runtime.storage.spill import SpilledItem, SpillStore


class Source:
    @property
    def leaves(self) -> Sequence["Stored"]:
        """The stored values behind this one."""
        return ()

    def read(self, reader: "Reader") -> Tensor:
        raise NotImplementedError

    def affine(self, rows: Rows, mean: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """`scale * (value - mean) + offset`, per channel."""
        value = Reader(rows).get(self)
        return (value - per_channel(mean, value)).mul_(per_channel(scale, value)).add_(per_channel(offset, value))


class Reader:
    """Reads sources for one slice, each at most once."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self.cache: dict[Source, Tensor] = {}

    def get(self, source: Source) -> Tensor:
        if source not in self.cache:
            self.cache[source] = source.read(self)
        return self.cache[source]


class Shared(Source):
    """A weight or the like. Autograd itself checks that it wasn't changed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.detach()

    def read(self, reader: Reader) -> Tensor:
        return self.tensor


class Stored(Source):
    """A value that takes memory until backward, unless it is spilled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.chunks: Chunks[Any] = Chunks()
        self.raw_bytes = 0
        self.spilled: dict[Rows, SpilledItem] = {}
        self.spilled_bytes = 0

    @property
    def leaves(self) -> Sequence["Stored"]:
        return (self,)

    @property
    def nbytes(self) -> int:
        return self.spilled_bytes + sum(item.nbytes for item in self.chunks.items.values())

    @property
    def allocated_bytes(self) -> int:
        """At least `nbytes`, and known without waiting for the device."""
        return self.raw_bytes

    def write(self, rows: Rows, value: Tensor) -> None:
        raise NotImplementedError

    def spill(self, spill_store: SpillStore) -> None:
        if not self.spilled:
            self.spilled = {rows: spill_store.put(item) for rows, item in self.chunks.items.items()}
            self.spilled_bytes = self.nbytes
            self.chunks.items = {}

    def prefetch(self) -> None:
        for item in self.spilled.values():
            item.start()

    def fetch(self) -> None:
        if self.spilled:
            self.prefetch()
            self.chunks.items = {rows: item.wait() for rows, item in self.spilled.items()}
            self.spilled, self.spilled_bytes = {}, 0


class Kept(Stored):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.versions: list[int] = []

    def write(self, rows: Rows, value: Tensor) -> None:
        self.chunks.items[rows] = value.detach()
        self.versions.append(value._version)
        self.raw_bytes += tensor_bytes(value)

    def spill(self, spill_store: SpillStore) -> None:
        super().spill(spill_store)
        self.versions = []

    def fetch(self) -> None:
        super().fetch()
        if any(x._version != version for x, version in zip(self.chunks.items.values(), self.versions, strict=False)):
            raise CometError(
                f"{self.name!r} was changed in place after the forward pass, but backward needs it. Change a copy."
            )

    def read(self, reader: Reader) -> Tensor:
        return self.chunks.gather(reader.rows, lambda x, part: x if part is None else take(x, part))


class Coded(Stored):
    """A compressed value, on one grid for all its channels. Zeros and signs stay exact."""

    symbols = codec.Symbols.SIGNED
    origin: Tensor | None = None
    decodes = 1  # how often backward typically reads it

    def __init__(self, name: str, bound: Bound, seed: int | None) -> None:
        super().__init__(name)
        self.bound = bound
        self.seed = seed
        self.elements = 0

    @property
    def allocated_bytes(self) -> int:
        return sum(packed.buffer.data.numel() for packed in self.chunks.items.values())

    def unit(self, value: Tensor) -> Tensor | float:
        """What the bound is a multiple of. Taken per slice and on the device, so nothing is read back."""
        return codec.statistics(value)[0].clamp(min=1e-30) if self.bound.relative else 1.0

    def grid(self, rows: Rows, value: Tensor) -> codec.Grid:
        seed = None if self.seed is None else mix(self.seed, rows[0])
        below = self.bound.below_factor if self.symbols is codec.Symbols.SPLIT else 1.0
        return codec.Grid(2 * self.bound.value * self.unit(value), self.origin, self.symbols, below, seed)

    def write(self, rows: Rows, value: Tensor) -> None:
        self.chunks.items[rows] = codec.encode(value, self.grid(rows, value), self.bound.coder)
        self.raw_bytes += tensor_bytes(value)
        self.elements += value.numel()

    def read(self, reader: Reader) -> Tensor:
        return self.chunks.gather(reader.rows, codec.decode)


class Normalised(Coded):
    """A BatchNorm's input, on a grid per channel. With `split`, the code also gives the next ReLU's mask."""

    origin: Tensor
    decodes = 3

    def __init__(self, name: str, bound: Bound, seed: int | None, norm: BatchNorm, split: bool) -> None:
        super().__init__(name, bound, seed)
        self.norm = norm
        # An absolute bound holds for the normalised value too, or narrow channels would be all noise.
        units = norm.batch_std if bound.relative else norm.batch_std.clamp(max=1.0)
        origin, sign = norm.threshold() if split else (norm.batch_mean, 1.0)
        self.origin, self.units = origin.float(), (units * sign).float()
        self.symbols = codec.Symbols.SPLIT if split else codec.Symbols.PLAIN

    def unit(self, value: Tensor) -> Tensor | float:
        return self.units

    def affine(self, rows: Rows, mean: Tensor, scale: Tensor, offset: Tensor, rectify: bool = False) -> Tensor:
        """Straight from the code, in one pass."""
        scale, offset = scale.float(), torch.addcmul(offset, scale, self.origin - mean).float()
        return self.chunks.gather(
            rows, lambda packed, part: codec.decode(packed, part, scale=scale, offset=offset, rectify=rectify)
        )


class NormOutput(Source):
    """The output of a BatchNorm, or of the ReLU after it, decoded in one pass from the code of its input."""

    def __init__(self, code: Normalised, rectify: bool) -> None:
        self.code = code
        self.rectify = rectify

    @property
    def leaves(self) -> Sequence[Stored]:
        return (self.code,)

    def read(self, reader: Reader) -> Tensor:
        norm = self.code.norm
        return self.code.affine(reader.rows, norm.mean, norm.gain, norm.bias, self.rectify)


class Derived(Source):
    def __init__(self, call: StepRunner, parents: Sequence[Source | None]) -> None:
        self.call = call
        self.parents = parents
        self._leaves = tuple(dict.fromkeys(leaf for parent in parents if parent for leaf in parent.leaves))

    @property
    def leaves(self) -> Sequence[Stored]:
        return self._leaves

    def read(self, reader: Reader) -> Tensor:
        return self.call.replay(reader.rows, [parent and reader.get(parent) for parent in self.parents])


def mix(*numbers: int) -> int:
    """A 63-bit seed that depends on every bit of `numbers` (SplitMix64's finaliser)."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state >> 1
