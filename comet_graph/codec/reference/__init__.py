"""The back end made of torch operations. It runs on any device, and it is the format's specification."""

from comet_graph.codec.reference.bits import apply_mask, pack_mask, pack_offsets, unpack_mask, unpack_offsets
from comet_graph.codec.reference.norms import (
    measured_table,
    moments,
    norm_correction,
    norm_gradient,
    norm_sums,
    norm_table,
    normalise,
    normalise_and_encode,
)
from comet_graph.codec.reference.pointwise import run_chain
from comet_graph.codec.reference.tensors import decode, encode, statistics
from comet_graph.codec.reference.typical import typical_step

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
