"""Turn a call of a PyTorch module into an ONNX graph whose weights are named after the module's own."""

import ast
import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from comet_graph.errors import CometError, first_line
from comet_graph.ir import annotations, origin
from comet_graph.ir.annotations import Role
from comet_graph.ir.editing import Before, add_initializer, prune, replace
from comet_graph.ir.queries import RANDOM, array_of, nodes_of, operand, optional_operand
from comet_graph.passes.prepare.lift_constants import lift_constants
from comet_graph.wrapping.torch_call import Call, take_apart
from comet_graph.wrapping.torch_trial import Trial, leaving_no_trace

Axes = Collection[tuple[int, int]]  # (which input tensor, which of its axes)
_PREFIX = "module."
_STOPS_GRADIENT = (torch.ops.aten.detach.default, torch.ops.aten.detach_.default)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The input sizes at which the module's Python code takes the path that was traced."""

    axes: tuple[tuple[int, int], ...]  # those that may vary
    condition: str | None  # torch's guard over their sizes
    example: tuple[tuple[int, ...], ...]

    def differences(self, tensors: Sequence[Tensor]) -> set[tuple[int, int]]:
        pairs = enumerate(zip(self.example, tensors, strict=True))
        return {(index, axis) for index, (shape, x) in pairs for axis, n in enumerate(shape) if x.shape[axis] != n}

    def admit(self, tensors: Sequence[Tensor]) -> bool:
        if not self.differences(tensors) <= set(self.axes):
            return False
        sizes = [tensors[index].shape[axis] for index, axis in self.axes]
        return self.condition is None or bool(ShapeEnv().evaluate_guards_expression(self.condition, sizes))


@dataclasses.dataclass(frozen=True)
class Traced:
    model: ir.Model
    sizes: Sizes
    padding_rows: dict[str, tuple[str, int]]  # initializers that stand for (an embedding, its padding_idx)


class _Flat(nn.Module):
    def __init__(self, module: nn.Module, call: Call) -> None:
        super().__init__()
        self.module = module
        self.layout = call.layout

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        args, kwargs = self.layout.fill(tensors)
        return tuple(take_apart(self.module(*args, **kwargs), "outputs")[0])


def trace_module(module: nn.Module, call: Call, trial: Trial, free: Axes) -> Traced:
    """The graph does what the module does in its present modes, provided that it is run in train()."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in call.tensors]
    dynamic = [{axis: Dim.AUTO for axis in range(x.dim()) if (k, axis) in free} for k, x in enumerate(tensors)]
    with leaving_no_trace(module), _quietly():
        with _refusing("torch.export cannot trace it"):
            program = torch.export.export(_Flat(module, call), (tensors,), dynamic_shapes=(dynamic,), strict=False)
        _refuse_stopped_gradients(program, call)
        with _refusing("it cannot be written as ONNX"):
            converted = torch.onnx.export(program, (), dynamo=True, optimize=False, verbose=False)
        assert converted is not None
    model = converted.model
    InlinePass()(model)
    model.graph.metadata_props.clear()
    origin.set_source(model, type(module).__name__)
    _name_values(model.graph, call, len(trial.outputs))
    lift_constants(model)
    _set_roles(model.graph, module)
    _fix_modes(model.graph, trial)
    return Traced(model, _sizes(program, call), _spare_padding_rows(model.graph, module))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about training mode and prints whole graphs when it fails."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _refusing(why: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error
        raise CometError(
            f"{why} ({type(cause).__name__}: {first_line(cause)}). Control flow may depend on shapes but not "
            "on the contents of tensors. Change that part, or wrap the submodules around it."
        ) from error


def _input_nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.nodes if node.op == "placeholder" and node.name in names]


def _sizes(program: ExportedProgram, call: Call) -> Sizes:
    shapes = [node.meta["val"].shape for node in _input_nodes(program)]
    symbolic = {(k, a): n for k, shape in enumerate(shapes) for a, n in enumerate(shape) if isinstance(n, torch.SymInt)}
    sizes = list(symbolic.values())
    guards = sizes[0].node.shape_env if sizes else None
    condition = None if guards is None else guards.produce_guards_expression(sizes, ignore_static=False)
    return Sizes(tuple(symbolic), condition, tuple(tuple(x.shape) for x in call.tensors))


def _refuse_stopped_gradients(program: ExportedProgram, call: Call) -> None:
    """ONNX has no way to say that a gradient stops, so it would flow on unnoticed."""
    weights = dict(program.named_parameters())
    names = program.graph_signature.inputs_to_parameters
    trained = {node for node in program.graph.nodes if node.name in names and weights[names[node.name]].requires_grad}
    trained |= {node for node, x in zip(_input_nodes(program), call.tensors, strict=True) if x.requires_grad}
    stops: dict[torch.fx.Node, torch.fx.Node] = {}  # for each float value, a stop that it comes after
    for node in program.graph.nodes:
        example = node.meta.get("val")
        is_float = example.is_floating_point() if isinstance(example, Tensor) else isinstance(example, tuple | list)
        if node.op == "output" and (found := [stops[n] for n in node.all_input_nodes if n in stops]):
            place = next(reversed((found[0].meta.get("nn_module_stack") or {"": ("",)}).values()))[0]
            raise CometError(
                f"it stops a gradient with detach() or no_grad() in {place.removeprefix(_PREFIX)!r}, which a trace "
                "would lose. Freeze the weights before it with requires_grad_(False), or wrap the submodules instead."
            )
        if not is_float or "_like" in str(node.target) or ".new_" in str(node.target):
            continue
        if not trained.isdisjoint(node.all_input_nodes):
            no_grad = node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]
            if node.target in _STOPS_GRADIENT or no_grad:
                stops[node] = node
            else:
                trained.add(node)
        if earlier := [stops[n] for n in node.all_input_nodes if n in stops]:
            stops[node] = earlier[0]


def _name_values(graph: ir.Graph, call: Call, outputs: int) -> None:
    """Values are named after their module, so that error_bounds patterns such as '*layer1*' find them."""
    kept = list(graph.outputs)[-outputs:]  # anything before them is a buffer's or an input's new value
    graph.outputs.clear()
    graph.outputs.extend(kept)
    prune(graph)
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.metadata_props.clear()
        if len(scopes) > 1 and scopes[-2].startswith(_PREFIX) and node.op_type != "Constant":
            for value in node.outputs:
                value.name = f"{scopes[-2].removeprefix(_PREFIX)}/{value.name}"
    for value in list(graph.initializers.values()):
        value.name = str(value.name).removeprefix(_PREFIX)
    first = next((value.shape[0] for value in graph.inputs if value.shape), None)
    for value, name in zip(graph.inputs, call.names, strict=True):
        value.name = f"{name}_input" if name in graph.initializers else name
        value.shape = ir.Shape(["batch" if n == first and not isinstance(n, int) else n for n in value.shape or ()])


def _set_roles(graph: ir.Graph, module: nn.Module) -> None:
    weights = dict(module.named_parameters(remove_duplicate=False))
    buffers = dict(module.named_buffers(remove_duplicate=False))
    for name, value in graph.initializers.items():
        if name in weights:
            role = Role.PARAMETER if weights[name].requires_grad else Role.FROZEN
        else:
            role = Role.BUFFER if name in buffers else Role.CONSTANT
        annotations.set_role(value, role, f"a {role.value} tensor of the module")
    for node in nodes_of(graph, "Identity"):  # a layer's second call reads its statistics through one
        if operand(node, 0).is_initializer() and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(operand(node, 0))


def _fix_modes(graph: ir.Graph, trial: Trial) -> None:
    updated = set()
    for node in nodes_of(graph, "BatchNormalization"):
        statistics = {operand(node, index).name for index in (3, 4)}
        if statistics.isdisjoint(trial.written):
            annotations.set_frozen_statistics(node)
        else:
            updated |= statistics
    if lost := trial.written - updated - set(trial.counted):
        raise CometError(
            f"each call writes to its buffer {min(lost)!r}, and a trace only keeps BatchNorm's statistics up to date. "
            "Put that submodule in eval(), or wrap the parts around it."
        )
    for node in nodes_of(graph, "Dropout"):
        if not _is_on(optional_operand(node, 2)):
            replace(node.outputs[0], operand(node, 0))
    prune(graph)
    if trial.is_random and not nodes_of(graph, "Dropout", *RANDOM):
        raise CometError("the exporter loses its randomness. Use nn.Dropout for it, or wrap the parts around it.")


def _is_on(mode: ir.Value | None) -> bool:
    """Attention's dropout comes without a mode, and only when it is on."""
    array = array_of(mode)
    return array is None or bool(array)


def _spare_padding_rows(graph: ir.Graph, module: nn.Module) -> dict[str, tuple[str, int]]:
    """nn.Embedding gives its padding row no gradient, so look that row up in a buffer instead."""
    padding = {
        id(part.weight): part.padding_idx
        for part in module.modules()
        if isinstance(part, nn.Embedding) and part.padding_idx is not None and part.weight.requires_grad
    }
    weights = dict(module.named_parameters(remove_duplicate=False))
    rows = {}
    for node in nodes_of(graph, "Gather"):
        table, ids, y = operand(node, 0), operand(node, 1), node.outputs[0]
        index, array = padding.get(id(weights.get(str(table.name)))), array_of(table)
        if index is None or array is None or "embedding" not in str(y.name).rpartition("/")[2]:
            continue
        row = add_initializer(graph, f"{table.name}/padding_row", np.array(array[index]))
        annotations.set_role(row, Role.BUFFER, "the embedding's padding row")
        rows[str(row.name)] = str(table.name), index
        new = Before(node)
        is_padding = new.op("Equal", new.op("Cast", ids, to=int(ir.DataType.INT64)), new.constant(index))
        is_padding = new.op("Unsqueeze", is_padding, new.constant([-1]))
        replace(y, new.op("Where", is_padding, row, new.op("Gather", table, ids)))
    return rows
