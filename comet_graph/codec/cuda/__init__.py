"""The back end for NVIDIA GPUs: CUDA C++ kernels, compiled with NVRTC and launched through CuPy.

Importing it raises ImportError unless CuPy and NVRTC both load. docs/gpu-design.md describes the design.
"""

from cupy.cuda import nvrtc

from comet_graph.codec.cuda.backend import (
    apply_mask,
    decode,
    encode,
    pack_mask,
    pack_offsets,
    release_scratch,
    run_chain,
    statistics,
    typical_step,
    unpack_mask,
    unpack_offsets,
)
from comet_graph.codec.cuda.norms import (
    measured_table,
    moments,
    norm_correction,
    norm_gradient,
    norm_sums,
    norm_table,
    normalise,
    normalise_and_encode,
)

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
    "release_scratch",
    "run_chain",
    "statistics",
    "typical_step",
    "unpack_mask",
    "unpack_offsets",
]

try:
    nvrtc.getVersion()  # CuPy loads the library on first use
except (OSError, RuntimeError) as error:
    raise ImportError(f"CuPy could not load NVRTC: {error}") from error
