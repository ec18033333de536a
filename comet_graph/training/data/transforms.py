"""Turns stored samples into the tensor that a network takes."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from comet_graph.errors import CometError
from comet_graph.training.data.dataset import holds_files
from comet_graph.training.data.images import File, Ranges, open_image


class _CaffeCentreCrop(v2.CenterCrop):
    """Rounds half of an odd margin down, where torchvision rounds it to an even number."""

    def transform(self, picture: torch.Tensor, params: dict[str, object]) -> torch.Tensor:
        top, left = ((have - want) // 2 for have, want in zip(picture.shape[-2:], self.size, strict=True))
        return v2.functional.crop(picture, top, left, *self.size)


_CROPS = {
    "centre": v2.CenterCrop,
    "caffe centre": _CaffeCentreCrop,
    "random": v2.RandomCrop,
    "resized": v2.RandomResizedCrop,
}


@dataclass
class Geometry:
    """What happens to one picture, in the order of the fields."""

    channels: int
    size: tuple[int, int]  # the network's height and width
    stored_channels_last: bool = False
    resize: list[int] | None = None  # the shorter side, or height and width
    antialias: bool = True  # Caffe's resize doesn't
    mean_image: torch.Tensor | None = None  # Caffe subtracts it before cropping
    crop: str | None = None  # "centre", "caffe centre", "random", or "resized" for a random area and aspect
    shift: bool = False
    flip: bool = False
    bgr: bool = False
    channels_last: bool = False  # of the network's input
    ranges: Ranges = field(default_factory=dict)

    @cached_property
    def _crops(self) -> list[v2.Transform]:
        steps: list[v2.Transform] = []
        if self.crop:
            steps.append(_CROPS[self.crop](self.size))
        if self.shift:
            steps.append(v2.RandomCrop(self.size, padding=min(self.size) // 8, padding_mode="reflect"))
        if self.flip:
            steps.append(v2.RandomHorizontalFlip())
        return steps

    @property
    def moves_pixels(self) -> bool:
        return bool(self.resize or self._crops)

    def __call__(self, samples: np.ndarray, dense: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A batch with channels first, and its per-pixel targets moved in step with it."""
        if not self.moves_pixels and not holds_files(samples):
            return self._centred(self._from_arrays(samples)), dense
        pictures = map(self._from_file, samples) if holds_files(samples) else self._from_arrays(samples)
        if dense is None:
            return torch.stack([self._move(picture)[0] for picture in pictures]), None
        kind = tv_tensors.Image if dense.is_floating_point() else tv_tensors.Mask  # labels aren't interpolated
        pairs = [self._move(picture, kind(target)) for picture, target in zip(pictures, dense, strict=True)]
        return torch.stack([pair[0] for pair in pairs]), torch.stack([pair[1] for pair in pairs])

    def _from_file(self, file: File) -> torch.Tensor:
        picture = torch.from_numpy(open_image(file, self.channels, self.ranges)).permute(2, 0, 1)
        if not self.resize and self.crop != "resized":
            self._check_size(file, *picture.shape[1:])
        return picture.flip(0) if self.bgr else picture

    def _check_size(self, file: File, height: int, width: int) -> None:
        """A Caffe data layer takes images at their own size."""
        exact = tuple(self.mean_image.shape[1:]) if self.mean_image is not None else None if self.crop else self.size
        if height < self.size[0] or width < self.size[1] or exact not in (None, (height, width)):
            needed = f"{'' if exact else 'at least '}{' × '.join(map(str, exact or self.size))}"
            raise CometError(
                f"{file} has {height} × {width} pixels, and the net's data layer needs {needed}. "
                "Resize the images, or give an ImageData layer new_height and new_width."
            )

    def _from_arrays(self, samples: np.ndarray) -> torch.Tensor:
        batch = to_tensor(samples)
        if batch.ndim == 3:
            batch = batch[:, None]
        elif self.stored_channels_last:
            batch = batch.movedim(-1, 1)
        if batch.shape[1] == self.channels:
            return batch
        return v2.functional.rgb_to_grayscale(batch) if self.channels == 1 else batch.expand(-1, 3, -1, -1)

    def _centred(self, pictures: torch.Tensor) -> torch.Tensor:
        return pictures if self.mean_image is None else pictures.float() - self.mean_image

    def _move(self, picture: torch.Tensor, *target: torch.Tensor) -> list[torch.Tensor]:
        items = [tv_tensors.Image(picture), *target]
        if self.resize:
            items = [v2.functional.resize(item, self.resize, antialias=self.antialias) for item in items]
        items[0] = tv_tensors.Image(self._centred(items[0]))
        for step in self._crops:
            items = step(items)
        return [item.as_subclass(torch.Tensor) for item in items]


@dataclass
class Transform:
    """One input's samples become (sample - mean) / std, after their geometry if they are pictures."""

    dtype: torch.dtype
    geometry: Geometry | None = None
    mean: tuple[float, ...] = (0.0,)  # in the stored units, so 0 to 255 for images
    std: tuple[float, ...] = (1.0,)

    def __call__(self, samples: np.ndarray, dense: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        batch, dense = self.geometry(samples, dense) if self.geometry else (to_tensor(samples), dense)
        if self.dtype.is_floating_point:
            by_channel = (-1,) + (1,) * (batch.ndim - 2)
            batch = (batch - torch.tensor(self.mean).view(by_channel)) / torch.tensor(self.std).view(by_channel)
        elif self.dtype == torch.uint8 and batch.is_floating_point():  # from a deep image
            batch = batch.round().clamp(0, 255)
        if self.geometry and self.geometry.channels_last:
            batch = batch.movedim(1, -1)
        return batch.to(self.dtype).contiguous(), dense

    def describe(self) -> dict[str, object]:
        """What a user must repeat to feed the trained network."""
        facts: dict[str, object] = {"mean": list(self.mean), "std": list(self.std)}
        if geometry := self.geometry:
            facts |= {"resize": geometry.resize, "centre_crop": list(geometry.size) if geometry.crop else None}
            facts |= {"bgr": geometry.bgr, "mean_file_subtracted": geometry.mean_image is not None}
            facts |= {} if geometry.antialias else {"antialias": False}
            facts |= {"black_and_white": dict(geometry.ranges)} if geometry.ranges else {}
        return facts


def to_tensor(array: np.ndarray) -> torch.Tensor:
    """Bytes stay bytes, other whole numbers become int64, and floats get at least 32 bits."""
    if array.dtype.kind == "f":
        return torch.from_numpy(array.astype(np.promote_types(array.dtype, np.float32)))
    if array.dtype.kind not in "biu":
        raise CometError(f"Expected an array of numbers, and found {array.dtype}.")
    return torch.from_numpy(array.astype(np.uint8 if array.dtype == np.uint8 else np.int64))
