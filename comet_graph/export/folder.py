"""The exported folder: written whole or not at all, and read without running anything in it."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import safetensors.torch
from google.protobuf.message import DecodeError
from torch import Tensor

from comet_graph.errors import CometError, CometWarning
from comet_graph.export.onnx_file import write_onnx
from comet_graph.export.source import generate
from comet_graph.export.summary import FORMAT, FORMAT_VERSION, summarise
from comet_graph.export.tensors import put_weights
from comet_graph.ir import generic
from comet_graph.ir.plan import Plan
from comet_graph.passes.schedule.insert_codec import insert_codec, strip_codec
from comet_graph.runtime.network import Network, read_weights
from comet_graph.settings import Settings

SOURCE, WEIGHTS, PLAN, GRAPH = "model.py", "weights.safetensors", "plan.json", "rewritten.onnx"
_OURS = {SOURCE, WEIGHTS, PLAN, GRAPH, f"{GRAPH}.data", "__pycache__"}
_REDO = "Restore it, or run `comet-graph rewrite` again."


def check_destination(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        summary = _read_plan(folder)
    except CometError:
        raise CometError(
            f"{folder} already exists and isn't a folder that this comet-graph wrote. Choose another name."
        ) from None
    if (folder / SOURCE).exists() and _is_edited(folder, summary):
        raise CometError(
            f"{folder / SOURCE} was edited, and the edits would be lost. Move it, or choose another folder."
        )


def write_folder(folder: Path, prepared: ir.Model, plan: Plan, net: Network) -> None:
    check_destination(folder)
    source = generate(plan)
    summary = summarise(prepared, plan) | {"source_sha256": _digest(source.encode())}
    rewritten = prepared.clone()
    insert_codec(rewritten, plan.edges)
    tensors = net.tensors()
    weights = {name: tensors[name].detach().cpu().contiguous() for name in net.weight_roles}
    try:
        with _replacing(folder.resolve()) as staging:
            (staging / SOURCE).write_text(source, encoding="utf-8", newline="\n")
            (staging / PLAN).write_text(json.dumps(summary, indent=1), encoding="utf-8")
            safetensors.torch.save_file(_unshared(weights), staging / WEIGHTS)
            shutil.copymode(staging / SOURCE, staging / WEIGHTS)  # safetensors makes it private
            write_onnx(rewritten, staging / GRAPH)
    except (OSError, safetensors.SafetensorError) as error:
        raise CometError(f"Can't write {folder}: {error}. Nothing was changed; choose another place.") from error


def _unshared(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in weights.items()}
    return {name: x if owners[x.untyped_storage().data_ptr()] == name else x.clone() for name, x in weights.items()}


@contextlib.contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Yields an empty folder that takes `folder`'s place afterwards, along with any files that the user added."""
    staging, old = (folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.{end}") for end in ("new", "old"))
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in staging.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if not folder.exists():
            staging.rename(folder)
            return
        folder.rename(old)
        try:
            staging.rename(folder)
        except BaseException:
            old.rename(folder)
            raise
        for path in old.iterdir():
            if path.name not in _OURS:
                path.rename(folder / path.name)
        shutil.rmtree(old)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def read_folder(folder: Path) -> tuple[ir.Model, Settings, dict[str, Tensor]]:
    """The prepared graph with the folder's weights in it, the settings, and those weights."""
    summary = _read_plan(folder)
    try:
        settings = Settings(**summary["settings"])
    except (KeyError, TypeError, CometError) as error:
        raise CometError(f"{folder / PLAN} has unusable settings: {error}. {_REDO}") from error
    if (folder / SOURCE).exists() and _is_edited(folder, summary):
        warnings.warn(
            f"{folder / SOURCE} was edited, but comet_graph.load builds the model from {GRAPH} and ignores the edits. "
            "To use them, import that file and call Model().",
            CometWarning,
            stacklevel=3,
        )
    model = _read_graph(folder / GRAPH)
    weights = read_weights(folder / WEIGHTS)
    put_weights(model, weights, str(folder / WEIGHTS))
    if any(isinstance(value.const_value, ir.ExternalTensor) for value in model.graph.initializers.values()):
        raise CometError(f"{folder / GRAPH} keeps a constant in another file. {_REDO}")
    return model, settings, weights


def _read_graph(path: Path) -> ir.Model:
    try:
        model = ir.from_proto(onnx.load(path, load_external_data=False))
        strip_codec(model)
        generic.check_supported(model)
    except (OSError, DecodeError, ValueError, ir.serde.SerdeError, CometError) as error:
        raise CometError(f"Can't read {path}: {error}. {_REDO}") from error
    if not model.graph.outputs:
        raise CometError(f"{path} holds no graph. {_REDO}")
    return model


def _read_plan(folder: Path) -> dict[str, Any]:
    path = folder / PLAN
    if not path.is_file():
        raise CometError(
            f"{folder} has no {PLAN}, so it isn't an exported folder. Make one with `comet-graph rewrite`."
        )
    try:
        summary = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise CometError(f"Can't read {path}: {error}. {_REDO}") from error
    if not isinstance(summary, dict) or summary.get("format") != FORMAT:
        raise CometError(f"{path} isn't a comet-graph plan. {_REDO}")
    if summary.get("version") != FORMAT_VERSION:
        raise CometError(
            f"{path} has format version {summary.get('version')!r}, and this comet-graph reads version "
            f"{FORMAT_VERSION}. Upgrade comet-graph."
        )
    return summary


def _is_edited(folder: Path, summary: dict[str, Any]) -> bool:
    return _digest((folder / SOURCE).read_bytes()) != summary.get("source_sha256")


def _digest(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()  # git may change line endings
