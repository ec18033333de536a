"""From a model file to a module, and back to files."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from comet_graph import importers
from comet_graph.errors import CometError
from comet_graph.export.folder import check_destination, read_folder, write_folder
from comet_graph.export.module import build, instantiate, origin_of, source_graph
from comet_graph.export.onnx_file import replace_onnx
from comet_graph.export.summary import Study
from comet_graph.ir import annotations
from comet_graph.passes.pipeline import make_plan, prepare
from comet_graph.runtime.network import Network, networks_in
from comet_graph.runtime.parts import parts_in
from comet_graph.settings import Settings

PathLike = str | os.PathLike[str]


def rewrite(
    model: PathLike,
    out: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    solver: PathLike | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
    reinit: bool = False,
    classes: int | None = None,
    freeze: Sequence[str] = (),
    unfreeze: Sequence[str] = (),
    policy: str | None = None,
    error_bounds: Mapping[str, float] | None = None,
    noise_share: float | None = None,
    momentum_share: float | None = None,
    update_interval: int | None = None,
    batch: int | None = None,
    memory_budget: int | str | None = None,
    precision: str | None = None,
) -> Network:
    """Turn an .onnx file, a Caffe .prototxt or a built-in name into a module that trains in less memory.

    With `out`, also write it as a folder that `load` opens. `model` may be such a folder too; it keeps its settings,
    apart from those given. The keywords mirror the flags of `comet-graph rewrite`.
    """
    if out is not None:
        check_destination(Path(out), made_from=Path(model))
    prepared, settings = _open(
        model,
        weights=weights,
        solver=solver,
        input_shapes=input_shapes,
        outputs=outputs,
        reinit=reinit,
        classes=classes,
        freeze=freeze,
        unfreeze=unfreeze,
        policy=policy,
        error_bounds=error_bounds,
        noise_share=noise_share,
        momentum_share=momentum_share,
        update_interval=update_interval,
        batch=batch,
        memory_budget=memory_budget,
        precision=precision,
    )
    plan = make_plan(prepared, settings)
    net = instantiate(prepared, plan, {})
    if out is not None:
        write_folder(Path(out), prepared, plan, net, made_from=Path(model))
    return net


def _open(model: PathLike, **options: Any) -> tuple[ir.Model, Settings]:
    """The prepared graph and the settings for any of `rewrite`'s keywords."""
    chosen = {f.name: value for f in fields(Settings) if (value := options.pop(f.name, None)) is not None}
    settings = Settings(**chosen)
    if (Path(model) / "plan.json").is_file():
        if any(options.values()):
            raise CometError(
                f"{model} is already imported, so only its policy, bounds, batch and budget can change. "
                "Rewrite the original model file with the other options."
            )
        prepared, saved, _ = read_folder(Path(model))
        return prepared, replace(replace(saved, device=settings.device), **chosen)
    outputs, freeze, unfreeze = (_listed(options.get(name)) for name in ("outputs", "freeze", "unfreeze"))
    shared: dict[str, Any] = {"input_shapes": options.get("input_shapes"), "outputs": outputs or None}
    shared["reinit"] = options.get("reinit", False)
    for_reader: dict[str, Any] = {name: options.get(name) for name in ("weights", "solver", "classes")}
    imported = importers.read(model, **for_reader, **shared)
    classes = None if importers.is_built_in(model) else options.get("classes")
    return prepare(imported, classes=classes, freeze=freeze, unfreeze=unfreeze, **shared), settings


def _listed(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def load(folder: PathLike) -> Network:
    """Open a folder that `rewrite` wrote. Runs no code from it and unpickles nothing."""
    prepared, settings, weights = read_folder(Path(folder))
    return build(prepared, settings, weights)


def export_onnx(net: nn.Module, path: PathLike, example_inputs: Any = None) -> None:
    """Write the source graph with the module's current weights, for inference.

    A wrapped module is exported for `example_inputs`, or else for a call like its latest, and the file is checked.
    """
    first = next(iter(parts_in(net)))
    owner = dict(net.named_modules())[first]
    if isinstance(owner, Network):
        replace_onnx(source_graph(owner), Path(path))
    else:
        from comet_graph.wrapping.onnx_export import export_wrapped  # Dynamo takes a second to import

        export_wrapped(owner, Path(path), example_inputs)


def settings_of(net: nn.Module) -> Settings:
    return origin_of(net).settings


def save(net: nn.Module, folder: PathLike) -> None:
    """Write the module, with its current weights, as an exported folder."""
    prepared = source_graph(net)
    write_folder(Path(folder), prepared, make_plan(prepared, settings_of(net)), networks_in(net)[0])


def studies_of(
    model: Network | PathLike, example: Any, optimizer: str, options: Mapping[str, Any]
) -> tuple[Callable[[Settings], Study], Settings]:
    """For `estimate`: what studies a model under any settings, and the settings asked for."""
    known = {field.name for field in fields(Settings)}
    known |= set() if isinstance(model, Network) else set(inspect.signature(rewrite).parameters) - {"model", "out"}
    if unknown := sorted(set(options) - known):
        raise CometError(f"estimate has no option {unknown[0]!r} for this model. It takes {', '.join(sorted(known))}.")
    if isinstance(model, Network):
        prepared, settings = source_graph(model), replace(settings_of(model), **options)
    else:
        prepared, settings = _open(model, **options)
    if example is not None:
        settings = replace(settings, batch=_example_batch(prepared, example))
    return lambda chosen: Study.of_file(prepared, make_plan(prepared, chosen), optimizer), settings


def _example_batch(prepared: ir.Model, example: Any) -> int:
    inputs = prepared.graph.inputs
    given = example if isinstance(example, tuple | list | Mapping) else [example]
    tensors: Sequence[Any] = [given.get(x.name) for x in inputs] if isinstance(given, Mapping) else given
    if len(tensors) != len(inputs) or not all(isinstance(x, torch.Tensor) for x in tensors):
        raise CometError(f"The example needs a tensor for each of {', '.join(str(x.name) for x in inputs)}.")
    pairs = [
        (pair, n)
        for x, t in zip(inputs, tensors, strict=True)
        for pair, n in zip(annotations.sizes(x) or (), t.shape, strict=False)
    ]
    batch = next((n // pair[0] for pair, n in pairs if pair[0]), 1)
    for x, tensor in zip(inputs, tensors, strict=True):
        if (planned := annotations.shape_at(x, batch)) != tuple(tensor.shape):
            raise CometError(
                f"The model was read with {x.name!r} of shape {planned}, but the example has {tuple(tensor.shape)}. "
                f"Pass input_shapes={{{x.name!r}: {tuple(tensor.shape)}}} with the model's file."
            )
    return batch
