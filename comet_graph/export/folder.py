"""The exported folder: written whole or not at all, and read without running anything in it."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import safetensors.torch
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from comet_graph.errors import CometError, CometWarning
from comet_graph.export.onnx_file import write_onnx
from comet_graph.export.source import generate
from comet_graph.export.summary import FORMAT, FORMAT_VERSION, Study
from comet_graph.export.tensors import put_weights, state_values, to_torch
from comet_graph.files import replacing_folder
from comet_graph.ir import generic
from comet_graph.ir.plan import Plan
from comet_graph.passes.schedule.insert_codec import insert_codec, strip_codec
from comet_graph.runtime.network import Network, read_weights
from comet_graph.settings import Settings

SOURCE, WEIGHTS, PLAN, GRAPH = "model.py", "weights.safetensors", "plan.json", "rewritten.onnx"
_LOADED = (WEIGHTS, GRAPH, f"{GRAPH}.data")  # what `read_folder` builds the model from
_OURS = {SOURCE, PLAN, *_LOADED, "__pycache__"}
_REDO = "Restore it, or remove it and run `comet-graph rewrite` again."


def check_destination(folder: Path, made_from: Path | None = None) -> list[str]:
    """Refuses to lose the user's work. Returns the changed files that survive, as the folder is made from itself."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return []
    try:
        summary = _read_plan(folder)
    except CometError:
        raise CometError(
            f"{folder} already exists and isn't a folder that this comet-graph wrote. Choose another name."
        ) from None
    changed = _changed_files(folder, summary)
    in_place = made_from is not None and made_from.resolve() == folder.resolve()
    if lost := [name for name in changed if not (in_place and name in _LOADED)]:
        raise CometError(
            f"{folder / lost[0]} was edited, and the edits would be lost. Move it, or choose another folder."
        )
    return changed


def _changed_files(folder: Path, summary: dict[str, Any]) -> list[str]:
    changed = [SOURCE] if (folder / SOURCE).exists() and _is_edited(folder, summary) else []
    if isinstance(digests := summary.get("sha256"), dict):
        return changed + [name for name, digest in _digests(folder).items() if digest != digests.get(name)]
    return changed + ([WEIGHTS] if (folder / WEIGHTS).exists() and not _weights_match_graph(folder) else [])


def _weights_match_graph(folder: Path) -> bool:
    """A folder from release 0.1.0 has no digest of its weights, but its graph holds them as they were written."""
    try:
        model, weights = ir.load(folder / GRAPH), read_weights(folder / WEIGHTS)
        names = state_values(model).keys() | (weights.keys() & model.graph.initializers.keys())
        pairs = ((weights[name], to_torch(model.graph.initializers[name])) for name in names)
        return all(_content(now) == _content(before) for now, before in pairs)
    except (OSError, DecodeError, ValueError, KeyError, ir.serde.SerdeError, CometError):
        return False


def _content(tensor: Tensor) -> tuple[torch.dtype, torch.Size, bytes]:
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes()


def _digests(folder: Path) -> dict[str, str]:
    digests = {}
    for name in _LOADED:
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def write_folder(folder: Path, prepared: ir.Model, plan: Plan, net: Network, made_from: Path | None = None) -> None:
    if "__metadata__" in net.weight_roles:
        raise CometError(f"{WEIGHTS} can't hold a weight called '__metadata__'. Rename it in the model.")
    source = generate(plan)
    summary = Study.of_file(prepared, plan).summary() | {"source_sha256": _digest(source.encode())}
    rewritten = prepared.clone()
    insert_codec(rewritten, plan.edges)
    tensors = net.tensors()
    weights = {name: tensors[name].detach().cpu().contiguous() for name in net.weight_roles}
    try:
        with replacing_folder(folder.resolve(), _OURS) as staging:
            (staging / SOURCE).write_text(source, encoding="utf-8", newline="\n")
            safetensors.torch.save_file(_unshared(weights), staging / WEIGHTS)
            write_onnx(rewritten, staging / GRAPH)
            digests = _digests(staging)
            # Checked last, since writing takes a while. A file that carries the user's changes stays protected.
            summary["sha256"] = digests | dict.fromkeys(check_destination(folder, made_from))
            (staging / PLAN).write_text(json.dumps(summary, indent=1), encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        raise CometError(f"Can't write {folder}: {error}. Nothing was changed; choose another place.") from error


def _unshared(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory."""
    owners = {tensor.untyped_storage().data_ptr(): name for name, tensor in weights.items()}
    return {name: x if owners[x.untyped_storage().data_ptr()] == name else x.clone() for name, x in weights.items()}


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
