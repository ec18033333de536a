"""Compiles the kernels with NVRTC. CuPy's own `RawModule` would flush subnormals to zero, whatever it is told."""

from pathlib import Path
from typing import NamedTuple

import torch
from cupy.cuda import nvrtc

from comet_graph.codec import packed
from comet_graph.codec.grid import COUNTER_FACTOR, LEAST_RMS, MIX_FACTORS, REACH, SAMPLE, Symbols
from comet_graph.codec.vectors import Vector
from comet_graph.errors import CometError

SOURCES = Path(__file__).with_name("kernels")
ELEMENT_NAMES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.bool: "BOOL"}

WARPS = 4  # in a thread block
VECTORS = 4  # 16-byte loads that a lane keeps in flight, for masks and statistics
GROUPS = 4  # sets of 32 pooling offsets that a warp takes
TALLY_BYTES = 32  # one warp's share of the statistics

# Each operation rounds once and keeps subnormals, as on the CPU.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_FORMAT_CONSTANTS = (
    *("RAW", "SLACK", "SPARSE_TAIL"),
    *("CENTRE_AT", "MODE_BASE_AT", "MODE_PLANES_AT", "ANCHOR_PLANES_AT", "FAR_AT"),
    *("PLANES_ONLY", "FROM_LOWEST", "FROM_BLEND", "FROM_PREVIOUS"),
)


class Compiled(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty for a virtual architecture
    log: str


def definitions(dtype: torch.dtype) -> list[str]:
    """The constants that the kernels share with Python, as compiler options."""
    constants = {
        **{name: getattr(packed, name) for name in _FORMAT_CONSTANTS},
        **{coder.upper(): number for number, coder in enumerate(packed.CODERS)},
        **{symbols.name: symbols.value for symbols in Symbols},
        **{vector.name: vector.value for vector in Vector},
        **{name: number for number, name in enumerate(ELEMENT_NAMES.values(), 1)},
        "ELEMENT": ELEMENT_NAMES.get(dtype, 0),
        "SYMBOL_LIMIT": f"{packed.SYMBOL_LIMIT}f",
        "LEAST_RMS": f"{LEAST_RMS}f",
        "COUNTER_FACTOR": f"{COUNTER_FACTOR}u",
        "FIRST_MIX_FACTOR": f"{MIX_FACTORS[0]}u",
        "SECOND_MIX_FACTOR": f"{MIX_FACTORS[1]}u",
        "SAMPLE": SAMPLE,
        "REACH": REACH,
        "WARPS": WARPS,
        "VECTORS": VECTORS,
        "GROUPS": GROUPS,
        "TALLY_BYTES": TALLY_BYTES,
    }
    return [f"-D{name}={value}" for name, value in constants.items()]


def architecture_for(capability: int) -> str:
    """The GPU's own architecture or, if it is newer than NVRTC, a virtual one that the driver finishes."""
    known = nvrtc.getSupportedArchs()
    if capability in known:
        return f"sm_{capability}"
    if capability < min(known):
        raise CometError(
            f"This GPU has compute capability {capability / 10}, and the installed NVRTC starts at {min(known) / 10}. "
            "Use a CUDA 12 build of PyTorch with: pip install 'comet-graph[cuda12]'"
        )
    return f"compute_{max(number for number in known if number < capability)}"


def compile_source(file: str, dtype: torch.dtype, architecture: str, *options: str) -> Compiled:
    """Needs no GPU."""
    headers = sorted(SOURCES.glob("*.cuh"))
    program = nvrtc.createProgram(
        (SOURCES / file).read_text(encoding="utf-8"),
        file,
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )
    try:
        nvrtc.compileProgram(program, [*_OPTIONS, *definitions(dtype), f"--gpu-architecture={architecture}", *options])
        cubin = nvrtc.getCUBIN(program) if architecture.startswith("sm_") else b""
        return Compiled(nvrtc.getPTX(program), cubin, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CometError(
            f"NVRTC could not compile {file} for {architecture} ({error}). Check that CuPy and PyTorch are built "
            f"for the same CUDA version.\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)
