"""Compiles CUDA sources for the CPU, with hooks on every memory access."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from comet_graph.codec.cuda.compiler import definitions

HERE = Path(__file__).parent
_FOLDER = tempfile.TemporaryDirectory(prefix="cuda-emulator-")
_COMMON = ("-std=c++20", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing", "-ffp-contract=off")
_CHECKS = (
    "-fsanitize=thread,alignment,bounds,shift-exponent,signed-integer-overflow,integer-divide-by-zero",
    "-fsanitize=float-cast-overflow",
    "--param=tsan-instrument-func-entry-exit=0",
)


def _library(source, options, *linked):
    """Linking is a step of its own, which keeps the real sanitizers out."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    for command in (
        ["g++", *_COMMON, *options, "-c", source, "-o", folder / "code.o"],
        ["g++", "-shared", "-Wl,-Bsymbolic", folder / "code.o", *linked, "-o", folder / "code.so"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return ctypes.CDLL(str(folder / "code.so"))


@functools.cache
def scheduler():
    library = _library(HERE / "warps.cpp", ["-O2"])
    library.launch.restype = ctypes.c_char_p
    return library


class Entry(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("job_size", ctypes.c_size_t), ("shared", ctypes.c_void_p * 2))


@functools.cache
def kernel(source, name, dtype, capability):
    options = [f'-DSOURCE="{source}"', f"-DENTRY={name}", f"-D__CUDA_ARCH__={capability}0", *definitions(dtype)]
    return Entry.in_dll(_library(HERE / "kernel.cpp", ["-O1", *_CHECKS, *options], scheduler()._name), "entry")
