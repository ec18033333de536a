"""Error-bounded compression of tensors, and exact packing of masks and pooling offsets.

docs/codec-format.md describes the rounding and the byte format.
"""

from comet_graph.codec.exact import apply_mask, pack_mask, pack_offsets, unpack_mask, unpack_offsets
from comet_graph.codec.grid import Grid, Symbols
from comet_graph.codec.lossy import compress, decode, decompress, encode, statistics
from comet_graph.codec.norms import (
    fuses,
    measured_table,
    moments,
    norm_correction,
    norm_gradient,
    norm_sums,
    norm_table,
    normalise,
    normalise_and_encode,
)
from comet_graph.codec.packed import CODERS, Packed, PackedBits
from comet_graph.codec.pointwise import has_kernel, run_chain
from comet_graph.codec.seeds import mix, spaced
from comet_graph.codec.typical import typical_step
from comet_graph.codec.vectors import SILU, Moments, NormSettings, Vector
from comet_graph.codec.window import Window

__all__ = [
    "CODERS",
    "SILU",
    "Grid",
    "Moments",
    "NormSettings",
    "Packed",
    "PackedBits",
    "Symbols",
    "Vector",
    "Window",
    "apply_mask",
    "compress",
    "decode",
    "decompress",
    "encode",
    "fuses",
    "has_kernel",
    "measured_table",
    "mix",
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
    "spaced",
    "statistics",
    "typical_step",
    "unpack_mask",
    "unpack_offsets",
]
