"""Where backward gets a value from: the tensor itself, its code, or a replay from other sources."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from comet_graph import codec
from comet_graph.codec import Vector
from comet_graph.codec.packed import Buffer
from comet_graph.errors import CometError
from comet_graph.runtime.kernels.base import per_channel
from comet_graph.runtime.kernels.norms import LiveNorm
from comet_graph.runtime.runner import StepRunner
from comet_graph.runtime.spec import Edge
from comet_graph.runtime.storage.bound import Bound
from comet_graph.runtime.storage.spill import SpilledBuffer, SpilledItem, SpillStore
from comet_graph.runtime.storage.units import step_for
from comet_graph.runtime.tiles import Chunks, Part, address, take, tensor_bytes, unpacked, within


class Source:
    is_reread = True  # whether a tile may ask for it more than once

    @property
    def leaves(self) -> Sequence["Stored"]:
        """The stored values behind this one."""
        return ()

    def read(self, reader: "Reader", part: Part) -> Tensor:
        raise NotImplementedError

    def affine(self, part: Part, mean: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """`scale * (value - mean) + offset`, per channel."""
        value = Reader().get(self, part)
        return (value - per_channel(mean, value)).mul_(per_channel(scale, value)).add_(per_channel(offset, value))


class Reader:
    """Reads sources for one tile. A part of what it has read already costs nothing."""

    def __init__(self) -> None:
        self.cache: dict[Source, tuple[Part, Tensor]] = {}

    def get(self, source: Source, part: Part) -> Tensor:
        if source in self.cache:
            held, value = self.cache[source]
            if held == part:
                return value
            if (inside := within(part, held)) is not None:
                return take(value, inside)
        value = self.load(source, part)
        if source.is_reread:
            self.cache[source] = part, value
        return value

    def load(self, source: Source, part: Part) -> Tensor:
        return source.read(self, part)


class Shared(Source):
    """A weight or the like. Autograd itself checks that it wasn't changed."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def read(self, reader: Reader, part: Part) -> Tensor:
        return take(self.tensor, part)


class Stored(Source):
    """A value that takes memory until backward, unless it is spilled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.chunks: Chunks[Any] = Chunks()
        self.raw_bytes = 0
        self.is_spilled = False

    @property
    def leaves(self) -> Sequence["Stored"]:
        return (self,)

    @property
    def nbytes(self) -> int:
        return self.raw_bytes

    @property
    def expected_bytes(self) -> int:
        """`nbytes`, for reports. A GPU's may be those of the step before, so that nothing waits."""
        return self.nbytes

    @property
    def allocated_bytes(self) -> int:
        """At least `nbytes`, and known without waiting for the device."""
        return self.raw_bytes

    def write(self, part: Part, value: Tensor) -> None:
        raise NotImplementedError

    def spill(self, spill_store: SpillStore) -> None:
        raise NotImplementedError

    def prefetch(self) -> None:
        raise NotImplementedError

    def fetch(self) -> None:
        raise NotImplementedError


class Kept(Stored):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.versions: list[int] = []
        self.spilled: dict[Part, SpilledItem] = {}

    def write(self, part: Part, value: Tensor) -> None:
        self.chunks.items[part] = value.detach()
        self.versions.append(value._version)
        self.raw_bytes += tensor_bytes(value)

    def copy(self, exposed: Collection[int]) -> None:
        """Moves out of the memory at these addresses, which others may change."""
        for index, (part, x) in enumerate(self.chunks.items.items()):
            if address(x) in exposed and x._version == self.versions[index]:
                self.chunks.items[part] = own = x.clone()
                self.versions[index] = own._version

    def spill(self, spill_store: SpillStore) -> None:
        self.spilled |= {part: spill_store.put(x) for part, x in self.chunks.items.items()}
        self.chunks.items, self.versions, self.is_spilled = {}, [], True

    def prefetch(self) -> None:
        for item in self.spilled.values():
            item.start()

    def fetch(self) -> None:
        if self.spilled:
            self.prefetch()
            self.chunks.items, self.spilled = {part: item.wait() for part, item in self.spilled.items()}, {}
        for x, version in zip(self.chunks.items.values(), self.versions, strict=False):
            if x._version != version:
                raise CometError(
                    f"{self.name!r} was changed in place after the forward pass, but backward needs it. Change a copy."
                )

    def read(self, reader: Reader, part: Part) -> Tensor:
        return self.chunks.gather(part, lambda x, _, wanted: take(x, wanted))


class Codes(Stored):
    """Packed tensors. Each is spilled in place, so several of these may hold the same one."""

    @property
    def nbytes(self) -> int:
        return sum(packed.nbytes for packed in self.chunks.items.values())

    @property
    def expected_bytes(self) -> int:
        return sum([packed.expected_bytes for packed in self.chunks.items.values()])

    @property
    def allocated_bytes(self) -> int:
        return sum([packed.buffer.data.numel() for packed in self.chunks.items.values()])

    def spill(self, spill_store: SpillStore) -> None:
        for packed in () if self.is_spilled else self.chunks.items.values():
            packed.buffer = SpilledBuffer(spill_store.put(packed.buffer.settle()))
        self.is_spilled = True

    def prefetch(self) -> None:
        for packed in self.chunks.items.values():
            if isinstance(packed.buffer, SpilledBuffer):
                packed.buffer.item.start()

    def fetch(self) -> None:
        self.prefetch()
        for packed in self.chunks.items.values():
            if isinstance(packed.buffer, SpilledBuffer):
                packed.buffer = Buffer(packed.buffer.item.wait())


class Coded(Codes):
    """A compressed value, on one grid for all its channels unless its bound has scales. Zeros and signs stay exact."""

    symbols = codec.Symbols.SIGNED
    decodes = 1  # how often backward typically reads it

    def __init__(self, name: str, edge: Edge, bound: Bound, seed: int | None) -> None:
        super().__init__(name)
        self.edge = edge
        self.bound = bound
        self.seed = seed
        self.elements = 0
        self.scales = bound.scales
        self.checksum: Tensor | None = None  # on probe steps, to notice a batch that is repeated

    @property
    def is_turned(self) -> bool:
        return self.scales is not None and self.scales.axis == -1

    def turned(self, part: Part, value: Tensor) -> Tensor:
        """A tile as the codec takes it, with the axis of its scales as dimension 1."""
        if self.scales is not None and not self.scales.fits(value, part.axis):
            self.scales = None
        return value.movedim(-1, 1) if self.is_turned else value

    def unit(self, part: Part, value: Tensor) -> Tensor | float:
        """What the bound is a multiple of. Taken per tile and on the device, so nothing is read back."""
        scales = None if self.scales is None else self.scales.on(value.device)
        turned = value.movedim(-1, 1) if self.is_turned else value
        return codec.typical_step(turned, 1.0, scales) if self.bound.relative else 1.0

    def grid(self, part: Part, value: Tensor) -> codec.Grid:
        """For a tile that hasn't been turned."""
        step: Tensor | float = 2 * self.bound.value
        if self.bound.relative:
            turned = self.turned(part, value)
            scales = None if self.scales is None else self.scales.on(value.device)
            step = step_for(self.edge, value, turned, 2 * self.bound.value, scales)
        return codec.Grid(step, None, self.symbols, 1.0, self._seed(part))

    def _seed(self, part: Part) -> int | None:
        return None if self.seed is None else codec.spaced(self.seed, (part.rows or (0,))[0] + (part.span[0] << 32))

    def write(self, part: Part, value: Tensor, encoder: Callable[..., codec.Packed] | None = None) -> None:
        """An `encoder` takes the place of `codec.encode`, and its arguments after the value."""
        turned = value if self.scales is None else self.turned(part, value)
        how = (self.grid(part, value), self.bound.coder, (self.name, len(self.chunks.items)))
        self.chunks.items[part] = codec.encode(turned, *how) if encoder is None else encoder(*how)
        self.raw_bytes += value.nbytes
        self.elements += value.numel()

    def read(self, reader: Reader, part: Part) -> Tensor:
        return self.chunks.gather(part, self._decode)

    def _decode(self, packed: codec.Packed, held: Part, wanted: Part) -> Tensor:
        if not self.is_turned:
            return unpacked(packed, wanted, codec.decode)
        if wanted.axis is not None:
            wanted = wanted._replace(axis=wanted.axis % (len(packed.shape) - 1) + 1)
        return unpacked(packed, wanted, codec.decode).movedim(1, -1)


class Normalised(Coded):
    """A norm's input, on a grid per channel. With `split`, the code also gives the next ReLU's mask."""

    decodes = 3

    def __init__(self, name: str, edge: Edge, bound: Bound, seed: int | None, norm: LiveNorm) -> None:
        super().__init__(name, edge, bound, seed)
        self.norm, self.scales, split = norm, None, edge.grid == "split"
        self.symbols = codec.Symbols.SPLIT if split else codec.Symbols.PLAIN
        # An absolute bound holds for the normalised value too, or narrow channels would be all noise.
        norm.grid = (2 * bound.value, bound.relative, split)

    @property
    def units(self) -> list[Tensor]:
        """For each of the norm's sets of statistics."""
        return [statistics.table[Vector.UNITS].float() for statistics in self.norm.sets]

    def vector(self, part: Part, vector: Vector) -> Tensor:
        return self.norm.sets[self.norm.place(part)].row(vector)

    def unit(self, part: Part, value: Tensor) -> Tensor | float:
        return self.vector(part, Vector.UNITS).float()

    def grid(self, part: Part, value: Tensor) -> codec.Grid:
        below = self.bound.below_factor if self.symbols is codec.Symbols.SPLIT else 1.0
        step, origin = self.vector(part, Vector.STEP), self.vector(part, Vector.ORIGIN)
        return codec.Grid(step, origin, self.symbols, below, self._seed(part))

    def affine(self, part: Part, mean: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        """Straight from the code, in one pass."""
        offset = torch.addcmul(offset, scale, self.vector(part, Vector.ORIGIN) - mean)
        decode = partial(codec.decode, scale=scale.float(), offset=offset.float())
        return self.chunks.gather(part, lambda packed, _, wanted: unpacked(packed, wanted, decode))


class NormOutput(Source):
    """The output of a norm, or of the ReLU or SiLU after it, decoded in one pass from the code of its input."""

    def __init__(self, code: Normalised, rectify: bool, silu: bool = False) -> None:
        self.code = code
        self.rectify, self.silu = rectify, silu
        self.decoders: dict[int, Callable[..., Tensor]] = {}

    @property
    def leaves(self) -> Sequence[Stored]:
        return (self.code,)

    def read(self, reader: Reader, part: Part) -> Tensor:
        if (packed := self.code.chunks.items.get(part)) is not None:
            value = self._decoder(part)(packed)
        else:
            value = self.code.chunks.gather(
                part, lambda packed, held, wanted: unpacked(packed, wanted, self._decoder(held))
            )
        return value if value.dtype == self.code.norm.dtype else value.to(self.code.norm.dtype)

    def _decoder(self, part: Part) -> Callable[..., Tensor]:
        place = self.code.norm.place(part)
        if place not in self.decoders:
            scale, offset = self.code.vector(part, Vector.GAIN), self.code.vector(part, Vector.OUTPUT_AT_ORIGIN)
            self.decoders[place] = partial(
                codec.decode, scale=scale, offset=offset, rectify=self.rectify, silu=self.silu
            )
        return self.decoders[place]


class Derived(Source):
    def __init__(self, call: StepRunner, parents: Sequence[Source | None], is_reread: bool) -> None:
        self.call = call
        self.is_reread = is_reread
        self.parents = parents
        self._leaves = tuple(dict.fromkeys(leaf for parent in parents if parent for leaf in parent.leaves))

    @property
    def leaves(self) -> Sequence[Stored]:
        return self._leaves

    def read(self, reader: Reader, part: Part) -> Tensor:
        parts = self.call.geometry.input_parts(part)
        if parts is None:  # a later region cuts it in a way that its own step can't follow
            return take(reader.get(self, Part(part.rows)), Part(None, part.axis, part.span))
        inputs = [parent and reader.get(parent, wanted) for parent, wanted in zip(self.parents, parts, strict=True)]
        return self.call.replay(part, inputs)
