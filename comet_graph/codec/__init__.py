"""Error-bounded compression of tensors, and exact packing of masks and pooling offsets.

docs/codec.md describes the rounding and the byte format.
"""

from comet_graph.codec.exact import apply_mask, pack_mask, pack_offsets, unpack_mask, unpack_offsets
from comet_graph.codec.grid import Grid, Symbols
from comet_graph.codec.lossy import compress, decode, decompress, encode, statistics
from comet_graph.codec.packed import CODERS, Packed, PackedBits
from comet_graph.codec.seeds import mix
from comet_graph.codec.window import Window

__all__ = [
    "CODERS",
    "Grid",
    "Packed",
    "PackedBits",
    "Symbols",
    "Window",
    "apply_mask",
    "compress",
    "decode",
    "decompress",
    "encode",
    "mix",
    "pack_mask",
    "pack_offsets",
    "statistics",
    "unpack_mask",
    "unpack_offsets",
]
