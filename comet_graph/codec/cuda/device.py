"""Launches kernels on one GPU, on torch's current stream, from any thread."""

import collections
import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from cupy.cuda import driver, runtime

from comet_graph.codec.cuda.compiler import WARPS, Variant, architecture_for, compile_source

_current_stream_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # a build for CPUs has none


@dataclass(frozen=True, eq=False)
class EntryPoint:
    """Every kernel takes one struct. Packing it here leaves no argument's type to be guessed."""

    file: str
    name: str
    job: struct.Struct


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self.context = _primary_context(index)
        self._modules: dict[tuple[str, Variant], int] = {}
        self._functions: dict[tuple[EntryPoint, Variant], int] = {}
        # `streams[handle()]` is the current stream, as the same object each time. Asking torch for the object takes
        # longer than a launch.
        self.handle = functools.partial(_current_stream_handle, index)
        self.streams = collections.defaultdict[int, torch.cuda.Stream](lambda: torch.cuda.current_stream(index))

    def launch(self, kernel: EntryPoint, variant: Variant, warps: int, *fields: float) -> None:
        """Queue at least `warps` warps. The first launch for a variant compiles the kernel's file."""
        function = self._functions.get((kernel, variant)) or self._load(kernel, variant)
        parameters = ctypes.c_char_p(kernel.job.pack(*fields))  # an array of one pointer; the driver copies the job
        grid, block = (-(-warps // WARPS), 1, 1), (32 * WARPS, 1, 1)
        arguments = (function, *grid, *block, 0, self.handle(), ctypes.addressof(parameters), 0)
        if driver.ctxGetCurrent() == self.context:
            driver.launchKernel(*arguments)
        else:  # another GPU is current or, in a thread of autograd's that has launched nothing yet, none
            with self.made_current():
                driver.launchKernel(*arguments)

    def _load(self, kernel: EntryPoint, variant: Variant) -> int:
        with self.made_current():
            if (kernel.file, variant) not in self._modules:
                major, minor = torch.cuda.get_device_capability(self.index)
                compiled = compile_source(kernel.file, variant, architecture_for(10 * major + minor))
                self._modules[kernel.file, variant] = driver.moduleLoadData(compiled.cubin or compiled.ptx)
            module = self._modules[kernel.file, variant]
            self._functions[kernel, variant] = driver.moduleGetFunction(module, kernel.name)
        return self._functions[kernel, variant]

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        previous = driver.ctxGetCurrent()
        driver.ctxSetCurrent(self.context)
        try:
            yield
        finally:
            driver.ctxSetCurrent(previous)


def _primary_context(index: int) -> int:
    """The context that torch uses. Leaves the thread's current device alone, and starts no context on another."""
    previous = driver.ctxGetCurrent()
    try:
        runtime.setDevice(index)
        runtime.free(0)  # the customary way to make the runtime bind its context
        return driver.ctxGetCurrent()
    finally:
        driver.ctxSetCurrent(previous)
