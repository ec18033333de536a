"""A kernel bound to its step for one forward pass: casts its inputs and remembers their types."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.geometry import StepGeometry
from comet_graph.runtime.kernels.base import Inputs, Kernel, Shape
from comet_graph.runtime.tiles import Part, shape_of


class StepRunner:
    def __init__(self, geometry: StepGeometry, kernel: Kernel, autocast: torch.dtype | None, repeats: bool) -> None:
        self.repeats = repeats  # on several tiles
        self.geometry = geometry
        self.step = geometry.step
        self.is_shared = geometry.is_shared
        self.kernel = kernel
        # Regions apply autocast's rules themselves, so that backward and replays see forward's types.
        self.dtype = autocast and {"low": autocast, "full": torch.float32, "same": None}[kernel.precision]
        self.dtypes: Sequence[Any] = ()  # by input, from the first tile
        self.strides: tuple[int, ...] = ()  # of input 0, likewise
        self.ready: dict[int, Tensor] = {}  # shared inputs, cast and arranged once per pass

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        if not self.dtypes:
            self.dtypes = [None if x is None else x.dtype for x in inputs]
            self.strides = inputs[0].stride()
            if self.dtype is None and self.kernel.precision == "low":
                # After net.half(), a graph's own casts still make float32, which these kernels don't mix with.
                types = [x.dtype for x in inputs if x is not None and x.is_floating_point()]
                narrowest = min(types, key=lambda dtype: dtype.itemsize)
                self.dtype = narrowest if narrowest.itemsize < 4 else None
        return self.kernel.forward(part, self.prepared(inputs))

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        return self.kernel.replay(part, self.prepared(inputs))

    def prepared(self, inputs: Inputs) -> list[Any]:
        return [None if x is None else self.prepare(position, x) for position, x in enumerate(inputs)]

    def prepare(self, position: int, tensor: Tensor) -> Tensor:
        lasts = self.repeats and self.is_shared[position] and tensor.shape == self.geometry.shapes[position]
        if lasts and position in self.ready:
            return self.ready[position]
        if self.dtype is not None:
            tensor = self.kernel.cast(position, tensor, self._dtype_for(position, tensor.dtype))
        tensor = self.kernel.arrange(position, tensor)
        if lasts:
            self.ready[position] = tensor
        return tensor

    def placeholder(self, position: int, shape: Shape, like: Tensor) -> Tensor:
        """Stands for a part of an input whose shape backward needs, but not its values."""
        dtype = self._dtype_for(position, self.dtypes[position])
        return (_kept_placeholder if type(like) is Tensor else _placeholder)(shape, dtype, like.device)

    def fitted(self, position: int, part: Part, grad: Tensor) -> Tensor:
        """A kernel's gradient in the shape and type of that part of its input."""
        shape, dtype = shape_of(part, self.geometry.shapes[position]), self.dtypes[position]
        grad = grad if grad.shape == shape else grad.sum_to_size(shape)
        return grad if grad.dtype == dtype else grad.to(dtype)

    def _dtype_for(self, position: int, dtype: torch.dtype) -> torch.dtype:
        casts = dtype.is_floating_point and dtype != torch.float64 and position not in self.kernel.uncast_inputs
        return self.dtype if self.dtype and casts else dtype


def _placeholder(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


_kept_placeholder = functools.lru_cache(maxsize=4096)(_placeholder)  # each holds one element
