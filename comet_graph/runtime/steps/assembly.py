"""Puts tiles back together: results into whole tensors, and the pieces of a gradient into sums."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from comet_graph.runtime.steps.tiling import Tiling
from comet_graph.runtime.tiles import (
    Part,
    Span,
    address,
    cut,
    empty_like,
    moved,
    overlap,
    shifted,
    strides_like,
    take,
    tensor_bytes,
)


class Collector:
    """Builds whole tensors from tiles. Each result owns its memory, so a later region may overwrite it."""

    def __init__(
        self, tiling: Tiling, donors: Mapping[str, Tensor], others: Collection[Tensor], pinned: Collection[int] = ()
    ) -> None:
        """`donors` may be overwritten once read, unless their address is in `pinned`. `others` belong to the caller."""
        self.tiling = tiling
        self.donors = dict(donors)
        self.others = others
        self.pinned = pinned
        self.results: dict[str, Tensor] = {}
        self.placed: set[str] = set()  # the results that kernels write themselves
        self.written_over: dict[str, str] = {}  # by result, its donor
        self.waiting: list[tuple[str, Part, Tensor]] = []  # rows whose place is still to be read

    def add(
        self, pieces: Mapping[str, tuple[Part, Tensor]], unread: Mapping[str, Span], fresh: Collection[str] = ()
    ) -> None:
        """`unread` gives, by donor, what is still to be read in this sample. `fresh` values are views of no other."""
        if len(self.tiling.tiles) == 1:
            self.adopt({name: piece for name, (_, piece) in pieces.items()}, fresh)
            return
        for name, (_, piece) in pieces.items():
            if name not in self.results:
                self.results[name] = self.allocate(name, piece, {address(x) for _, x in pieces.values()})
        due, self.waiting = [*self.waiting, *((name, *piece) for name, piece in pieces.items())], []
        for name, part, piece in due:
            blocked = overlap(part.span, unread.get(self.written_over.get(name, ""), (0, 0)))
            if blocked is None or part.axis is None:
                take(self.results[name], part).copy_(piece)
                continue
            start, stop = part.span
            self.waiting.append(
                (name, part._replace(span=blocked), cut(piece, part.axis, shifted(blocked, start)).clone())
            )
            for span in ((start, blocked[0]), (blocked[1], stop)):
                if span[0] < span[1]:
                    take(self.results[name], part._replace(span=span)).copy_(
                        cut(piece, part.axis, shifted(span, start))
                    )

    def adopt(self, tensors: Mapping[str, Tensor], fresh: Collection[str]) -> None:
        """Takes whole results, and copies those that share their memory or fill only a part of it."""
        doubtful = []
        for name, tensor in tensors.items():
            if name in fresh and tensor._base is None:
                self.results[name] = tensor
            else:
                doubtful.append(name)
        if doubtful:
            taken = set(map(address, (*self.others, *self.results.values())))
            for name in doubtful:
                tensor = tensors[name]
                is_own = address(tensor) not in taken and tensor_bytes(tensor) == tensor.untyped_storage().nbytes()
                self.results[name] = tensor if is_own else tensor.clone()
                taken.add(address(self.results[name]))

    def place(self, name: str, part: Part, like: Tensor, busy: Collection[int]) -> Tensor | None:
        """The memory of a tile's result, for a kernel to write while donors at the `busy` addresses are still needed.

        None if the piece must go to `add` after all, because that would find a donor.
        """
        if name not in self.placed:
            if name in self.results or self.tiling.axes:
                return None
            is_whole = len(self.tiling.tiles) == 1
            if not is_whole and self._donor(name, like, busy) is None and self._donor(name, like, ()) is not None:
                return None
            self.results[name] = self.allocate(name, like, busy)
            self.placed.add(name)
        return take(self.results[name], part)

    def may_overwrite(self, donor: Tensor, busy: Collection[int]) -> bool:
        """If so, it counts as changed from now on: the codec's kernels don't tell autograd themselves."""
        is_free = address(donor) not in busy and address(donor) not in self.pinned
        if is_free:
            increment_version(donor)
        return is_free

    def allocate(self, name: str, piece: Tensor, busy: Collection[int] = ()) -> Tensor:
        if (key := self._donor(name, piece, busy)) is not None:
            self.written_over[name] = key
            increment_version(self.donors[key])
            return self.donors.pop(key).detach()
        return empty_like(piece, self.tiling.shapes[name])

    def _donor(self, name: str, piece: Tensor, busy: Collection[int]) -> str | None:
        shape, axes = self.tiling.shapes[name], self.tiling.axes
        for key, donor in self.donors.items():
            if (
                donor.shape != shape
                or donor.dtype != piece.dtype
                or (axes and (key not in axes or axes[key] != axes.get(name)))
            ):
                continue
            if address(donor) not in busy and address(donor) not in self.pinned:
                strides = strides_like(piece, shape)
                if all(n == 1 or a == b for n, a, b in zip(shape, donor.stride(), strides, strict=True)):
                    return key
        return None


class Pieces:
    """A streamed value's gradient. Readers' pieces overlap by their halos, and reach back into earlier tiles."""

    def __init__(self, axis: int) -> None:
        self.axis = axis
        self.items: list[tuple[Span, Tensor, bool]] = []  # the flag says that nothing else sees the piece

    def pop(self, span: Span) -> Tensor | None:
        """The sum over `span`, which no piece reaches past. What lies before it stays."""
        axis, due, rest = self.axis, [], []
        for held, piece, is_fresh in self.items:
            if held[1] <= span[0]:
                rest.append((held, piece, is_fresh))
                continue
            if held[0] < span[0]:
                rest.append(((held[0], span[0]), cut(piece, axis, (0, span[0] - held[0])).clone(), True))
                held, piece = (span[0], held[1]), cut(piece, axis, shifted((span[0], held[1]), held[0]))
            due.append((held, piece, is_fresh))
        self.items = rest
        if not due:
            return None
        (held, total, is_fresh), *others = sorted(due, key=lambda item: (item[0] != span, not item[2]))
        if held != span:
            total = moved(total, axis, held, span)
        elif others and not is_fresh:
            total = total.clone()
        for held, piece, _ in others:
            cut(total, axis, shifted(held, span[0])).add_(piece)
        return total


@dataclass
class Slices:
    """The gradients of slices of one part of a value, along one axis."""

    form: tuple[Part, int]  # that part and that axis
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of any tile of the value. In the same order, the views before it need no copy.
    dtype: torch.dtype
    items: list[tuple[Span, Tensor]] = field(default_factory=list)

    def total(self) -> Tensor:
        axis, items = self.form[1], sorted(self.items, key=lambda item: item[0])
        order = [0, *sorted(range(1, len(self.shape)), key=lambda own: -self.strides[own])]
        total = torch.empty_permuted(self.shape, order, dtype=self.dtype, device=items[0][1].device)
        fills = [span[0] for span, _ in items] + [self.shape[axis]] == [0] + [span[1] for span, _ in items]
        if not fills:
            total.zero_()
        for span, grad in items:
            (Tensor.copy_ if fills else Tensor.add_)(cut(total, axis, span), grad)
        return total
