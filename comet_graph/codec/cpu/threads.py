"""Runs a kernel on as many threads as torch may use."""

import array
import ctypes
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from comet_graph.codec.cpu.kernels import Kernel

_LEAST_SHARED = 2**16  # elements; with fewer, waking threads costs more than it saves
_IMPORTED_BY = os.getpid()


def thread_count(elements: int) -> int:
    return torch.get_num_threads() if elements >= _LEAST_SHARED else 1


def run(kernel: Kernel, job: Iterable[int], threads: int, first_part: int = 0) -> int:
    """Each thread calls the kernel and takes parts of the job. Returns the number of the first part not taken."""
    words = array.array("q", (first_part, *job))
    address = words.buffer_info()[0] + words.itemsize
    if threads == 1:
        kernel.call(address)
    elif os.getpid() == _IMPORTED_BY and (parallel := _openmp_parallel()):  # OpenMP's pool doesn't survive a fork
        parallel(kernel.address, address, threads, 0)
    else:
        workers = [_pool(os.getpid()).submit(kernel.call, address) for _ in range(threads - 1)]
        try:
            kernel.call(address)
        finally:  # the caller frees the tensors next
            wait([worker for worker in workers if not worker.cancel()])
    return words[0]


@functools.cache
def _openmp_parallel() -> Callable[[int, int, int, int], None] | None:
    """The entry to torch's own OpenMP pool.

    Its threads spin for a while after each torch operation, so a second pool would have to fight them for cores.
    """
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One per process, because a forked child inherits the pool but not its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="comet-graph-codec")
