"""What a region needs from an operator."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from comet_graph.runtime.tiles import Part, Span

Inputs = Sequence[Any]  # tensors, with None for an omitted optional input
Gradients = Sequence[Tensor | None]
Shape = tuple[int, ...]
Axes = Sequence[int | None] | None
K = TypeVar("K", bound=type["Kernel"])

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

KERNELS: dict[str, Callable[..., "Kernel"]] = {}


def named(name: str) -> Callable[[K], K]:
    """Registers a kernel under the name that plans and generated models use."""

    def register(kernel: K) -> K:
        KERNELS[name] = kernel
        return kernel

    return register


class Kernel:
    """One operator in one forward pass. It sees a part of its inputs at a time, and may keep masks for backward.

    Subclasses are dataclasses whose fields are the operator's attributes.
    """

    weights: ClassVar[tuple[int, ...]] = ()  # inputs that are never sliced
    exact_inputs: ClassVar[tuple[int, ...]] = ()  # inputs that must not be compressed
    cheap: ClassVar[bool] = True  # replaying it in backward costs about as much as decoding its output
    needs_whole_batch = False  # `begin` reads input 0, which must therefore enter the region whole
    indivisible = False  # it can't be cut at all, so it is a region by itself
    one_sample: ClassVar[bool] = False  # its region takes one row at a time
    reads_output = False
    smooth: ClassVar[bool] = False  # errors in what backward reads reach the gradients that flow upstream
    bend = 0.0  # the error in input 0 that its curvature can bear; 0 if only relative error counts
    has_soft_tails = False  # its slope has no jump, and fades by a steady factor if at all
    precision: ClassVar[Literal["low", "full", "same"]] = "same"  # under autocast
    uncast_inputs: ClassVar[tuple[int, ...]] = ()  # that `precision` doesn't apply to

    # What plain PyTorch holds for this operator: what `reads` names, its first input, its output, or the reads and
    # the output. A view holds nothing, and shares its input's memory.
    plain_keeps: ClassVar[Literal["reads", "input", "output", "both", "view"]] = "reads"

    # Set by the region, before `begin`.
    training = False
    has_backward = False  # whether backward or a replay will follow
    needs: Sequence[bool] = ()  # by input, whether it will get a gradient
    shapes: Sequence[Shape] = ()  # of the whole inputs

    @property
    def keeps_state(self) -> bool:
        """Only `begin` and `forward` may remember anything about a pass."""
        return type(self).begin is not Kernel.begin or type(self).forward is not Kernel.forward

    def reads(self, needs: Sequence[bool]) -> Sequence[int]:
        """The inputs whose values backward reads, given which inputs need a gradient."""
        return ()

    def mask_bits(self) -> int:
        """Bits kept exactly per output element, for planning."""
        return 0

    def mask_bytes(self) -> int:
        return 0

    def workspace_bytes(self, shapes: Sequence[Shape], needs: Sequence[bool], device: str) -> int:
        """For planning: what it needs beyond a few tiles of its inputs and its output."""
        return 0

    def plain(self, inputs: Inputs) -> Tensor:
        """The call that a hand-written model would make, for baselines and checks."""
        return self.compute(inputs)

    def plain_mask_bytes(self, device: str) -> int:
        """What plain PyTorch keeps per output element, beside `plain_keeps`."""
        return 0

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        """The whole output's. An omitted input has the shape ()."""
        return tuple(self.compute([torch.empty(shape, device="meta") for shape in shapes]).shape)

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        """If the output can be cut along `axis`: the axis to cut each input along, or None for all of it."""
        return None

    def reach(self, part: Part, shapes: Sequence[Shape]) -> Span:
        """The stretch of the inputs that a stretch of the output comes from. It is never empty."""
        return part.span

    def cast(self, position: int, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Under autocast, before `arrange`. One copy can serve both."""
        return tensor.to(dtype)

    def arrange(self, position: int, tensor: Tensor) -> Tensor:
        """Put an input in the layout that the kernel runs fastest on."""
        return tensor

    def begin(self, inputs: Inputs, parts: Sequence[Part]) -> None:
        """Runs once before the output's `parts`, with None for inputs that the region itself produces."""

    def forward(self, part: Part, inputs: Inputs) -> Tensor:
        """A part of the output, from the parts of the inputs that it reaches."""
        return self.replay(part, inputs)

    def compute(self, inputs: Inputs) -> Tensor:
        """The operator itself, for kernels that keep no masks and treat every tile alike."""
        raise NotImplementedError

    def replay(self, part: Part, inputs: Inputs) -> Tensor:
        """Any part of the output again, from inputs that may be lossy, with no side effect."""
        return self.compute(inputs)

    def trace(self, part: Part, inputs: Inputs) -> Tensor:
        """A replay of the whole output that autograd can differentiate twice."""
        return self.replay(part, inputs)

    def backward(self, part: Part, grad: Tensor, inputs: Inputs, output: Any, needs: Sequence[bool]) -> Gradients:
        """Gradients by input, which the caller sums over broadcast dimensions. Must not overwrite `grad`.

        Inputs that `reads` left out have only their shape. The default replays the kernel under autograd.
        """
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() if need else x for x, need in zip(inputs, needs, strict=True)]
            wanted = [x for x, need in zip(leaves, needs, strict=True) if need]
            start = torch.autograd.graph.get_gradient_edge(self.replay(part, leaves))  # lets the output go
            found = iter(torch.autograd.grad([start], wanted, [grad]))
        return [next(found) if need else None for need in needs]


class Pointwise(Kernel):
    """Its inputs broadcast, and each place of the output depends on that place alone, but along `coupled` axes."""

    def coupled(self, rank: int) -> Sequence[int]:
        return ()

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        data = [shape for position, shape in enumerate(shapes) if position not in self.weights]
        return data[0] if data.count(data[0]) == len(data) else tuple(torch.broadcast_shapes(*data))

    def cut_axes(self, axis: int, shapes: Sequence[Shape], output: Shape) -> Axes:
        if axis in self.coupled(len(output)):
            return None
        return [None if i in self.weights else broadcast_axis(axis, shape, output) for i, shape in enumerate(shapes)]


def broadcast_axis(axis: int, shape: Shape, output: Shape) -> int | None:
    """The axis of an input that lines up with an axis of the output, unless it is broadcast there."""
    own = axis - (len(output) - len(shape))
    return own if own >= 0 and shape[own] > 1 else None


def first_only(axis: int, shapes: Sequence[Shape]) -> Axes:
    return [axis, *[None] * (len(shapes) - 1)]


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
    if tensor.dtype is torch.float64 or not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        return torch.contiguous_format
    return _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
