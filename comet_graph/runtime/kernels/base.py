"""What a region needs from an operator."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from comet_graph.runtime.regions.slices import Rows

Inputs = Sequence[Any]  # tensors, with None for an omitted optional input
Gradients = Sequence[Tensor | None]


class Kernel:
    """One operator in one forward pass. It sees a slice of the batch at a time and may keep notes for backward.

    Subclasses are dataclasses whose fields are the operator's attributes.
    """

    weights: ClassVar[tuple[int, ...]] = ()  # inputs that are never sliced
    exact_inputs: ClassVar[tuple[int, ...]] = ()  # inputs that must not be compressed
    cheap: ClassVar[bool] = True  # replaying it in backward costs about as much as decoding its output
    needs_whole_batch = False  # `begin` reads input 0, which must therefore enter the region whole
    reads_output: ClassVar[bool] = False
    smooth: ClassVar[bool] = False  # errors in what backward reads reach the gradients that flow upstream
    precision: ClassVar[Literal["low", "full", "same"]] = "same"  # under autocast

    training = False
    has_backward = False  # whether backward or a replay will follow

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        """The inputs whose values backward reads, given which inputs need a gradient."""
        return ()

    def mask_bits(self) -> int:
        """Bits kept exactly per output element, for planning."""
        return 0

    def mask_bytes(self) -> int:
        return 0

    def arrange(self, position: int, tensor: Tensor) -> Tensor:
        """Put an input in the layout that the kernel runs fastest on."""
        return tensor

    def begin(self, inputs: Inputs, slices: Sequence[Rows]) -> None:
        """Runs once before the slices, with None for inputs that the region itself produces."""

    def forward(self, rows: Rows, inputs: Inputs) -> Tensor:
        return self.compute(inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        """The operator itself, for kernels that keep no notes."""
        raise NotImplementedError

    def replay(self, rows: Rows, inputs: Inputs) -> Tensor:
        """The output again, from inputs that may be lossy, with no side effect."""
        return self.compute(inputs)

    def trace(self, rows: Rows, inputs: Inputs) -> Tensor:
        """A replay on the whole batch that autograd can differentiate twice."""
        return self.replay(rows, inputs)

    def backward(self, rows: Rows, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        """Gradients by input, which the caller sums over broadcast dimensions. Must not overwrite `grad`.

        Inputs that `reads` left out have only their shape. The default replays the kernel under autograd.
        """
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() if need else x for x, need in zip(inputs, needs, strict=True)]
            wanted = [x for x, need in zip(leaves, needs, strict=True) if need]
            found = iter(torch.autograd.grad(self.replay(rows, leaves), wanted, grad))
        return [next(found) if need else None for need in needs]


def padded(inputs: Inputs, count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (like.dim() - 2))


def energy(tensor: Tensor, dims: list[int] | None = None) -> Tensor:
    """The sum of squares, in at least float32."""
    wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if dims is None:
        return torch.linalg.vector_norm(wide).square()  # needs no temporary
    return wide.square().sum(dims)


def other_than_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def channels_last(tensor: Tensor) -> torch.memory_format:
    """The format in which convolution and pooling need no reordering workspace."""
    if tensor.dtype == torch.float64 or tensor.device.type not in ("cpu", "cuda"):
        return torch.contiguous_format
    return {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.contiguous_format)


def torch_padding(padding: Sequence[int]) -> list[int]:
    """ONNX's begins-then-ends as the list that `torch.nn.functional.pad` takes."""
    rank = len(padding) // 2
    return [padding[axis + side] for axis in reversed(range(rank)) for side in (0, rank)]
