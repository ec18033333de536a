"""Runs a kernel on as many threads as torch may use."""

import array
import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import torch

from comet_graph.native.kernels import COUNTER_STRIDE, MachineCode, Team

_LEAST_SHARED = 2**16  # elements; with fewer, waking threads costs more than it saves
_IMPORTED_BY = os.getpid()
_TEAM_BYTES = 8 * len(Team._fields)
_COUNTER = array.array("q", [0] * COUNTER_STRIDE)


def thread_count(elements: int) -> int:
    return torch.get_num_threads() if elements >= _LEAST_SHARED else 1


def new_counters(threads: int) -> array.array:
    return _COUNTER * threads


def run(kernel: MachineCode, job: Iterable[int], elements: int, counters: array.array | None = None) -> None:
    """Each thread calls the kernel and takes parts of the job. An earlier run's `counters` resume it."""
    counters = counters or _COUNTER * (torch.get_num_threads() if elements >= _LEAST_SHARED else 1)
    threads = len(counters) // COUNTER_STRIDE
    openmp = _openmp() if threads > 1 and os.getpid() == _IMPORTED_BY else None  # its pool doesn't survive a fork
    words = array.array("q", (threads, openmp.thread_number if openmp else 0, counters.buffer_info()[0], *job))
    address = words.buffer_info()[0] + _TEAM_BYTES
    if threads == 1:
        kernel.call(address)
    elif openmp:
        openmp.parallel(kernel.address, address, threads, 0)
    else:
        workers = [_pool(os.getpid()).submit(kernel.call, address) for _ in range(threads - 1)]
        try:
            kernel.call(address)
        finally:  # the caller frees the tensors next
            wait([worker for worker in workers if not worker.cancel()])


def run_alone(kernel: MachineCode, job: Iterable[int]) -> None:
    """For a kernel that doesn't share its work."""
    words = array.array("q", job)
    kernel.call(words.buffer_info()[0])


class _OpenMp(NamedTuple):
    parallel: Callable[[int, int, int, int], None]
    thread_number: int  # a function's address


@functools.cache
def _openmp() -> _OpenMp | None:
    """The entry to torch's own OpenMP pool.

    Its threads spin for a while after each torch operation, so a second pool would have to fight them for cores.
    """
    try:
        library = ctypes.CDLL(torch._C.__file__)
        parallel, thread_number = library.GOMP_parallel, library.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return _OpenMp(parallel, ctypes.cast(thread_number, ctypes.c_void_p).value or 0)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="comet-graph-codec")
