"""What training needs to know about, and change in, a rewritten network."""

import contextlib
import dataclasses
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

import comet_graph
from comet_graph import api
from comet_graph.errors import CometError
from comet_graph.estimation.planned_memory import planned_lifetimes
from comet_graph.estimation.totals import Job
from comet_graph.export.folder import read_folder
from comet_graph.importers import CAFFE_SUFFIXES
from comet_graph.importers.caffe.data import FIRST_INPUT
from comet_graph.importers.caffe.reader import read_feeds
from comet_graph.ir import annotations
from comet_graph.ir.editing import prune
from comet_graph.ir.generic.attributes import TORCH_TYPES
from comet_graph.ir.plan import size
from comet_graph.ir.queries import vocabulary
from comet_graph.passes.pipeline import make_plan
from comet_graph.recipe import Feed, get_recipe
from comet_graph.runtime.network import Network
from comet_graph.training.data.batches import Batch
from comet_graph.training.data.dataset import SAMPLES, TARGETS, Data, holds_files
from comet_graph.training.data.fitting import Input, sample_shape
from comet_graph.training.objectives import Outputs
from comet_graph.training.processes import Processes
from comet_graph.training.settings import Settings

_LOSS_COPIES = 3
_RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def data_layers(model: Path, solver: Path | None) -> tuple[Feed | None, Feed | None]:
    """Those for training and for testing, of a Caffe net or of a folder that was rewritten from one."""
    if _is_caffe(model):
        return read_feeds(model, solver)
    recipe = get_recipe(read_folder(model)[0]) if model.is_dir() else None
    return (recipe.train, recipe.test) if recipe else (None, None)


def _is_caffe(model: Path) -> bool:
    return model.is_file() and model.suffix.lower() in CAFFE_SUFFIXES


def open_network(model: str, options: dict[str, Any], data: Data, feed: Feed | None) -> Network:
    """A Caffe data layer names a database instead of a shape, so there the data decides. `feed` is what named it."""
    if Path(model).is_dir() and not options:
        return comet_graph.load(model)
    if not _is_caffe(Path(model)):
        return comet_graph.rewrite(model, **options)
    if feed:
        shapes = _blob_shapes(feed, data)
    else:
        try:
            return comet_graph.rewrite(model, **options)  # a shape that the net declares stands
        except CometError:
            shapes = {FIRST_INPUT: (1, *sample_shape(data.train[SAMPLES]))} if SAMPLES in data.train else {}
        with contextlib.suppress(CometError):  # `rewrite` says it better
            if feed := read_feeds(model, options.get("solver"))[0]:
                shapes = _blob_shapes(feed, data)
    return comet_graph.rewrite(model, **{**options, "input_shapes": shapes | options.get("input_shapes", {})})


def _blob_shapes(feed: Feed, data: Data) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for role, blob in zip_longest((SAMPLES, TARGETS)[: len(feed.all_blobs)], feed.all_blobs):
        if (array := data.train.get(blob, data.train.get(role))) is None:
            continue
        shape, layer = array.shape[1:], feed.layer_of(blob)
        if layer and (layer.kind != "HDF5Data" or not data.from_layers):
            shape = sample_shape(array)
            if len(shape) == 3:
                converted = holds_files(array) or not data.from_layers
                sides = [layer.crop_size] * 2 if layer.crop_size else layer.resize or shape[1:]
                shape = ((converted and layer.channels) or shape[0], *sides)
        shapes[blob] = (feed.batch_size or 1, *shape)
    return shapes


def inputs(net: Network) -> list[Input]:
    found = []
    for value in api.source_graph(net).graph.inputs:
        shape = annotations.shape_at(value, 1)
        assert value.name and value.dtype and value.shape is not None and shape is not None  # as prepare leaves them
        free = tuple(not isinstance(length, int) for length in value.shape)
        found.append(Input(value.name, TORCH_TYPES[value.dtype], shape[1:], free[1:], vocabulary(value)))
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


def rebuilt(net: Network, outputs: list[str], batch: int, device: torch.device, precision: str) -> Network:
    """`net` returning `outputs`, with any memory budget planned for this batch and device."""
    before = api.settings_of(net)
    settings = (
        dataclasses.replace(before, batch=batch, device=device.type, precision=precision)
        if before.memory_budget
        else before
    )
    if outputs == list(net.output_names) and settings == before:
        return net
    model = api.source_graph(net)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [values[name] for name in outputs]
    prune(model.graph)
    return api.build(model, settings)


def fitted(
    net: Network, settings: Settings, optimizer: str, batch: int, most: int | None, processes: Processes
) -> tuple[Network, int]:
    """`net` with the budget that the device leaves it, and its batch: given `most`, the largest that fits."""
    device, memory = processes.device, settings.device_memory
    if memory is None and device.type != "cuda":
        raise CometError("--batch auto needs to know the memory that it may fill. Add --device-memory, such as 8GiB.")
    memory = memory or torch.cuda.get_device_properties(device).total_memory
    model = api.source_graph(net)
    base = dataclasses.replace(
        api.settings_of(net), device=device.type, precision=settings.precision, memory_budget=None
    )
    plan = make_plan(model, dataclasses.replace(base, batch=None if most else batch))
    job = Job.in_plan(plan, optimizer.lower())
    given, buckets = job.input_bytes, job.weights.trained_bytes * (processes.count > 1)

    def outside(count: int) -> int:
        """The input, the loss's copies of the output, and DistributedDataParallel's of the gradients."""
        return given(count) + _LOSS_COPIES * sum(size(y, count) for y in plan.model.graph.outputs) + buckets

    job = dataclasses.replace(job, input_bytes=outside)
    if most:
        # The planner has the last word, as it keeps a reserve and room for probes.
        roughly = min(max(job.largest_batch(planned_lifetimes(plan).timeline, memory), 1), most)
        roomy = make_plan(model, dataclasses.replace(base, batch=None, memory_budget=job.room(memory, roughly)))
        batch = min(processes.gather(max(min(roomy.largest_batch_without_offload or 1, roughly), 1)))
    return api.build(model, dataclasses.replace(base, batch=batch, memory_budget=job.room(memory, batch))), batch


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor
