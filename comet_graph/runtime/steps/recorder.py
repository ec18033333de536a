"""Writes down the launches that some code makes: PyTorch's operators, our own kernels, and moves of the generators."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from comet_graph import codec, native
from comet_graph.runtime.steps.fusion import fused, work_of
from comet_graph.runtime.steps.launches import Launches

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
_LAUNCH_NOTHING = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_LOCK = threading.RLock()


class Recorder:
    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        self.is_particular = False  # another run could take another path, as when the code looks at values
        self.thread: int | None = None  # the one that is being recorded, while it is outside our own calls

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
            self._describe(name, args, kwargs, result)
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
        family = operator.overloadpacket.__name__
        self.launches.add(name, operator._op, args, kwargs, result, operator.is_view or family in _LAUNCH_NOTHING)
        self._describe(family, args, kwargs, result)

    def _describe(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        lines = self.launches.lines
        lines[-1] = lines[-1]._replace(work=work_of(self.launches, name, args, kwargs, result))

    def finish(self, name: str, parameters: Sequence[str], results: Any) -> None:
        returned = self.launches.expression(results)
        if self.is_complete:
            self.launches.lines = fused(self.launches, returned)
        self.launches.finish(name, parameters, returned)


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
