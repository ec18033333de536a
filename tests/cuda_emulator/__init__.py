"""Runs the CUDA back end on CPU tensors: its own kernels and launch code, above a stand-in for the driver.

Thread blocks run in shuffled order. A launch raises `Fault` for an access outside the tensors it was given, a
misaligned access, a race or an unwritten read in shared memory, or lanes that diverge at a warp-wide call.
Kernels run at once, but the host sees what they wrote to pinned memory only once it waits or calls `catch_up`.
"""

import contextlib
import ctypes
import random
import shutil
import subprocess
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

cuda = pytest.importorskip("comet_graph.codec.cuda", reason="needs CuPy and NVRTC", exc_type=ImportError)
if not shutil.which("g++") or int(subprocess.check_output(["g++", "-dumpversion"]).split(b".")[0]) < 12:
    pytest.skip("the warp emulator needs g++ 12 or newer", allow_module_level=True)

from comet_graph.codec import backends  # noqa: E402
from comet_graph.codec.cuda import backend, compiler, device, overflow, scratch  # noqa: E402
from cuda_emulator import build  # noqa: E402

CONTEXT = 0xC0DE


class Fault(AssertionError):
    pass


class Stream:
    def __init__(self, gpu):
        self.gpu, self.waited_for = gpu, []
        self.handle = len(gpu.streams)
        gpu.streams.append(self)

    def synchronize(self):
        self.gpu.waits.append(0)
        self.gpu.catch_up()

    def wait_stream(self, other):
        self.waited_for.append(other)


class Event:
    def __init__(self, gpu):
        self.gpu = gpu

    def record(self, stream):
        assert stream is self.gpu.launches[-1].stream
        self.after = len(self.gpu.launches)

    def query(self):
        return self.gpu.finished >= self.after

    def synchronize(self):
        if not self.query():
            self.gpu.waits.append(len(self.gpu.launches) - self.after)
            self.gpu.catch_up(self.after)


class Gpu:
    """Stands in for `cupy.cuda.driver`, `cupy.cuda.runtime` and the parts of `torch.cuda` that the back end uses."""

    def __init__(self, capability, shuffle):
        self.capability, self.random = capability, random.Random(0) if shuffle else None
        self.thread = threading.local()
        self.streams, self.modules, self.functions = [], [None], [None]
        self.current_stream = Stream(self)
        self.launches, self.finished = [], 0
        self.waits = []  # for each time that the host blocked: how many later launches kept the GPU busy
        self.capturing = False
        self.pinned = np.zeros(0)
        self.addressed = {}  # tensors whose address was taken
        self.host_bytes = self.pinnable_bytes = 2**30
        self.slabs = []  # of pinned memory, as weak references

    def catch_up(self, count=None):
        for launch in self.launches[self.finished : count]:
            for slot, value in launch.pinned_writes:
                self.pinned[slot] = value
            self.finished += 1

    @contextlib.contextmanager
    def on(self, stream):
        with mock.patch.object(self, "current_stream", stream):
            yield

    def pinned_words(self, count):
        self.pinned = np.zeros(count, np.int64)
        return torch.from_numpy(self.pinned)

    def pinned_bytes(self, count):
        if count + self.slab_bytes() > self.pinnable_bytes:
            raise RuntimeError("CUDA error: out of memory")
        slab = torch.empty(count, dtype=torch.uint8)
        self.slabs.append(weakref.ref(slab.untyped_storage()))
        return slab

    def slab_bytes(self):
        return sum(slab().nbytes() for slab in self.slabs if slab() is not None)

    def data_ptr(self, x):
        address = torch._C.TensorBase.data_ptr(x)
        reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        self.addressed[address] = (reach * x.itemsize if x.numel() else 0, weakref.ref(x.untyped_storage()))
        return address

    def setDevice(self, index):
        self.ctxSetCurrent(CONTEXT)

    def free(self, address):
        assert address == 0

    def ctxGetCurrent(self):
        return getattr(self.thread, "context", 0)

    def ctxSetCurrent(self, context):
        self.thread.context = context

    def compile_source(self, file, dtype, architecture):
        assert architecture == f"sm_{self.capability}"
        return compiler.Compiled(b"", (compiler.SOURCES / file, dtype), "")

    def moduleLoadData(self, image):
        assert self.ctxGetCurrent() == CONTEXT
        self.modules.append(image)
        return len(self.modules) - 1

    def moduleGetFunction(self, module, name):
        source, dtype = self.modules[module]
        self.functions.append((name, build.kernel(source, name, dtype, self.capability)))
        return len(self.functions) - 1

    def launchKernel(self, function, blocks, y, z, threads, ty, tz, shared_bytes, stream, parameters, extra):
        assert self.ctxGetCurrent() == CONTEXT
        assert 0 < blocks < 2**31 and (y, z, ty, tz, shared_bytes, extra) == (1, 1, 1, 1, 0, 0)
        name, entry = self.functions[function]
        order = self.random.sample(range(blocks), blocks) if self.random else range(blocks)
        ranges = self._ranges(ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, entry.job_size))
        visible = self.pinned.copy()
        self.pinned[:] = -1
        fault = build.scheduler().launch(
            *(ctypes.byref(entry), ctypes.c_void_p(parameters), (ctypes.c_int * blocks)(*order), blocks, threads),
            *((ctypes.c_void_p * len(ranges))(*ranges), len(ranges) // 2),
        )
        writes = [(slot, self.pinned[slot]) for slot in np.flatnonzero(self.pinned != -1)]
        self.pinned[:] = visible
        self.launches.append(SimpleNamespace(name=name, stream=self.streams[stream], pinned_writes=writes))
        if fault:
            raise Fault(f"{name}: {fault.decode()}")

    def _ranges(self, job):
        """The start and end of each live tensor that the job points into."""
        self.addressed = {start: entry for start, entry in self.addressed.items() if entry[1]() is not None}
        pointers = memoryview(job).cast("Q")
        tensors = [(start, start + size) for start, (size, _) in self.addressed.items()]
        return [end for start, stop in tensors if any(start <= p < stop for p in pointers) for end in (start, stop)]


@contextlib.contextmanager
def emulated_gpu(capability=80, shuffle=True):
    """Sends every tensor to the CUDA back end. New tensors start as junk, so that a missed write shows."""
    gpu = Gpu(capability, shuffle)
    patches = (
        (backends, "backend_for", lambda x: cuda),
        (device, "driver", gpu),
        (device, "runtime", gpu),
        (overflow, "pinned_bytes", gpu.pinned_bytes),
        (overflow, "_free_host_bytes", lambda: gpu.host_bytes),
        (torch.cuda, "device_count", lambda: 1),
        (device, "compile_source", gpu.compile_source),
        (device, "_current_stream_handle", lambda index: gpu.current_stream.handle),
        (scratch, "_pinned_words", gpu.pinned_words),
        (torch.cuda, "current_stream", lambda index: gpu.current_stream),
        (torch.cuda, "stream", gpu.on),
        (torch.cuda, "Event", lambda: Event(gpu)),
        (torch.cuda, "get_device_capability", lambda index: divmod(capability, 10)),
        (torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing),
        (torch.Tensor, "data_ptr", lambda x: gpu.data_ptr(x)),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(backend.collectors, clear=True))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch._C._set_deterministic_algorithms(True)  # fills torch.empty; the public switch imports the compiler
        yield gpu
