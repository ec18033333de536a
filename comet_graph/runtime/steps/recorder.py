"""Writes down the launches that some code makes: PyTorch's operators, our own kernels, and moves of the generators."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from comet_graph import codec, native
from comet_graph.runtime.steps.launches import Launches
from comet_graph.runtime.tiles import address

# These work on raw memory, so PyTorch's dispatcher doesn't see what they do.
_OWN_CALLS = {
    codec: """
        encode decode typical_step statistics pack_mask unpack_mask apply_mask pack_offsets unpack_offsets moments
        norm_table measured_table normalise normalise_and_encode norm_sums norm_correction norm_gradient""",
    native: "activate activation_gradient depthwise_gradient",
    torch: "get_rng_state set_rng_state",
    torch.cuda: "get_rng_state set_rng_state",
}
_READS_MEMORY = set(map(id, (Tensor.data_ptr, Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)))
_FOLLOWS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_WRITING_FORMS = {operator.Tensor: operator.out for operator in (torch.ops.aten.add, torch.ops.aten.mul)}
_LOCK = threading.RLock()


class _Pointwise(NamedTuple):
    line: int
    writing_form: Any
    result: weakref.ref[Tensor]
    operands: list[tuple[Any, ...]]


class Recorder:
    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        self.is_particular = False  # another run could take another path, as when the code looks at values
        self.thread: int | None = None  # the one that is being recorded, while it is outside our own calls
        self._latest: _Pointwise | None = None

    @property
    def is_complete(self) -> bool:
        return not (self.is_particular or self.launches.unread)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _LOCK, contextlib.ExitStack() as stack:
            for module, names in _OWN_CALLS.items():
                for name in names.split():
                    function = getattr(module, name)
                    stack.callback(setattr, module, name, function)
                    setattr(module, name, self._noting(name, function))
            self.thread = threading.get_ident()
            stack.callback(setattr, self, "thread", None)
            with _Operators(self), _MemoryReads(self):
                yield

    def _noting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            if self.thread != threading.get_ident():
                return function(*args, **kwargs)
            thread, self.thread = self.thread, None
            try:
                result = function(*args, **kwargs)
            finally:
                self.thread = thread
            self.launches.add(name, function, args, kwargs, result)
            return result

        return noting

    def note_operator(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        if operator is torch.ops.aten.lift_fresh.default:  # a tensor from Python's numbers
            numbers = result.clone()
            self.launches.add("new_tensor", lambda: numbers.clone(), (), {}, result)
            return
        if operator is torch.ops.aten.promote_types.default:
            return
        if operator is torch.ops.aten._to_copy.default:  # a table on its way to a cache, for which a GPU waits
            self.is_particular |= result.device != args[0].device
        elif operator is torch.ops.aten.index.Tensor:
            self.is_particular |= any(x is not None and x.dtype is torch.bool for x in args[1])
        else:
            self.is_particular |= not _FOLLOWS_DATA.isdisjoint(operator.tags) or kwargs.get("generator") is not None
        name = operator.__name__.removesuffix(".default").removesuffix(".Tensor")
        self.launches.add(name, operator._op, args, kwargs, result, operator.is_view)
        self._note_placing(operator, args, result)

    def _note_placing(self, operator: Any, args: Any, result: Any) -> None:
        """A sum or a product that is then copied somewhere could have been written there."""
        line = len(self.launches.lines) - 1
        if operator in _WRITING_FORMS and type(result) is Tensor:
            places = [_place(x) for x in args if isinstance(x, Tensor)]
            self._latest = _Pointwise(line, _WRITING_FORMS[operator], weakref.ref(result), places)
        elif operator is torch.ops.aten.copy_.default and (latest := self._latest) and latest.result() is args[1]:
            (target, source), place = args[:2], _place(args[0])
            is_alike = (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device)
            if is_alike and all(other == place or other[0] != place[0] for other in latest.operands):
                self.launches.offer_placing(latest.line, latest.writing_form, target)


def _place(x: Tensor) -> tuple[Any, ...]:
    return address(x), x.storage_offset(), x.shape, x.stride()


class _Operators(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo never traces a region, and importing it to say so would take 100 MiB

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if self.recorder.thread is not None:
            self.recorder.note_operator(operator, args, kwargs or {}, result)
        return result


class _MemoryReads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.recorder.thread is not None and id(function) in _READS_MEMORY:
            self.recorder.is_particular = True
        return function(*args, **(kwargs or {}))
