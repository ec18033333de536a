"""A checkpoint is one safetensors file with JSON in its header, so opening it runs no code."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from comet_graph.errors import CometError
from comet_graph.files import replacing

VERSION = 1
_KEY = "comet.checkpoint"


@dataclass
class Checkpoint:
    step: int  # how many steps have been taken
    weights: dict[str, torch.Tensor]
    optimizer: dict[str, torch.Tensor] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # anything that JSON can hold


def save(checkpoint: Checkpoint, file: Path) -> None:
    """Whatever goes wrong, `file` is either the new checkpoint or the one before."""
    groups = {"weights": checkpoint.weights, "optimizer": checkpoint.optimizer}
    tensors = {
        # The copy also parts tied weights, which safetensors refuses.
        f"{group}/{name}": tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    header = {"version": VERSION, "step": checkpoint.step, "state": checkpoint.state}
    try:
        with replacing(file) as partial:
            safetensors.torch.save_file(tensors, partial, {_KEY: json.dumps(header)})
    except (OSError, safetensors.SafetensorError) as error:
        kept = "The one before is intact: make room, and add --resume." if file.exists() else "Make room and retry."
        raise CometError(f"The checkpoint {file} could not be written ({error}). {kept}") from error


def load(file: Path) -> Checkpoint:
    groups: dict[str, dict[str, torch.Tensor]] = {"weights": {}, "optimizer": {}}
    try:
        with safetensors.safe_open(file, "pt") as stored:
            header = json.loads((stored.metadata() or {})[_KEY])
            if header["version"] != VERSION:
                raise CometError(
                    f"{file} has format {header['version']}, and this release reads {VERSION}. Upgrade comet-graph."
                )
            for key in list(stored.keys()):
                group, _, name = key.partition("/")
                groups[group][name] = stored.get_tensor(key)
        return Checkpoint(int(header["step"]), groups["weights"], groups["optimizer"], dict(header["state"]))
    except (OSError, safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise CometError(
            f"{file} is damaged, or is not a checkpoint from `comet-graph train` ({error}). Use another one."
        ) from error


def load_weights(net: torch.nn.Module, checkpoint: Checkpoint, file: Path) -> None:
    """Changes nothing unless every tensor fits."""
    ours, theirs = net.state_dict(), checkpoint.weights
    misfits = sorted(ours.keys() ^ theirs.keys()) or [name for name in ours if ours[name].shape != theirs[name].shape]
    if misfits:
        raise CometError(
            f"{file} is from another network: {len(misfits)} tensors differ in name or shape, such as "
            f"{misfits[0]!r}. Use the model and options that it was trained with."
        )
    net.load_state_dict(theirs)
