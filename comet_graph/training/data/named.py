"""Picks the samples and targets out of named arrays, whichever kind of file they are in."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data import names, stored
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, described
from comet_graph.training.data.stored import Array, Stored


@dataclass(frozen=True)
class Choice:
    """What the flags say about named arrays."""

    samples: Sequence[str] = ()
    targets: Sequence[str] = ()
    fill_missing: float | None = None
    ignore_label: int | None = None


@dataclass(frozen=True)
class Found:
    key: str
    file: Path
    array: Array
    part: str | None = None  # what the file's name says
    # Either is reported only if the array is used.
    fault: str | None = None
    caution: str | None = None

    @property
    def place(self) -> str:
        return str(self.file) if self.file.suffix.lower() == ".npy" else f"{self.key!r} in {self.file}"


Shards = dict[str, list[Found]]  # each array's pieces, by its name without the part


def assemble(found: Iterable[Found], place: Path, choice: Choice, one_series: bool = False) -> Data:
    """With `one_series`, arrays of one name are joined whatever their files are called."""
    parts: dict[str | None, Shards] = defaultdict(lambda: defaultdict(list))
    for item in found:
        if item.array.ndim and len(item.array):
            part, name = names.divide(item.key)
            parts[part or item.part][name or item.key].append(item)
    parts[names.TRAIN] = parts[None] | parts[names.TRAIN]
    present = [parts[part] for part in (names.TRAIN, *names.HELD_OUT) if parts[part]]
    if not one_series:
        present = [{name: _one_series(pieces) for name, pieces in shards.items()} for shards in present]
    train = _split(present[0], place, choice) if present else {}
    if not train:
        raise CometError(f"{place} holds no samples. Store them as an array called x, and the targets as y.")
    # An array with a name like valid_range makes no validation part.
    others = (shards for shards in present[1:] if shards.keys() & present[0].keys() or _by_alias(shards, SAMPLES))
    other = next(others, None)
    return Data(train, _split(other, place, choice) if other else None)


def _split(shards: Shards, place: Path, choice: Choice) -> Split:
    """The samples and targets under their standard names, and whatever else has one row for each sample."""
    split: Split = {}
    chosen: list[str] = []
    roles = ((SAMPLES, choice.samples, "--samples"), (TARGETS, choice.targets, "--targets"))
    for role, asked, flag in roles:
        spare = {name: pieces for name, pieces in shards.items() if name not in chosen}
        wanted = [_by_name(shards, name, flag, place) for name in asked] or _by_alias(spare, role)
        if len(wanted) > 1 and not asked:
            raise CometError(f"{place} has both {wanted[0]!r} and {wanted[1]!r}. Choose one with {flag}.")
        if wanted:
            chosen += wanted
            check_in_step([shards[name] for name in chosen])
            arrays = [opened(shards[name], choice, role == TARGETS) for name in wanted]
            split[role] = arrays[0] if len(arrays) == 1 else _as_channels(arrays, wanted, place)

    others = {name: p for name, p in shards.items() if name not in (*chosen, SAMPLES, TARGETS) and not _fault(p)}
    if not split and not others:
        return split
    largest = shards[chosen[0]] if chosen else max(others.values(), key=lambda pieces: pieces[0].array.ndim)
    for name, pieces in others.items():
        shape = pieces[0].array.shape[1:]
        if _count(pieces) == _count(largest):
            split[name] = stored.joined([_without_missing(piece, choice, False) for piece in pieces])
        elif SAMPLES in split and not choice.samples and shape and shape == split[SAMPLES].shape[1:]:
            message = f"{pieces[0].place} looks like samples, and is not used. To validate on it, call it x_val."
            warnings.warn(message, CometWarning, stacklevel=1)
    return split


def _last_word(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _by_alias(shards: Shards, role: str) -> list[str]:
    matches = (sorted(name for name in shards if _last_word(name) == alias) for alias in names.ALIASES[role])
    return next(filter(None, matches), [])


def _by_name(shards: Shards, asked: str, flag: str, place: Path) -> str:
    name = names.divide(asked.strip("/").removesuffix(".npy"))[1] or asked
    alike = [name] if name in shards else [key for key in shards if name.lower() in (key.lower(), _last_word(key))]
    if len(alike) != 1:
        listed = ", ".join(f"{key} {shards[key][0].array.shape}" for key in (alike or list(shards))[:40])
        problem = "several arrays" if alike else "no array"
        raise CometError(f"{place} has {problem} called {asked!r}. Give {flag} one of: {listed}.")
    return alike[0]


def _one_series(pieces: list[Found]) -> list[Found]:
    """Files are pieces of one array only if their names differ in nothing but numbers."""
    series = defaultdict(list)
    for piece in pieces:
        series[piece.file.parent, re.sub(r"[\d\W_]", "", piece.file.stem), piece.key].append(piece)
    first, *others = series.values()
    if not others:
        return first
    plain = [group for group in series.values() if not names.divide(group[0].file.stem)[1]]
    if len(plain) == 1:
        unused = next(group for group in series.values() if group is not plain[0])
        return [replace(piece, caution=f"is used, and {unused[0].file.name} beside it is not") for piece in plain[0]]
    fault = f"and {others[0][0].place} may be different data. Keep one, or give --data a text file that lists the files"
    return [replace(first[0], fault=fault)]


def _count(pieces: Sequence[Found]) -> int:
    return sum(len(piece.array) for piece in pieces)


def check_in_step(arrays: Sequence[Sequence[Found]]) -> None:
    """File by file where possible, since a surplus in one and a shortfall in another would hide in the totals."""
    first = arrays[0]
    for other in arrays[1:]:
        pairs = [([a], [b]) for a, b in zip(first, other, strict=True)] if len(first) == len(other) else []
        for ours, theirs in pairs or [(list(first), list(other))]:
            if _count(ours) != _count(theirs) and not (ours[0].fault or theirs[0].fault):
                raise CometError(
                    f"{ours[0].place} and {theirs[0].place} don't match: {_count(ours):,} samples but "
                    f"{_count(theirs):,} targets. Each array needs one row for each sample, along its first axis."
                )


def _fault(pieces: Sequence[Found]) -> str | None:
    first = pieces[0].array
    for piece in pieces:
        array = piece.array
        if piece.fault:
            return f"{piece.place} {piece.fault}."
        if array.dtype.kind not in "biuf":
            return f"{piece.place} should be an array of numbers, not {array.dtype}."
        if 0 in array.shape:
            return f"{piece.place} has shape {array.shape}, so it is empty. Save it again."
        if array.shape[1:] != first.shape[1:] or (array.dtype == np.uint8) != (first.dtype == np.uint8):
            return f"{piece.place} is {described(array)}, but {pieces[0].place} is {described(first)}. Store all alike."
    return None


def opened(pieces: Sequence[Found], choice: Choice, is_target: bool) -> Array:
    """One array from its pieces, which must be sound."""
    if fault := _fault(pieces):
        raise CometError(fault)
    if piece := next((piece for piece in pieces if piece.caution), None):
        warnings.warn(f"{piece.place} {piece.caution}.", CometWarning, stacklevel=1)
    array = stored.joined([_without_missing(piece, choice, is_target) for piece in pieces])
    stored.check_size(array, pieces[0].place)
    return array


def _without_missing(piece: Found, choice: Choice, is_target: bool) -> Array:
    array, value = piece.array, choice.ignore_label if is_target else choice.fill_missing
    if array.dtype.kind != "f":
        return array
    if isinstance(array, np.ndarray):
        return array if value is None else np.where(np.isfinite(array), array, value)
    fix = "--ignore-label -9999, which leaves them out" if is_target else "--fill-missing 0, or another value"
    read = partial(_read_complete, array, value, piece.place, fix)
    return Stored(read, array.shape, np.promote_types(array.dtype, np.float32))


def _read_complete(array: Stored, value: float | None, place: str, fix: str, rows: np.ndarray) -> np.ndarray:
    block = array.read(rows)
    known = np.isfinite(block)
    if known.all():
        return block
    if value is None:
        row = rows[known.reshape(len(rows), -1).all(1).argmin()]
        raise CometError(f"Sample {row} of {place} has missing values, NaN or infinities. Add {fix}.")
    return np.where(known, block, np.float32(value))


def _as_channels(arrays: list[Array], keys: list[str], place: Path) -> Array:
    rank = min(array.ndim for array in arrays)
    if len({array.shape[array.ndim - rank + 1 :] for array in arrays}) > 1 or max(a.ndim for a in arrays) > rank + 1:
        shapes = ", ".join(f"{key} {array.shape}" for key, array in zip(keys, arrays, strict=True))
        raise CometError(f"{place}: {shapes} can't be the channels of one array. Choose arrays on the same grid.")
    return stored.mapped(_stacked, *arrays)


def _stacked(*blocks: np.ndarray) -> np.ndarray:
    """A block with one axis more than the others, such as levels, gives several channels."""
    rank = min(block.ndim for block in blocks)
    return np.concatenate([block[:, None] if block.ndim == rank else block for block in blocks], axis=1)
