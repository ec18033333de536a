"""Decodes image files of every depth and mode to one scale, 0 to 255."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from torchvision.datasets.folder import IMG_EXTENSIONS

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data.stored import Array, spread

EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif")
_CHECKED_AHEAD = 20_000  # past this many files, looking at each would hold up the start
_SURVEYED = 100
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)
_USUAL_WHITE = {"16-bit": (65535,), "integer": (65535, 255), "float": (1, 255, 65535)}
_BITS_PER_SAMPLE, _SAMPLE_FORMAT, _NO_DATA = 258, 339, 42113  # TIFF's tags

Ranges = Mapping[str, tuple[float, float]]  # for each depth beyond 8 bits, the values that are black and white


@dataclass(frozen=True)
class Encoded:
    """An image file's bytes, from inside a database."""

    place: str
    content: bytes

    def __str__(self) -> str:
        return self.place


File = str | Encoded


def open_image(file: File, channels: int | None = None, ranges: Ranges | None = None) -> np.ndarray:
    """Upright, of shape (height, width, channels). By default grey stays grey, and the rest is RGB.

    Deep images come as floats, neither rounded nor clipped. Without `ranges`, they have their depth's usual one.
    """
    try:
        with _open(file) as stored:
            if depth := _depth(stored):
                values = _deep_values(stored, file)
                if ranges is not None and depth not in ranges:  # unlike all that were surveyed
                    ranges = {depth: _rare_range(values, depth, file)}
                black, white = ranges[depth] if ranges else (0, _USUAL_WHITE[depth][0])
                return ((values - black) * 255 / (white - black)).astype(np.float32)[..., None].repeat(channels or 1, 2)
            grey = channels == 1 if channels else stored.mode in ("1", "L", "LA")
            image = _opaque(ImageOps.exif_transpose(stored) or stored)
            return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except _DAMAGE as error:
        raise _unreadable(file, error) from error


def _open(file: File) -> Image.Image:
    return Image.open(io.BytesIO(file.content) if isinstance(file, Encoded) else file)


def _unreadable(file: File, error: Exception) -> CometError:
    return CometError(f"{file} is not a readable image ({_reason(file, error)}). Replace or remove it.")


def _reason(file: File, error: Exception) -> str:
    if not isinstance(error, UnidentifiedImageError):
        return str(error)
    if str(file).lower().endswith((".tif", ".tiff")):
        return "if it is a TIFF with several float bands or with 16-bit or 64-bit floats, save .npy or HDF5 arrays"
    return "its format is unknown"


def _depth(image: Image.Image) -> str | None:
    """For the images that Pillow's conversion to bytes would clip or wrap."""
    if image.mode == "I" or (image.mode == "L" and getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT) == (2,)):
        return "integer"
    return "16-bit" if image.mode.startswith("I;16") else "float" if image.mode == "F" else None


def _deep_values(image: Image.Image, file: File) -> np.ndarray:
    tags: Any = getattr(image, "tag_v2", {})
    if tags and tags.prefix == b"MM" and image.mode in ("I", "F") and image.info.get("compression") != "raw":
        raise CometError(f"{file} is big-endian and compressed, which Pillow misreads. Convert it: tiffcp -L OLD NEW")
    values = np.asarray(ImageOps.exif_transpose(image) or image)
    if image.mode == "L":  # Pillow ignores whether integers are signed
        values = values.view(np.int8)
    elif tags.get(_BITS_PER_SAMPLE) == (32,) and tags.get(_SAMPLE_FORMAT, (1,)) == (1,):
        values = values.view(np.uint32)
    values, no_data = values.astype(np.float64), float(tags.get(_NO_DATA, 0))
    if not (abs(values) < 1e30).all() or (no_data < 0 and (values == no_data).any()):
        raise CometError(f"{file} holds NaN or marks for missing data. Replace them with a value like the others.")
    return values


def _opaque(image: Image.Image) -> Image.Image:
    """Laid on white, or on black if it is drawn in white. What transparent pixels hold is usually black."""
    if image.mode not in ("RGBA", "RGBa", "LA", "PA", "P") and "transparency" not in image.info:
        return image
    image = image.convert("RGBA")
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255 or not alpha.any():  # some programs leave the channel empty
        return image
    is_white = np.average(np.asarray(image.convert("L")), weights=alpha) > 224
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_white else "white"), image)


def survey(files: Array) -> Ranges:
    """One range for all images of a depth, so that they keep their differences. Warns of what decoding loses."""
    some = files[spread(len(files), _SURVEYED)]
    values = defaultdict[str, list[np.ndarray]](list)
    for file in some:
        try:
            with _open(file) as image:
                if depth := _depth(image):
                    pixels = _deep_values(image, file).ravel()
                    values[depth] += [pixels[spread(len(pixels), 10_007)], np.array([pixels.min(), pixels.max()])]
        except _DAMAGE as error:
            raise _unreadable(file, error) from error
    ranges = {depth: _range(np.concatenate(parts), depth) for depth, parts in values.items()}
    _warn_of_losses(some[spread(len(some), 8)], ranges)
    return ranges


def _range(values: np.ndarray, depth: str) -> tuple[float, float]:
    """A usual range if the values fill much of one, and else their own, leaving hot pixels outside."""
    low, high = np.percentile(values, (0.1, 99.9))
    if low == high:
        low, high = values.min(), values.max()
    usual = [(0.0, float(white)) for white in _USUAL_WHITE[depth] if low >= 0 and white / 4 < high <= white]
    return usual[0] if usual else (float(low), float(high if high > low else low + 1))


def _rare_range(values: np.ndarray, depth: str, file: File) -> tuple[float, float]:
    white = _USUAL_WHITE[depth][0]
    if depth == "16-bit" or (values.min() >= 0 and white / 4 < values.max() <= white):
        return 0, white
    raise CometError(f"{file} has {depth} pixels, unlike the other images, so its scale is unknown. Save all alike.")


def _warn_of_losses(files: np.ndarray, ranges: Ranges) -> None:
    pictures = [open_image(file, ranges=ranges) for file in files]
    with _open(files[0]) as image:
        deep_colour = not _depth(image) and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    problem = None
    if deep_colour and max(picture.max() for picture in pictures) < 64:
        problem = "has 16 bits a colour, of which only the upper 8 are read, and those are nearly black"
    elif pages > 1:
        problem = f"has {pages} pages, and only the first is read"
    elif len(files) > 1 and len({value for picture in pictures for value in (picture.min(), picture.max())}) == 1:
        problem = "is blank, like every other image that was looked at"
    if problem:
        warnings.warn(f"{files[0]} {problem}. To keep all of it, save .npy or HDF5 arrays.", CometWarning, stacklevel=1)


def check_files(arrays: Sequence[Array]) -> None:
    """Name damaged files now. In a large set they are named when training reaches them."""
    if sum(map(len, arrays)) > _CHECKED_AHEAD:
        return
    with ThreadPoolExecutor() as pool:
        faults = [fault for fault in pool.map(_fault, [file for files in arrays for file in files[:]]) if fault]
    if faults:
        more = f"\n  and {len(faults) - 20} more" if len(faults) > 20 else ""
        raise CometError("These images can't be read. Replace or remove them:\n  " + "\n  ".join(faults[:20]) + more)


def _fault(file: File) -> str | None:
    try:
        with _open(file) as image:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size, which still reads every byte
            image.load()
    except _DAMAGE as error:
        return f"{file} ({_reason(file, error)})"
    return None
