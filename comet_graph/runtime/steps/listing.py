"""A graph's regions as lists of launches, for one set of shapes and bounds.

`forward.py` and `backward.py` work out a step tile by tile. Once the bounds stand still, one such step is written down,
and later ones only run the lists. A step that probes, or whose gradients arrive in a new way, is worked out again.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.codec import Packed
from comet_graph.runtime.bounds.manager import Pass
from comet_graph.runtime.running_statistics import momentum_now
from comet_graph.runtime.steps.forward import Run, Storage
from comet_graph.runtime.steps.launches import Launches
from comet_graph.runtime.steps.recorder import Recorder
from comet_graph.runtime.steps.template import Template
from comet_graph.runtime.storage.sources import Codes, Kept, Stored
from comet_graph.runtime.tiles import Part, address

Gradients = Sequence[Tensor | None]

_MOST_LISTINGS = 8
_MOST_SEEN = 256  # sets of shapes that are waiting to come again
_MOST_BACKWARDS = 4  # ways in which one region's gradients arrive
_TRIES = 2  # the first run may fill caches, and look at their tables to do so
_SWITCHES = (
    torch._C._get_flash_sdp_enabled,
    torch._C._get_mem_efficient_sdp_enabled,
    torch._C._get_cudnn_sdp_enabled,
    torch._C._get_math_sdp_enabled,
    torch._C._get_mkldnn_enabled,
    torch._C._get_cudnn_enabled,
    torch._C._is_any_autocast_enabled,
    torch.get_num_threads,  # it decides which convolution runs, and so the result's layout
)


def form_of(tensors: Sequence[Any]) -> list[Any]:
    """All that the launches on these can depend on."""
    found: list[Any] = []
    for x in tensors:
        if isinstance(x, Tensor) and x.layout is torch.strided:
            found.append(
                (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.storage_offset(), x.is_neg(), type(x))
            )
        else:
            found.append(x is None)
    return found


class Listings:
    """Those of one graph. After the first, shapes are listed when they come a second time, since many never do."""

    def __init__(self) -> None:
        self.by_form: dict[Any, Listing] = {}
        self.seen: dict[Any, None] = {}
        self.refusals: Counter[Any] = Counter()

    def for_run(self, current: Pass, inputs: Sequence[Any]) -> "ListedPass | None":
        sizes = [x for x in inputs if type(x) is int]
        form = (*form_of(inputs), *sizes, *[switch() for switch in _SWITCHES], momentum_now(-1.0))
        listing = self.by_form.get(form)
        if listing is not None and listing.is_complete and listing.bounds == current.manager.bounds:
            if listing.is_sound or listing.check():
                current.manager.listings[id(self)] = listing
                return ListedPass(listing, current, is_new=False)
            listing.is_refused = True
        if listing is not None and listing.is_refused:
            self.refusals[form] += 1
            del self.by_form[form]
        is_rare = bool(self.seen) and form not in self.seen
        _remember(self.seen, form, None, _MOST_SEEN)
        if is_rare or self.refusals[form] >= _TRIES:
            return None
        _remember(self.by_form, form, listing := Listing(current.manager.bounds), _MOST_LISTINGS)
        current.manager.listings[id(self)] = listing
        return ListedPass(listing, current, is_new=True)


def _remember(table: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


class Listing:
    def __init__(self, bounds: Mapping[str, Any]) -> None:
        self.bounds = dict(bounds)
        self.regions: list[ListedRegion] = []
        self.is_complete = self.is_sound = self.is_refused = False

    def check(self) -> bool:
        self.is_sound = all([each.forward.is_sound() for each in self.regions if each.forward.tables])
        return self.is_sound

    def __str__(self) -> str:
        forwards = [(each, each.forward) for each in self.regions]
        backwards = [(each, found) for each in reversed(self.regions) for found in each.backwards.values()]
        return "\n".join(
            f"# {', '.join(map(ascii, each.script.schedule.region.outputs))}\n{launches.source}"
            for each, launches in (*forwards, *backwards)
        )


class ListedPass:
    """One run of a graph: it follows its listing, or writes it."""

    def __init__(self, listing: Listing, current: Pass, is_new: bool) -> None:
        self.listing, self.is_new, self.seed = listing, is_new, current.first_seed()
        self.count = 0  # regions so far
        self.data: list[Any] = []  # what they hold for backward, which later regions' backward may read too

    def next_run(self, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> "ListedRun | None":
        """None if the region's arguments are not as they were, as when a size follows the data."""
        regions = self.listing.regions
        if self.count < len(regions) and regions[self.count].form == (
            form_of(tensors),
            autocast,
            torch.is_grad_enabled(),
        ):
            self.count += 1
            return ListedRun(regions[self.count - 1], self)
        self.listing.is_refused, self.listing.is_complete = self.count > 0, False
        return None

    def finish(self) -> None:
        self.listing.is_complete |= self.is_new and not self.listing.is_refused


class ListedRegion:
    def __init__(self, form: Any, run: Run, recorder: Recorder, earlier: list[Any], outputs: Sequence[Tensor]) -> None:
        """Ends the list of a forward pass, and adds what that holds to `earlier`."""
        self.form, self.script, self.forward, self.template = form, run.script, recorder.launches, Template(run)
        data, self.template.data = self.template.data, []
        places = {id(x): place for place, x in enumerate(earlier)}
        own = [x for x in data if id(x) not in places]
        for kept in own:
            if isinstance(kept, Kept):
                given = kept.name, tuple(kept.chunks.items), list(kept.chunks.items.values())
                self.forward.add("keep", _kept, given, {}, kept)
        recorder.finish("forward", ["seed", *(f"x{i}" for i in range(len(form[0])))], (tuple(outputs), own))
        places |= {id(x): len(earlier) + place for place, x in enumerate(own)}
        earlier += own
        self.places = [places[id(x)] for x in data]
        inside = {id(x): place for place, x in enumerate(data)}
        self.kept = [(name, inside[id(x)], x in run.borrowed) for name, x in run.stored.items() if isinstance(x, Kept)]
        self.leaves = [inside[id(x)] for x in run.leaves if isinstance(x, Kept)]
        self.codes = [
            (name, x.raw_bytes, [inside[id(packed)] for packed in x.chunks.items.values()])
            for name, x in run.stored.items()
            if not isinstance(x, Kept)
        ]
        self.masks = run.mask_bytes()
        self.backwards: dict[Any, Launches] = {}
        self.refusals = 0


def _kept(name: str, parts: Sequence[Part], values: Sequence[Tensor]) -> Kept:
    kept = Kept(name)
    for part, value in zip(parts, values, strict=True):
        kept.write(part, value)
    return kept


def _codes(name: str, found: Sequence[Packed]) -> Codes:
    codes = Codes(name)
    codes.chunks.items = {Part((row, row + 1)): packed for row, packed in enumerate(found)}
    return codes


class Unlisted:
    """A run that is written down as it goes. Its `result` is what backward will use."""

    def __init__(self, run: Run, owner: ListedPass, tensors: Sequence[Tensor], autocast: torch.dtype | None) -> None:
        self.run, self.owner, self.form = run, owner, (form_of(tensors), autocast, torch.is_grad_enabled())
        self.result: Run | ListedRun = run

    def forward(self, storage: Storage, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        launches, owner = Launches(self.owner.seed), self.owner
        tensors = [x.detach() for x in tensors]  # so that no two are one object by chance
        for position, x in enumerate(tensors):
            launches.bind(x, f"x{position}")
        recorder = Recorder(launches)
        with recorder.recording():
            outputs = self.run.forward(storage, tensors)
        try:
            region = ListedRegion(self.form, self.run, recorder, owner.data, outputs) if recorder.is_complete else None
        except (pickle.PicklingError, TypeError, AttributeError):
            region = None
        if region is None:
            owner.listing.is_refused = True
        else:
            owner.listing.regions.append(region)
            self.result = listed = ListedRun(region, owner)
            listed.take_data()
        return outputs


class ListedRun:
    """Stands for a `Run`, and holds only its data."""

    earlier: Sequence[Stored] = ()

    def __init__(self, listed: ListedRegion, owner: ListedPass) -> None:
        self.listed, self.script, self.region = listed, listed.script, listed.script.schedule.region
        self.owner: ListedPass | None = owner

    def forward(self, storage: Storage, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        assert self.owner is not None
        with torch._C._AutoDispatchBelowAutograd():  # where the calls were seen
            outputs, own = self.listed.forward.run(self.owner.seed, *tensors)
        self.owner.data += own
        self.take_data()
        for kept in self.stored.values():  # in case a later region has to be worked out
            storage.pinned.update(map(address, kept.chunks.items.values()))
        return outputs  # type: ignore[no-any-return]

    def take_data(self) -> None:
        assert self.owner is not None
        listed, self.data = self.listed, list(map(self.owner.data.__getitem__, self.listed.places))
        self.owner, self.leaves = None, list(map(self.data.__getitem__, listed.leaves))
        self.stored: dict[str, Stored] = {}
        self.borrowed: list[Kept] = []
        for name, place, is_borrowed in listed.kept:
            self.stored[name] = self.data[place]
            self.borrowed += [self.data[place]] * is_borrowed

    def expose_codes(self) -> None:
        """Adds them to `stored` and `leaves`, where a budget finds what to spill and to fetch."""
        for name, _, places in self.listed.codes:
            self.stored[name] = _codes(name, [self.data[place] for place in places])
        self.leaves.append(_codes("", [x for x in self.data if isinstance(x, Packed)]))

    def held_bytes(self) -> list[tuple[str, int, int]]:
        found = []
        for name, place, _ in self.listed.kept:
            found.append((name, self.data[place].raw_bytes, self.data[place].raw_bytes))
        for name, raw, places in self.listed.codes:
            size = 0
            for place in places:
                size += self.data[place].buffer.expected_size()
            found.append((name, raw, size))
        return found

    def mask_bytes(self) -> dict[str, int]:
        return self.listed.masks

    def as_run(self) -> Run:
        return self.listed.template.around(self.data)

    def gradients(self, grads: Gradients, work_out: Callable[[Run, Gradients], Gradients]) -> Gradients:
        """Uses up the data."""
        backwards, form = self.listed.backwards, tuple(form_of(grads))
        for place in self.listed.leaves:  # a value that was spilled or copied has lost its gaps
            form += tuple(map(Tensor.stride, self.data[place].chunks.items.values()))
        if form not in backwards and len(backwards) < _MOST_BACKWARDS and self.listed.refusals < _TRIES:
            return self._write_backward(form, grads, work_out)
        if (launches := backwards.get(form)) is None or (launches.tables and not launches.is_sound()):
            return work_out(self.as_run(), grads)
        with torch._C._AutoDispatchBelowAutograd():
            return launches.run(self.data, *grads)  # type: ignore[no-any-return]

    def _write_backward(
        self, form: Any, grads: Gradients, work_out: Callable[[Run, Gradients], Gradients]
    ) -> Gradients:
        # Two places may hold one tensor in this run, and two in another.
        data = [x.detach() if isinstance(x, Tensor) else x for x in self.data]
        grads, launches = [x if x is None else x.detach() for x in grads], Launches(None)
        for place, x in enumerate(data):
            launches.bind(x, f"held[{place}]")
            for part, value in x.chunks.items.items() if isinstance(x, Kept) else ():
                launches.bind(value, f"held[{place}].chunks.items[{launches.expression(part)}]")
        for position, grad in enumerate(grads):
            if grad is not None:
                launches.bind(grad, f"g{position}")
        recorder, run = Recorder(launches), self.listed.template.around(data)
        with recorder.recording():
            found = work_out(run, grads)
        recorder.finish("backward", ["held", *(f"g{i}" for i in range(len(grads)))], list(found))
        if recorder.is_complete:
            self.listed.backwards[form] = launches
        self.listed.refusals += not recorder.is_complete
        return found
