"""A generated network that owns no weights, but looks them up in a PyTorch module on every call."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from comet_graph.errors import CometError, first_line
from comet_graph.export.module import build
from comet_graph.export.tensors import state_values
from comet_graph.ir.origin import refusals_naming
from comet_graph.passes.pipeline import prepare
from comet_graph.runtime.network import Network
from comet_graph.settings import Settings
from comet_graph.wrapping.torch_call import Call, Layout
from comet_graph.wrapping.torch_module import Axes, Sizes, trace_module
from comet_graph.wrapping.torch_trial import Trial, leaving_no_trace, try_out

_TRIAL_BATCH = 4
_TOLERANCE = 0.05  # loose: it is there to catch a wrong translation, and BatchNorm on few samples amplifies rounding


@dataclasses.dataclass
class _Lookup:
    module: nn.Module
    names: list[str]
    padding_rows: dict[str, tuple[str, int]]
    constants: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def __call__(self) -> dict[str, Tensor]:
        rows = {name: self.find(table).detach()[row] for name, (table, row) in self.padding_rows.items()}
        return self.constants | rows | {name: self.find(name) for name in self.names}

    def find(self, name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        tensor: Tensor = getattr(self.module.get_submodule(path), leaf)
        return tensor


@dataclasses.dataclass
class Variant:
    """One trace of a module, ready to run."""

    name: str
    network: Network
    lookup: _Lookup
    places: list[int]  # of the network's inputs among the call's tensors
    sizes: Sizes
    layout: Layout
    counted: dict[str, int]  # a call's additions to BatchNorm's num_batches_tracked, which ONNX lacks

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        for spec, place in zip(self.network.inputs, self.places, strict=True):
            if any(type(n) is int and n != m for n, m in zip(spec.shape or (), tensors[place].shape, strict=True)):
                return False
        return self.sizes.admit(tensors)

    def run(self, tensors: Sequence[Tensor]) -> Any:
        return self.layout.fill(self.outputs(tensors))

    def outputs(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self.network.training = True  # the module's modes are part of the trace
        result = self.network(*(tensors[place] for place in self.places))
        for name, calls in self.counted.items():
            self.lookup.find(name).add_(calls)
        return result if isinstance(result, tuple) else (result,)


def make_variant(module: nn.Module, call: Call, free: Axes, settings: Settings, name: str) -> Variant:
    device = call.tensors[0].device
    call = _without_autocast(module, call) if torch.is_autocast_enabled(device.type) else call
    settings = dataclasses.replace(settings, device=device.type)
    with refusals_naming(type(module).__name__), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        small, trial = _trial(module, call)
        try:
            variant = _build(module, call, trial, free, settings, name)
        except CometError:
            if not free:
                raise
            variant = _build(module, call, trial, (), settings, name)  # some code only traces at fixed sizes
        if not trial.is_random and variant.admits(small.tensors):
            _compare(module, variant, small, trial)
    return variant


def _without_autocast(module: nn.Module, call: Call) -> Call:
    dtype = next((weight.dtype for weight in module.parameters()), torch.float32)
    return dataclasses.replace(call, tensors=[x.to(dtype) if x.is_floating_point() else x for x in call.tensors])


def _trial(module: nn.Module, call: Call) -> tuple[Call, Trial]:
    """On a few samples, unless the first dimension turns out not to be a batch."""
    small = call.with_batch(_TRIAL_BATCH) if (call.batch or 0) > _TRIAL_BATCH else call
    try:
        return small, try_out(module, small)
    except CometError:
        raise
    except Exception as error:
        if small is call:
            raise CometError(f"it fails on these inputs: {type(error).__name__}: {first_line(error)}.") from error
    return call, try_out(module, call)


def _build(module: nn.Module, call: Call, trial: Trial, free: Axes, settings: Settings, name: str) -> Variant:
    if not trial.outputs:
        raise CometError("it returns no tensor.")
    traced = trace_module(module, call, trial, free)
    inputs = [str(value.name) for value in traced.model.graph.inputs]
    shapes = {key: tuple(x.shape) for key, x in zip(inputs, call.tensors, strict=True)}
    model = prepare(traced.model, input_shapes=shapes)
    stored = state_values(model)
    lookup = _Lookup(module, [key for key in stored if key not in traced.padding_rows], traced.padding_rows)
    network = build(model, settings, lookup())
    device = call.tensors[0].device
    for key, tensor in network.tensors().items():
        if key not in stored:
            lookup.constants[key] = tensor if key in network._on_host else tensor.to(device)
    for table in (network._modules, network._parameters, network._buffers):
        table.clear()
    vars(network)["tensors"] = lookup
    places = [inputs.index(key) for key in network.input_names]
    return Variant(name, network, lookup, places, traced.sizes, trial.layout, trial.counted)


def _compare(module: nn.Module, variant: Variant, call: Call, trial: Trial) -> None:
    with leaving_no_trace(module), torch.no_grad():
        outputs = variant.outputs(call.tensors)
    for index, (got, want) in enumerate(zip(outputs, trial.outputs, strict=True)):
        agrees = got.shape == want.shape
        if agrees and want.dtype in (torch.float32, torch.float64):
            got, want = got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)
            agrees = bool((got - want).norm() <= _TOLERANCE * want.norm() + 1e-4)
        if not agrees:
            raise CometError(
                f"its ONNX translation gives another result for output {index}. Wrap its submodules one by one "
                "to find the operation at fault, and leave that one out."
            )
