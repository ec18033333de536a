"""Turn a model file or a built-in name into an ONNX graph."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from comet_graph import models
from comet_graph.errors import CometError
from comet_graph.importers.onnx.file import read_onnx
from comet_graph.ir.origin import set_source

CAFFE_SUFFIXES = (".prototxt", ".pbtxt", ".pt", ".txt")
PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".pt2")

PathLike = str | os.PathLike[str]


def read(
    source: PathLike,
    *,
    weights: PathLike | None = None,
    solver: PathLike | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    reinit: bool = False,
    classes: int | None = None,
) -> ir.Model:
    """Read an ONNX file, a Caffe net or a built-in network. `passes.pipeline.prepare` takes it from there.

    Only a built-in network is made with `classes` at once.
    """
    path = Path(source)
    if is_built_in(source):
        _refuse_caffe_files(path, weights, solver)
        model = models.build(str(source), input_shapes=input_shapes, classes=classes)
    elif _format_of(path) == "caffe":
        from comet_graph.importers import caffe

        model = caffe.read(
            path, weights=weights, solver=solver, input_shapes=input_shapes, outputs=outputs, reinit=reinit
        )
    else:
        _refuse_caffe_files(path, weights, solver)
        model = read_onnx(path)
    set_source(model, path.name)
    return model


def is_built_in(source: PathLike) -> bool:
    return str(source) in models.NAMES and not os.path.isfile(source)


def _format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if os.path.isdir(path):
        raise CometError(f"{path} is a folder. Name the .onnx or .prototxt file in it.")
    if not os.path.isfile(path):
        built_in = "" if suffix else f", or one of the built-in networks: {', '.join(models.NAMES)}"
        raise CometError(f"{path}: no such file. Give the path of an .onnx or .prototxt file{built_in}.")
    if suffix == ".caffemodel":
        raise CometError(f"{path} holds only weights. Give the net's .prototxt as the model and this as --weights.")
    if suffix in PYTORCH_SUFFIXES and (suffix not in CAFFE_SUFFIXES or _is_archive_or_pickle(path)):
        raise CometError(
            f"{path} is a PyTorch checkpoint, which holds no graph. Load it into its module, "
            "then call comet_graph.wrap(module, example_inputs) or export the module to ONNX."
        )
    return "caffe" if suffix in CAFFE_SUFFIXES else "onnx"


def _is_archive_or_pickle(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4).startswith((b"PK\x03\x04", b"\x80"))
    except OSError as error:
        raise CometError(f"{path} cannot be read: {error.strerror}.") from error


def _refuse_caffe_files(path: Path, weights: PathLike | None, solver: PathLike | None) -> None:
    for flag, given in (("--weights", weights), ("--solver", solver)):
        if given is not None:
            raise CometError(f"{path}: {flag} goes with a Caffe .prototxt. Leave it out for this model.")
