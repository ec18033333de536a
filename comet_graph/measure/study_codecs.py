"""The codecs that `study` compares, behind one interface. All take a contiguous float32 tensor on the CPU."""

import importlib.util
import io
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from comet_graph import codec

_JPEG_QUALITY = 90
_JPEG_SIDE = 65_000  # the format ends at 65,500 pixels


class Codec:
    """One instance serves one tensor. Whatever `__init__` does is not timed."""

    bounded = False  # takes an absolute error bound, and keeps to it
    package: str | None = None  # from the `study` extra

    def __init__(self, x: Tensor, bound: float) -> None:
        self.shape = tuple(x.shape)
        self.bound = bound

    def encode(self, x: Tensor) -> tuple[Any, int]:
        """The code, and its size in bytes."""
        raise NotImplementedError

    def decode(self, code: Any) -> Tensor:
        raise NotImplementedError


class Blocks(Codec):
    """Rounds to nearest, as `comet_graph.compress` does."""

    bounded = True
    coder = "blocks"

    def encode(self, x: Tensor) -> tuple[Any, int]:
        packed = codec.encode(x, codec.Grid(2 * self.bound), self.coder)
        return packed, packed.nbytes

    def decode(self, code: Any) -> Tensor:
        return codec.decode(code)


class Lorenzo(Blocks):
    coder = "lorenzo"


class Entropy(Blocks):
    coder = "entropy"


class Scientific(Codec):
    """These predict along every axis, so each gets the number of axes that packs the first sample smallest."""

    bounded = True

    def __init__(self, x: Tensor, bound: float) -> None:
        super().__init__(x, bound)
        sample = x[:1].numpy()
        inner = [size for size in self.shape[1:] if size > 1][1:]
        views = [(-1, *inner[len(inner) - count :]) for count in range(min(len(inner), 3) + 1)]
        self.view = min(views, key=lambda view: len(self.pack(sample.reshape(view))))

    def pack(self, array: np.ndarray) -> Any:
        raise NotImplementedError

    def unpack(self, code: Any, shape: Sequence[int]) -> np.ndarray:
        raise NotImplementedError

    def encode(self, x: Tensor) -> tuple[Any, int]:
        code = self.pack(x.numpy().reshape(self.view))
        return code, len(code)

    def decode(self, code: Any) -> Tensor:
        rest = self.view[1:]
        return torch.from_numpy(self.unpack(code, (math.prod(self.shape) // math.prod(rest), *rest))).view(self.shape)


class Sz3(Scientific):
    package = "pysz"

    def pack(self, array: np.ndarray) -> Any:
        import pysz

        config = pysz.szConfig()
        config.errorBoundMode, config.absErrorBound = pysz.szErrorBoundMode.ABS, self.bound
        return pysz.sz.compress(array, config)[0]

    def unpack(self, code: Any, shape: Sequence[int]) -> np.ndarray:
        import pysz

        return np.asarray(pysz.sz.decompress(code, np.float32, shape)[0])


class Zfp(Scientific):
    package = "zfpy"

    def pack(self, array: np.ndarray) -> Any:
        import zfpy

        return zfpy.compress_numpy(array, tolerance=self.bound)

    def unpack(self, code: Any, shape: Sequence[int]) -> np.ndarray:
        import zfpy

        return np.asarray(zfpy.decompress_numpy(code))


class Float16(Codec):
    def encode(self, x: Tensor) -> tuple[Any, int]:
        return x.half(), 2 * x.numel()

    def decode(self, code: Any) -> Tensor:
        return torch.as_tensor(code).float()


@dataclass
class _Levels:
    """256 levels between each sample's least and largest value."""

    levels: Any
    least: Tensor
    step: Tensor


class EightBit(Codec):
    def encode(self, x: Tensor) -> tuple[Any, int]:
        rows = x.flatten(1)
        least, most = rows.amin(1, keepdim=True), rows.amax(1, keepdim=True)
        step = ((most - least) / 255).clamp(min=torch.finfo(x.dtype).tiny)
        levels, size = self.store((rows - least).div_(step).round_().byte())
        return _Levels(levels, least, step), size + least.nbytes + step.nbytes

    def decode(self, code: Any) -> Tensor:
        return torch.addcmul(code.least, self.fetch(code.levels), code.step).view(self.shape)

    def store(self, levels: Tensor) -> tuple[Any, int]:
        return levels, levels.numel()

    def fetch(self, stored: Any) -> Tensor:
        return torch.as_tensor(stored)


class Jpeg(EightBit):
    """The 8-bit levels as grey pictures, with the channels one below the other."""

    def store(self, levels: Tensor) -> tuple[Any, int]:
        strips = levels.view(-1, self.shape[-1]).split(_JPEG_SIDE)
        files = [[_to_jpeg(tile) for tile in strip.split(_JPEG_SIDE, 1)] for strip in strips]
        return files, sum(len(file) for strip in files for file in strip)

    def fetch(self, stored: Any) -> Tensor:
        picture = np.block([[np.asarray(Image.open(io.BytesIO(file))) for file in strip] for strip in stored])
        return torch.tensor(picture).view(self.shape[0], -1)


def _to_jpeg(tile: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(tile.numpy()).save(file, "JPEG", quality=_JPEG_QUALITY)
    return file.getvalue()


class Lossless(Codec):
    """zlib at its fastest level, which gains mostly from a ReLU's zeros."""

    def encode(self, x: Tensor) -> tuple[Any, int]:
        code = zlib.compress(x.numpy().data, 1)
        return code, len(code)

    def decode(self, code: Any) -> Tensor:
        return torch.frombuffer(bytearray(zlib.decompress(code)), dtype=torch.float32).view(self.shape)


CODECS: dict[str, type[Codec]] = {
    "blocks": Blocks,
    "lorenzo": Lorenzo,
    "entropy": Entropy,
    "sz3": Sz3,
    "zfp": Zfp,
    "float16": Float16,
    "8-bit": EightBit,
    "jpeg": Jpeg,
    "lossless": Lossless,
}


def is_installed(name: str) -> bool:
    package = CODECS[name].package
    return package is None or importlib.util.find_spec(package) is not None
