"""The geometry of sliding windows, shared by convolution and pooling."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


@dataclasses.dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    begins: list[int]
    ends: list[int]

    @property
    def pads(self) -> list[int]:
        return self.begins + self.ends

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def suits_torch_pooling(self) -> bool:
        return self.begins == self.ends and all(0 <= 2 * p <= k for p, k in zip(self.begins, self.kernel, strict=True))

    def overhang(self, sizes: Sequence[int]) -> list[int]:
        """How far beyond the padding the last window reaches under ceil_mode."""
        extra = []
        for size, span, stride, begin, end in zip(sizes, self.spans, self.strides, self.begins, self.ends, strict=True):
            last = -(-(size + begin + end - span) // stride) * stride
            if last >= size + begin:  # a window may not start in the end padding
                last -= stride
            extra.append(last + span - (size + begin + end))
        return extra


def window(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] | None,
    dilations: Sequence[int] | None,
    pads: Sequence[int] | None,
    auto_pad: str,
) -> Window:
    """Fill in ONNX's defaults and resolve auto_pad for an input with these spatial sizes."""
    rank = len(kernel)
    pads = list(pads) if pads and auto_pad != "VALID" else [0] * (2 * rank)
    result = Window(list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank), pads[:rank], pads[rank:])
    if not auto_pad.startswith("SAME"):
        return result
    totals = [
        max((-(-size // stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(sizes, result.strides, result.spans, strict=True)
    ]
    begins, ends = split_padding(totals, auto_pad)
    return dataclasses.replace(result, begins=begins, ends=ends)


def split_padding(totals: Sequence[int], auto_pad: str) -> tuple[list[int], list[int]]:
    smaller, larger = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
