"""The CPU back end: kernels in portable LLVM vector IR, which Numba compiles on first use and caches."""

from pathlib import Path

from comet_graph.codec.cpu.launch import (
    apply_mask,
    decode,
    encode,
    pack_mask,
    pack_offsets,
    statistics,
    unpack_mask,
    unpack_offsets,
)
from comet_graph.codec.cpu.norm_launch import (
    measured_table,
    moments,
    norm_correction,
    norm_gradient,
    norm_sums,
    norm_table,
    normalise,
    normalise_and_encode,
)
from comet_graph.codec.cpu.pointwise import pointwise, run_chain
from comet_graph.codec.cpu.typical import typical_step
from comet_graph.native.kernels import compiled, note_sources

__all__ = [
    "apply_mask",
    "decode",
    "encode",
    "measured_table",
    "moments",
    "norm_correction",
    "norm_gradient",
    "norm_sums",
    "norm_table",
    "normalise",
    "normalise_and_encode",
    "pack_mask",
    "pack_offsets",
    "run_chain",
    "statistics",
    "typical_step",
    "unpack_mask",
    "unpack_offsets",
]

_HERE = Path(__file__).parent
note_sources(__name__, [*_HERE.glob("*.py"), *_HERE.parent.glob("*.py")])
compiled(pointwise)  # it is first needed in a settled step, which shouldn't stop for the compiler
