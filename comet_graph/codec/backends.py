"""What a back end implements, and which one a tensor gets."""

import functools
import importlib
import warnings
from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from comet_graph.codec import reference, shapes_only
from comet_graph.codec.chain import Chain
from comet_graph.codec.grid import Grid
from comet_graph.codec.layout import Layout
from comet_graph.codec.packed import Buffer, Packed, PackedBits
from comet_graph.codec.vectors import Moments, NormSettings
from comet_graph.codec.window import WindowTables
from comet_graph.errors import CometWarning


class Backend(Protocol):
    """A module with these functions. Callers have checked every argument.

    Tensors are dense, not empty, outside autograd and on one device. They are read and written in memory
    order from `data_ptr()`, which is aligned only to the element size. `start` is the number of the element
    that `out` begins with. Per-channel tensors are contiguous float32, with 1 or `layout.channels` entries.
    """

    def encode(self, x: Tensor, layout: Layout, grid: Grid, coder: str, site: Hashable) -> Buffer: ...

    def decode(
        self,
        packed: Packed,
        start: int,
        out: Tensor,
        scale: Tensor | None,
        offset: Tensor | None,
        rectify: bool,
        silu: bool,
    ) -> None:
        """`scale` and `offset` come together or not at all. `start` and out's size are multiples of `columns`."""

    def statistics(self, x: Tensor) -> Tensor: ...

    def typical_step(
        self, x: Tensor, factor: float, scales: Tensor | None, most: Tensor | float, most_by_size: float
    ) -> Tensor | float: ...

    def pack_mask(self, x: Tensor, words: Tensor) -> None:
        """x is bool or floating point. Fills all of `words`."""

    def unpack_mask(self, words: Tensor, start: int, out: Tensor) -> None: ...

    def apply_mask(self, words: Tensor, start: int, grad: Tensor, scale: float, leak: float, out: Tensor) -> None:
        """`grad` and `out` have one floating-point type and the mask's memory order, and may be one tensor."""

    def pack_offsets(self, indices: Tensor, tables: WindowTables, inner: int, words: Tensor) -> None:
        """Element i belongs to output pixel i // inner % len(tables.corners). Fills all of `words`."""

    def unpack_offsets(self, words: Tensor, tables: WindowTables, inner: int, start: int, out: Tensor) -> None: ...

    def run_chain(self, chain: Chain, *tensors: Tensor) -> None:
        """These tensors need not be dense: the chain has their strides. A mask is given by its words."""

    # `norms.py` describes the rest. Their tensors pass its `fuses`, and their vectors are contiguous.
    # Each pair of vectors is float32 or narrow, and there is at most one narrow type.

    def moments(self, x: Tensor) -> Moments: ...

    def norm_table(
        self,
        found: Moments,
        used: Moments,
        weight: Tensor,
        bias: Tensor,
        running: Moments | None,
        settings: NormSettings,
    ) -> Tensor: ...

    def measured_table(
        self, x: Tensor, weight: Tensor, bias: Tensor, running: Moments | None, settings: NormSettings
    ) -> Tensor: ...

    def normalise(
        self, x: Tensor, layout: Layout, table: Tensor, addend: Tensor | None, leak: float, out: Tensor
    ) -> None: ...

    def normalise_and_encode(
        self,
        x: Tensor,
        layout: Layout,
        table: Tensor,
        addend: Tensor | None,
        leak: float,
        out: Tensor,
        grid: Grid,
        coder: str,
        site: Hashable,
    ) -> Buffer: ...

    def norm_sums(
        self,
        packed: Packed,
        table: Tensor,
        grad: Tensor,
        extra: Tensor | None,
        gate: Tensor | PackedBits | None,
        leak: float,
        out: Tensor | None,
        sums: Tensor | None,
    ) -> Tensor: ...

    def norm_correction(
        self, sums: Tensor, table: Tensor, share: float, dtype: torch.dtype, group: int
    ) -> tuple[Tensor, Tensor]:
        """`share` is each value's in its channel's statistics."""

    def norm_gradient(self, packed: Packed, table: Tensor, grad: Tensor, out: Tensor) -> None: ...


def backend_for(x: Tensor) -> Backend:
    if type(x) is Tensor and (x.is_cpu or x.is_cuda):  # the usual cases skip the slower questions
        return _device_backend("cpu" if x.is_cpu else "cuda")
    if x.is_meta or isinstance(x, FakeTensor):
        return shapes_only
    return _device_backend("cpu" if x.is_cpu else x.device.type)


@functools.cache
def _device_backend(device_type: str) -> Backend:
    """Imported on first use, because Numba and CuPy load slowly. Cached, so each warning comes once."""
    advice = "Only CPUs and NVIDIA GPUs have fast kernels."
    if device_type == "cpu" or (device_type == "cuda" and torch.version.hip is None):
        try:
            return importlib.import_module(f"comet_graph.codec.{device_type}")
        except ImportError as error:
            extra = "cuda12" if (torch.version.cuda or "").startswith("12") else "cuda13"
            package = "--upgrade numba" if device_type == "cpu" else f"'comet-graph[{extra}]'"
            advice = f"The fast kernels didn't load ({error}). Run: pip install {package}"
    warnings.warn(f"Compressing {device_type} tensors with slow torch operations. {advice}", CometWarning, stacklevel=2)
    return reference
