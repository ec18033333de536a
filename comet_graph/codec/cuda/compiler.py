"""Compiles the kernels with NVRTC. CuPy's own `RawModule` would flush subnormals to zero, whatever it is told."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from cupy.cuda import nvrtc

from comet_graph.codec import packed
from comet_graph.codec.chain import MOST_LINKS, MOST_TENSORS, Program
from comet_graph.codec.grid import COUNTER_FACTOR, LEAST_RMS, MIX_FACTORS, REACH, SAMPLE, Symbols
from comet_graph.codec.vectors import Vector
from comet_graph.errors import CometError

SOURCES = Path(__file__).with_name("kernels")
ELEMENT_NAMES = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16", torch.bool: "BOOL"}

WARPS = 4  # in a thread block
VECTORS = 4  # 16-byte loads that a lane keeps in flight, for masks and statistics
GROUPS = 4  # sets of 32 pooling offsets that a warp takes
CHAIN_ITEMS = 8  # elements that a thread takes, in a pointwise chain
TALLY_BYTES = 32  # one warp's share of the statistics

# Each operation rounds once and keeps subnormals, as on the CPU.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
_FORMAT_CONSTANTS = (
    *("RAW", "SLACK", "SPARSE_TAIL"),
    *("CENTRE_AT", "MODE_BASE_AT", "MODE_PLANES_AT", "ANCHOR_PLANES_AT", "FAR_AT"),
    *("PLANES_ONLY", "FROM_LOWEST", "FROM_BLEND", "FROM_PREVIOUS"),
)

Variant: TypeAlias = torch.dtype | Program  # what a file is compiled for


class Compiled(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty for a virtual architecture
    log: str


def definitions(variant: Variant) -> list[str]:
    """The constants that the kernels share with Python, as compiler options."""
    constants = {
        **{name: getattr(packed, name) for name in _FORMAT_CONSTANTS},
        **{coder.upper(): number for number, coder in enumerate(packed.CODERS)},
        **{symbols.name: symbols.value for symbols in Symbols},
        **{vector.name: vector.value for vector in Vector},
        **{name: number for number, name in enumerate(ELEMENT_NAMES.values(), 1)},
        "ELEMENT": "FLOAT32" if isinstance(variant, Program) else ELEMENT_NAMES.get(variant, 0),
        "PROGRAM": _spelt_out(variant) if isinstance(variant, Program) else "",
        "MOST_TENSORS": MOST_TENSORS,
        "MOST_LINKS": MOST_LINKS,
        "CHAIN_ITEMS": CHAIN_ITEMS,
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


def _spelt_out(program: Program) -> str:
    """In the macros of pointwise.cu."""
    types, loaded = [ELEMENT_NAMES[dtype] for dtype in program.types], len(program.loads)
    calls = [f"LOAD({x},{types[x]})" for x in range(loaded)]
    for x, (operation, inputs, _) in enumerate(program.links, loaded):
        calls.append(f"LINK({x},{types[x]},{operation},{x - loaded},{inputs[0]},{inputs[-1]})")
    return "".join([*calls, *(f"STORE({at},{types[x]},{x})" for at, x in enumerate(program.stores, loaded))])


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


def compile_source(file: str, variant: Variant, architecture: str) -> Compiled:
    """Machine code is cached on disk, by all that it was made from."""
    sources = [path.read_bytes() for path in (SOURCES / file, *sorted(SOURCES.glob("*.cuh")))]
    recipe = repr((sources, _OPTIONS, definitions(variant), architecture, nvrtc.getVersion()))
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "comet-graph")
    path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()}.cubin"
    with contextlib.suppress(OSError):
        return Compiled(b"", path.read_bytes(), "")
    compiled = run_nvrtc(file, variant, architecture)
    if compiled.cubin:
        with contextlib.suppress(OSError):  # a cache that can't be written costs only time
            folder.mkdir(parents=True, exist_ok=True)
            own = folder / f"{uuid.uuid4().hex}.partial"  # several ranks compile at once
            own.write_bytes(compiled.cubin)
            own.replace(path)
    return compiled


def run_nvrtc(file: str, variant: Variant, architecture: str, *options: str) -> Compiled:
    """Needs no GPU."""
    headers = sorted(SOURCES.glob("*.cuh"))
    program = nvrtc.createProgram(
        (SOURCES / file).read_text(encoding="utf-8"),
        file,
        [header.read_bytes() for header in headers],
        [header.name.encode() for header in headers],
    )
    try:
        target = f"--gpu-architecture={architecture}"
        nvrtc.compileProgram(program, [*_OPTIONS, *definitions(variant), target, *options])
        cubin = nvrtc.getCUBIN(program) if architecture.startswith("sm_") else b""
        return Compiled(nvrtc.getPTX(program), cubin, nvrtc.getProgramLog(program))
    except nvrtc.NVRTCError as error:
        raise CometError(
            f"NVRTC could not compile {file} for {architecture} ({error}). Check that CuPy and PyTorch are built "
            f"for the same CUDA version.\n{nvrtc.getProgramLog(program)}"
        ) from error
    finally:
        nvrtc.destroyProgram(program)
