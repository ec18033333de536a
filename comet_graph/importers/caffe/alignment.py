"""Where a blob's pixels lie on the input, which is how the FCN and HED forks choose a Crop's offsets."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple


class Axis(NamedTuple):
    """Pixel `i` is centred on the input's `start + i * stride`."""

    start: Fraction = Fraction(0)
    stride: Fraction = Fraction(1)

    def through_window(self, kernel: int, stride: int, pad: int, dilation: int) -> "Axis":
        return Axis(self.start + self.stride * _centre(kernel, pad, dilation), self.stride * stride)

    def through_transposed(self, kernel: int, stride: int, pad: int, dilation: int) -> "Axis":
        return Axis(self.start - self.stride / stride * _centre(kernel, pad, dilation), self.stride / stride)

    def cropped(self, offset: int) -> "Axis":
        return Axis(self.start + self.stride * offset, self.stride)


def _centre(kernel: int, pad: int, dilation: int) -> Fraction:
    return Fraction(dilation * (kernel - 1), 2) - pad


def aligning_offsets(blob: Sequence[Axis], reference: Sequence[Axis]) -> list[int] | None:
    """None where no crop lines the blob up with the reference."""
    if not blob or [axis.stride for axis in blob] != [axis.stride for axis in reference]:
        return None
    offsets = [math.floor((b.start - a.start) / a.stride + 0.5) for a, b in zip(blob, reference, strict=True)]
    return offsets if min(offsets) >= 0 else None
