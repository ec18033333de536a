"""Images in one folder per class, as in ImageNet and Stanford Dogs."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torchvision.datasets.folder import make_dataset

from comet_graph.errors import CometError, CometWarning
from comet_graph.training.data import images
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, select
from comet_graph.training.data.names import ALIASES, HELD_OUT, TRAIN, divide, is_clutter, part_of


def read(folder: Path) -> Data | None:
    if (nested := folder / "ILSVRC" / "Data" / "CLS-LOC").is_dir():
        folder = nested
    children = [child for child in _subfolders(folder) if any(_image_depths(child))]
    pictures = next((child for child in children if child.name.lower() == "images"), None)
    if train := _training_part(folder, children):
        data = _read_parts(train, children)
    elif pictures and _holds_classes(pictures):
        data = _read_stanford_dogs(folder, pictures)
    else:
        data = _read_classes(folder)
    if data is not None:
        images.check_files([split[SAMPLES] for split in data.splits])
    return data


def _subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and not is_clutter(child.name))


def _image_depths(folder: Path) -> Iterator[int]:
    """For each image, 1 if it lies in the folder itself and 2 if in a folder below."""
    for place, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_clutter(name)]
        for name in files:
            if name.lower().endswith(images.EXTENSIONS) and not is_clutter(name):
                yield 1 if place == str(folder) else 2


def _holds_classes(folder: Path) -> bool:
    """Whether most of its images are in subfolders, as a part's are. A class holds its images itself."""
    lead = 0
    for depth in _image_depths(folder):  # the folder's own come first
        lead += 1 if depth == 1 else -1
        if lead < 0:
            return True
    return False


def _training_part(folder: Path, children: list[Path]) -> Path | None:
    """None if the children are classes, even if one of them is for pictures of trains."""
    others = [child for child in children if not part_of(child.name)]
    parts = {child: divide(child.name) for child in children if child not in others}
    trains = [child for child, (part, _) in parts.items() if part == TRAIN and _holds_classes(child)]
    if not trains:
        if parts and not others and all(rest.isdigit() or not rest for _, rest in parts.values()):
            raise CometError(
                f"{folder} has only {', '.join(child.name for child in parts)}, and no training images sorted into "
                "classes. Put each class's images in a folder of its own, such as train/cat."
            )
        return None
    train = min(trains, key=lambda child: len(child.name))
    if not others or any(part != TRAIN and rest == parts[train][1] for part, rest in parts.values()):
        return train
    if parts[train][1]:  # such as freight_train
        return None
    if len(others) > 1 or _holds_classes(others[0]):
        raise CometError(
            f"{train} could be the training part, or a class beside {others[0].name}. If it is the training part, "
            "give --data that folder. If it is a class, move its images out of their subfolders, or rename it."
        )
    message = f"{train} is taken for the training part, so the images in {others[0]} are not used."
    warnings.warn(message, CometWarning, stacklevel=2)
    return train


def _read_classes(folder: Path) -> Data | None:
    """Classes are numbered in the order of their names, as torchvision numbers them."""
    root = os.path.abspath(folder)

    def is_image(file: str) -> bool:
        return file.lower().endswith(images.EXTENSIONS) and not any(map(is_clutter, file[len(root) :].split(os.sep)))

    numbers = {child.name: number for number, child in enumerate(_subfolders(folder))}
    found = make_dataset(root, numbers, is_valid_file=is_image, allow_empty=True) if numbers else []
    if not found:
        return None
    used, labels = np.unique([label for _, label in found], return_inverse=True)
    names = np.array(list(numbers))
    if empty := np.delete(names, used).tolist():
        message = f"{folder}: these folders hold no images and are not classes: {', '.join(empty)}."
        warnings.warn(message, CometWarning, stacklevel=2)
    if all(any(name.lower() in ALIASES[role] for name in names[used]) for role in ALIASES) and len(used) == 2:
        raise CometError(
            f"{folder} holds {' and '.join(names[used])}, which would be taken for two classes. "
            "For segmentation, save the pictures and their masks as .npy or HDF5 arrays."
        )
    split: Split = {SAMPLES: np.array([file for file, _ in found]), TARGETS: labels}
    return Data(split, class_names=names[used].tolist(), augment=("crop", "flip"))


def _read_parts(train: Path, children: list[Path]) -> Data | None:
    data = _read_classes(train)
    if data is None or data.class_names is None:
        return None
    for folder in (child for part in HELD_OUT for child in children if part_of(child.name) == part):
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
    return {**split, TARGETS: numbers[split[TARGETS][:]]}


def _read_stanford_dogs(folder: Path, pictures: Path) -> Data | None:
    """Images/BREED/*.jpg, divided by train_list.mat and test_list.mat where those are present."""
    data = _read_classes(pictures)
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
    rows = np.array(["/".join(Path(image).parts[-2:]) in listed for image in split[SAMPLES][:]])
    if not rows.any():
        raise CometError(f"None of the images that {file} lists are present. Replace or remove it.")
    if missing := len(listed) - rows.sum():
        warnings.warn(f"{missing} of the images that {file} lists are missing.", CometWarning, stacklevel=2)
    return select(split, rows)
