"""Makes the meta device stand for a GPU, and counts what the host asks of it. Needs CuPy, but no GPU or driver.

The codec's real CUDA launch code runs, above a driver that runs nothing. That GPU is as far behind as it can be: it
finishes work only when the host waits for it, or when a step has ended.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from comet_graph import codec
from comet_graph.codec import backends, cuda, reference
from comet_graph.codec.cuda import backend, device, overflow, scratch
from comet_graph.codec.grid import SAMPLE
from comet_graph.codec.packed import Buffer

BITS_PER_VALUE = 3.3  # what the stand-in reports as a code's size; docs/codec.md measures it on photographs
HOST_BYTES = 128 * 2**30  # free beside each GPU
_NARROW = {"conv2d", "conv3d", "convolution", "linear", "matmul", "addmm", "bmm", "scaled_dot_product_attention"}
_WIDE = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy"}
_READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"}
_WRITE_ONLY = {"copy_", "zero_", "fill_"}


class Gpu:
    """Stands in for CuPy's driver and runtime, and for a stream."""

    def __init__(self) -> None:
        self.launches: Counter[str] = Counter()
        self.bytes = self.waits = self.queued = self.finished = 0
        self.seconds_left_out = 0.0  # in PyTorch's operators, and in counting

    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *arguments: 1

    def moduleGetFunction(self, module: int, name: str) -> str:
        return f"codec.{name}"

    def launchKernel(self, name: str, *arguments: int) -> None:
        self.launches[name] += 1
        self.queued += 1

    def synchronize(self) -> None:
        self.waits += 1
        self.finished = self.queued

    def end_step(self) -> None:
        self.finished = self.queued
        self.launches, self.bytes, self.waits, self.seconds_left_out = Counter(), 0, 0, 0.0


class _Event:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.after = gpu, 0

    def record(self, stream: Gpu) -> None:
        self.after = self.gpu.queued

    def query(self) -> bool:
        return self.gpu.finished >= self.after

    def synchronize(self) -> None:
        self.gpu.waits += not self.query()
        self.gpu.finished = max(self.gpu.finished, self.after)


def _size(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.nbytes // max(
            1, torch.Size(n for n, s in zip(item.shape, item.stride(), strict=True) if not s).numel()
        )
    # Plain attributes only, so that counting adds no Python calls to comet-graph's own.
    if isinstance(item, codec.PackedBits):
        return item.words.nbytes
    buffer = item.buffer if isinstance(item, codec.Packed) else item
    if isinstance(buffer, scratch.LateBuffer):
        return buffer.expected_size() if buffer.size is None else buffer.size
    return buffer.data.nbytes if isinstance(buffer, Buffer) else 0


class _TorchCalls(TorchDispatchMode):
    """Counts each call as one launch that touches each of its tensors once."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would leave a wrapped module as it is."""
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start, name, kwargs = time.process_time(), function.overloadpacket.__name__, kwargs or {}
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if name in _READ_BACK and given[0].is_meta:
            self.gpu.synchronize()
        result = 0 if name == "_local_scalar_dense" and given[0].is_meta else function(*args, **kwargs)
        if name == "convolution" and given[0].dim() == 4 and given[0].stride(1) == 1:  # as cuDNN lays it out
            result = torch.empty_like(result, memory_format=torch.channels_last)
        made = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if any(x.is_meta for x in given + made) and not (function.is_view or "empty" in name or name == "_unsafe_view"):
            is_copy = name in ("_to_copy", "copy_") and not (kwargs.get("non_blocking") or True in args[2:3])
            if any(x.is_cpu and (x.dim() or is_copy) for x in given + made) and (is_copy or name.startswith("index")):
                self.gpu.synchronize()
            read = [x for x in given if name not in _WRITE_ONLY or x is not args[0] if x is not kwargs.get("out")]
            self.gpu.launches[name] += 1
            self.gpu.bytes += sum(map(_size, read + made))
        self.gpu.seconds_left_out += time.process_time() - start
        return result


class _Autocast(TorchFunctionMode):
    """PyTorch has no autocast for meta tensors. This follows CUDA's for the calls that the built-in models make."""

    enabled = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if self.enabled and (name in _NARROW or name in _WIDE):
            dtype = torch.bfloat16 if name in _NARROW else torch.float32
            args = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def switched(self, device_type: str, enabled: bool) -> Iterator[None]:
        before, self.enabled = self.enabled, enabled
        with contextlib.nullcontext() if enabled else torch._C.DisableTorchFunction():  # a mode slows every call
            yield
        self.enabled = before


@contextlib.contextmanager
def autocast() -> Iterator[None]:
    with (
        _Autocast() as mode,
        mock.patch.object(torch.amp, "is_autocast_available", lambda device_type: True),
        mock.patch.object(torch, "is_autocast_enabled", lambda device_type: mode.enabled),
        mock.patch.object(torch, "get_autocast_dtype", lambda device_type: torch.bfloat16),
        mock.patch.object(torch, "autocast", mode.switched),
    ):
        yield


class _CountedBackend:
    """The CUDA back end, noting the bytes of each function's arguments and results."""

    def __init__(self, gpu: Gpu) -> None:
        for name in cuda.__all__:
            function = getattr(cuda, name)
            is_torchs = function is getattr(reference, name, None)  # and so counted already
            setattr(self, name, function if is_torchs else self._counted(gpu, function))

        def moments(x: Tensor) -> codec.Moments:
            """PyTorch's two kernels for this have no meta form."""
            gpu.launches["batch_norm_update_stats"] += 2
            return backends.shapes_only.moments(x)

        def measured_table(x: Tensor, *rest: Any) -> Tensor:
            found = self.moments(x)
            return self.norm_table(found, found, *rest)

        self.moments, self.measured_table = self._counted(gpu, moments), measured_table

    @staticmethod
    def _counted(gpu: Gpu, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*arguments: Any) -> Any:
            result, start = function(*arguments), time.process_time()
            if isinstance(result, scratch.LateBuffer):
                newest = result.collector.outstanding[-1]
                result.collector._report_values[2 * newest.slot] = 32 + 4 * int(newest.elements * BITS_PER_VALUE / 32)
            gpu.bytes += sum(map(_size, (*arguments, result)))
            if function is cuda.typical_step:  # reads a sector of 32 bytes for each element of its sample
                gpu.bytes -= max(_size(arguments[0]) - 32 * SAMPLE, 0)
            gpu.seconds_left_out += time.process_time() - start
            return result

        return counted


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """One launch, as on a GPU. Meta tensors would otherwise take the unfused route."""
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[-2])
    key, value = key.to(query.dtype), value.to(query.dtype)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, bias, True, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def stand_in_gpu() -> Iterator[Gpu]:
    gpu = Gpu()
    counted = _CountedBackend(gpu)
    patches = (
        (backends, "backend_for", lambda x: counted),
        (device, "driver", gpu),
        (device, "runtime", gpu),
        (overflow, "pinned_bytes", lambda count: torch.empty(count, dtype=torch.uint8, device="cpu")),
        (overflow, "_free_host_bytes", lambda: HOST_BYTES),
        (device, "compile_source", lambda *arguments: mock.Mock()),
        (device, "_current_stream_handle", lambda index: 0),
        (torch.cuda, "stream", lambda stream: contextlib.nullcontext()),
        (torch.cuda, "current_stream", lambda index: gpu),
        (torch.cuda, "Event", lambda: _Event(gpu)),
        (torch.cuda, "get_device_capability", lambda index: (9, 0)),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (F, "scaled_dot_product_attention", _fused_attention),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(backend.collectors, clear=True))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.enter_context(_TorchCalls(gpu))
        yield gpu
