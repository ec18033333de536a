"""What training needs to know about, and change in, a rewritten network."""

import dataclasses
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

import comet_graph
from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.ir import annotations
from comet_graph.ir.editing import prune
from comet_graph.ir.generic.attributes import TORCH_TYPES
from comet_graph.runtime.network import Network
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.fitting import Input
from comet_graph.training.objectives import Outputs

_RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def open_network(model: str, options: dict[str, Any], sample_shape: tuple[int, ...] | None) -> Network:
    if Path(model).is_dir() and not options:
        return comet_graph.load(model)
    try:
        return comet_graph.rewrite(model, **options)
    except CometError as error:
        is_caffe = Path(model).is_file() and Path(model).suffix.lower() != ".onnx"
        if not (is_caffe and sample_shape and "--input-shape" in str(error)):
            raise
    # A Caffe data layer names a database instead of a shape. Only then does the data get to decide.
    shapes = {"*": (1, *sample_shape), **options.get("input_shapes", {})}
    options = {**options, "input_shapes": shapes}
    return comet_graph.rewrite(model, **options)


def inputs(net: Network) -> list[Input]:
    found = []
    for value in api.source_graph(net).graph.inputs:
        shape = annotations.shape_at(value, 1)
        assert value.name and value.dtype and value.shape is not None and shape is not None  # as prepare leaves them
        free = tuple(not isinstance(size, int) for size in value.shape)
        found.append(Input(value.name, TORCH_TYPES[value.dtype], shape[1:], free[1:]))
    return found


def forward(net: Network, module: torch.nn.Module, batch: Batch) -> Outputs:
    """`module` is `net`, or the DistributedDataParallel around it."""
    results = module(*(batch[name] for name in net.input_names))
    return dict(zip(net.output_names, results if isinstance(results, tuple) else (results,), strict=True))


def probe(net: Network, batch: Batch) -> Outputs:
    """Outputs for one batch, with no effect on the network."""
    try:
        with torch.no_grad():
            return forward(net, net.eval(), batch)
    except (RuntimeError, IndexError) as error:
        shapes = ", ".join(f"{name} {tuple(batch[name].shape[1:])}" for name in net.input_names)
        raise CometError(
            f"The network doesn't run on samples of {shapes}: {error}. Give data of the size and range it was made for."
        ) from error


def scores_behind(net: Network, output: str) -> str:
    """The name of what a trailing Softmax or Sigmoid reads, or `output` itself. The loss applies its own."""
    node = next(value for value in api.source_graph(net).graph.outputs if value.name == output).producer()
    while node is not None and node.op_type in _RESHAPES and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    if node is not None and node.op_type in ("Softmax", "LogSoftmax", "Sigmoid") and node.inputs[0] is not None:
        return node.inputs[0].name or output
    return output


def rebuilt(net: Network, outputs: list[str], batch: int, device: torch.device) -> Network:
    """`net` returning `outputs`, with any memory budget planned for this batch and device."""
    before = api.settings_of(net)
    settings = dataclasses.replace(before, batch=batch, device=device.type) if before.memory_budget else before
    if outputs == list(net.output_names) and settings == before:
        return net
    model = api.source_graph(net)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [values[name] for name in outputs]
    prune(model.graph)
    return api.build(model, settings)


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor
