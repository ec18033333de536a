"""The CPU back end: kernels in portable LLVM vector IR, which Numba compiles on first use and caches."""

from comet_graph.codec.cpu.activations import activate, activation_gradient
from comet_graph.codec.cpu.depthwise import depthwise_gradient
from comet_graph.codec.cpu.launch import (
    apply_mask,
    decode,
    encode,
    pack_mask,
    pack_offsets,
    rms_step,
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
from comet_graph.codec.cpu.typical import typical_step

__all__ = [
    "activate",
    "activation_gradient",
    "apply_mask",
    "decode",
    "depthwise_gradient",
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
    "rms_step",
    "statistics",
    "typical_step",
    "unpack_mask",
    "unpack_offsets",
]
