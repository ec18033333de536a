"""Three ways to count the memory of a forward and a backward pass."""

import contextlib
import ctypes
import itertools
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_STATUS, _CLEAR_REFS = Path("/proc/self/status"), Path("/proc/self/clear_refs")
_RESET_PEAK = "5"


class Reading(NamedTuple):
    """Bytes above the level before the step."""

    held: int
    peak: int


class Meter:
    method: str  # says what is counted, in a report
    code_allowance = 0  # growth between steps that is put down to compiled kernels rather than to scratch space

    def level(self) -> int:
        raise NotImplementedError

    def reset_peak(self) -> None:
        raise NotImplementedError

    def peak(self) -> int:
        raise NotImplementedError

    def read(self, forward: Callable[[], Tensor]) -> Reading:
        """`forward` returns the loss."""
        before = self.level()
        self.reset_peak()
        loss = forward()
        held = max(self.level() - before, 0)
        loss.backward()
        return Reading(held, max(self.peak() - before, held))


class CudaMeter(Meter):
    """cuDNN and the codec take their workspace from PyTorch's allocator, so it is included."""

    method = "PyTorch's CUDA allocator, with library workspace"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def level(self) -> int:
        torch.cuda.synchronize(self.device)
        with contextlib.suppress(ImportError):  # without CuPy there is no scratch
            from comet_graph.codec.cuda import release_scratch

            release_scratch()  # what waited for the device to finish; it stays in the peak
        return torch.cuda.memory_allocated(self.device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)


class PageMeter(Meter):
    """Sees every library's memory. Only right in a process that was started with ENVIRONMENT."""

    # Both allocators then return a freed tensor's pages to the kernel at once.
    ENVIRONMENT = (("MALLOC_MMAP_THRESHOLD_", "65536"), ("MIMALLOC_PURGE_DELAY", "0"))

    method = "resident pages, with library workspace"
    code_allowance = 32 * 2**20

    @staticmethod
    def is_available() -> bool:
        try:
            _CLEAR_REFS.write_text(_RESET_PEAK)
            return platform.libc_ver()[0] == "glibc" and "VmHWM" in _STATUS.read_text()
        except OSError:
            return False

    def level(self) -> int:
        ctypes.CDLL(None).malloc_trim(0)
        return self._field("VmRSS")

    def reset_peak(self) -> None:
        _CLEAR_REFS.write_text(_RESET_PEAK)

    def peak(self) -> int:
        return self._field("VmHWM")

    def _field(self, name: str) -> int:
        return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", _STATUS.read_text())[0])


class TensorMeter(Meter):
    """For systems where resident pages don't follow live memory, as on macOS and Windows."""

    method = "PyTorch's CPU allocator only, so memory that libraries allocate for themselves is missed"

    def level(self) -> int:
        return 0

    def read(self, forward: Callable[[], Tensor]) -> Reading:
        marker = "comet-graph backward"
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            loss = forward()
            with torch.autograd.profiler.record_function(marker):
                loss.backward()
            del loss
        assert profile.kineto_results is not None
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        turn = next(index for index, event in enumerate(events) if event.name() == marker)
        changes = [event.nbytes() if event.name() == "[memory]" else 0 for event in events]
        return Reading(max(sum(changes[:turn]), 0), max(itertools.accumulate(changes, initial=0)))
