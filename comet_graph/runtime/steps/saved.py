"""Counts, and where it is safe compresses, what PyTorch's own autograd nodes save outside the regions.

Each new node's tolerant values are moved behind saved-tensor hooks. A storage is encoded once, and only when those
hooks are all that still hold it. So a weight, the caller's tensor or a value that another node needs exactly is never
stored a second time.
"""

import fnmatch
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef

from comet_graph import codec
from comet_graph.codec.packed import FLOAT_TYPES
from comet_graph.errors import CometError
from comet_graph.runtime.bounds.manager import Pass
from comet_graph.runtime.spec import Edge
from comet_graph.runtime.storage.tolerance import Tolerance, kind_of, tolerance_of
from comet_graph.runtime.tiles import address, has_data, tensor_bytes

UNCAPTURED = "(uncaptured)"  # stands for the submodule in the names of what a module saves outside its graphs
LEAST_BYTES = 16 * 2**10  # a smaller value isn't worth the calls
SEEN = "comet_graph"  # in a node's metadata
_RECENT = 8  # values that are looked at after every call; older ones, only at each collection of this many
_SMOOTH_CAP = 0.5  # the largest error in an activation's input
_UNFELT = (Tolerance.UNREAD, Tolerance.RECTIFIED)  # no gradient changes, so these need no audit


class SavedValues:
    """Those of one call of a module."""

    def __init__(self, current: Pass, error_bounds: Mapping[str, float]) -> None:
        self.current = current
        self.error_bounds = error_bounds
        self.first_node = torch.autograd._get_sequence_nr()
        self.waiting: dict[int, weakref.ref[_Value]] = {}  # by address, oldest first
        self.encoded: list[weakref.ref[_Value]] = []
        self.exact: dict[int, tuple[StorageWeakRef, str, int]] = {}  # by address, with a name and a size
        self.counted: dict[int, StorageWeakRef] = {}  # what regions keep, and report themselves
        self.collections = 0
        self.coded: Counter[str] = Counter()  # by name, in this graph
        # While a graph is recorded for an audit: all that it saves, by name and use, and which of that got a code.
        self.slots: dict[tuple[str, int], Slot] | None = None
        self.edges: dict[str, None] = {}
        self.uses: Counter[str] = Counter()
        if torch.is_grad_enabled() and not current.exact:
            manager = current.manager
            manager.usage, manager.mask_bytes, manager.kept_bytes = {}, {}, {}

    def collect(self, place: str, results: Iterable[Any]) -> None:
        """Takes in the nodes behind `results` that are new, and encodes whatever has been let go meanwhile."""
        if self.current.exact:
            return
        with torch._C.DisableTorchFunctionSubclass():
            for node in self._new_nodes(results):
                self._visit(place, node)
            if self.waiting:
                self.collections += 1
                keys = list(self.waiting)
                self._encode_released(keys[-_RECENT:] if self.collections % _RECENT else keys)

    def end_graph(self, results: Iterable[Any]) -> None:
        """A value that is still in use stays exact, since the graph's audit wouldn't see a later code."""
        self.collect("output", results)
        if self.waiting:
            self._encode_released(list(self.waiting))
            self.waiting = {key: each for key, each in self.waiting.items() if (value := each()) and not value.is_felt}
        self.slots, self.edges, self.uses, self.coded = None, {}, Counter(), Counter()

    def note(self, name: str, tensor: Tensor) -> None:
        """Counts a tensor that is held for backward."""
        if _is_activation(tensor) and (key := address(tensor)) not in self.exact:
            storage = tensor.untyped_storage()
            self.exact[key] = StorageWeakRef(storage), name, storage.nbytes()

    def leave_out(self, tensor: Tensor) -> None:
        """For what a region keeps, and counts itself."""
        self.counted[address(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def finish(self, others: Callable[[], Iterable[Tensor]]) -> None:
        """Tells the manager what is held, apart from `others`, which would exist anyway."""
        if self.current.exact:
            return
        self._encode_released(list(self.waiting))
        manager = self.current.manager
        for value in filter(None, (reference() for reference in self.encoded)):
            if isinstance(value.code, codec.Packed):
                raw, stored = manager.usage.get(value.name, (0, 0))
                manager.usage[value.name] = raw + value.raw_bytes, stored + value.code.expected_bytes
            elif value.code is not None:
                manager.mask_bytes[value.name] = manager.mask_bytes.get(value.name, 0) + value.code.nbytes
        alive = {key: entry for key, entry in self.exact.items() if not entry[0].expired() and key not in self.counted}
        for x in others() if alive else ():
            if _is_activation(x):
                alive.pop(address(x), None)
            if not alive:
                break
        for _, name, size in alive.values():
            manager.kept_bytes[name] = manager.kept_bytes.get(name, 0) + size

    def _new_nodes(self, results: Iterable[Any]) -> list[Any]:
        found = []
        pending: list[Any] = [y.grad_fn for y in results if isinstance(y, Tensor)]
        while pending:
            node = pending.pop()
            if node is None or type(node) is _Leaf or SEEN in node.metadata or node._sequence_nr() < self.first_node:
                continue
            node.metadata[SEEN] = None
            found.append(node)
            pending += [parent for parent, _ in node.next_functions]
        return sorted(found, key=lambda node: node._sequence_nr())

    def _visit(self, place: str, node: Any) -> None:
        kind = kind_of(node.__class__)
        for field, listed in kind.fields:
            for index, (slot, tensor) in enumerate(_saved_in(node, field)):
                if tensor is None or not _is_activation(tensor):
                    continue
                name = f"{place}:{kind.name}.{field}"
                self.note(name, tensor)
                if tensor.untyped_storage().nbytes() < LEAST_BYTES or not has_data(tensor):
                    continue
                tolerance = Tolerance.NONE if index else tolerance_of(node, field, listed)
                if tensor.dtype == torch.bool and field != "tensors":
                    tolerance = Tolerance.UNREAD
                elif not self._may_change(place, name, tensor, tolerance):
                    tolerance = Tolerance.NONE
                self._take_over(name, node, slot, tensor, tolerance)

    def _may_change(self, place: str, name: str, tensor: Tensor, tolerance: Tolerance) -> bool:
        if tensor.dtype not in FLOAT_TYPES or self.current.manager.policy.name == "lossless":
            return False
        return place != UNCAPTURED or tolerance in _UNFELT or self._pinned(name) is not None  # it can't be run again

    def _take_over(self, name: str, node: Any, saved: Any, tensor: Tensor, tolerance: Tolerance) -> None:
        key = address(tensor)
        value = (self.waiting[key]() if key in self.waiting else None) or _Value(name, tensor)
        if tolerance is not Tolerance.NONE and value.bears(tolerance, node, tensor):
            self.waiting[key] = weakref.ref(value)
        elif self.slots is not None and type(tensor) is Tensor:
            value = _Value(name, tensor)
        else:
            return
        saved.register_hooks(value.add, _unpack)
        if self.slots is not None:
            self.uses[name] += 1
            self.slots[name, self.uses[name]] = saved.data

    def _encode_released(self, keys: Iterable[int]) -> None:
        for key in keys:
            value = self.waiting[key]()
            if value is None or value.is_released():
                del self.waiting[key]
                if value is not None and value.can_be_encoded():
                    self._encode(value)

    def _encode(self, value: "_Value") -> None:
        whole, name, current = value.whole(), value.name, self.current
        if whole.dtype == torch.bool:
            value.replace_with(codec.pack_mask(whole))
        else:
            current.manager.add_opaque(name, self._pinned(name))
            if (bound := current.bound(name, current.manager.edges.get(name))) is None:
                return
            value.scale, step = value.scale if bound.relative else None, 2 * bound.value
            whole = whole if value.scale is None else whole / value.scale
            sized = codec.typical_step(whole, step, None, 2 * value.cap) if bound.relative else step
            self.coded[name] += 1
            grid = codec.Grid(sized, symbols=codec.Symbols.SIGNED, seed=current.seed(name, self.coded[name]))
            value.replace_with(codec.encode(whole, grid, site=(current.manager.seed, name)))
            if value.is_felt:
                self.edges[name] = None
        self.encoded.append(weakref.ref(value))

    def _pinned(self, name: str) -> Edge | None:
        bounds = [bound for pattern, bound in self.error_bounds.items() if fnmatch.fnmatchcase(name, pattern)]
        if not bounds:
            return None
        return Edge("compress", bound=bounds[-1], pinned=True) if bounds[-1] else Edge("keep")


class _Value:
    """One storage, and the views of it that nodes have saved."""

    def __init__(self, name: str, first: Tensor) -> None:
        self.name = name
        self.storage: torch.UntypedStorage | None = first.untyped_storage()
        self.raw_bytes = self.storage.nbytes()
        self.views: list[tuple[Tensor, int]] = []  # with their versions; emptied by encoding
        self.geometry: list[tuple[Any, Any, Any]] = []
        self.code: codec.Packed | codec.PackedBits | None = None
        self.scale: Tensor | None = None  # what the code is a multiple of
        self.scaled_view = 0
        self.rectified_view: int | None = None
        self.cap = math.inf
        self.is_felt = False  # whether its error changes any gradient

    def bears(self, tolerance: Tolerance, node: Any, tensor: Tensor) -> bool:
        """Gets ready for a view with this tolerance, if it can."""
        if tolerance is Tolerance.BY_VECTOR and not self._scale_by_norms(node, tensor):
            return False
        if tolerance is Tolerance.RECTIFIED:
            self.rectified_view = len(self.views)
        elif tolerance is Tolerance.SMOOTH:
            self.cap = _SMOOTH_CAP
        self.is_felt |= tolerance not in _UNFELT
        return True

    def add(self, tensor: Tensor) -> "Slot":
        self.views.append((tensor.detach(), tensor._version))
        self.geometry.append((tensor.shape, tensor.stride(), tensor.storage_offset()))
        return Slot(self, len(self.geometry) - 1)

    def _scale_by_norms(self, node: Any, tensor: Tensor) -> bool:
        if self.scale is not None or node._saved_ord != 2 or not node._saved_keepdim or not self._is_whole(tensor):
            return False
        norms = node._saved_result.detach().to(tensor.dtype)
        self.scale, self.scaled_view = norms.clamp(min=torch.finfo(norms.dtype).tiny), len(self.views)
        return True

    def is_released(self) -> bool:
        assert self.storage is not None
        return torch._C._storage_Use_Count(self.storage._cdata) <= len(self.views) + 1

    def can_be_encoded(self) -> bool:
        intact = all(x._version == version and x.dtype == self.views[0][0].dtype for x, version in self.views)
        return bool(self.views) and intact and (self.scale is None or self.cap == math.inf)

    def whole(self) -> Tensor:
        """All of the storage: in a view's shape if possible, which the codec's predictors can use."""
        views = [x for x, _ in self.views[self.scaled_view :]]
        flat = views[0].as_strided((self.raw_bytes // views[0].element_size(),), (1,), 0)
        return next(filter(self._is_whole, views), flat)

    def _is_whole(self, x: Tensor) -> bool:
        in_order = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        return tensor_bytes(x) == self.raw_bytes and in_order.is_contiguous()

    def replace_with(self, code: codec.Packed | codec.PackedBits) -> None:
        self.code, self.views, self.storage = code, [], None


@dataclass
class Slot:
    """What a node holds in place of a tensor. An audit empties it for a while."""

    value: _Value | None
    view: int


def _unpack(slot: Slot) -> Tensor:
    value, index = slot.value, slot.view
    assert value is not None
    if value.code is None:
        tensor, version = value.views[index]
        if tensor._version != version:
            raise CometError(f"{value.name!r} was modified by an inplace operation, but backward needs it.")
        return tensor
    if isinstance(value.code, codec.PackedBits):
        return codec.unpack_mask(value.code).as_strided(*value.geometry[index])
    whole = codec.decode(value.code, rectify=index == value.rectified_view)
    if index == value.rectified_view:
        whole.abs_()  # the dither can take a small value below zero
    return (whole if value.scale is None else whole.mul_(value.scale)).as_strided(*value.geometry[index])


def _saved_in(node: Any, field: str) -> Iterable[tuple[Any, Tensor | None]]:
    """The slots of one field and their tensors, unless checkpointing or offloading has hooked them already."""
    try:
        slots = getattr(node, f"_raw_saved_{field}")
        slots = slots if isinstance(slots, tuple) else (slots,)
        if any(slot is not None and slot.unpack_hook is not None for slot in slots):
            return ()
        saved = getattr(node, "saved_tensors" if isinstance(node, BackwardCFunction) else f"_saved_{field}")
    except RuntimeError:  # freed, or changed in place: autograd says so itself if backward comes this way
        return ()
    return zip(slots, saved if isinstance(saved, tuple) else (saved,), strict=True)


def _is_activation(tensor: Tensor) -> bool:
    if type(tensor) is Tensor and tensor._base is None:  # asking whether something is a Parameter is slow
        return tensor.layout is torch.strided and not tensor.is_nested
    if isinstance(tensor, nn.Parameter) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and not isinstance(tensor._base, nn.Parameter)


_Leaf = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
