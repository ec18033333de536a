"""What comet-graph is compared with: the same graph in plain PyTorch, checkpointed, compiled or offloaded.

`comet_graph.exact` is no such baseline, because its regions still slice the batch and rederive values.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from comet_graph import api
from comet_graph.export.tensors import to_torch
from comet_graph.ir import annotations, generic
from comet_graph.ir.annotations import Role
from comet_graph.ir.plan import Plan, is_kernel
from comet_graph.ir.queries import is_float, rank
from comet_graph.measure.plain_program import Instruction, segments_of
from comet_graph.passes.pipeline import lower
from comet_graph.runtime.storage.spill import SpilledItem, SpillStore
from comet_graph.runtime.tiles import address, tensor_bytes
from comet_graph.training.network import channels_last

Values = dict[str, Tensor]
_LEAST_OFFLOADED = 2**16  # bytes


class Plain(nn.Module):
    """A copy of a rewritten model that makes ordinary torch calls under autograd, and frees values at last use."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        model = lower(api.source_graph(net))
        self.input_names = [str(value.name) for value in model.graph.inputs]
        self.output_names = [str(value.name) for value in model.graph.outputs]
        self.segments = segments_of(Plan(model, api.settings_of(net), 1))
        self.has_images = any(node.op_type == "conv" and rank(node.outputs[0]) > 3 for node in model.graph)
        self.channels_last = False
        self.on_host: Values = {}
        self.attributes: dict[str, str] = {}  # a file's names need not be valid attributes
        for name, value in model.graph.initializers.items():
            self._register(name, value)
        # For diagnostics: called after each instruction, with its inputs and outputs.
        self.observer: Callable[[Instruction, Sequence[Any], Sequence[Tensor]], None] | None = None

    def _register(self, name: str, value: ir.Value) -> None:
        role, tensor = annotations.role(value), to_torch(value)
        if role in (Role.CONSTANT, None) and _belongs_on_host(value):
            self.on_host[name] = tensor
            return
        attribute = self.attributes[name] = f"tensor{len(self.attributes)}"
        if role in (Role.PARAMETER, Role.FROZEN):
            self.register_parameter(attribute, nn.Parameter(tensor, role is Role.PARAMETER))
        else:
            self.register_buffer(attribute, tensor)

    def tensors(self) -> Values:
        """By the file's names."""
        return self.on_host | {name: getattr(self, attribute) for name, attribute in self.attributes.items()}

    def in_channels_last(self) -> Self:
        """A copy as `to(memory_format=torch.channels_last)` would make it, which also converts its inputs."""
        twin = copy.deepcopy(self)
        twin.channels_last = True
        for weight in twin.parameters():
            weight.data = channels_last(weight.data)
        return twin

    def forward(self, *inputs: Tensor) -> Any:
        if self.channels_last:
            inputs = tuple(map(channels_last, inputs))
        weights = self.tensors()
        values = self.compute(weights, dict(zip(self.input_names, inputs, strict=True)))
        outputs = tuple(values[name] if name in values else weights[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute(self, weights: Values, values: Values) -> Values:
        for segment in self.segments:
            self.run(segment, weights, values)
        return values

    def run(self, segment: Sequence[Instruction], weights: Mapping[str, Tensor], values: Values) -> Values:
        for instruction in segment:
            inputs: Any = [name and values.get(name, weights.get(name)) for name in instruction.inputs]
            values.update(zip(instruction.outputs, instruction.run(inputs, self.training), strict=True))
            if self.observer is not None:
                self.observer(instruction, inputs, [values[name] for name in instruction.outputs])
            for name in instruction.frees:
                values.pop(name, None)
        return values


class Checkpointed(Plain):
    """Keeps each block's input and runs the block again in backward. The last block would gain nothing from that."""

    def compute(self, weights: Values, values: Values) -> Values:
        def block(segment: Sequence[Instruction], names: Sequence[str], *tensors: Tensor) -> Values:
            return self.run(segment, weights, dict(zip(names, tensors, strict=True)))

        for segment in self.segments[:-1]:
            values = checkpoint(block, segment, list(values), *values.values(), use_reentrant=False)
        return self.run(self.segments[-1], weights, values)


class Compiled(Plain):
    """Under `torch.compile`, which fuses pointwise operators and recomputes the cheap ones in backward."""

    @cached_property
    def _compiled(self) -> Callable[[Values, Values], Values]:
        return torch.compile(super().compute, dynamic=False)

    def compute(self, weights: Values, values: Values) -> Values:
        # All copies share one code object, and past the limit Dynamo would quietly stop compiling it.
        with torch._dynamo.config.patch(recompile_limit=64):
            return self._compiled(weights, values)


class Offloaded(Plain):
    """Moves what autograd saves to pinned host memory from a GPU, or to a scratch file from a CPU.

    Unlike `torch.autograd.graph.save_on_cpu`, it leaves weights and inputs alone and moves each tensor once.
    """

    def compute(self, weights: Values, values: Values) -> Values:
        staying = {address(tensor) for tensor in (*weights.values(), *values.values())}
        spill_store = SpillStore()
        spilled: dict[Any, SpilledItem] = {}

        def put(tensor: Tensor) -> Tensor | SpilledItem:
            if tensor_bytes(tensor) < _LEAST_OFFLOADED or address(tensor) in staying:
                return tensor.detach()
            view = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor._version)
            key = (StorageWeakRef(tensor.untyped_storage()), view)
            if key not in spilled:
                spilled[key] = spill_store.put(tensor.detach())
            return spilled[key]

        try:
            with torch.autograd.graph.saved_tensors_hooks(put, _fetch):
                return super().compute(weights, values)
        finally:
            spilled.clear()  # from here on, an item lives only as long as backward needs it


def _fetch(saved: Tensor | SpilledItem) -> Any:
    if isinstance(saved, Tensor):
        return saved
    saved.start()
    return saved.wait()


def _belongs_on_host(value: ir.Value) -> bool:
    """Shapes, axes and scales. Reading them from a GPU would stall it."""
    assert value.const_value is not None
    if not is_float(value) and len(value.const_value.shape) <= 1 and value.const_value.size <= 8:
        return True
    return all(not is_kernel(node) and position in generic.host_inputs(node) for node, position in value.uses())
