"""A kernel bound to its step for one forward pass: casts its inputs and remembers their shapes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from comet_graph.runtime.kernels import Kernel
from comet_graph.runtime.kernels.base import Inputs
from comet_graph.runtime.regions.slices import Rows
from comet_graph.runtime.spec import Step


class StepRunner:
    def __init__(self, step: Step, kernel: Kernel, shared: Collection[str], autocast: torch.dtype | None) -> None:
        self.step = step
        self.kernel = kernel
        self.is_shared = [name is None or name in shared for name in step.inputs]
        # Regions apply autocast's rules themselves, so that backward and replays see forward's types.
        self.dtype = autocast and {"low": autocast, "full": torch.float32, "same": None}[kernel.precision]
        self.forms: list[Any] = []  # shape and dtype by input, from the first slice
        self.ready: dict[int, Tensor] = {}  # shared inputs, cast and arranged once per pass

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        if not self.forms:
            self.forms = [None if x is None else (x.shape, x.dtype) for x in inputs]
            if self.dtype is None and self.kernel.precision == "low":
                # After net.half(), a graph's own casts still make float32, which these kernels don't mix with.
                types = [x.dtype for x in inputs if x is not None and x.is_floating_point()]
                narrowest = min(types, key=lambda dtype: dtype.itemsize)
                self.dtype = narrowest if narrowest.itemsize < 4 else None
        return self.kernel.forward(rows, self.prepared(inputs))

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.kernel.replay(rows, self.prepared(inputs))

    def prepared(self, inputs: Inputs) -> list[Any]:
        return [None if x is None else self.prepare(position, x) for position, x in enumerate(inputs)]

    def prepare(self, position: int, tensor: Tensor) -> Tensor:
        if position in self.ready:
            return self.ready[position]
        tensor = self.kernel.arrange(position, tensor.to(self._dtype_for(tensor.dtype)))
        if self.is_shared[position]:
            self.ready[position] = tensor
        return tensor

    def shape(self, position: int, rows: Rows) -> Sequence[int]:
        shape = self.forms[position][0]
        return shape if self.is_shared[position] else (rows[1] - rows[0], *shape[1:])

    def placeholder(self, position: int, rows: Rows, like: Tensor) -> Tensor | None:
        """Stands for an input whose shape backward needs, but not its values."""
        if self.forms[position] is None:
            return None
        return like.new_empty((), dtype=self._dtype_for(self.forms[position][1])).expand(self.shape(position, rows))

    def fitted(self, position: int, rows: Rows, grad: Tensor) -> Tensor:
        """A kernel's gradient in the shape and type of its input."""
        return grad.sum_to_size(self.shape(position, rows)).to(self.forms[position][1])

    def _dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype if self.dtype and dtype.is_floating_point and dtype != torch.float64 else dtype
