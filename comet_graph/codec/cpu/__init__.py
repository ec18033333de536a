"""The CPU back end: kernels in portable LLVM vector IR, which Numba compiles on first use and caches."""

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

__all__ = [
    "apply_mask",
    "decode",
    "encode",
    "pack_mask",
    "pack_offsets",
    "statistics",
    "unpack_mask",
    "unpack_offsets",
]
