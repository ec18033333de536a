"""Images in one folder per class, as in ImageNet and Stanford Dogs."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS, make_dataset

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, select

_EXTENSIONS = (*IMG_EXTENSIONS, ".gif", ".jfif")
_CHECKED_AHEAD = 20_000  # past this many files, looking at each would hold up the start
_DAMAGE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


def read(folder: Path) -> Data | None:
    if (nested := folder / "ILSVRC" / "Data" / "CLS-LOC").is_dir():
        folder = nested
    parts = {child.name.lower(): child for child in _subfolders(folder)}
    if "train" in parts or "training" in parts:
        data = _read_parts(parts)
    elif "images" in parts and _subfolders(parts["images"]):
        data = _read_stanford_dogs(folder, parts["images"])
    else:
        data = _read_classes(folder)
    if data is not None:
        _check_files([file for split in (data.train, data.validation) if split for file in split[SAMPLES]])
    return data


def open_image(file: str, channels: int | None = None) -> np.ndarray:
    """Upright bytes of shape (height, width, channels). By default grey stays grey, and the rest is RGB."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored) or stored
            if image.mode.startswith("I"):  # 16 bits, which convert() would clip instead of scaling
                image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
            if image.mode == "P":
                image = image.convert("RGBA")  # Pillow warns when a transparent palette goes straight to RGB
            grey = channels == 1 if channels else image.mode in ("1", "L", "LA")
            return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
    except _DAMAGE as error:
        raise CometError(f"{file} is not a readable image ({error}). Replace or remove it.") from error


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not _is_clutter(child.name))


def _read_classes(folder: Path) -> Data | None:
    """Classes are numbered in the order of their names, as torchvision numbers them."""
    root = os.path.abspath(folder)

    def is_image(file: str) -> bool:
        return file.lower().endswith(_EXTENSIONS) and not any(map(_is_clutter, file[len(root) :].split(os.sep)))

    numbers = {child.name: number for number, child in enumerate(_subfolders(folder))}
    found = make_dataset(root, numbers, is_valid_file=is_image, allow_empty=True) if numbers else []
    if not found:
        return None
    used, labels = np.unique([label for _, label in found], return_inverse=True)
    names = np.array(list(numbers))
    if empty := np.delete(names, used).tolist():
        message = f"{folder}: these folders hold no images and are not classes: {', '.join(empty)}."
        warnings.warn(message, CometWarning, stacklevel=2)
    split = {SAMPLES: np.array([file for file, _ in found]), TARGETS: labels}
    return Data(split, class_names=names[used].tolist(), augment=("crop", "flip"))


def _read_parts(parts: dict[str, Path]) -> Data | None:
    data = _read_classes(parts.get("train") or parts["training"])
    if data is None or data.class_names is None:
        return None
    for folder in (parts[name] for name in ("val", "valid", "validation", "test", "testing") if name in parts):
        other = _read_classes(folder)
        if other and other.class_names and set(other.class_names) & set(data.class_names):
            data.validation = renumber(other.train, other.class_names, data.class_names, folder)
            break
        message = f"{folder} is not sorted into the training classes' folders, so it is not used for validation."
        warnings.warn(message, CometWarning, stacklevel=2)
    return data


def renumber(split: Split, names: list[str], training_names: list[str], folder: Path) -> Split:
    """Label validation images by the training classes, some of which they may lack."""
    if unknown := sorted(set(names) - set(training_names)):
        raise CometError(
            f"{folder} has classes that the training data lacks: {', '.join(unknown[:10])}. Rename or remove them."
        )
    numbers = np.array([training_names.index(name) for name in names])
    return {**split, TARGETS: numbers[split[TARGETS]]}


def _read_stanford_dogs(folder: Path, images: Path) -> Data | None:
    """Images/BREED/*.jpg, divided by train_list.mat and test_list.mat where those are present."""
    data = _read_classes(images)
    lists = next((place for place in (folder, folder / "lists") if (place / "train_list.mat").is_file()), None)
    if data is not None and lists is not None:
        if (lists / "test_list.mat").is_file():
            data.validation = _listed(data.train, lists / "test_list.mat")
        data.train = _listed(data.train, lists / "train_list.mat")
    return data


def _listed(split: Split, file: Path) -> Split:
    import scipy.io  # slow to import, and only this layout needs it

    try:
        listed = {str(cell.item()) for cell in scipy.io.loadmat(file)["file_list"].flat}
    except Exception as error:  # scipy has no one exception for a damaged file
        raise CometError(f"{file} is not a Stanford Dogs list ({error}). Replace or remove it.") from error
    rows = np.array(["/".join(Path(image).parts[-2:]) in listed for image in split[SAMPLES]])
    if not rows.any():
        raise CometError(f"None of the images that {file} lists are present. Replace or remove it.")
    if missing := len(listed) - rows.sum():
        warnings.warn(f"{missing} of the images that {file} lists are missing.", CometWarning, stacklevel=2)
    return select(split, rows)


def _check_files(files: list[str]) -> None:
    """Name damaged files now. In a large set they are named when training reaches them."""
    if len(files) > _CHECKED_AHEAD:
        return
    with ThreadPoolExecutor() as pool:
        faults = [fault for fault in pool.map(_fault, files) if fault]
    if faults:
        more = f"\n  and {len(faults) - 20} more" if len(faults) > 20 else ""
        raise CometError("These images are damaged. Replace or remove them:\n  " + "\n  ".join(faults[:20]) + more)


def _fault(file: str) -> str | None:
    try:
        with Image.open(file) as image:
            image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size, which still reads every byte
            image.load()
    except _DAMAGE as error:
        return f"{file} ({error})"
    return None
