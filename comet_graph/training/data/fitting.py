"""Decides how stored samples become a network's input, and refuses those that can't."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from comet_graph.errors import CometError, CometWarning
from comet_graph.recipe import Feed
from comet_graph.training.data import images
from comet_graph.training.data.dataset import Data, holds_files, is_from_caffe, smaller_end_is_last
from comet_graph.training.data.stored import Array, mapped
from comet_graph.training.data.transforms import Geometry, Transform
from comet_graph.training.settings import Settings

_IMAGENET = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_CENTRE_SHARE = 0.875  # validation sees the middle 224 of 256 pixels when training crops
_SMALL = 64  # pictures up to this size are shifted, since a random crop leaves too little of them
_ESTIMATE_FROM = 2000  # samples


@dataclass(frozen=True)
class Input:
    """One input of the network, without its batch dimension."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    free: tuple[bool, ...]
    vocabulary: int | None = None  # if its values pick the rows of a table

    def accepts(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            free or size == wanted for size, wanted, free in zip(shape, self.shape, self.free, strict=True)
        )

    @property
    def channels_last(self) -> bool:
        return not self.free[-1] and (self.free[0] or smaller_end_is_last(self.shape))


def sample_shape(samples: Array) -> tuple[int, ...]:
    """The first sample's shape, channels first if it is a picture."""
    if holds_files(samples):
        shapes = [images.open_image(file).shape for file in samples[:8]]  # photographs include a few grey ones
        return (max(shape[2] for shape in shapes), *shapes[0][:2])
    shape = samples.shape[1:]
    if is_from_caffe(samples):
        return shape
    if len(shape) == 2:
        return (1, *shape)
    return (shape[2], *shape[:2]) if len(shape) == 3 and smaller_end_is_last(shape) else shape


def is_picture(samples: Array, wanted: Input) -> bool:
    numeric = wanted.dtype.is_floating_point or wanted.dtype == torch.uint8
    return holds_files(samples) or (numeric and len(wanted.shape) == 3 and samples.ndim in (3, 4))


def arrange(samples: Array, wanted: Input) -> Array:
    """Arrays that aren't pictures, in the input's shape: a channel axis may be added or moved."""
    if samples.dtype.kind == "f" and not wanted.dtype.is_floating_point:
        raise CometError(f"Input {wanted.name!r} takes whole numbers, and the data is {samples.dtype}. Convert it.")
    if wanted.accepts(samples.shape[1:]):
        return samples
    views = [partial(np.expand_dims, axis=1), partial(np.expand_dims, axis=-1)]
    if samples.ndim > 2:
        views += [partial(np.moveaxis, source=-1, destination=1), partial(np.moveaxis, source=1, destination=-1)]
    first = samples[:1]
    for view in views:
        if wanted.accepts(view(first).shape[1:]):
            return mapped(view, samples)
    if (first.size,) == wanted.shape:
        return mapped(_flattened, samples)
    raise _wrong_shape(samples.shape[1:], wanted, "")


def check_indices(data: Data, wanted: Input) -> None:
    """On the host as they are loaded, since a GPU would answer a wrong one by ending the process."""
    for split in data.splits:
        if wanted.vocabulary and split[wanted.name].dtype.kind in "iu":
            split[wanted.name] = mapped(partial(_in_vocabulary, wanted), split[wanted.name])


def _in_vocabulary(wanted: Input, block: np.ndarray) -> np.ndarray:
    assert wanted.vocabulary
    if int(block.min()) < -wanted.vocabulary or int(block.max()) >= wanted.vocabulary:
        raise CometError(
            f"The data for input {wanted.name!r} runs from {block.min()} to {block.max()}, and the network knows the "
            f"ids 0 to {wanted.vocabulary - 1}. Use the network's own tokenizer, or give small_gpt --classes."
        )
    return block


def _flattened(block: np.ndarray) -> np.ndarray:
    return block.reshape(len(block), -1)


def as_numbers(samples: Array, feed: Feed) -> Array:
    """What a data layer makes of pictures that only a loss reads, such as label maps. They aren't cropped here."""
    if holds_files(samples):
        samples = mapped(partial(_decoded, feed.channels), samples)
    if feed.mean_file:
        raise CometError(f"The data layer for {feed.blobs[0]!r} supplies targets, so remove its mean_file.")
    if feed.scale == 1 and not feed.mean_values:
        return samples
    return mapped(
        partial(_scaled, np.array(feed.mean_values or [0], np.float32).reshape(-1, 1, 1), feed.scale), samples
    )


def _decoded(channels: int | None, files: np.ndarray) -> np.ndarray:
    pictures = [images.open_image(file, channels)[..., ::-1].transpose(2, 0, 1) for file in files]
    for file, picture in zip(files, pictures, strict=True):
        if picture.shape != pictures[0].shape:
            raise CometError(f"{file} and {files[0]} are targets of different sizes. Store all at one size.")
    return np.stack(pictures)


def _scaled(mean: np.ndarray, scale: float, block: np.ndarray) -> np.ndarray:
    return (block - mean) * np.float32(scale)


def fit(
    samples: Array, wanted: Input, settings: Settings, augment: tuple[str, ...], feed: Feed | None, training: bool
) -> Transform:
    """`samples` are the training ones in both phases. `augment` is what is usual for them."""
    transform = Transform(wanted.dtype)
    if is_picture(samples, wanted):
        transform.geometry = _layout(samples, wanted, settings, feed)
        if feed and not settings.augment:
            _crop_as_caffe(transform.geometry, samples, feed, training)
        else:
            _crop(transform.geometry, samples, settings.augment or _usual(augment, transform.geometry), training)
    elif set(settings.augment) - {"none"} or settings.resize:
        raise CometError(f"--augment and --resize are for 2-D pictures, and input {wanted.name!r} is {wanted.shape}.")
    if wanted.dtype.is_floating_point:
        _normalise(transform, samples, settings, feed)
    return transform


def _wrong_shape(shape: tuple[int, ...], wanted: Input, advice: str) -> CometError:
    sizes = ", ".join("any" if free else str(size) for size, free in zip(wanted.shape, wanted.free, strict=True))
    return CometError(
        f"The samples have shape {shape}, and the network's input {wanted.name!r} takes ({sizes}). {advice}"
        f"If the network works at other sizes, set one with --input-shape {wanted.name}=1,..."
    )


def _layout(samples: Array, wanted: Input, settings: Settings, feed: Feed | None) -> Geometry:
    """Channels and size. Files are always brought to the network's; arrays only when asked."""
    last = len(wanted.shape) == 3 and wanted.channels_last and not (feed and feed.blobs)  # Caffe's come first
    shape = wanted.shape[-1:] + wanted.shape[:-1] if last else wanted.shape
    if holds_files(samples):
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise CometError(
                f"Image files have 1 or 3 channels, a height and a width, and the network's input {wanted.name!r} "
                f"takes {wanted.shape}. Save other data as .npy or HDF5 arrays."
            )
        bgr, ranges = bool(feed) and shape[0] == 3, images.survey(samples)
        return Geometry(shape[0], (shape[1], shape[2]), channels_last=last, bgr=bgr, ranges=ranges)

    stored = sample_shape(samples)
    stored_last = stored != samples.shape[1:]
    if wanted.accepts(samples.shape[1:]):  # laid out as the network is, whichever end is smaller
        stored_last = last
        stored = samples.shape[-1:] + samples.shape[1:-1] if last else samples.shape[1:]
    if wanted.accepts(stored[1:] + stored[:1] if last else stored) and not settings.resize:
        shape = stored
    geometry = Geometry(shape[0], (shape[1], shape[2]), stored_last, channels_last=last)
    large_enough = min(stored[1] - shape[1], stored[2] - shape[2]) >= 0
    caffe_fits = feed is not None and stored[0] == shape[0] and (feed.resize or (feed.crop_size and large_enough))
    convertible = stored[0] == shape[0] or {stored[0], shape[0]} == {1, 3}
    if stored != shape and not caffe_fits:
        if not (settings.resize and convertible):
            raise _wrong_shape(stored, wanted, "Add --resize to fit the samples to it. " if convertible else "")
        geometry.resize = list(geometry.size)
    return geometry


def _usual(augment: tuple[str, ...], geometry: Geometry) -> tuple[str, ...]:
    small = max(geometry.size) <= _SMALL
    return tuple("shift" if name == "crop" and small else name for name in augment)


def _crop(geometry: Geometry, samples: Array, augment: tuple[str, ...], training: bool) -> None:
    geometry.shift = training and "shift" in augment
    geometry.flip = training and "flip" in augment
    height, width = geometry.size
    if training and "crop" in augment:
        geometry.resize, geometry.crop = None, "resized"
    elif holds_files(samples):
        share = _CENTRE_SHARE if "crop" in augment else 1
        sides = [height] if height == width else [height, width]
        geometry.resize, geometry.crop = [round(side / share) for side in sides], "centre"
    elif not geometry.resize and math.prod(samples.shape[1:]) != geometry.channels * height * width:
        geometry.resize = list(geometry.size)


def _crop_as_caffe(geometry: Geometry, samples: Array, feed: Feed, training: bool) -> None:
    geometry.flip = feed.mirror  # in either phase
    geometry.antialias = feed == Feed()  # which stands for no data layer
    geometry.resize = feed.resize or geometry.resize
    if feed.crop_size:
        geometry.crop = "random" if training else "caffe centre"
    if holds_files(samples) and not geometry.resize and not is_from_caffe(samples):
        # Caffe's tools squash images to one size as they fill the database: 256 for the usual crops.
        stored = max(256, feed.crop_size) if feed.crop_size and feed.crop_size >= 224 else None
        share = _CENTRE_SHARE if feed.crop_size else 1
        geometry.resize = [stored or round(side / share) for side in geometry.size]


def _normalise(transform: Transform, samples: Array, settings: Settings, feed: Feed | None) -> None:
    geometry = transform.geometry
    channels = geometry.channels if geometry else (samples.shape[1] if samples.ndim > 1 else 1)
    unit = 255 if holds_files(samples) or samples.dtype == np.uint8 else 1
    if feed:
        transform.std = (1 / feed.scale,)
        transform.mean = tuple(feed.mean_values) or (0.0,)
        if feed.mean_file and not settings.mean:
            _use_mean_file(transform, samples, Path(feed.mean_file), feed.resize)
    elif holds_files(samples):
        transform.mean, transform.std = (tuple(unit * n for n in numbers) for numbers in _IMAGENET[channels])
    elif unit == 255:
        transform.mean, transform.std = _statistics(samples, geometry)
    transform.mean = tuple(unit * n for n in settings.mean) or transform.mean
    transform.std = tuple(unit * n for n in settings.std) or transform.std
    for name, numbers in (("mean", transform.mean), ("std", transform.std)):
        if len(numbers) not in (1, channels):
            raise CometError(f"The {name} has {len(numbers)} values for {channels} channels. Set it with --{name}.")


def _use_mean_file(transform: Transform, samples: Array, file: Path, layers_resize: list[int] | None) -> None:
    from comet_graph.importers.caffe import read_mean

    geometry = transform.geometry
    if geometry is None or not file.is_file():
        message = f"The net's mean_file {file} is missing or unusable, so the data's own channel means are subtracted."
        warnings.warn(message, CometWarning, stacklevel=1)
        transform.mean = _statistics(samples, geometry)[0]
        return
    mean = torch.tensor(read_mean(file), dtype=torch.float32)
    size = tuple(geometry.resize or sample_shape(samples)[1:])
    if mean.shape == (geometry.channels, *size) and geometry.crop != "resized":
        geometry.mean_image = mean
        return
    found = f"The net's mean_file {file} has shape {tuple(mean.shape)}"
    is_our_size = geometry.crop == "resized" or geometry.resize not in (None, layers_resize)
    if len(mean) != geometry.channels or not is_our_size:
        raise CometError(
            f"{found}, and the pictures have {(geometry.channels, *size)} before they are cropped. "
            "Compute it from this data, or give the channels' means with --mean."
        )
    message = f"{found}, and the pictures are resized to another, so only its channels' means are subtracted."
    warnings.warn(message, CometWarning, stacklevel=1)
    transform.mean = tuple(mean.mean((1, 2)).tolist())


def _statistics(samples: Array, geometry: Geometry | None) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation, from evenly spaced samples."""
    count = 200 if holds_files(samples) else max(16, min(_ESTIMATE_FROM, 2**24 // math.prod(samples.shape[1:])))
    some = samples[:: max(1, len(samples) // count)]
    if geometry is None:
        values = torch.tensor(some).reshape(1, -1)
    else:
        resize = [32, 32] if holds_files(samples) else None
        plain = Geometry(geometry.channels, geometry.size, geometry.stored_channels_last, resize, bgr=geometry.bgr)
        plain.ranges = geometry.ranges
        values = plain(some, None)[0].transpose(0, 1).flatten(1)
    std, mean = torch.std_mean(values.float(), dim=1)
    # Rounding hides the order of summation, which changes with the number of threads.
    return tuple(round(n, 1) for n in mean.tolist()), tuple(round(n, 1) or 1.0 for n in std.tolist())
