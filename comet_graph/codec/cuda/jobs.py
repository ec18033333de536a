"""The kernels, and the layout of the struct that each takes. Fields are in the order of the C++ declarations."""

from struct import Struct

from torch import Tensor

from comet_graph.codec.chain import AXES, MOST_LINKS, MOST_TENSORS
from comet_graph.codec.cuda.device import EntryPoint
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.seeds import dither_keys

# In the notation of the struct module. "0P" pads to the end of a struct.
_SHAPE = "qq II"
_TABLE = "P I f"
_GRID = f"{_TABLE} {_TABLE} i f i II 0P"
_STORAGE = "PP q"
_NORM_TABLE = "P q"
_ENCODE_JOB = f"P {_STORAGE} PP {_SHAPE} {_GRID} I i"
_DECODE_JOB = f"{_STORAGE} q P qq {_SHAPE} {_GRID} {_TABLE} {_TABLE} II iii 0P"
_NORMALISE_JOB = Struct(f"{_ENCODE_JOB} {_NORM_TABLE} PP f 0P")
_MASK_JOB = Struct("PPP qq ff")
_CHAIN_JOB = Struct(f"{AXES + (AXES - 1) * MOST_TENSORS}q {MOST_TENSORS}P {MOST_LINKS}f")
_OFFSETS_JOB = Struct("PPPPP qq QQ qq i 0P")

ENCODE = EntryPoint("encode.cu", "encode", Struct(_ENCODE_JOB))
DECODE = EntryPoint("decode.cu", "decode", Struct(f"{_DECODE_JOB} i 0P"))
STATISTICS = EntryPoint("statistics.cu", "statistics", Struct("P q P q PP"))
TYPICAL_STEP = EntryPoint("typical.cu", "typical_step", Struct("P q P qq PP fff 0P"))
NORM_TABLE = EntryPoint("norm_vectors.cu", "norm_table", Struct(f"{_NORM_TABLE} {'PPq' * 4} q 6f"))
NORM_CORRECTION = EntryPoint("norm_vectors.cu", "norm_correction", Struct(f"{_NORM_TABLE} P q PP q f 0P"))
NORMALISE = EntryPoint("norm_forward.cu", "normalise", _NORMALISE_JOB)
NORMALISE_AND_ENCODE = EntryPoint("norm_forward.cu", "normalise_and_encode", _NORMALISE_JOB)
NORM_SUMS = EntryPoint("norm_backward.cu", "norm_sums", Struct(f"{_DECODE_JOB} {_NORM_TABLE} 6P I i f 0P"))
NORM_GRADIENT = EntryPoint("norm_backward.cu", "norm_gradient", Struct(f"{_DECODE_JOB} {_NORM_TABLE} PP"))
PACK_MASK = EntryPoint("masks.cu", "pack_mask", _MASK_JOB)
UNPACK_MASK = EntryPoint("masks.cu", "unpack_mask", _MASK_JOB)
APPLY_MASK = EntryPoint("masks.cu", "apply_mask", _MASK_JOB)
RUN_CHAIN = EntryPoint("pointwise.cu", "run_chain", _CHAIN_JOB)
PACK_OFFSETS = EntryPoint("offsets.cu", "pack_offsets", _OFFSETS_JOB)
UNPACK_OFFSETS = EntryPoint("offsets.cu", "unpack_offsets", _OFFSETS_JOB)

Fields = tuple[float, ...]
ORIGIN = slice(7, 10)  # among `code_fields`


def code_fields(layout: Layout, grid: Grid, has_tables: bool = False) -> Fields:
    """A Shape and a Grid. `has_tables` says that something other than the grid varies by channel."""
    step, origin = grid.step, grid.origin
    steps = (step.data_ptr(), step.numel() > 1, 0.0) if isinstance(step, Tensor) else (0, 0, step)
    origins = (0, 0, 0.0) if origin is None else (origin.data_ptr(), origin.numel() > 1, 0.0)
    channels = layout.channels if has_tables or steps[1] or origins[1] else 1
    shape = (layout.count // layout.columns, layout.inner, layout.columns, channels)
    dither = (False, 0, 0) if grid.seed is None else (True, *dither_keys(grid.seed))
    return *shape, *steps, *origins, grid.symbols._value_, grid.below, *dither
