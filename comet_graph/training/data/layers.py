"""The data that a Caffe net's own data layers name."""

import os
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from comet_graph.errors import CometError, CometWarning
from comet_graph.recipe import Feed
from comet_graph.training.data import databases, hdf5, lists, named
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, Split, length
from comet_graph.training.data.named import Choice
from comet_graph.training.data.stored import Array, Stored

_KINDS = ("LMDB", "LEVELDB", "HDF5Data", "ImageData")


def read(train: Feed, test: Feed | None, choice: Choice) -> Data:
    """The first blob is the samples, and the others keep their names."""
    blobs = train.all_blobs
    if SAMPLES in blobs[1:]:
        raise CometError(f"The net's blob {SAMPLES!r} has the samples' name, and isn't its first. Rename it.")
    keys = [SAMPLES, *blobs[1:]]
    data = Data(dict(zip(keys, _read_phase(train, choice, "--data"), strict=True)), from_layers=True)
    if test is not None and test.kind in _KINDS:
        arrays = dict(zip(test.all_blobs, _read_phase(test, choice, "--val-data"), strict=True))
        in_order = [arrays[blob] for blob in blobs] if arrays.keys() >= set(blobs) else arrays.values()
        data.validation = dict(zip(keys, in_order, strict=False))
        if test.source == train.source:
            message = f"The net both trains and tests on {train.source}. For other data, add --val-share or --val-data."
            warnings.warn(message, CometWarning, stacklevel=1)
    return data


def _read_phase(feed: Feed, choice: Choice, flag: str) -> list[Array]:
    splits = [_read_layer(layer, choice, flag) for layer in (feed, *feed.others)]
    for layer, split in zip(feed.others, splits[1:], strict=True):
        if length(split) != length(splits[0]):
            raise CometError(
                f"{feed.source} has {length(splits[0]):,} samples, and {layer.source} has {length(split):,}. "
                "Data layers are read in step, so give each the same number."
            )
    return [array for split in splits for array in split.values()]


def _read_layer(layer: Feed, choice: Choice, flag: str) -> Split:
    path = _source(layer, flag)
    if layer.kind == "HDF5Data":
        return _read_hdf5(path, layer, choice)
    if len(layer.blobs) > 2:
        raise CometError(f"The data layer that reads {layer.source} has more tops than its samples and their labels.")
    if layer.kind == "LEVELDB" and not databases.is_lmdb(path):
        raise CometError(f"The net reads {path} with the backend LEVELDB. {databases.CONVERT_LEVELDB}")
    split = lists.read_images(path, layer.root_folder) if layer.kind == "ImageData" else databases.read_database(path)
    samples = split[SAMPLES]
    assert isinstance(samples, Stored)  # as both readers make it
    return dict(zip(layer.blobs, (replace(samples, from_caffe=True), split[TARGETS]), strict=False))


def _source(layer: Feed, flag: str) -> Path:
    """Where it was when the net was imported, so that a resumed run finds the same data from any folder."""
    if layer.kind not in _KINDS or not layer.source:
        reason = f"The net's {layer.kind} layer has no source that can be read. " if layer.kind else ""
        raise CometError(f"{reason}Say what to train on with {flag}.")
    for path in filter(None, (layer.found_at, layer.source.replace("\\", "/"))):
        if os.path.exists(path):
            return Path(path).absolute()
    advice = f" {databases.CONVERT_LEVELDB}" if layer.kind == "LEVELDB" else ""
    raise CometError(
        f"The net's data layer reads {layer.source}, which is missing. It was looked for from {Path.cwd()}, and from "
        f"the net's folder upwards. Run the command where you would run Caffe, or name the data with {flag}.{advice}"
    )


def _read_hdf5(source: Path, layer: Feed, choice: Choice) -> Split:
    """Each top is the array of its name, in every listed file."""
    if source.is_dir():
        raise CometError(f"{source} is a folder. An HDF5Data layer's source is a text file that lists HDF5 files.")
    blobs, pieces = layer.blobs, defaultdict(list)
    for file in [source] if hdf5.is_hdf5(source) else lists.read_paths(source):
        found = {item.key: item for item in hdf5.read(file)}
        for blob in blobs:
            if (item := found.get(blob.lstrip("/"))) is None:
                raise CometError(
                    f"{file} has no array for the net's top {blob!r}; it has {', '.join(list(found)[:40]) or 'none'}. "
                    "Give the top and the array one name."
                )
            pieces[blob].append(item)
    named.check_in_step(list(pieces.values()))
    if not any(len(item.array) for item in pieces[blobs[0]]):
        raise CometError(f"The files in {source} hold no samples. Write them again.")
    return {blob: named.opened(pieces[blob], choice, is_target=blob in layer.labels) for blob in blobs}
