"""The back end made of torch operations. It runs on any device, and it is the format's specification."""

from comet_graph.codec.reference.bits import apply_mask, pack_mask, pack_offsets, unpack_mask, unpack_offsets
from comet_graph.codec.reference.tensors import decode, encode, statistics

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
