"""The CPU back end among threads, forked processes and other processors."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from comet_graph import codec
from comet_graph.codec import Grid, Symbols, Window
from comet_graph.native import threads

X = torch.randn(8, 24, 47, 47, generator=torch.Generator().manual_seed(0)).contiguous(memory_format=torch.channels_last)
INDICES = torch.nn.functional.max_pool2d(X, 3, 2, 1, return_indices=True)[1]
WINDOW = Window((47, 47), (3, 3), (2, 2), (1, 1), (1, 1))


def everything():
    """Every kernel's results as bytes. Runs no parallel torch operation, which a forked child couldn't."""
    packed, bits = codec.encode(X, Grid(0.01, None, Symbols.SPLIT, seed=1), "entropy"), codec.pack_mask(X)
    offsets = codec.unpack_offsets(codec.pack_offsets(INDICES, WINDOW), WINDOW, (1, 8))
    results = (codec.decode(packed), codec.apply_mask(bits, X), codec.unpack_mask(bits), offsets, codec.statistics(X))
    return packed.nbytes, [result.numpy().tobytes("K") for result in results]


@pytest.fixture
def expected():
    """The results on one thread. The test then has three."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    results = everything()
    torch.set_num_threads(3)
    yield results
    torch.set_num_threads(before)


def test_threads_change_no_result(expected):
    assert everything() == expected


def test_without_openmp(expected, monkeypatch):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    assert everything() == expected


def test_several_python_threads(expected):
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: everything() == expected, range(6)))


@pytest.mark.skipif(sys.platform != "linux", reason="forking with threads is only usual on Linux")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_after_parallel_work(expected):
    everything()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(everything() != expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_processor_without_extensions_and_the_cache_on_disk(tmp_path):
    """The second run must find every kernel in the cache."""
    script = """
import sys, torch, codec_cases
from comet_graph.codec import Symbols, cpu
from comet_graph.codec.cpu import encoder
from comet_graph.native import kernels
for seed in range(int(sys.argv[1])):
    codec_cases.assert_matches_reference(codec_cases.make_case(seed, torch.float16, Symbols.SIGNED), cpu, "entropy")
print(kernels.compiled(encoder.encode, torch.float16, Symbols.SIGNED).function.cache_hits)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    for cases, hits in (("30", "0"), ("1", "1")):
        command = [sys.executable, "-c", script, cases]
        done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert done.stdout.strip() == hits, done.stderr
